"""Reads and writes at indices that are data. Every index is checked, and a bad one is replaced by 0."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.ir import BOUNDS_ERROR, INDEX_ERROR, NARROW_FLOATS
from firesteel.core.layout import Spec
from firesteel.core.loop_body.indexing import Index
from firesteel.core.loop_body.program import CannotLower, Value
from firesteel.core.loop_body.tensors import Body, View, replace_at
from firesteel.core.registry import Conditions, Infer, decomposition, define, lowering, precondition
from firesteel.core.size import Size, identity, is_nonnegative
from firesteel.operators.pointwise import fetch
from firesteel.operators.site import Position, Site, wrap

aten = torch.ops.aten

define("index index_select gather take scatter scatter_add scatter_reduce", fails_on="index", integers="indices")
define("index_put index_add index_copy index_fill index_reduce", fails_on="index", integers="indices")
define("put embedding", fails_on="index")
define("_unsafe_index _unsafe_masked_index _index_put_impl _unsafe_index_put", integers="indices")
define("_unsafe_masked_index_put_accumulate masked_scatter masked_scatter_backward", integers="indices")
define("_embedding_bag _embedding_bag_forward_only", integers="offsets")
define("embedding gather index_select", inference="miniature")
define("embedding_dense_backward", inference="miniature", integers="indices")
define("index_copy.default index_put.default scatter.src", patchable=True)

_MEAN, _MAXIMUM = 1, 2  # modes of an embedding bag

Locator = Callable[[Body, Position], Position]


def checked(value: Value, size: Size, code: int, from_end: bool = False) -> Index:
    if value.dtype not in ("int32", "int64") or not is_nonnegative(size - 1):
        raise CannotLower
    value = value.to("int64")
    if from_end:
        value = (value < 0).where(value + size, value)
    ok = (value >= 0) & (value < size)
    value.program.check(ok, code)
    return ok.where(value, 0).as_index(size)


def _along(x: View, dim: int, index: View, code: int) -> tuple[Locator, int]:
    """For gather and scatter, whose index has every dimension, and index_select, whose index has only `dim`."""
    if not x.sizes or 0 in index.sizes:
        raise CannotLower
    dim = wrap(dim, len(x.sizes))

    def locate(body: Body, at: Position) -> Position:
        if len(at) != len(x.sizes):
            raise CannotLower
        own = at if len(index.sizes) == len(at) else at[dim : dim + 1]
        return replace_at(at, dim, checked(body.read(index, own), x.sizes[dim], code))

    return locate, dim


def _advanced(x: View, indices: Sequence[View | None]) -> tuple[Locator, list[Size], range]:
    """For `x[indices]`: the map from its positions to those of `x`, its sizes, and the dimensions the indices span."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or 0 in x.sizes or any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise CannotLower
    rank = max(len(index.sizes) for index in given.values())
    spanned: list[Size] = [1] * rank
    for index in given.values():
        for back, size in enumerate(reversed(index.sizes), start=1):
            spanned[-back] = spanned[-back] if size == 1 else size
    for index in given.values():
        _require_fit(index, spanned)
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    others = [size for dim, size in enumerate(x.sizes) if dim not in given]

    def locate(body: Body, at: Position) -> Position:
        own, rest = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        return [
            checked(body.read(given[dim], own), size, INDEX_ERROR, from_end=True) if dim in given else next(rest)
            for dim, size in enumerate(x.sizes)
        ]

    return locate, [*others[:first], *spanned, *others[first:]], range(first, first + rank)


def _gather(site: Site, x: View, locate: Locator) -> View:
    if 0 in site.sizes:
        raise CannotLower
    return site.compute(lambda body, at: body.read(x, locate(body, at)))


@lowering("gather.default")
def _gather_elements(site: Site, x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    return _gather(site, x, _along(x, dim, index, BOUNDS_ERROR)[0])


@lowering("index_select.default")
def _index_select(site: Site, x: View, dim: int, index: View) -> View:
    return _gather(site, x, _along(x, dim, index, INDEX_ERROR)[0])


@lowering("embedding")
def _embedding(site: Site, table: View, index: View, *options: Any) -> View:
    return _gather(
        site, table, lambda body, at: [checked(body.read(index, at[:-1]), table.sizes[0], INDEX_ERROR), at[-1]]
    )


@lowering("index.Tensor _unsafe_index.Tensor")
def _index(site: Site, x: View, indices: Sequence[View | None]) -> View:
    return _gather(site, x, _advanced(x, indices)[0])


def scatter(
    site: Site,
    start: View | int,
    sizes: Sequence[Size],
    locate: Locator,
    colliding: Sequence[int],
    source: Any,
    accumulate: bool,
) -> View:
    """A copy of `start`, then a write of `source` for each position of `sizes`."""
    if 0 in site.sizes or (accumulate and site.dtype in (*NARROW_FLOATS, "bool")):
        raise CannotLower
    result = site.output()
    site.write(result, lambda body, at: fetch(body, at, start, site.dtype))

    def write(body: Body, at: Position) -> None:
        value = fetch(body, at, source, site.dtype)
        body.write(result, locate(body, at), value, "accumulate" if accumulate else "store")

    site.loop(sizes, result.buffer, write, ordered=colliding)
    return result


@lowering("index_put.default _unsafe_index_put")
def _index_put(site: Site, x: View, indices: Sequence[View | None], values: View, accumulate: bool = False) -> View:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == "bool" and not accumulate and all(size == 1 for size in values.sizes):
        rank = len(mask.sizes)
        only = View(values.buffer, (), (), values.offset)
        return site.compute(
            lambda body, at: body.read(mask, at[:rank]).where(fetch(body, at, only, x.dtype), body.read(x, at))
        )
    locate, sizes, colliding = _advanced(x, indices)
    extra = max(len(values.sizes) - len(sizes), 0)
    values = View(values.buffer, values.sizes[extra:], values.strides[extra:], values.offset)
    _require_fit(values, sizes)
    return scatter(site, x, sizes, locate, colliding, values, accumulate)


def _require_fit(source: View, sizes: Sequence[Size]) -> None:
    """Tracing does not check every shape that eager does, and a loop must never leave its tensors."""
    if any(own not in (1, size) for own, size in zip(reversed(source.sizes), reversed(sizes))):
        raise CannotLower


@lowering("scatter.src scatter.value scatter_add.default")
def _scatter_elements(site: Site, x: View, dim: int, index: View, source: Any) -> View:
    locate, dim = _along(x, dim, index, BOUNDS_ERROR)
    return scatter(site, x, index.sizes, locate, [dim], source, site.operator == "aten.scatter_add.default")


@lowering("index_add.default index_copy.default")
def _scatter_slices(site: Site, x: View, dim: int, index: View, source: View, alpha: Any = 1) -> View:
    locate, dim = _along(x, dim, index, INDEX_ERROR)
    if alpha != 1 or source.sizes != replace_at(x.sizes, dim, index.sizes[0] if index.sizes else 1):
        raise CannotLower
    return scatter(site, x, source.sizes, locate, [dim], source, site.operator == "aten.index_add.default")


@decomposition("embedding_dense_backward.default", dtypes="indexed")
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool) -> Any:
    if scale_by_frequency:
        return NotImplemented
    if padding >= 0:
        grad = torch.where((indices == padding).unsqueeze(-1), 0, grad)
    return aten.index_put(grad.new_zeros(rows, grad.shape[-1]), [indices], grad, True)


@decomposition("_embedding_bag_backward.default", dtypes="indexed")
def _embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    padding: int = -1,
) -> Any:
    """PyTorch's kernel sorts the indices first. Its forward may leave `offset2bag` empty, so that is found again."""
    count, bags = indices.shape[0], grad.shape[0]
    if sparse or scale_by_frequency or mode == _MAXIMUM or not grad.is_cpu or 0 in map(identity, (count, bags)):
        return NotImplemented
    starts = offsets[:bags].long()
    bag = aten.index_put(starts.new_zeros(count + 1), [starts], torch.ones_like(starts), True).cumsum(0)[:count] - 1
    if mode == _MEAN:
        grad = grad / bag_size[:bags, None].clamp(min=1)
    each = grad[bag] if sample_weights is None else grad[bag] * sample_weights[:, None]
    return _embedding_backward(each, indices, rows, padding, False)


@precondition(aten.gather.default, aten.scatter_add.default, aten.scatter_add_.default)
@precondition(aten.scatter.src, aten.scatter_.src, aten.scatter.value, aten.scatter_.value)
def _index_fits(infer: Infer, x: Spec, dim: int, index: Spec, source: Any = None) -> Conditions:
    for limits, free in ((x, dim % max(len(x.sizes), 1)), (source, None)):
        if type(limits) is Spec and not index.is_empty:
            pairs = enumerate(zip(index.sizes, limits.sizes))
            yield from (own <= limit for at, (own, limit) in pairs if at != free and identity(own) != identity(limit))


@precondition(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _values_fit(infer: Infer, x: Spec, indices: Any, values: Spec, *options: Any) -> Conditions:
    symbolic = any(spec and spec.symbolic for spec in (x, values, *indices))
    if symbolic and not any(index and index.dtype in (torch.bool, torch.uint8) for index in indices):
        sizes = infer(aten.index.Tensor, (x, indices), {}).sizes
        pairs = zip(reversed(values.sizes), reversed(sizes))
        yield from (own == size for own, size in pairs if identity(own) not in (1, identity(size)))


@precondition(
    *[f"{name}{suffix}.default" for name in ("index_add", "index_copy", "index_reduce") for suffix in ("", "_")]
)
def _one_dtype(infer: Infer, x: Spec, dim: int, index: Spec, source: Spec, *options: Any) -> Conditions:
    """Eager's kernels check this, and PyTorch's rules for their results do not."""
    if source.dtype != x.dtype:
        raise RuntimeError(f"self ({x.dtype}) and source ({source.dtype}) must have the same scalar type")
    return iter(())
