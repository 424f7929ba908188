"""Jagged nested tensors. The graph holds all rows of a batch in one dense tensor, and its offsets beside it.

That tensor has the shape `[1, rows, ...]`, so that the dimensions after the ragged one keep their numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import ragged, values
from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.capture.undecided import Undecided
from firesteel.capture.values import Jagged
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import nested
from firesteel.tracing.recording.errors import GUESS

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_OPERATORS = "add sub mul truediv div pow radd rsub rmul rtruediv rdiv rpow neg abs invert and or eq ne lt le gt ge"
_ELEMENTWISE = frozenset(
    [f"__{name}__" for name in _OPERATORS.split()]
    + "clone contiguous detach dropout to float double half bfloat16 long where masked_fill".split()
    + "gelu silu relu leaky_relu elu softplus".split()
    + "ones_like zeros_like full_like".split()
)
_WITH_WEIGHTS = frozenset({"linear", "embedding", "layer_norm", "rms_norm", "matmul", "__matmul__"})
# For each function that works along dimensions: the position of `dim`.
_ALONG = {
    **dict.fromkeys("softmax log_softmax sum mean amax amin flatten unflatten unsqueeze cat".split(), 1),
    **dict.fromkeys(("chunk", "split"), 2),
}
_SAME_AS_ROWS = frozenset("dtype device dim ndim requires_grad is_floating_point is_complex is_cpu is_cuda".split())


def _refusal(name: str) -> Break:
    return Break("unsupported-tensor", f"this use of `{name}` on a jagged tensor cannot be captured")


def _is_jagged(tracer: Tracer, value: object) -> bool:
    return nested.is_jagged_class(tracer.type_of(value))


def _parts(tracer: Tracer, value: Any) -> Jagged:
    """A jagged tensor from outside enters the graph as its values, which autograd leads back to it."""
    if type(value) is Jagged:
        return value
    if not tracer.heap.is_old(value) or not tracer.observe(nested.is_packed, value):
        raise Break("unsupported-tensor", "a jagged tensor has gaps, or is not ragged in dimension 1")

    def read() -> Jagged:
        rows, offsets = (tracer.observe(part, value) for part in (nested.values_of, nested.offsets_of))
        with torch.enable_grad():
            return Jagged(tracer.tensors.call(torch.unsqueeze, (rows, 0), {}), offsets, value)

    parts: Jagged = tracer.heap.read_field(value, "rows", read)
    return parts


def _operands(tracer: Tracer, args: Args) -> Iterator[Any]:
    for arg in args:
        yield from tracer.heap.contents(arg) if type(arg) in (list, tuple) else [arg]


@python(nested.MODULE, "NestedTensor.__torch_function__")
def _function(tracer: Tracer, _: Any, given: Args, named: Kwargs) -> Any:
    function, args = given[1], tuple(tracer.heap.contents(given[3]))
    kwargs = dict(tracer.heap.contents(given[4] if len(given) > 4 and given[4] else tracer.heap.make({})))
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    operands = [*_operands(tracer, (*args, *kwargs.values()))]
    first, *others = [_parts(tracer, operand) for operand in operands if _is_jagged(tracer, operand)]
    if any(other.offsets is not first.offsets for other in others) or kwargs.keys() & {"out"} or kwargs.get("inplace"):
        raise _refusal(name)

    def dense(value: Any) -> Any:
        if type(value) in (list, tuple) and any(_is_jagged(tracer, item) for item in tracer.heap.contents(value)):
            return tuple(map(dense, tracer.heap.contents(value)))
        return _parts(tracer, value).rows if _is_jagged(tracer, value) else value

    rank = first.rows.dim()
    if name in ("transpose", "scaled_dot_product_attention") or any(each.heads_first for each in (first, *others)):
        return _around_attention(tracer, name, args, kwargs, [first, *others])
    if name == "shape" or (name == "size" and len(args) == 1 and not kwargs):
        return _shape(tracer, first)
    if name == "to_padded_tensor" and kwargs.keys() <= {"padding", "output_size"} and len(args) + len(kwargs) > 1:
        return _padded(tracer, first, *args[1:], **kwargs)
    if name == "unbind" and tracer.plain((*args[1:], *kwargs.values())) in ((), (0,)):
        return _across(tracer, first, ragged.sequences)
    if name == "requires_grad_" and tracer.plain((*args[1:], *kwargs.values())) == (False,):
        if not first.rows.requires_grad:
            return args[0]
    if name in ("is_nested", "layout"):
        return True if name == "is_nested" else torch.jagged
    if name in ("_nested_get_values", "values"):
        return tracer.tensors.call(torch.squeeze, (first.rows, 0), {})
    if name == "size" and len(args) == 2 and type(args[1]) is int and -rank <= args[1] < rank and args[1] % rank != 1:
        return _shape(tracer, first)[args[1]]
    if name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return tracer.run_whole(name, function, (first.rows,), {})
    if name in ("view", "reshape") and not kwargs and not others:
        return _reshaped(tracer, function, first, [*_operands(tracer, args[1:])])
    if name in _ALONG:
        dim = args[_ALONG[name]] if len(args) > _ALONG[name] else kwargs.get("dim", kwargs.get("start_dim"))
        dims: list[Any] = [*tracer.heap.contents(dim)] if type(dim) in (list, tuple) else [dim]
        dims = [each % (rank + (name == "unsqueeze")) if type(each) is int else 0 for each in dims]
        is_ragged = dims == [1] and len(args) <= 2 and first.rows.dtype in (torch.float32, torch.float64)
        if is_ragged and name in ("sum", "mean") and kwargs.keys() <= {"dim", "keepdim"}:
            return _across(tracer, first, ragged.sums, name == "mean", kwargs.get("keepdim", False))
        if is_ragged and name in ("amax", "amin") and kwargs.keys() <= {"dim", "keepdim"}:
            return _across(tracer, first, ragged.extremes, name, kwargs.get("keepdim", False))
        if is_ragged and name == "softmax" and kwargs.get("dtype") is None:
            return _wrapped(tracer, _across(tracer, first, ragged.softmax), first, None)
        if min(dims, default=0) < 2 or (name == "cat" and len(others) + 1 != len(tracer.heap.contents(args[0]))):
            raise _refusal(name)
    elif name in _WITH_WEIGHTS:
        _require_row_by_row(tracer, name, args, rank, others)
    elif name in _ELEMENTWISE or _is_pointwise(name):
        if len(args) == 2 and not others:
            args = tuple(_by_row(tracer, first, arg) for arg in args)
            operands = [each for each in operands if any(each is arg for arg in (*args, *kwargs.values()))]
        shapes = [tracer.tensors.fake(x).shape for x in operands if values.is_tensor(x) and not _is_jagged(tracer, x)]
        spans_rows = any(
            len(shape) > rank or math.prod(shape[: max(len(shape) + 2 - rank, 0)]) != 1 for shape in shapes
        )
        if spans_rows or any(other.rows.dim() != rank for other in others):
            raise _refusal(name)
    elif name not in _SAME_AS_ROWS:
        raise _refusal(name)
    lowered = tuple(map(dense, args)), {key: dense(value) for key, value in kwargs.items()}
    return _wrapped(tracer, tracer.run_whole(name, function, *lowered), first, args[0] if args else None)


def _reshaped(tracer: Tracer, function: Any, batch: Jagged, sizes: list[Any]) -> Any:
    """Only the dimensions after the ragged one may change."""
    count, known = _shape(tracer, batch)[0], [*map(tracer.tensors.fake, sizes)]
    is_plain = len(sizes) > 2 and all(type(size) in (int, torch.SymInt) for size in known)
    if not is_plain or known[0] != count or known[1] != -1 or any(size < 0 for size in known[2:]):
        raise _refusal(function.__name__)
    if math.prod(known[2:]) != math.prod(batch.rows.shape[2:]):
        raise _refusal(function.__name__)
    rows = tracer.run_whole(function.__name__, function, (batch.rows, (*batch.rows.shape[:2], *sizes[2:])), {})
    return _wrapped(tracer, rows, batch, None)


def _by_row(tracer: Tracer, batch: Jagged, operand: Any) -> Any:
    """A dense operand of the shape `[sequences, 1, ...]` is repeated for each row of its sequence."""
    if not values.is_tensor(operand) or _is_jagged(tracer, operand):
        return operand
    shape = tracer.tensors.fake(operand).shape
    if len(shape) != batch.rows.dim() or shape[1] != 1 or shape[0] == 1 or shape[0] != _shape(tracer, batch)[0]:
        return operand
    return _across(tracer, batch, ragged.spread, operand)


def _is_pointwise(name: str) -> bool:
    packet = None if name.endswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name not in ("max", "min", "equal") and any(torch.Tag.pointwise in each.tags for each in overloads)


def _require_row_by_row(tracer: Tracer, name: str, args: Args, rank: int, others: list[Jagged]) -> None:
    if others or len(args) < 2 or not _is_jagged(tracer, args[0]):
        raise _refusal(name)
    if name.endswith("norm"):
        fits = type(args[1]) is not int and len(tracer.heap.contents(args[1])) <= rank - 2
    else:
        is_matrix = values.is_tensor(args[1]) and tracer.tensors.fake(args[1]).dim() == 2
        fits = is_matrix and (rank > 2 or name == "embedding")
    if not fits:
        raise _refusal(name)


def _wrapped(tracer: Tracer, result: Any, like: Jagged, first_argument: object) -> Any:
    if type(result) is tuple:
        return tuple(_wrapped(tracer, part, like, None) for part in result)
    if not values.is_tensor(result):
        return result
    if result is like.rows and _is_jagged(tracer, first_argument):
        return first_argument
    if result.device != like.rows.device:
        raise _refusal("to")
    return tracer.heap.make(Jagged(result, like.offsets, like.extremes))


def _across(tracer: Tracer, batch: Jagged, function: Any, *args: object) -> Any:
    """One of the functions in `ragged`."""
    tracer.recorder.check(tracer.run(ragged.covers, (batch.rows, batch.offsets)), GUESS)
    return tracer.run_whole("a function of a jagged tensor", function, (batch.rows, batch.offsets, *args), {})


def _shape(tracer: Tracer, batch: Jagged) -> tuple[object, ...]:
    count = tracer.run(lambda offsets: offsets.size(0) - 1, (batch.offsets,))
    return (
        count,
        tracer.heap.make(Undecided("the ragged size of a jagged tensor", tracer.step())),
        *batch.rows.shape[2:],
    )


def _padded(tracer: Tracer, batch: Jagged, padding: object, output_size: Any = None) -> Any:
    if output_size is None:
        is_given = type(batch.extremes) is tuple
        length = batch.extremes[1] if is_given else tracer.observe(nested.longest, batch.extremes)
        length = batch.rows.shape[1] if length is None else length
    else:
        length = tracer.heap.contents(output_size)[1]  # PyTorch ignores the other sizes.
    return _across(tracer, batch, ragged.padded, length, padding)


@native("torch._C._nested.nested_to_padded_tensor")
def _to_padded(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not args or not _is_jagged(tracer, args[0]):
        raise _refusal("to_padded_tensor")
    return Call(torch.Tensor.to_padded_tensor, args, kwargs)


def _around_attention(tracer: Tracer, name: str, args: Args, kwargs: Kwargs, batches: list[Jagged]) -> Jagged:
    """Attention takes its operands with the heads before the ragged dimension. Nothing else does here."""
    first = batches[0]
    if name == "transpose" and first.rows.dim() == 4 and sorted(tracer.plain(args[1:])) in ([1, 2], [-3, -2]):
        rows = tracer.tensors.call(torch.Tensor.view_as, (first.rows, first.rows), {})
        return tracer.heap.make(Jagged(rows, first.offsets, first.extremes, not first.heads_first))
    options = {key: tracer.plain(value) for key, value in kwargs.items() if key != "scale"}
    is_plain = not any(map(tracer.plain, args[3:])) and not any(options.values())
    if name != "scaled_dot_product_attention" or not is_plain or [each.heads_first for each in batches] != [True] * 3:
        raise _refusal(name)
    rows = _across(tracer, first, ragged.attention, batches[1].rows, batches[2].rows, kwargs.get("scale"))
    return tracer.heap.make(Jagged(rows, first.offsets, first.extremes, heads_first=True))


@python(nested.MODULE, "NestedTensor.offsets NestedTensor.lengths")
def _offsets(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not Jagged:
        return MISSING
    return args[0].offsets if function.__name__ == "offsets" else None


@python("torch.nested", "nested_tensor_from_jagged")
@python(nested.MODULE, "nested_view_from_values_offsets")
def _from_values(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(function.__code__.co_varnames, args)) | kwargs
    offsets: Any
    rows, offsets, dim = given["values"], given.get("offsets"), given.get("jagged_dim", given.get("ragged_idx"))
    is_plain = values.is_tensor(rows) and values.is_tensor(offsets) and not tracer.tensors.overriding((rows, offsets))
    if not is_plain or given.get("lengths") is not None or tracer.concrete(dim) not in (None, 1):
        raise _refusal(function.__name__)
    packed, bounds = tracer.tensors.fake(rows), tracer.tensors.fake(offsets)
    if not packed.dim() or bounds.dim() != 1 or bounds.device != packed.device:
        raise Break("operator-error", "the offsets do not fit the values of a jagged tensor")
    extremes = given.get("min_seqlen"), given.get("max_seqlen")
    return tracer.heap.make(Jagged(tracer.tensors.call(torch.unsqueeze, (rows, 0), {}), offsets, extremes))
