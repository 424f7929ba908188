"""Two-dimensional pooling, with small windows written out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from firesteel.loops.indexing import Index
from firesteel.loops.ir import BOUNDS_ERROR
from firesteel.loops.lowering.gathers import checked, scatter
from firesteel.loops.lowering.movement import within
from firesteel.loops.lowering.reductions import mean
from firesteel.loops.lowering.site import Position, Site, lowering
from firesteel.loops.program import Unsupported, Value, arithmetic_type, is_float
from firesteel.loops.sizes import Dim, divide_exactly
from firesteel.loops.tensors import Body, View

_LARGEST_WINDOW = 25


class _Window(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def taps(self, body: Body, x: View, at: Position) -> Iterator[tuple[Index, Index, Value, Value]]:
        """For each element of the window: its row, its column, whether that is inside `x`, and its value."""
        for steps in itertools.product(*map(range, self.size)):
            row, column = (
                at[axis - 2] * self.stride[axis] + (steps[axis] * self.dilation[axis] - self.padding[axis])
                for axis in range(2)
            )
            mask = within(body, column, x.sizes[-1], within(body, row, x.sizes[-2]))
            value = body.read(x, [*at[:-2], row, column], mask).to(arithmetic_type(x.dtype))
            yield row, column, body.scalar(True, "bool") if mask is None else mask, value


def _window(x: View, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> _Window:
    pairs = [
        [part] * 2 if isinstance(part, int) else [part[0], part[-1]]
        for part in (size, stride or size, padding, dilation)
    ]
    if not is_float(x.dtype) or not all(isinstance(number, int) for pair in pairs for number in pair):
        raise Unsupported
    if math.prod(pairs[0]) > _LARGEST_WINDOW:
        raise Unsupported
    return _Window(*pairs)


@lowering("max_pool2d_with_indices")
def _max_pool(
    site: Site, x: View, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[View, View]:
    window = _window(x, size, stride, padding, dilation)
    if window.dilation != [1, 1] and window.padding != [0, 0]:
        raise Unsupported  # A window may then hold nothing but padding.

    def largest(body: Body, at: Position) -> Value:
        best = body.scalar(-math.inf, arithmetic_type(x.dtype))
        for _, _, inside, value in window.taps(body, x, at):
            best = best.apply("max", inside.where(value, -math.inf))
        return best

    def place(body: Body, at: Position) -> Value:
        best, found = body.scalar(-math.inf, arithmetic_type(x.dtype)), body.scalar(-1, "int64")
        for row, column, inside, value in window.taps(body, x, at):
            better = inside & ((value > best) | value.is_nan() | (found < 0))
            best, found = better.where(value, best), better.where(body.index(row * x.sizes[-1] + column), found)
        return found

    return site.compute(largest), site.compute(place, site.output(1))


@lowering("max_pool2d_with_indices_backward")
def _max_pool_backward(site: Site, grad: View, x: View, *options: Any) -> View:
    height, width = x.sizes[-2:]

    def locate(body: Body, at: Position) -> Position:
        flat = checked(body.read(options[-1], at), height * width, BOUNDS_ERROR)
        return [*at[:-2], flat // width, flat % width]

    rank = len(x.sizes)
    return scatter(site, 0, grad.sizes, locate, [rank - 2, rank - 1], grad, accumulate=True)


@lowering("avg_pool2d")
def _average_pool(
    site: Site,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> View:
    window = _window(x, size, stride, padding)

    def counted(body: Body, at: Position, axis: int) -> Value:
        margin = window.padding[axis] if count_padding else 0
        start = body.index(at[axis - 2] * window.stride[axis] - window.padding[axis])
        return (start + window.size[axis]).apply("min", x.sizes[axis - 2] + margin) - start.apply("max", -margin)

    def element(body: Body, at: Position) -> Value:
        total = body.scalar(0, arithmetic_type(x.dtype))
        for _, _, inside, value in window.taps(body, x, at):
            total = total + inside.where(value, 0)
        if divisor is not None:
            return total / divisor
        if not ceil_mode and (count_padding or window.padding == [0, 0]):
            return total / math.prod(window.size)
        return total / (counted(body, at, 0) * counted(body, at, 1)).to(total.dtype)

    return site.compute(element)


def _tile(fine: Sequence[Dim], coarse: Sequence[Dim]) -> tuple[Dim, Dim]:
    height, width = (divide_exactly(fine[dim], coarse[dim]) for dim in (-2, -1))
    if not height or not width:
        raise Unsupported
    return height, width


@lowering("_adaptive_avg_pool2d")
def _adaptive_pool(site: Site, x: View, output_size: Any) -> View:
    height, width = _tile(x.sizes, site.sizes)
    *leading, down, across = x.strides
    tiles = View(
        x.buffer, (*site.sizes, height, width), (*leading, down * height, across * width, down, across), x.offset
    )
    return mean(site, tiles, [-2, -1])


@lowering("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(site: Site, grad: View, x: View) -> View:
    height, width = _tile(x.sizes, grad.sizes)

    def element(body: Body, at: Position) -> Value:
        value = body.read(grad, [*at[:-2], at[-2] // height, at[-1] // width])
        return value.to(arithmetic_type(x.dtype)) / height / width

    return site.compute(element)
