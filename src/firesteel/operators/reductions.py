"""Reductions. Those that need two looks at a row, such as argmax, are two loops that fusion makes one kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.layout import dense_strides, same_strides, stride_order
from firesteel.core.loop_body.indexing import ZERO, combine
from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import decomposition, define, lowering
from firesteel.core.size import is_nonnegative, product
from firesteel.operators.site import Position, Site, wrap
from firesteel.torch_private.rewriting import table_decomposition

aten = torch.ops.aten

define("sum mean prod amax amin max min argmax argmin any all", inference="miniature")
define("var var_mean std logsumexp linalg_vector_norm", inference="miniature")
define("logsumexp nansum", from_table=True, dtypes="float")
define("aminmax count_nonzero", from_table=True, dtypes="exact")
define("var var_mean std std_mean", dtypes="moments")
define("prims::sum.default", decomposition=lambda x, dims, output_dtype=None: aten.sum(x, dims, dtype=output_dtype))


def _dims(x: View, dim: int | Sequence[int] | None) -> list[int]:
    rank = len(x.sizes)
    if isinstance(dim, int):
        dim = [dim]
    return sorted({wrap(each, rank) for each in dim}) if dim and rank else list(range(rank))


def _require_elements(x: View, dims: Sequence[int]) -> None:
    """An empty maximum is an error, which PyTorch is left to raise."""
    if not all(is_nonnegative(x.sizes[dim] - 1) for dim in dims):
        raise CannotLower


def _room(site: Site, x: View, dims: Sequence[int], dtype: str | None = None, which: int = 0) -> View:
    """For a result, or a value of `dtype` on the way to one. Unless that can be seen, it is laid out as `x` is."""
    if (site.pinned and dtype is None) or 0 in x.strides:
        return site.output(which) if dtype is None else site.allocate(dtype, site.sizes)
    kept = [dim for dim in range(len(x.sizes)) if dim not in dims or len(site.sizes) == len(x.sizes)]
    strides = dense_strides(site.sizes, stride_order([x.strides[dim] for dim in kept]))
    room = site.allocate(dtype or site.results[which].dtype, site.sizes, strides)
    room.buffer.relaid = not same_strides(site.sizes, strides, site.results[which].strides)
    return room


def _reduction(kind: str, site: Site, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    dims = _dims(x, dim)
    if kind in ("max", "min"):
        _require_elements(x, dims)
    return site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at).to(site.dtype), _room(site, x, dims))


lowering("sum.default sum.dim_IntList")(functools.partial(_reduction, "sum"))
lowering("prod.default prod.dim_int")(functools.partial(_reduction, "prod"))
lowering("amax max.default")(functools.partial(_reduction, "max"))
lowering("amin min.default")(functools.partial(_reduction, "min"))


def _quantifier(kind: str, site: Site, x: View, dim: Any = None, keepdim: bool = False) -> View:
    dims = [] if dim in ([], ()) else _dims(x, dim)
    return site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at).to("bool"), _room(site, x, dims))


lowering("any.default any.dim any.dims")(functools.partial(_quantifier, "max"))
lowering("all.default all.dim all.dims")(functools.partial(_quantifier, "min"))


@lowering("mean.default mean.dim")
def mean(site: Site, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    dims, wide = _dims(x, dim), arithmetic_type(site.dtype)
    count = product(x.sizes[each] for each in dims)
    total = _room(site, x, dims, wide)
    site.reduce("sum", x.sizes, dims, lambda body, at: body.read(x, at).to(wide), total)
    return site.compute(lambda body, at: body.read(total, at) / count, _room(site, x, dims))


def _extreme(kind: str, site: Site, x: View, dim: int | None = None, keepdim: bool = False) -> View | tuple[View, View]:
    """The first position of the extreme, or of a NaN, and before it the extreme itself if that is a result."""
    dims = _dims(x, dim)
    _require_elements(x, dims)
    lengths = [x.sizes[each] for each in dims]
    best = _room(site, x, dims, None if len(site.results) == 2 else x.dtype)
    site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at), best)
    slots = [each for each in range(len(x.sizes)) if each not in dims or len(best.sizes) == len(x.sizes)]
    count, wide = product(lengths), arithmetic_type(x.dtype)
    counter = "int32" if isinstance(count, int) and count < 2**31 else "int64"

    def candidate(body: Body, at: Position) -> Value:
        value = body.read(x, at).to(wide)
        goal = body.read(best, [ZERO if each in dims else at[each] for each in slots]).to(wide)
        place = body.index(combine([at[each] for each in dims], dense_strides(lengths))).to(counter)
        return (value.compare("eq", goal) | value.is_nan()).where(place, body.scalar(count - 1, counter))

    places = site.reduce("min", x.sizes, dims, candidate, _room(site, x, dims, which=len(site.results) - 1))
    return (best, places) if len(site.results) == 2 else places


lowering("argmax max.dim")(functools.partial(_extreme, "max"))
lowering("argmin min.dim")(functools.partial(_extreme, "min"))


@decomposition("linalg_vector_norm.default", dtypes="float")
def _vector_norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if isinstance(order, (int, float)) and order == 2 and dtype is None:
        return aten.sum.dim_IntList(x * x, dim, keepdim).sqrt()
    table = table_decomposition(aten.linalg_vector_norm.default)
    return NotImplemented if table is None else table(x, order, dim, keepdim, dtype=dtype)


def _moments(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes: the one-pass formula loses every digit when the mean is large."""
    dims = list(dim or range(x.dim()))
    freedom = math.prod(x.shape[each] for each in dims if x.dim()) - (1 if correction is None else correction)
    if freedom <= 0:
        return NotImplemented  # Eager warns.
    mean = x.mean(dims, keepdim=True)
    deviation = x - mean
    variance = aten.sum.dim_IntList(deviation * deviation, dims, keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(dims)


@decomposition("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Eager's running mean on a CPU turns an infinity into NaN, unless that infinity is the last element."""
    moments = _moments(x, dim, correction=correction, keepdim=keepdim)
    if moments is NotImplemented or x.device.type != "cpu" or not x.dim():
        return moments
    variance, mean = moments
    dims = list(dim or range(x.dim()))
    last = infinite = (x.abs() == math.inf).to(x.dtype)
    for each in dims:
        last = last.narrow(each, x.shape[each] - 1, 1)
    earlier = aten.sum.dim_IntList(infinite, dims, True) > last
    return variance, torch.where(earlier if keepdim else earlier.squeeze(dims), math.nan, mean)


def _from_moments(name: str, moments_of: Callable[..., Any], pick: Callable[[Tensor, Tensor], object]) -> None:
    @decomposition(name)
    def picked(*args: object, **kwargs: object) -> object:
        moments = moments_of(*args, **kwargs)
        return moments if moments is NotImplemented else pick(*moments)


_from_moments("var.correction", _moments, lambda variance, mean: variance)
_from_moments("std.correction", _moments, lambda variance, mean: variance.sqrt())
_from_moments("std_mean.correction", _var_mean, lambda variance, mean: (variance.sqrt(), mean))
