"""The real values that a graph is given: their fakes, their placeholders and the conditions that they must meet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.core.emitter import Emitter
from firesteel.core.expressions import (
    Binding,
    Expression,
    Operation,
    call,
    to_python,
    tuple_of,
)
from firesteel.core.guards import Condition
from firesteel.core.layout import Spec
from firesteel.core.tensor_checks import flattens_to, grad_dtype, overlaps, overlaps_of_spans, span_of
from firesteel.torch_private import autograd, fakes, tensor_state
from firesteel.torch_private.distributed import is_mesh
from firesteel.torch_private.subclasses import is_wrapper, plain
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import TracedStorage, TracedValue
from firesteel.tracing.recording.tape import Node


@dataclass(eq=False)
class TensorInput:
    """A plain tensor or, if it has no `value`, a wrapper. Conditions find the real tensor by `read`.

    `path` is the same as Python, with the names of inputs in braces.
    """

    read: Expression
    path: str
    fake: torch.Tensor
    value: TracedValue | None = None
    node: Node | None = None
    span: tuple[int, int] = (0, 0)  # the addresses that it covered when it was traced
    requires_grad: bool = False
    grad_fn: Any = None
    original: str = ""  # a template for the user's own object, of which `path` may be a plain alias
    inner: "dict[str, TensorInput]" = field(default_factory=dict)

    @property
    def storage(self) -> TracedStorage:
        assert self.value is not None
        return self.value.storage


def is_leaf(tensor: torch.Tensor) -> bool:
    with fakes.no_torch_function():
        return tensor.is_leaf


class Inputs:
    """The arguments of one generated function, which are called `prefix` and a number in templates."""

    def __init__(self, dispatcher: OperatorDispatcher, names: Emitter, prefix: str) -> None:
        self._dispatcher, self._tape, self._names, self._prefix = dispatcher, dispatcher.tape, names, prefix
        self.in_inference_mode = torch.is_inference_mode_enabled()  # as the function will be when it is called
        self.variables: list[str] = []
        self.tensors: list[TensorInput] = []  # wrappers come after the tensors inside them
        self.placeholders: list[Node] = []
        self.conditions: list[tuple[int | None, Condition]] = []
        self.by_identity: dict[int, tuple[Any, TensorInput]] = {}  # holds the real tensors until `release`
        self._by_allocation: dict[Any, list[TensorInput]] = {}
        self._nested: set[TensorInput] = set()
        self._in_braces: dict[str, str] = {}

    def release(self) -> None:
        self.by_identity.clear()

    def plain_tensors(self) -> Iterator[TensorInput]:
        return (tensor for tensor in self.tensors if tensor.value is not None)

    def _next(self) -> Expression:
        self.variables.append(name := f"{self._prefix}{len(self.variables)}")
        self._in_braces[name] = f"{{{name}}}"
        return Binding(name)

    def _path(self, read: Expression) -> str:
        return to_python(read, self._names, self._in_braces)

    def _require(self, test: Expression, description: str, holds: bool = True) -> None:
        test = test if holds else Operation("not", test)
        self.conditions.append((len(self.variables) - 1, Condition(test, description)))

    def add_number(self, value: int | float) -> Any:
        read = self._next()
        self._require(read.has_type(type(value)), f"it is a {type(value).__name__}")
        number, node = self._tape.symbols.add_input(value, read, self._path(read), is_size=False)
        self.placeholders.append(node)
        return number

    def add_tensor(self, real: torch.Tensor, dynamic_dims: frozenset[int] = frozenset()) -> torch.Tensor:
        counts = [len(kept) for kept in (self.variables, self.tensors, self.placeholders, self.conditions)]
        try:
            with fakes.no_fake_mode(), fakes.no_torch_function(), torch.inference_mode(False):
                return self._add(real, self._next(), dynamic_dims, nested=False).fake
        except Unsupported:
            for kept, count in zip((self.variables, self.tensors, self.placeholders, self.conditions), counts):
                del kept[count:]  # type: ignore[attr-defined]
            self.by_identity = {key: pair for key, pair in self.by_identity.items() if pair[1] in self.tensors}
            raise

    def pinned(self, fake: torch.Tensor) -> Any:
        """The number in a one-element input, which becomes a condition; None if `fake` is no unwritten input."""
        for real, tensor in self.by_identity.values():
            if tensor.fake is fake and tensor.value is not None and tensor.value.storage.node is tensor.node:
                with fakes.plain_kernels():
                    value = real.item()
                test = tensor.read.method("item").equals(value)
                self.conditions.append((None, Condition(test, f"a tensor holds {value}")))
                return value
        return None

    def add_like(self, spec: Spec, requires_grad: bool) -> torch.Tensor:
        """A tensor that the caller promises to give the metadata `spec`, so that it needs no conditions."""
        with torch.inference_mode(False):
            made = self._plain(self._next(), spec)
            return self._finish(made, requires_grad, leaf=True).fake

    def _add(self, real: torch.Tensor, read: Expression, dynamic_dims: frozenset[int], nested: bool) -> TensorInput:
        if known := self.by_identity.get(id(real)):
            if nested or known[1] in self._nested or known[1] not in self.tensors:
                self._require(read.is_(known[1].read), "two inputs are the same tensor")
            return known[1]
        if real.layout != torch.strided or real.is_nested or real.is_quantized or real.is_meta:
            raise Unsupported("unsupported-tensor", "sparse, nested, quantised and meta tensors cannot be captured")
        if isinstance(real, fakes.FakeTensor):
            raise Unsupported("unsupported-tensor", "a tensor is fake")
        if keys := tensor_state.unusual_keys(real):
            raise Unsupported("unsupported-tensor", f"a tensor has no ordinary memory: it is {', '.join(sorted(keys))}")
        wrapper = is_wrapper(real)
        if not wrapper and not tensor_state.has_memory(real):
            raise Unsupported("unsupported-tensor", "a tensor's storage has been freed or shrunk")
        if nested:
            self._require(read.has_type(type(real)), f"it holds a {type(real).__name__}")
        ordinary = wrapper or type(real) in (torch.Tensor, torch.nn.Parameter)
        seen = read if ordinary else call(plain, read)
        device = seen.attribute("is_cpu") if real.is_cpu else seen.attribute("device").equals(real.device)
        dense = seen.attribute("layout").is_(torch.strided)
        self._require(seen.attribute("dtype").is_(real.dtype), f"its dtype is {real.dtype}")
        self._require(Operation("and", device, dense), f"it is a dense tensor on {real.device}")
        kind = f"it is {'an inference' if real.is_inference() else 'an ordinary'} tensor with the same dispatch keys"
        self._require(call(tensor_state.key_bits, read).equals(tensor_state.key_bits(real)), kind)
        spec = self._geometry(real, seen, dynamic_dims)
        if not wrapper:
            self._require(call(tensor_state.has_memory, seen), "its storage holds all its elements")
        self._require(seen.attribute("requires_grad"), f"requires_grad={real.requires_grad}", real.requires_grad)
        if real.requires_grad:
            leaf = read.attribute("is_leaf") if ordinary else call(is_leaf, read)
            self._require(leaf, f"is_leaf={real.is_leaf}", real.is_leaf)
        with torch.inference_mode(real.is_inference()):
            if wrapper:
                made = self._wrapper(real, read, spec, dynamic_dims)
            else:
                made = self._plain(seen, spec)
                made.span = span_of(real)
                self._find_peers(made, real)
            self._finish(made, real.requires_grad, real.is_leaf).original = self._path(read)
        if real.requires_grad and real.is_leaf:
            made.fake.grad_dtype = wanted = real.grad_dtype
            found = read.attribute("grad_dtype") if ordinary else call(grad_dtype, read)
            self._require(found.is_(wanted), f"its grad_dtype is {wanted}")
        self.by_identity[id(real)] = real, made
        if nested:
            self._nested.add(made)
        return made

    def _geometry(self, real: torch.Tensor, read: Expression, dynamic_dims: frozenset[int]) -> Spec:
        spec = Spec.of(real)
        varying = [dim for dim in range(real.dim()) if dim in dynamic_dims and spec.sizes[dim] > 1]
        if not varying:
            self._require(read.attribute("shape").equals(tuple(spec.sizes)), f"its size is {list(spec.sizes)}")
            self._require(read.method("stride").equals(tuple(spec.strides)), f"its strides are {list(spec.strides)}")
            return spec

        def symbol(value: int, source: Expression) -> Any:
            number, node = self._tape.symbols.add_input(value, source, self._path(source), is_size=True)
            self.placeholders.append(node)
            return number

        size: list[Any] = [symbol(n, read.method("size", d)) if d in varying else n for d, n in enumerate(real.shape)]
        fixed = [read.method("size", d).equals(n) for d, n in enumerate(spec.sizes) if d not in varying]
        shown = ", ".join("*" if d in varying else str(n) for d, n in enumerate(spec.sizes))
        self._require(Operation("and", read.method("dim").equals(real.dim()), *fixed), f"its size is [{shown}]")
        stride: list[Any] = list(spec.strides)
        reached: dict[int, Any] = {0: 0, 1: 1}
        for dim in reversed(spec.order):
            step = real.stride(dim)
            if step not in reached:
                inner_is_fixed = all(type(n) is int for n in reached.values()) and dim == spec.order[-1]
                reached[step] = step if inner_is_fixed else symbol(step, read.method("stride", dim))
            stride[dim] = reached[step]
            reached.setdefault(step * real.size(dim), stride[dim] * size[dim])
        strides = tuple_of(map(self._tape.symbols.expression, stride))
        self._require(read.method("stride").equals(strides), "its strides follow from its sizes as they did")
        return spec.viewed(size, stride, spec.offset)

    def _plain(self, read: Expression, spec: Spec) -> TensorInput:
        node = self._tape.placeholder(spec, path := self._path(read))
        self.placeholders.append(node)
        storage = TracedStorage(node)
        storage.is_input = True
        return TensorInput(read, path, self._dispatcher.fake(storage.root), storage.root, node)

    def _wrapper(self, real: Any, read: Expression, spec: Spec, dynamic_dims: frozenset[int]) -> TensorInput:
        if not hasattr(real, "__tensor_flatten__"):
            reason = f"the tensor subclass {type(real).__name__} has __torch_dispatch__ but no __tensor_flatten__"
            raise Unsupported("unsupported-tensor", reason)
        attributes, metadata = real.__tensor_flatten__()
        self._require(call(flattens_to, read, tuple(attributes), metadata), "its metadata")
        inner, others = {}, {}
        for attribute in attributes:
            part = getattr(real, attribute)
            if attribute.isidentifier() and is_mesh(type(part)):
                self._require(read.attribute(attribute).equals(part), "its device mesh")
                others[attribute] = part
                continue
            if not attribute.isidentifier() or not isinstance(part, torch.Tensor):
                raise Unsupported("unsupported-tensor", f"{type(real).__name__}.{attribute} is not a tensor")
            dims = dynamic_dims if part.shape == real.shape else frozenset()
            inner[attribute] = self._add(part, read.attribute(attribute), dims, nested=True)
        with self._dispatcher.mode:
            parts = {attribute: part.fake for attribute, part in inner.items()}
            fake = type(real).__tensor_unflatten__(parts | others, metadata, spec.sizes, spec.strides)
        for mine, theirs in zip(fake.shape, spec.sizes):
            fakes.check(mine == theirs) if spec.symbolic else None
        return TensorInput(read, self._path(read), fake, inner=inner)

    def _finish(self, made: TensorInput, requires_grad: bool, leaf: bool) -> TensorInput:
        made.requires_grad, made.original = requires_grad, made.path
        if requires_grad and not leaf:
            with torch.enable_grad(), self._dispatcher.mode:
                _GradientHistory.apply(torch.empty(0, requires_grad=True), [made.fake])
        elif made.fake.requires_grad != requires_grad:
            made.fake.requires_grad_(requires_grad)
        made.grad_fn = made.fake.grad_fn
        self.tensors.append(made)
        return made

    def _find_peers(self, made: TensorInput, real: torch.Tensor) -> None:
        memory = real.untyped_storage()
        group = self._by_allocation.setdefault(real.device if not memory.resizable() else memory.data_ptr(), [])
        for other in group:
            if max(made.span[0], other.span[0]) < min(made.span[1], other.span[1]):
                distance = made.span[0] - other.span[0]
                other.storage.peers.append((made.storage, distance))
                made.storage.peers.append((other.storage, -distance))
                if other.storage.writes:
                    self._dispatcher.memory.propagate(other.storage, made.storage, distance)
        group.append(made)

    def final_conditions(self) -> Iterator[tuple[int | None, Condition]]:
        """The conditions so far, and those that only what the trace did has made necessary."""
        yield from self.conditions
        for tensor in self.plain_tensors():
            if tensor.storage.offset_matters and tensor.span != (0, 0):
                offset = tensor.storage.root.spec.offset
                yield None, Condition(tensor.read.method("storage_offset").equals(offset), f"its offset is {offset}")


class _GradientHistory(torch.autograd.Function):
    """Stands for whatever made an input that is not a leaf."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, box: list[torch.Tensor]) -> torch.Tensor:
        return box[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


def is_history(node: Any) -> bool:
    return type(node) is autograd.node_class_of(_GradientHistory)


def overlap_condition(written: Sequence[TensorInput], others: Sequence[TensorInput]) -> Condition:
    tensors = [*written, *others]
    expected = overlaps_of_spans(len(written), [t.span for t in tensors])
    for i, j, _ in expected:
        if tensors[j].storage not in dict(tensors[i].storage.peers):
            raise Unsupported("unsupported-tensor", "a written tensor overlaps another in a way that was not traced")
    found = call(overlaps, len(written), *(tensor.read for tensor in tensors))
    return Condition(found.equals(expected), "written inputs overlap other inputs as they did")
