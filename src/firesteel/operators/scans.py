"""Running sums, products and extremes along a dimension: loops with a carried value."""

import functools
from typing import Any

from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import define, lowering
from firesteel.operators.site import Position, Site, wrap

define("cumsum cumprod", inference="miniature")


def _cumulative(kind: str, site: Site, x: View, dim: int, dtype: Any = None) -> View:
    if site.dtype == "bool" or site.dtype.startswith("float8"):
        raise CannotLower
    along = wrap(dim, len(x.sizes))
    return site.scan(kind, along, lambda body, at: body.read(x, at).to(site.dtype), site.output())


lowering("cumsum.default")(functools.partial(_cumulative, "sum"))
lowering("cumprod.default")(functools.partial(_cumulative, "prod"))


def _running_extreme(kind: str, site: Site, x: View, dim: int) -> tuple[View, View]:
    """The index is that of the latest element that equals the extreme, or of the latest NaN."""
    if not x.sizes or x.dtype == "bool" or x.dtype.startswith("float8"):
        raise CannotLower
    along, wide = wrap(dim, len(x.sizes)), arithmetic_type(x.dtype)
    best = site.scan(kind, along, lambda body, at: body.read(x, at), site.output())

    def candidate(body: Body, at: Position) -> Value:
        value = body.read(x, at).to(wide)
        return (value.compare("eq", body.read(best, at).to(wide)) | value.is_nan()).where(body.index(at[along]), 0)

    return best, site.scan("max", along, candidate, site.output(1))


lowering("cummax.default")(functools.partial(_running_extreme, "max"))
lowering("cummin.default")(functools.partial(_running_extreme, "min"))
