"""Records the ATen operators that reach the fake mode, below autograd, autocast and tensor subclasses."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC, identity
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.torch_private import autograd, fakes, global_state
from firesteel.torch_private.distributed import is_dtensor
from firesteel.torch_private.fakes import FakeTensor, LazyFakeMode
from firesteel.torch_private.rewriting import Operator, schema
from firesteel.torch_private.sizes import python_type_of
from firesteel.tracing.recording import preconditions
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.functional_twins import functional_twin
from firesteel.tracing.recording.memory import Memory, TracedStorage, TracedValue, check_overlap, set_value, value_of
from firesteel.tracing.recording.tape import CONSTANT, PLACEHOLDER, Node, Tape, ancestors

aten = torch.ops.aten

_FOLDED_ELEMENTS = 1 << 16
_is_composite = functools.cache(fakes.is_composite)


class OperatorDispatcher:
    """Owns the fake mode. While `recording` is false, operators on its fakes only give new fakes."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self.mode = LazyFakeMode(self._handle)
        self.tape = Tape(self.mode)
        self.memory = Memory(self.tape)
        self.recording = False
        self.on_composite: Callable[..., Any] = OperatorDispatcher.decompose  # an export records most of them whole
        self._callback = callback

    def _handle(
        self, op: Operator, types: Sequence[type[torch.Tensor]], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        for kind in types:
            if kind is not FakeTensor and kind.__torch_dispatch__ is not fakes.dispatch_of_plain_tensors:
                return self._by_subclasses(op, types, args, kwargs)
        if not isinstance(op, fakes.OpOverload):
            raise Unsupported("unsupported-operator", f"the higher-order operator {op} cannot be captured")
        entry = lookup(op)
        if entry.answer:
            return entry.answer(self, op, args, kwargs)
        if _is_composite(op):
            return self.on_composite(self, op, args, kwargs) if self.recording else self.decompose(op, args, kwargs)
        if not self.recording:
            return self._infer(op, args, kwargs)
        result = self.record(op, *args, **kwargs)
        is_new = entry.uninitialised and not entry.reads_storage and not entry.written
        if is_new and torch.are_deterministic_algorithms_enabled() and global_state.fills_empty_tensors():
            self.record(aten.fill_.Scalar, result, _filler(result.dtype))
        return result

    def decompose(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.mode, _tracking_parts(op, args):
            return fakes.decompose(op, args, kwargs, self.tape.symbolic)

    def _by_subclasses(
        self, op: Operator, types: Sequence[type[torch.Tensor]], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        wrappers = tuple(kind for kind in types if kind is not FakeTensor)
        if is_dtensor(wrappers[0]):
            return NotImplemented  # PyTorch's own dispatch then hands us the operators on its shards
        for kind in wrappers:
            result = self._callback(kind.__torch_dispatch__, (op, wrappers, args, kwargs), {})
            if result is not NotImplemented:
                return result
        raise TypeError(f"Multiple dispatch failed for '{op}'; all __torch_dispatch__ handlers returned NotImplemented")

    def _infer(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schema(op).is_mutable or any(type(a) is torch.Tensor for a in leaves(args)):
            return self.mode.by_pytorch(op, args, kwargs)
        inference = self.tape.inference
        return mapped(inference.fake, inference.result(op, mapped(_spec, args), mapped(_spec, kwargs)))

    def record(self, op: Operator, *args: Any, **kwargs: Any) -> Any:
        """Records one operator on fakes, and returns what it returns."""
        entry = lookup(op)
        if self.tape.symbolic and not entry.identity:
            kept = {position for position, _ in entry.written}
            for restate in (preconditions.with_plain_ones, preconditions.with_small_sizes):
                plain = functools.partial(restate, self.tape, self.view)
                args = tuple([arg if position in kept else mapped(plain, arg) for position, arg in enumerate(args)])
        preconditions.require(self.tape, op, args)
        if entry.recording and (result := entry.recording(self, *args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view and not isinstance(args[0], torch.Tensor):  # a Python number that autograd saved as a tensor
            dtype = torch.complex128 if type(args[0]) is complex else torch.float64
            args = (self.record(aten.scalar_tensor.default, args[0], dtype=dtype), *args[1:])
        if entry.identity:
            value = value_of(args[0])
            return self.fake(value.view(value.spec))
        if op.is_view:
            return self.view(op, *args, **kwargs)
        if entry.in_place_of:
            if value_of(args[0]).storage.is_input and args[0].requires_grad and not autograd.is_view(args[0]):
                raise Unsupported("unsupported-operator", f"{op} changes the shape of an input that requires grad")
            return self.rebind(args[0], value_of(self.record(entry.in_place_of, *args, **kwargs)))
        if torch.Tag.inplace_view in op.tags:
            raise Unsupported("unsupported-operator", f"{op} gives a tensor other memory")
        if entry.written:
            return self._write(op, args, kwargs)
        if any(isinstance(a, torch.Generator) for a in (*args, *kwargs.values())):
            raise Unsupported("unsupported-operator", f"{op} draws from a generator of its own")
        return self.fakes_for(self.tape.call(op, *mapped(self.read, args), **mapped(self.read, kwargs)))

    def read(self, arg: Any) -> Any:
        """The node for a tensor's present contents; anything else stays as it is."""
        if not isinstance(arg, torch.Tensor):
            return arg
        value = value_of(arg)
        if value.storage.block.branch and not value.storage.block.open and not self.tape.block.backward:
            raise Unsupported("unsupported-operator", "a tensor made in a branch or loop body is used outside it")
        return self.memory.read(value)

    def fake(self, value: TracedValue) -> torch.Tensor:
        if value.storage.is_inference == torch.is_inference_mode_enabled():
            made = self.tape.inference.fake(value.spec)
        else:
            with torch.inference_mode(value.storage.is_inference), fakes.no_fake_mode():
                made = self.tape.inference.fake(value.spec)
        set_value(made, value)
        return made

    def fakes_for(self, node: Node) -> Any:
        """The results of `node`, each tensor in memory of its own."""

        def wrap(part: Node | None) -> Any:
            result = part and part.result
            return self.fake(TracedStorage(part).root) if part and type(result) is Spec else result

        return mapped(wrap, self.tape.unpack(node))

    def view(self, op: Operator, tensor: torch.Tensor, *args: Any, spec: Spec | None = None, **kwargs: Any) -> Any:
        """Views cost nothing until they are read. `spec` is the result, where the caller knows better than PyTorch."""
        value = value_of(tensor)
        if any(isinstance(a, torch.Tensor) for a in leaves(args)) or not lookup(op).builtin:
            raise Unsupported("unsupported-operator", f"the view {op} cannot be captured")
        if op in (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int):
            args = (*args, 0)[: len(schema(op).arguments) - 1]
        result: Any = spec or self.tape.inference.result(op, (value.spec, *args), kwargs)
        if op is aten.as_strided.default:
            _check_inside(value.storage, result)
            value.storage.offset_matters |= len(args) > 2 and args[2] is not None
        if type(result) is Spec:
            return self.fake(value.view(result, op, args, kwargs))
        return [self.fake(value.view(part, op, args, kwargs, index)) for index, part in enumerate(result)]

    def rebind(self, tensor: torch.Tensor, value: TracedValue) -> torch.Tensor:
        """Makes an existing tensor stand for other elements."""
        if self.tape.block is not self.tape.top and value_of(tensor).storage.block is not self.tape.block:
            raise Unsupported("unsupported-operator", "a tensor's shape is changed in a backward pass or a branch")
        self.mode.reshape_in_place(tensor, self.tape.inference.meta(value.spec))
        set_value(tensor, value)
        return tensor

    def _write(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op_schema, twin = schema(op), functional_twin(op)
        targets = [lookup(op).argument(args, kwargs, name) for _, name in lookup(op).written]
        if not (lookup(op).builtin or torch.is_inference_mode_enabled()) and any(
            target is not None and target.is_inference() for target in leaves(targets)
        ):  # Whether that raises depends on how the operator writes.
            raise Unsupported("unsupported-operator", f"{op} writes to an inference tensor outside inference mode")
        outs = {a.name for a in op_schema.arguments if a.is_out}
        options = {name: value for name, value in kwargs.items() if name not in outs}
        if outs:
            options = _options_from_out(twin, options, targets[0]) | options
        elif torch.Tag.pointwise in op.tags:
            for source in args[1:]:
                check_overlap(args[0], source)
        if any(isinstance(a, torch.Generator) for a in (*args, *kwargs.values())):
            raise Unsupported("unsupported-operator", f"{op} draws from a generator of its own")
        parts = self.tape.unpack(self.tape.call(twin, *mapped(self.read, args), **mapped(self.read, options)))
        parts = [parts] if len(schema(twin).returns) == 1 else list(parts)
        fresh = parts[: len(parts) - len(targets)]
        if outs and torch.Tag.pointwise in op.tags and _has_other_dtype(targets[0], parts[0]):
            # Some operators cast their result to the dtype of `out`, and others refuse. Their kernels know which.
            with fakes.plain_kernels():
                op(*mapped(_one_element, tuple(args)), **mapped(_one_element, kwargs))
        for target, new in zip(leaves(targets), leaves(parts[len(fresh) :])):
            if target is not None:
                self.store(target, new, resizable=bool(outs))
        by_alias = {
            next(iter(alias.before_set), None): target
            for (position, _), target in zip(lookup(op).written, targets)
            if (alias := op_schema.arguments[position].alias_info)
        }
        results = [
            by_alias[next(iter(r.alias_info.before_set), None)] if r.alias_info else self.fakes_for(fresh.pop(0))
            for r in op_schema.returns
        ]
        return results[0] if len(results) == 1 else tuple(results) or None

    def store(self, target: torch.Tensor, new: Node, *, resizable: bool = False) -> torch.Tensor:
        """Writes the contents `new` to `target`, with eager's checks."""
        value, spec = value_of(target), new.result
        if not torch.can_cast(spec.dtype, value.spec.dtype):
            raise RuntimeError(f"result type {spec.dtype} can't be cast to the desired output type {value.spec.dtype}")
        if [*map(identity, spec.sizes)] != [*map(identity, value.spec.sizes)]:
            same_rank = len(spec.sizes) == len(value.spec.sizes)
            if resizable and (value.spec.is_empty or not same_rank or spec.sizes != value.spec.sizes):
                if not value.spec.is_empty:
                    raise Unsupported("unsupported-operator", "out= resizes a tensor that has elements")
                if spec.dtype != value.spec.dtype:
                    new = self.tape.call(aten._to_copy.default, new, dtype=value.spec.dtype)
                return self.rebind(target, TracedStorage(new).root)
            message = f"output with shape {list(value.spec.sizes)} doesn't match the broadcast shape {list(spec.sizes)}"
            fakes.check(same_rank, lambda: message)
            for ours, theirs in zip(value.spec.sizes, spec.sizes):
                fakes.check(ours == theirs, lambda: message)
        if value.spec.is_expanded and not value.spec.is_empty:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        block = self.tape.block
        if block.backward and value.storage.block is not block and not target.is_inference():
            version = autograd.version_counter(target)
            block.undo.append(lambda: autograd.set_version(target, version))
        if not value.spec.is_empty:
            self.memory.write(value, new)
        return target

    def evaluate(self, node: Node) -> Any:
        """The real value of a small node that depends on no input and no random number, or None."""

        def unknown(n: Node) -> bool:
            if n.op == PLACEHOLDER or any(_too_large(part) for part in leaves(n.result)):
                return True
            if (entry := lookup(n.op)).op is not None:
                varies = entry.uninitialised or entry.draws_random(n.args, n.kwargs)
                return varies or entry.has_effects or not entry.builtin
            return n.op != CONSTANT and getattr(n.op, "__name__", "") != "getitem"

        needed = ancestors([node], stop=unknown)
        if any(map(unknown, needed)):
            return None
        values: dict[Node, Any] = {}
        with fakes.plain_kernels():
            for n in needed:
                args, kwargs = mapped(lambda a: values[a] if type(a) is Node else a, (n.args, n.kwargs))
                values[n] = args[0] if n.op == CONSTANT else n.op(*args, **kwargs)
        return values[node]


def _tracking_parts(op: Operator, args: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Inference skips autograd, which would have taken a composite apart where its views and writes still count."""
    skipped = torch.is_inference_mode_enabled() or any(type(a) is FakeTensor and a.is_inference() for a in args[:1])
    return global_state.tracking_views() if skipped and not fakes.tracks_itself(op) else contextlib.nullcontext()


def _has_other_dtype(out: object, result: object) -> bool:
    return isinstance(out, torch.Tensor) and type(result) is Node and out.dtype != result.result.dtype


def _one_element(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return torch.ones([1] * arg.dim(), dtype=arg.dtype, device="cpu")
    return python_type_of(arg)(1) if isinstance(arg, SYMBOLIC) else arg


def _filler(dtype: torch.dtype) -> bool | int | float:
    """What deterministic mode puts in memory that would be uninitialised."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _too_large(result: object) -> bool:
    if type(result) is not Spec:
        return False
    return result.symbolic or math.prod(result.sizes) > _FOLDED_ELEMENTS or result.device.type != "cpu"


def _spec(arg: Any) -> Any:
    return Spec.of(arg) if isinstance(arg, torch.Tensor) else arg


def _options_from_out(twin: Operator, options: dict[str, Any], out: Any) -> dict[str, Any]:
    """`out=` also tells factories and reductions which dtype and device to work in."""
    accepted = {a.name for a in schema(twin).arguments if a.kwarg_only and options.get(a.name) is None}
    if not isinstance(out, torch.Tensor) or "dtype" in options:
        return {}
    return {name: getattr(out, name) for name in ("dtype", "device") if name in accepted}


def _check_inside(storage: TracedStorage, spec: Spec) -> None:
    root = storage.root.spec
    if spec.is_empty or spec.symbolic or root.symbolic:
        return
    size, root_size = spec.dtype.itemsize, root.dtype.itemsize
    start, end = spec.offset * size, (spec.offset + spec.span) * size
    if any(n < 0 for n in (*spec.sizes, *spec.strides, spec.offset)) or len(spec.sizes) != len(spec.strides):
        raise RuntimeError("as_strided: sizes, strides and the offset must match and not be negative")
    if start < root.offset * root_size or end > (root.offset + root.span) * root_size:
        raise Unsupported("unsupported-operator", "as_strided reaches memory outside its tensor")
