"""What an operator's kernel requires of its operands' sizes, where inferring its result does not.

Generated loops trust these. Each becomes a guard, or for a size that depends on data a guess: if it turns out wrong the
call runs uncompiled, and gives eager's result or eager's error.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.core.layout import Spec, dense_strides
from firesteel.core.size import identity
from firesteel.tracing.recording.errors import GUESS
from firesteel.tracing.recording.memory import value_of
from firesteel.tracing.recording.operators import registrar
from firesteel.tracing.recording.specs import mapped

if TYPE_CHECKING:
    from firesteel.tracing.recording.dispatch import OperatorDispatcher

aten = torch.ops.aten

_RULES: dict[Any, Callable[..., Iterator[Any]]] = {}
_requires = registrar(_RULES)


def require(d: "OperatorDispatcher", op: Any, args: Any) -> None:
    if (rule := _RULES.get(op)) is None:
        return
    for condition in rule(d, *mapped(lambda a: value_of(a).spec if isinstance(a, torch.Tensor) else a, args)):
        if type(condition) is not bool and not d.tape.symbols.is_backed(condition):
            d.tape.symbols.check(condition, GUESS)
        elif not condition:
            raise RuntimeError(f"the sizes of the operands of {op} do not fit")


def with_plain_ones(d: "OperatorDispatcher", operand: Any) -> Any:
    """Later stages broadcast only a plain 1. So a size such as `n // 2` is fixed where it is 1, as an input's is."""
    if isinstance(operand, torch.Tensor) and (spec := value_of(operand).spec).symbolic:
        for dim, size in enumerate(spec.sizes):
            if type(identity(size)) is int:
                continue
            if d.tape.symbols.known(size == 1) if size.node.hint is None else size.node.hint == 1 and bool(size == 1):
                spec = spec.viewed((*spec.sizes[:dim], 1, *spec.sizes[dim + 1 :]), spec.strides, spec.offset)
                operand = d.view(aten.slice.Tensor, operand, dim, 0, 1, spec=spec)
    return operand


def with_small_sizes(d: "OperatorDispatcher", operand: Any) -> Any:
    """A view in which each size with a large expression has a symbol of its own, for results to be built from."""
    if isinstance(operand, torch.Tensor) and (spec := value_of(operand).spec).symbolic:
        symbols = d.tape.symbols
        for dim, size in enumerate(spec.sizes):
            if symbols.is_backed(size) and (small := symbols.bounded(size, is_size=True)) is not size:
                sizes = (*spec.sizes[:dim], small, *spec.sizes[dim + 1 :])
                strides = dense_strides(sizes, spec.order) if spec.is_dense() else spec.strides
                spec = spec.viewed(sizes, strides, spec.offset)
                operand = d.view(aten.slice.Tensor, operand, dim, 0, small, spec=spec)
    return operand


def _equal(ours: Sequence[Any], theirs: Sequence[Any]) -> Iterator[Any]:
    yield len(ours) == len(theirs)
    yield from (a == b for a, b in zip(ours, theirs) if identity(a) != identity(b))


@_requires(aten.slice_scatter.default)
def _slice(d: "OperatorDispatcher", whole: Spec, part: Spec, *where: Any) -> Iterator[Any]:
    return _equal(d.tape.inference.result(aten.slice.Tensor, (whole, *where), {}).sizes, part.sizes)


@_requires(aten.select_scatter.default)
def _select(d: "OperatorDispatcher", whole: Spec, part: Spec, *where: Any) -> Iterator[Any]:
    return _equal(d.tape.inference.result(aten.select.int, (whole, *where), {}).sizes, part.sizes)


@_requires(aten.gather.default, aten.scatter_add.default, aten.scatter_add_.default)
@_requires(aten.scatter.src, aten.scatter_.src, aten.scatter.value, aten.scatter_.value)
def _index_fits(d: "OperatorDispatcher", x: Spec, dim: int, index: Spec, source: Any = None) -> Iterator[Any]:
    for limits, free in ((x, dim % max(len(x.sizes), 1)), (source, None)):
        if type(limits) is Spec and not index.is_empty:
            pairs = enumerate(zip(index.sizes, limits.sizes))
            yield from (own <= limit for at, (own, limit) in pairs if at != free and identity(own) != identity(limit))


@_requires(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _values_fit(d: "OperatorDispatcher", x: Spec, indices: Any, values: Spec, *options: Any) -> Iterator[Any]:
    if d.tape.symbolic and not any(index and index.dtype in (torch.bool, torch.uint8) for index in indices):
        sizes = d.tape.inference.result(aten.index.Tensor, (x, indices), {}).sizes
        pairs = zip(reversed(values.sizes), reversed(sizes))
        yield from (own == size for own, size in pairs if identity(own) not in (1, identity(size)))


@_requires(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _stays(d: "OperatorDispatcher", x: Spec, dims: Any = None) -> Iterator[Any]:
    """PyTorch keeps a dimension whose size depends on data."""
    chosen = range(len(x.sizes)) if dims is None else [dims] if isinstance(dims, int) else dims
    sizes = [x.sizes[dim] for dim in chosen if -len(x.sizes) <= dim < len(x.sizes)]
    return (size != 1 for size in sizes if type(identity(size)) is not int)
