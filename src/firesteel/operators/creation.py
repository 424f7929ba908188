"""Copies, casts, constants and ranges."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.layout import is_dense
from firesteel.core.loop_body.program import CannotLower, Value, is_float
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import decomposition, define, lowering
from firesteel.core.size import hint
from firesteel.operators.pointwise import fetch
from firesteel.operators.site import Position, Site

aten = torch.ops.aten

_SHORTEST_ROW = 16

define("full full_like new_full", fills_with="fill_value", cheap=True, inference="miniature")
define("scalar_tensor", fills_with="s", cheap=True, inference="miniature")
define("zeros zeros_like new_zeros", fills_with=0, cheap=True, inference="miniature")
define("ones ones_like new_ones", fills_with=1, cheap=True, inference="miniature")
define("fill zero empty empty_like", cheap=True, inference="miniature")
define("empty_strided", cheap=True)
define("_to_copy clone new_empty", inference="miniature")
define("empty empty_like empty_permuted empty_quantized empty_strided new_empty new_empty_strided", uninitialised=True)
define("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty", reads_layout_only=True)
define("new_empty_strided", reads_layout_only=True)
define("resize resize_as", uninitialised=True, reads_storage=True)
define("from_file", pure=False)
define("eye", from_table=True, dtypes="exact")
define("prims::convert_element_type.default", decomposition=lambda x, dtype: aten._to_copy(x, dtype=dtype))


@lowering("_to_copy lift_fresh_copy", pointwise=True)
def _copy_of(site: Site, source: View, **options: Any) -> View:
    if options.get("pin_memory"):
        raise CannotLower
    return site.copy(source)


@lowering("clone", pointwise=True)
def _clone(site: Site, source: View, **options: Any) -> View:
    """Nothing writes to a temporary, so it will do for its copy if that only reorders whole rows, unseen."""
    whole_rows = source.strides[-1:] == site.results[0].strides[-1:] == (1,) and hint(source.sizes[-1]) >= _SHORTEST_ROW
    if whole_rows and is_dense(source.sizes, source.strides) and not site.pinned and not source.buffer.external:
        return source
    return site.copy(source)


@lowering("copy.default", pointwise=True, inference="like_first")
def _copy(site: Site, destination: View, source: View, non_blocking: bool = False) -> View:
    return site.copy(source)


@lowering("scalar_tensor")
def _constant(site: Site, value: Any, **options: Any) -> View:
    if options.get("pin_memory"):
        raise CannotLower
    return site.compute(lambda body, at: fetch(body, at, value, site.dtype))


@lowering("full.default full_like fill new_full")
def _full(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, args[-1], **options)


@lowering("zeros.default zeros_like new_zeros zero empty.memory_format empty_like empty_strided")
@lowering("new_empty new_empty_strided")
def _zeros(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, 0, **options)


@lowering("ones.default ones_like new_ones")
def _ones(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, 1, **options)


@lowering("arange", cheap=True)
def _arange(site: Site, *limits: Any, **options: Any) -> View:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    exact = "float64" if is_float(site.dtype) else "int64"
    if options.get("pin_memory") or (exact == "int64" and any(isinstance(limit, float) for limit in limits)):
        raise CannotLower
    if isinstance(start, int) and isinstance(step, int):
        return site.compute(lambda body, at: body.index(at[0] * step + start))
    return site.compute(
        lambda body, at: body.scalar(start, exact) + body.scalar(step, exact) * body.index(at[0]).to(exact)
    )


@lowering("tril triu", cheap=True, inference="miniature")
def _triangle(site: Site, x: View, diagonal: Any = 0) -> View:
    def element(body: Body, at: Position) -> Value:
        above = body.index(at[-1] - at[-2])
        return (above <= diagonal if site.operator == "aten.tril.default" else above >= diagonal).where(
            body.read(x, at), 0
        )

    return site.compute(element)


# These decompositions read only the layout of their tensor, so the partition need not save it.


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether eager surely fills a tensor of this dtype with the number, rather than raising."""
    if not isinstance(number, (int, float, complex)) or dtype == torch.bool:
        return True
    if dtype.is_complex or isinstance(number, complex):
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))


@decomposition("new_full.default", dtypes="exact")
def _new_full(x: Tensor, sizes: Sequence[int], number: Any, *, dtype: Any = None, **options: Any) -> Any:
    dtype, device = dtype or x.dtype, options.get("device") or x.device
    return aten.full(sizes, number, dtype=dtype, device=device) if _fits(number, dtype) else NotImplemented


@decomposition("full_like.default fill.Scalar", dtypes="exact")
def full_like(x: Tensor, number: Any, **options: Any) -> Any:
    return _new_full(x, x.shape, number, **options)


_exact = functools.partial(decomposition, dtypes="exact")
_exact("new_zeros.default new_empty.default")(functools.partial(_new_full, number=0))
_exact("new_ones.default")(functools.partial(_new_full, number=1))
_exact("new_empty_strided.default")(lambda x, sizes, strides, **options: _new_full(x, sizes, 0, **options))
_exact("zero.default zeros_like.default empty_like.default")(functools.partial(full_like, number=0))
_exact("ones_like.default")(functools.partial(full_like, number=1))
