"""Views, which are arithmetic on strides and run nothing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.core.ir import ITEM_SIZES
from firesteel.core.layout import Spec, dense_strides, is_dense, reshape_strides, span
from firesteel.core.loop_body.program import CannotLower
from firesteel.core.loop_body.tensors import View, replace_at
from firesteel.core.registry import Conditions, Infer, define, inverse, lowering, precondition
from firesteel.core.size import Size, identity, is_nonnegative, maximum
from firesteel.operators.site import Site, wrap
from firesteel.torch_private.rewriting import Operator

aten = torch.ops.aten

define("_unsafe_view.default unsafe_split.Tensor unsafe_split_with_sizes.default", aliases=True)
define("as_strided as_strided_copy as_strided_scatter _reshape_alias set", reads_storage=True)
define("alias_copy expand_copy permute_copy squeeze_copy t_copy transpose_copy", from_table=True, dtypes="exact")
define("unsqueeze_copy view_copy", from_table=True, dtypes="exact")
for _view in (aten.t.default, aten.unsqueeze.default, aten.as_strided.default, aten.transpose.int):
    define(f"{_view.overloadpacket.__name__}_.default", in_place_of=_view)
for _name in ("default", "dim", "dims"):
    define(f"squeeze_.{_name}", in_place_of=getattr(aten.squeeze, _name))
for _name in ("size.int", "stride.int", "numel", "storage_offset"):
    define(f"sym_{_name}", query=_name.removesuffix(".int"), reads_layout_only=True)


@lowering("alias detach lift_fresh", identity=True)
def _alias(site: Site, x: View) -> View:
    return x


@lowering("view.default _unsafe_view squeeze unsqueeze")
def _reshape(site: Site, x: View, *shape: Any) -> View:
    strides = reshape_strides(x.sizes, x.strides, site.sizes)
    if strides is not None:
        return View(x.buffer, site.sizes, strides, x.offset)
    if site.pinned:
        raise CannotLower
    return View(site.copy(x, site.allocate(x.dtype, x.sizes)).buffer, site.sizes, dense_strides(site.sizes), 0)


@lowering("view.dtype")
def _reinterpret(site: Site, x: View, dtype: Any) -> View:
    if site.pinned or ITEM_SIZES.get(x.dtype) != ITEM_SIZES[site.dtype] or "bool" in (x.dtype, site.dtype):
        raise CannotLower
    return site.compute(lambda body, at: body.read(x, at).bits(site.dtype))


@lowering("permute")
def _permute(site: Site, x: View, dims: Sequence[int]) -> View:
    return x.permute(dims)


@lowering("t transpose.int")
def _transpose(site: Site, x: View, first: int = 0, second: int = -1) -> View:
    dims = list(range(len(x.sizes)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


@lowering("expand")
def _expand(site: Site, x: View, sizes: Any, implicit: bool = False) -> View:
    added = len(site.sizes) - len(x.sizes)
    strides = [0 if own == 1 else stride for own, stride in zip(x.sizes, x.strides)]
    return View(x.buffer, site.sizes, (0,) * added + tuple(strides), x.offset)


def slice_start(start: Size | None, size: Size) -> Size:
    """Where a slice begins. Past the end it is empty, and then the answer does not matter."""
    if start is None:
        return 0
    if is_nonnegative(start):
        return size if isinstance(start, int) and isinstance(size, int) and start > size else start
    if is_nonnegative(-start - 1):
        return maximum(start + size, 0)
    raise CannotLower


def selected(index: Size, size: Size) -> Size:
    place = index + size if is_nonnegative(-index - 1) else index
    if not (is_nonnegative(place) and is_nonnegative(size - 1 - place)):
        raise CannotLower
    return place


@lowering("slice.Tensor")
def _slice(site: Site, x: View, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1) -> View:
    dim = wrap(dim, len(x.sizes))
    return x.narrow(dim, slice_start(start, x.sizes[dim]), site.sizes[dim], step)


@lowering("narrow_copy.default")
def _narrow_copy(site: Site, x: View, dim: int, start: Size, length: Size) -> View:
    """Nothing writes to a temporary, so a view of one will do, unless the copy's memory can be seen."""
    part = _slice(site, x, dim, start)
    return site.copy(part) if site.pinned or x.buffer.external else part


@lowering("select.int")
def _select(site: Site, x: View, dim: int, index: Size) -> View:
    dim = wrap(dim, len(x.sizes))
    offset = x.offset + selected(index, x.sizes[dim]) * x.strides[dim]
    return View(x.buffer, replace_at(x.sizes, dim), replace_at(x.strides, dim), offset)


@lowering("unbind.int")
def _unbind(site: Site, x: View, dim: int = 0) -> list[View]:
    return [_select(site, x, dim, index) for index in range(len(site.results))]


@lowering("split.Tensor split_with_sizes")
def _split(site: Site, x: View, lengths: Any, dim: int = 0) -> list[View]:
    dim = wrap(dim, len(x.sizes))
    lengths = [result.sizes[dim] for result in site.results]
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths)]


@lowering("diagonal.default")
def _diagonal(site: Site, x: View, offset: int = 0, first: int = 0, second: int = 1) -> View:
    first, second = wrap(first, len(x.sizes)), wrap(second, len(x.sizes))
    others = [stride for dim, stride in enumerate(x.strides) if dim not in (first, second)]
    start = offset * x.strides[second] if offset >= 0 else -offset * x.strides[first]
    return View(x.buffer, site.sizes, (*others, x.strides[first] + x.strides[second]), x.offset + start)


@lowering("unfold")
def _unfold(site: Site, x: View, dim: int, size: Size, step: Size) -> View:
    if not x.sizes:
        return View(x.buffer, site.sizes, (1,), x.offset)
    dim = wrap(dim, len(x.sizes))
    return View(x.buffer, site.sizes, (*replace_at(x.strides, dim, x.strides[dim] * step), x.strides[dim]), x.offset)


@lowering("as_strided")
def _as_strided(site: Site, x: View, sizes: Any, strides: Sequence[Size], offset: Size | None = None) -> View:
    """The buffer is pinned to eager's layout. Where an input starts in its storage is not known here."""
    buffer = x.buffer
    start = x.offset if offset is None else offset
    fits = is_nonnegative(span(buffer.sizes, buffer.strides) - start - span(site.sizes, strides))
    if not fits or not (offset is None if buffer.external else is_dense(buffer.sizes, buffer.strides)):
        raise CannotLower
    return View(buffer, site.sizes, tuple(strides), start)


@precondition(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _stays(infer: Infer, x: Spec, dims: Any = None) -> Conditions:
    """PyTorch keeps a dimension whose size depends on data."""
    chosen = range(len(x.sizes)) if dims is None else [dims] if isinstance(dims, int) else dims
    sizes = [x.sizes[dim] for dim in chosen if -len(x.sizes) <= dim < len(x.sizes)]
    return (size != 1 for size in sizes if type(identity(size)) is not int)


# Inverses: each returns the contents of a view's parent after a write through the view.


class ViewWrite(NamedTuple):
    """A write through the view `op(parent, *args)`. Contents are nodes of the trace, and `call` records a new one."""

    call: Callable[..., Any]
    op: Operator
    args: Sequence[Any]
    part: int | None  # which result, of an operator that makes several views
    view: Spec
    parent: Spec
    old: Callable[[], object]  # reads the parent's contents
    new: Any  # the view's contents

    def contiguous(self, *, copy: bool = False) -> object:
        """`new`, in row-major order."""
        if self.new.result.is_contiguous and not copy:
            return self.new
        return self.call(aten.clone.default, self.new, memory_format=torch.contiguous_format)


inverse("view.default")(lambda w: w.call(w.op, w.contiguous(), w.parent.sizes))
inverse("view.dtype")(lambda w: w.call(w.op, w.contiguous(), w.parent.dtype))
inverse("expand.default unsqueeze.default squeeze")(lambda w: w.call(aten.view.default, w.new, w.parent.sizes))
inverse("t.default transpose.int")(lambda w: w.call(w.op, w.new, *w.args))
inverse("_conj.default")(lambda w: w.call(aten._conj_physical.default, w.new))
inverse("_neg_view.default")(lambda w: w.call(aten.neg.default, w.new))
inverse("view_as_real.default")(lambda w: w.call(aten.view_as_complex.default, w.contiguous(copy=True)))
inverse("view_as_complex.default")(lambda w: w.call(aten.view_as_real.default, w.contiguous(copy=True)))
inverse("select.int")(lambda w: w.call(aten.select_scatter.default, w.old(), w.new, *w.args))
inverse("unbind.int")(lambda w: w.call(aten.select_scatter.default, w.old(), w.new, w.args[0], w.part))
inverse("diagonal.default")(lambda w: w.call(aten.diagonal_scatter.default, w.old(), w.new, *w.args))


@inverse("permute.default")
def _permute_back(write: ViewWrite) -> object:
    dims = [dim % len(write.view.sizes) for dim in write.args[0]]
    return write.call(write.op, write.new, [dims.index(dim) for dim in range(len(dims))])


@inverse("slice.Tensor")
def _into_slice(write: ViewWrite) -> object:
    whole = [*map(identity, write.view.sizes)] == [*map(identity, write.parent.sizes)]
    return write.new if whole else write.call(aten.slice_scatter.default, write.old(), write.new, *write.args)


@inverse("split.Tensor split_with_sizes.default")
def _into_piece(write: ViewWrite) -> object:
    sizes, dim = write.args
    start = sum(sizes[: write.part]) if isinstance(sizes, (list, tuple)) else sizes * write.part
    return write.call(aten.slice_scatter.default, write.old(), write.new, dim, start, start + write.view.sizes[dim])
