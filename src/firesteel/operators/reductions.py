"""Reductions. Those that need two looks at a row, such as argmax, are two loops that fusion makes one kernel."""

import functools
from collections.abc import Sequence
from typing import Any

from firesteel.core.layout import dense_strides
from firesteel.core.loop_body.indexing import ZERO, combine
from firesteel.core.loop_body.program import Unsupported, Value, arithmetic_type
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.size import is_nonnegative, product
from firesteel.operators.site import Position, Site, lowering, wrap


def _dims(x: View, dim: int | Sequence[int] | None) -> list[int]:
    rank = len(x.sizes)
    if isinstance(dim, int):
        dim = [dim]
    return sorted({wrap(each, rank) for each in dim}) if dim and rank else list(range(rank))


def _require_elements(x: View, dims: Sequence[int]) -> None:
    """An empty maximum is an error, which PyTorch is left to raise."""
    if not all(is_nonnegative(x.sizes[dim] - 1) for dim in dims):
        raise Unsupported


def _reduction(kind: str, site: Site, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    dims = _dims(x, dim)
    if kind in ("max", "min"):
        _require_elements(x, dims)
    return site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at).to(site.dtype), site.output())


lowering("sum.default", "sum.dim_IntList")(functools.partial(_reduction, "sum"))
lowering("prod.default", "prod.dim_int")(functools.partial(_reduction, "prod"))
lowering("amax", "max.default")(functools.partial(_reduction, "max"))
lowering("amin", "min.default")(functools.partial(_reduction, "min"))


def _quantifier(kind: str, site: Site, x: View, dim: Any = None, keepdim: bool = False) -> View:
    dims = [] if dim in ([], ()) else _dims(x, dim)
    return site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at).to("bool"), site.output())


lowering("any.default", "any.dim", "any.dims")(functools.partial(_quantifier, "max"))
lowering("all.default", "all.dim", "all.dims")(functools.partial(_quantifier, "min"))


@lowering("mean.default", "mean.dim")
def mean(site: Site, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> View:
    dims, wide = _dims(x, dim), arithmetic_type(site.dtype)
    count = product(x.sizes[each] for each in dims)
    total = site.allocate(wide, site.sizes)
    site.reduce("sum", x.sizes, dims, lambda body, at: body.read(x, at).to(wide), total)
    return site.compute(lambda body, at: body.read(total, at) / count)


def _extreme(kind: str, site: Site, x: View, dim: int | None = None, keepdim: bool = False) -> View | tuple[View, View]:
    """The first position of the extreme, or of a NaN, and before it the extreme itself if that is a result."""
    dims = _dims(x, dim)
    _require_elements(x, dims)
    lengths = [x.sizes[each] for each in dims]
    best = site.output() if len(site.results) == 2 else site.allocate(x.dtype, site.sizes)
    site.reduce(kind, x.sizes, dims, lambda body, at: body.read(x, at), best)
    slots = [each for each in range(len(x.sizes)) if each not in dims or len(best.sizes) == len(x.sizes)]
    count, wide = product(lengths), arithmetic_type(x.dtype)
    counter = "int32" if isinstance(count, int) and count < 2**31 else "int64"

    def candidate(body: Body, at: Position) -> Value:
        value = body.read(x, at).to(wide)
        goal = body.read(best, [ZERO if each in dims else at[each] for each in slots]).to(wide)
        place = body.index(combine([at[each] for each in dims], dense_strides(lengths))).to(counter)
        return (value.compare("eq", goal) | value.is_nan()).where(place, body.scalar(count - 1, counter))

    places = site.reduce("min", x.sizes, dims, candidate, site.output(len(site.results) - 1))
    return (best, places) if len(site.results) == 2 else places


lowering("argmax", "max.dim")(functools.partial(_extreme, "max"))
lowering("argmin", "min.dim")(functools.partial(_extreme, "min"))
