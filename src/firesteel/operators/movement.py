"""Operators that put tensors side by side or into one another, at places known from sizes alone."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.core.expressions import Operation
from firesteel.core.layout import Spec, dense_strides
from firesteel.core.loop_body.indexing import ZERO, Index, combine, unflatten
from firesteel.core.loop_body.program import CannotLower, Value
from firesteel.core.loop_body.tensors import Body, View, replace_at
from firesteel.core.registry import Conditions, Infer, decomposition, define, lowering, precondition
from firesteel.core.size import Size, as_expression, hint, identity, is_nonnegative, maximum, product, symbol
from firesteel.operators.pointwise import fetch
from firesteel.operators.site import Position, Site, wrap
from firesteel.operators.views import selected, slice_start
from firesteel.torch_private.rewriting import Operator

aten = torch.ops.aten

define("cat constant_pad_nd slice_scatter select_scatter", cheap=True, integers="indices")
define("_chunk_cat as_strided_scatter diagonal_scatter", integers="indices")
for _name in (f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)):
    define(_name, f"{_name}_backward", integers="indices")
define("diagonal_scatter.default as_strided_scatter.default", inference="like_first")
define("slice_scatter.default", inference="like_first", patchable=True, scatters_into=aten.slice.Tensor)
define("select_scatter.default", inference="like_first", patchable=True, scatters_into=aten.select.int)
define("rot90 pixel_shuffle pixel_unshuffle", from_table=True, dtypes="exact")

_exact = functools.partial(decomposition, dtypes="exact")
_exact("stack.default")(lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim))
_exact("slice_backward.default")(lambda grad, sizes, *at: aten.slice_scatter(grad.new_zeros(sizes), grad, *at))
_exact("select_backward.default")(lambda grad, sizes, *at: aten.select_scatter(grad.new_zeros(sizes), grad, *at))


@_exact("diagonal_scatter.default")
def _diagonal_scatter(x: torch.Tensor, part: torch.Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    """The diagonal is repeated along every row, or every column, and a mask keeps it where it belongs."""
    whole = x.movedim((first, second), (-2, -1))
    rows, columns = whole.shape[-2:]
    if part.numel() == 0 or part.shape != whole.diagonal(offset, -2, -1).shape:
        return NotImplemented
    spare = (columns if offset < 0 else rows) - part.shape[-1]
    repeated = aten.constant_pad_nd(part.to(x.dtype), [0, spare]).unsqueeze(-2 if offset < 0 else -1)
    on_it = torch.arange(rows, device=x.device)[:, None] + offset == torch.arange(columns, device=x.device)
    return torch.where(on_it, repeated, whole).movedim((-2, -1), (first, second))


_exact("diagonal_backward.default")(lambda grad, sizes, *at: _diagonal_scatter(grad.new_zeros(sizes), grad, *at))


def within(body: Body, index: Index, extent: Size, mask: Value | None = None) -> Value | None:
    """`mask` and `0 <= index < extent`, without the tests that cannot fail; None if none is left."""
    low, high = index.bounds() or (-1, extent)
    if not is_nonnegative(low):
        test = body.index(index) >= 0
        mask = test if mask is None else mask & test
    if not is_nonnegative(extent - 1 - high):
        test = body.index(index) < extent
        mask = test if mask is None else mask & test
    return mask


def _overlay(body: Body, at: Position, part: View, dim: int, start: Size, total: Size, rest: Value) -> Value:
    """`part`, placed along `dim` from `start`, and `rest` elsewhere."""
    length = part.sizes[dim]
    if total == 2 * length and start in (0, length):
        # Dividing makes the loop split in two, so that the choice is the same in all lanes and needs no masked load.
        inside = body.index(at[dim] // length).compare("eq", int(start != 0))
        return inside.where(body.read(part, replace_at(at, dim, at[dim] % length)).to(rest.dtype), rest)
    mask = within(body, at[dim] - start, length)
    value = body.read(part, replace_at(at, dim, at[dim] - start), mask).to(rest.dtype)
    return value if mask is None else mask.where(value, rest)


@lowering("cat.default")
def _cat(site: Site, tensors: Sequence[View], dim: int = 0) -> View:
    parts = [part for part in tensors if 0 not in part.sizes]
    dim = wrap(dim, len(site.sizes))
    if len(parts) == 1:
        return site.copy(parts[0])
    if len(parts) == 2 and parts[0].sizes[dim] == parts[1].sizes[dim]:
        half = parts[0].sizes[dim]

        def element(body: Body, at: Position) -> Value:
            first = body.read(parts[0], replace_at(at, dim, at[dim] % half)).to(site.dtype)
            return _overlay(body, at, parts[1], dim, half, 2 * half, first)

        return site.compute(element)
    starts: list[Size] = [0, *itertools.accumulate(part.sizes[dim] for part in parts)]
    bulk = max((hint(part.sizes[dim]) for part in parts), default=0)
    # A shift, or a border around one tensor, is a single loop and so can be inlined into what reads it.
    if 0 < len(parts) <= 3 and 4 * bulk >= 3 * hint(starts[-1]) and not site.pinned:

        def overlaid(body: Body, at: Position) -> Value:
            value = body.scalar(0, site.dtype)
            for part, start in zip(parts, starts):
                value = _overlay(body, at, part, dim, start, starts[-1], value)
            return value

        return site.compute(overlaid)
    result = site.output()
    for part, start in zip(parts, starts):
        paste(site, result.narrow(dim, start, part.sizes[dim]), part)
    return result


def paste(site: Site, into: View, source: View) -> None:
    site.write(into, lambda body, at: body.read(source, at))


@lowering("slice_scatter")
def _slice_scatter(
    site: Site, x: View, part: View, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> View:
    dim = wrap(dim, len(x.sizes))
    first = slice_start(start, x.sizes[dim])
    if 0 in part.sizes:
        return site.copy(x)
    if step == 2 and first in (0, 1) and x.sizes[dim] == 2 * part.sizes[dim]:

        def interleaved(body: Body, at: Position) -> Value:
            inside = body.index(at[dim] % 2).compare("eq", first)
            return inside.where(body.read(part, replace_at(at, dim, at[dim] // 2)).to(x.dtype), body.read(x, at))

        return site.compute(interleaved)
    # A small part is written into a copy, which costs nothing if the original is dead.
    if step == 1 and 4 * hint(part.sizes[dim]) >= hint(x.sizes[dim]):
        return site.compute(lambda body, at: _overlay(body, at, part, dim, first, x.sizes[dim], body.read(x, at)))
    result = site.output()
    paste(site, result, x)
    paste(site, result.narrow(dim, first, part.sizes[dim], step), part)
    return result


@lowering("select_scatter")
def _select_scatter(site: Site, x: View, part: View, dim: int, index: Size) -> View:
    dim = wrap(dim, len(x.sizes))
    sizes, strides = ((*values[:dim], 1, *values[dim:]) for values in (part.sizes, part.strides))
    return _slice_scatter(site, x, View(part.buffer, sizes, strides, part.offset), dim, selected(index, x.sizes[dim]))


@lowering("constant_pad_nd")
def _pad(site: Site, x: View, padding: Sequence[Size], value: Any = 0) -> View:
    def element(body: Body, at: Position) -> Value:
        source, mask = list(at), None
        for back, before in enumerate(padding[::2], start=1):
            source[-back] = at[-back] - before
            mask = within(body, source[-back], x.sizes[-back], mask)
        inside = body.read(x, source, mask)
        return inside if mask is None else mask.where(inside, fetch(body, at, value, x.dtype))

    return site.compute(element)


def _border_pad(mirrored: bool, site: Site, x: View, padding: Sequence[Size]) -> View:
    """Reflection or replication. Along the last dimension each border is a read of its own, with an even stride."""
    pads = dict(zip(range(len(x.sizes) - 1, -1, -1), zip(padding[::2], padding[1::2])))
    for dim, sides in pads.items():
        if not all(is_nonnegative(side) and is_nonnegative(x.sizes[dim] - 1 - side * mirrored) for side in sides):
            raise CannotLower

    def choices(at: Position, dim: int) -> tuple[Index, Index, Index]:
        """The source's index within it, before it and after it."""
        inside, last = at[dim] - pads[dim][0], x.sizes[dim] - 1
        return (inside, ZERO - inside, ZERO + 2 * last - inside) if mirrored else (inside, ZERO, ZERO + last)

    def element(body: Body, at: Position) -> Value:
        source = list(at[:-1])
        for dim in [*pads][1:]:
            inside, before, after = map(body.index, choices(at, dim))
            source[dim] = (
                (inside < 0).where(before, (inside < x.sizes[dim]).where(inside, after)).as_index(x.sizes[dim])
            )
        own, *borders = choices(at, len(source))
        value = body.read(x, [*source, own], within(body, own, x.sizes[-1]))
        for border, mask in zip(borders, (body.index(own) < 0, body.index(own) >= x.sizes[-1])):
            value = mask.where(body.read(x, [*source, border], mask), value)
        return value

    return site.compute(element)


for _rank in (1, 2, 3):
    lowering(f"reflection_pad{_rank}d.default")(functools.partial(_border_pad, True))
    lowering(f"replication_pad{_rank}d.default")(functools.partial(_border_pad, False))


@lowering("roll.default", cheap=True)
def _roll(site: Site, x: View, shifts: Sequence[Size], dims: Sequence[int] = ()) -> View:
    def back(index: Index, shift: Size, size: Size) -> Index:
        if isinstance(shift, int) and isinstance(size, int):
            return (index + -shift % max(size, 1)) % size
        ahead = Operation("%", as_expression(-shift), as_expression(maximum(size, 1)))
        return (index + symbol(ahead, -hint(shift) % max(hint(size), 1), 0)) % size

    def element(body: Body, at: Position) -> Value:
        if not dims:
            strides = dense_strides(x.sizes)
            return body.read(x, unflatten(back(combine(at, strides), shifts[0], product(x.sizes)), x.sizes, strides))
        source = list(at)
        for shift, dim in zip(shifts, dims):
            source[dim] = back(source[dim], shift, x.sizes[dim])
        return body.read(x, source)

    if not x.sizes or len(shifts) != max(len(dims), 1):
        raise CannotLower
    return site.compute(element)


@lowering("flip", cheap=True, inference="miniature")
def _flip(site: Site, x: View, dims: Sequence[int]) -> View:
    flipped = {wrap(dim, len(x.sizes)) for dim in dims}

    def element(body: Body, at: Position) -> Value:
        return body.read(x, [ZERO + (x.sizes[dim] - 1) - own if dim in flipped else own for dim, own in enumerate(at)])

    return site.compute(element)


@lowering("repeat", cheap=True)
def _repeat(site: Site, x: View, repeats: Any) -> View:
    if 0 in x.sizes:
        raise CannotLower
    added = len(site.sizes) - len(x.sizes)
    return site.compute(lambda body, at: body.read(x, [own % size for own, size in zip(at[added:], x.sizes)]))


def _part_fits(view: Operator, infer: Infer, whole: Spec, part: Spec, *where: object) -> Conditions:
    sizes = infer(view, (whole, *where), {}).sizes
    yield len(sizes) == len(part.sizes)
    yield from (a == b for a, b in zip(sizes, part.sizes) if identity(a) != identity(b))


precondition("slice_scatter.default")(functools.partial(_part_fits, aten.slice.Tensor))
precondition("select_scatter.default")(functools.partial(_part_fits, aten.select.int))
