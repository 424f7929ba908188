"""From the Specs of an operator's arguments to the Specs of its results."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from firesteel.core import faults
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC, hint, identity
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.torch_private import fakes
from firesteel.torch_private.fakes import LazyFakeMode
from firesteel.torch_private.rewriting import Operator
from firesteel.tracing.recording import miniature
from firesteel.tracing.recording.errors import Unsupported

aten = torch.ops.aten

_MISSING = object()
_STATIC_RESULTS: dict[Hashable, Any] = {}
_STATIC_LIMIT = 50_000


class Inference:
    """Memoised rules for one trace, and the fakes that go with Specs."""

    def __init__(self, mode: LazyFakeMode, need_symbols: Callable[[], Any]) -> None:
        self._mode = mode
        self._need_symbols = need_symbols
        self._symbolic_results: dict[Hashable, Any] = {}
        self._metas: dict[Hashable, torch.Tensor] = {}
        self.facts = 0  # counts runtime asserts, which a remembered result would not repeat

    def meta(self, spec: Spec) -> torch.Tensor:
        key = spec.key, torch.is_inference_mode_enabled()
        if (made := self._metas.get(key)) is None:
            env = self._mode.shape_env
            with fakes.plain_kernels(), env.suppress_guards() if spec.symbolic else contextlib.nullcontext():
                made = torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device="meta")
                if identity(spec.offset) != 0:
                    made.set_(made.untyped_storage(), spec.offset, spec.sizes, spec.strides)
                fakes.set_lazy_bits(made, spec.conj, spec.neg)
            self._metas[key] = made
        return made

    def fake(self, spec: Any) -> Any:
        """A new fake tensor for a Spec; anything else stays as it is. Its storage says nothing about aliasing."""
        return self._mode.make(self.meta(spec), spec.device) if type(spec) is Spec else spec

    def result(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        symbolic = False

        def freeze(arg: Any) -> Any:
            nonlocal symbolic
            kind = type(arg)
            if kind is Spec:
                symbolic = symbolic or arg.symbolic
                return arg.key
            if kind is int or arg is None:
                return arg
            if isinstance(arg, (list, tuple)):
                return tuple([freeze(item) for item in arg])
            if kind in SYMBOLIC:
                symbolic = True
                return kind, identity(arg)
            return kind, arg

        key = (op, freeze(args), tuple(kwargs), freeze([*kwargs.values()]), torch.get_default_dtype())
        if not lookup(op).builtin:
            return self._compute(op, args, kwargs, symbolic)
        table = self._symbolic_results if symbolic else _STATIC_RESULTS
        if (known := table.get(key, _MISSING)) is not _MISSING:
            return known
        before = self._progress()
        result = self._compute(op, args, kwargs, symbolic)
        if self._progress() == before and (symbolic or not any(map(_is_symbolic, leaves(result)))):
            if len(table) > _STATIC_LIMIT:
                table.clear()
            table[key] = result
        return result

    def _progress(self) -> tuple[int, int]:
        env = self._mode.shape_env
        return self.facts, len(env.var_to_range) if env else 0

    def _compute(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool) -> Any:
        flat = leaves((args, kwargs))
        tensors = [a for a in flat if type(a) is Spec]
        if op is aten.as_strided.default:
            offset = args[3] if len(args) > 3 and args[3] is not None else args[0].offset
            return args[0].viewed(args[1], args[2], offset)
        entry = lookup(op)
        if entry.inference == "like_first" and not args[0].is_expanded:
            return args[0]
        if entry.layout and (symbolic or not entry.builtin):
            if (result := entry.layout(self._mode.shape_env, *args, **kwargs)) is not None:
                return result
        if entry.inference == "impossible":
            raise Unsupported("unsupported-operator", f"the result of {op} depends on data")
        masked = op is aten.index.Tensor and any(i and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        if not entry.builtin or masked or (entry.data_dependent and op is not aten.index.Tensor):
            if entry.builtin:
                self._need_symbols()
            result = self._by_pytorch(op, args, kwargs)
            return _as_unique_kernel(op, args, kwargs, result) if entry.inference == "unique" else result
        devices = {t.device for t in tensors} | {a for a in flat if isinstance(a, torch.device)}
        if any(device.type != "cpu" for device in devices):
            return self._by_pytorch(op, args, kwargs)
        refusal = None
        if not op.is_view and not any(t.conj or t.neg for t in tensors):
            shrinks = miniature.has_miniature(op)
            if shrinks:
                try:
                    return miniature.run_in_miniature(op, args, kwargs)
                except miniature.NoAnswer:
                    pass
                except Exception as error:
                    faults.reraise_unless_refusal(error)
                    refusal = None if symbolic else error
            if not symbolic and (shrinks or _takes_blanks(op, tensors)):
                try:
                    return miniature.run_on_blanks(op, args, kwargs)
                except miniature.NoAnswer:
                    pass
                except Exception as error:
                    faults.reraise_unless_refusal(error)
                    if shrinks or _accepts_any_values(op, tensors):
                        raise
                    return self._second_opinion(op, args, kwargs, error)
        by_meta = not symbolic and tensors and (op.is_view or not (fakes.has_fake_rule(op) or "device" in kwargs))
        result = self._by_meta_kernel(op, args, kwargs) if by_meta else self._by_pytorch(op, args, kwargs)
        if refusal is not None:
            raise refusal
        if symbolic and not op.is_view and _takes_blanks(op, tensors):
            return _corrected(op, args, kwargs, result)
        return result

    def _second_opinion(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], error: Exception) -> Any:
        """The kernel may have refused the blank values alone: it stands only if the fake rule refuses too."""
        try:
            return self._by_pytorch(op, args, kwargs)
        except Exception as second:
            faults.reraise_unless_refusal(second)
            raise error from None

    def _by_meta_kernel(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        cpu = torch.device("cpu")
        try:
            result = self._mode.by_meta_kernel(op, mapped(self.fake, args), mapped(self.fake, kwargs))
        except NotImplementedError:
            return self._by_pytorch(op, args, kwargs)
        return mapped(lambda t: _spec_of(op, t, cpu), result)

    def _by_pytorch(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._mode.by_pytorch(op, mapped(self.fake, args), mapped(self.fake, kwargs))
        except fakes.DataDependent:
            if self._mode.shape_env is None:
                self._need_symbols()
                return self._by_pytorch(op, args, kwargs)
            raise Unsupported("unsupported-operator", f"the result of {op} depends on data") from None
        except (*fakes.NoFakeKernel, NotImplementedError):
            env = self._mode.shape_env
            varies = env is not None and env.backed_var_to_val and any(map(_is_symbolic, leaves(args)))
            kind = "needs-static-sizes" if varies else "unsupported-operator"
            raise Unsupported(kind, f"{op} has no rule for the sizes of its results") from None
        except RuntimeError as error:
            if "no fake impl" not in str(error):
                raise
            reason = f"{op} has no fake implementation: give it one with torch.library.register_fake"
            raise Unsupported("unsupported-operator", reason) from None
        finally:
            if self._mode.shape_env is not None:
                self._mode.shape_env.pending_fresh_unbacked_symbols.clear()
        return mapped(lambda t: _spec_of(op, t, None), result)


def _at_present_sizes(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the real kernel gives at the sizes of this trace, or None if it cannot say."""

    def fixed(arg: Any) -> Any:
        if type(arg) is Spec:
            return arg.viewed([*map(hint, arg.sizes)], [*map(hint, arg.strides)], 0)
        return hint(arg) if type(arg) is torch.SymInt else arg

    flat = leaves((args, kwargs))
    if any(
        isinstance(a, (torch.SymFloat, torch.SymBool)) or (type(a) is Spec and a.device.type != "cpu") for a in flat
    ):
        return None
    try:
        return miniature.run_on_blanks(op, mapped(fixed, args), mapped(fixed, kwargs))
    except miniature.NoAnswer:
        return None
    except Exception as error:
        faults.reraise_unless_refusal(error)
        return None


def _corrected(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Fake rules get some layouts and auxiliary results wrong, where the kernel is the judge."""
    real = _at_present_sizes(op, args, kwargs)
    if real is None or len(leaves(real)) != len(leaves(result)):
        return result
    facts = iter(leaves(real))

    def correct(ours: Any) -> Any:
        fact = next(facts)
        if type(ours) is not Spec or type(fact) is not Spec:
            return None if fact is None else ours
        if tuple(map(hint, ours.sizes)) != fact.sizes:
            if fact.sizes != (0,):
                mapped(lambda a: a.specialised() if type(a) is Spec else int(a) if type(a) is torch.SymInt else a, args)
            return fact
        if ours.dtype != fact.dtype or (tuple(map(hint, ours.strides)) != fact.strides and fact.is_dense()):
            return fact.viewed(ours.sizes, ours.strides, 0).dense(fact.order)
        return ours

    return mapped(correct, result)


def _as_unique_kernel(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """The kernels put `dim` outermost in memory, and leave empty some results that were not asked for."""
    values, *others = result
    if (dim := lookup(op).argument(args, kwargs, "dim")) is not None:
        values = values.dense(sorted(range(len(values.sizes)), key=lambda d: d != dim % len(values.sizes)))
    if not args[0].is_empty and (real := _at_present_sizes(op, args, kwargs)):
        others = [fact if fact.sizes == (0,) else ours for ours, fact in zip(others, real[1:])]
    return values, *others


def _is_symbolic(result: object) -> bool:
    return result.symbolic if type(result) is Spec else isinstance(result, SYMBOLIC)


def _takes_blanks(op: Operator, tensors: list[Spec]) -> bool:
    entry = lookup(op)
    if entry.returns == "nothing" or entry.uninitialised or not entry.pure:
        return False
    floats = all(t.dtype.is_floating_point or t.dtype.is_complex or t.dtype == torch.bool for t in tensors)
    return floats or len(tensors) == 1 or entry.integers is not None


def _accepts_any_values(op: Operator, tensors: list[Spec]) -> bool:
    """Whether a kernel that refuses blanks would refuse other values too. A mask's values decide a size."""
    masks = any(t.dtype in (torch.bool, torch.uint8) for t in tensors[1:])
    return not masks and lookup(op).integers == "indices"


def _spec_of(op: Operator, result: Any, device: torch.device | None) -> Any:
    if not isinstance(result, torch.Tensor):
        return result
    if result.layout != torch.strided or result.is_quantized or result.is_nested:
        raise Unsupported("unsupported-tensor", f"{op} makes a sparse, nested or quantised tensor")
    return Spec.of(result, device)
