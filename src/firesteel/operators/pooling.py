"""Two-dimensional pooling and upsampling, with small windows written out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from firesteel.core.ir import BOUNDS_ERROR
from firesteel.core.layout import dense_strides, stride_order
from firesteel.core.loop_body.indexing import Index
from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type, is_float
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import define, lowering
from firesteel.core.size import Size, divide_exactly
from firesteel.operators.indexing import checked, scatter
from firesteel.operators.movement import within
from firesteel.operators.reductions import mean
from firesteel.operators.site import Position, Site

for _rank in (2, 3):
    for _name in ("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        define(_name.format(_rank), _name.format(_rank) + "_backward", integers="indices")
    define(f"max_pool{_rank}d_with_indices max_pool{_rank}d_with_indices_backward", integers="indices")
define("max_pool2d_backward max_unpool2d max_unpool3d", integers="indices")


_LARGEST_WINDOW = 25


class _Window(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def corner(self, at: Position, axis: int) -> Index:
        return at[axis - 2] * self.stride[axis] - self.padding[axis]

    def taps(self, body: Body, x: View, at: Position, outside: float) -> Iterator[tuple[Size, Value]]:
        """For each element of the window, how far into the plane it is from the corner, and its value."""
        for steps in itertools.product(*map(range, self.size)):
            down, across = (step * dilation for step, dilation in zip(steps, self.dilation))
            row, column = self.corner(at, 0) + down, self.corner(at, 1) + across
            mask = within(body, column, x.sizes[-1], within(body, row, x.sizes[-2]))
            value = body.read(x, [*at[:-2], row, column], mask).to(arithmetic_type(x.dtype))
            yield down * x.sizes[-1] + across, value if mask is None else mask.where(value, outside)

    def divide(
        self, total: Value, x: View, at: Position, ceil_mode: bool, count_padding: bool, divisor: int | None
    ) -> Value:
        """By the number of elements that an average at this position counts."""
        if divisor is not None:
            return total / divisor
        if not ceil_mode and (count_padding or self.padding == [0, 0]):
            return total / math.prod(self.size)
        lengths = []
        for axis in range(2):
            margin = self.padding[axis] if count_padding else 0
            start = total.program.index(self.corner(at, axis)).to("int32")
            end = (start + self.size[axis]).apply("min", x.sizes[axis - 2] + margin)
            lengths.append(end - start.apply("max", -margin))
        return total / (lengths[0] * lengths[1]).to(total.dtype)


def _window(x: View, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> _Window:
    pairs = [
        [part] * 2 if isinstance(part, int) else [part[0], part[-1]]
        for part in (size, stride or size, padding, dilation)
    ]
    if not is_float(x.dtype) or not all(isinstance(number, int) for pair in pairs for number in pair):
        raise CannotLower
    if math.prod(pairs[0]) > _LARGEST_WINDOW:
        raise CannotLower
    return _Window(*pairs)


@lowering("max_pool2d_with_indices")
def _max_pool(
    site: Site, x: View, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[View, View]:
    window = _window(x, size, stride, padding, dilation)
    if window.dilation != [1, 1] and window.padding != [0, 0]:
        raise CannotLower  # A window may then hold nothing but padding.
    width = x.sizes[-1]
    counter = "int32" if isinstance(width, int) and width * window.size[0] * window.dilation[0] < 2**31 else "int64"

    def search(body: Body, at: Position) -> tuple[Value, Value]:
        best, found = body.scalar(-math.inf, arithmetic_type(x.dtype)), body.scalar(-1, counter)
        for distance, value in window.taps(body, x, at, -math.inf):
            better = (value > best) | value.is_nan()
            best, found = better.where(value, best), better.where(body.scalar(distance, counter), found)
        return best, found

    def place(body: Body, at: Position) -> Value:
        found = search(body, at)[1]
        row, column = (body.index(window.corner(at, axis)) for axis in range(2))
        first_inside = row.apply("max", 0) * width + column.apply("max", 0)
        return (found < 0).where(first_inside, row * width + column + found.to("int64"))

    return site.compute(lambda body, at: search(body, at)[0]), site.compute(place, site.output(1))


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

    def element(body: Body, at: Position) -> Value:
        total = sum((value for _, value in window.taps(body, x, at, 0)), body.scalar(0, arithmetic_type(x.dtype)))
        return window.divide(total, x, at, ceil_mode, count_padding, divisor)

    return site.compute(element)


@lowering("avg_pool2d_backward")
def _average_pool_backward(
    site: Site, grad: View, x: View, size: Any, stride: Any, padding: Any, *counting: Any
) -> View:
    """Each element gathers from the windows that cover it."""
    window, wide = _window(x, size, stride, padding), arithmetic_type(x.dtype)
    shares = site.allocate(wide, grad.sizes, dense_strides(grad.sizes, stride_order(site.output().strides)))
    site.compute(lambda body, at: window.divide(body.read(grad, at).to(wide), x, at, *counting), shares)

    def element(body: Body, at: Position) -> Value:
        total = body.scalar(0, wide)
        for backs in itertools.product(*[range(-(-size // step)) for size, step in zip(window.size, window.stride)]):
            source, mask = list(at[:-2]), None
            for axis, back in enumerate(backs):
                padded, step = at[axis - 2] + window.padding[axis], window.stride[axis]
                source.append(padded // step - back)
                mask = within(body, source[-1], grad.sizes[axis - 2], mask)
                if (back + 1) * step > window.size[axis]:
                    mask = within(body, padded % step + back * step, window.size[axis], mask)
            value = body.read(shares, source, mask)
            total = total + (value if mask is None else mask.where(value, 0))
        return total

    return site.compute(element)


def _tile(fine: Sequence[Size], coarse: Sequence[Size]) -> tuple[Size, Size]:
    height, width = (divide_exactly(fine[dim], coarse[dim]) for dim in (-2, -1))
    if not height or not width:
        raise CannotLower
    return height, width


def _tiles(x: View, coarse: Sequence[Size]) -> View:
    """With two more dimensions, which run over the tile of each element of `coarse`."""
    height, width = _tile(x.sizes, coarse)
    *leading, down, across = x.strides
    return View(x.buffer, (*coarse, height, width), (*leading, down * height, across * width, down, across), x.offset)


@lowering("_adaptive_avg_pool2d")
def _adaptive_pool(site: Site, x: View, output_size: Any) -> View:
    return mean(site, _tiles(x, site.sizes), [-2, -1])


def _exact_factors(fine: Sequence[Size], coarse: Sequence[Size], scales: Sequence[Any]) -> tuple[Size, Size]:
    """Eager multiplies by the reciprocal in floating point, which equals dividing only for a power of two."""
    factors = _tile(fine, coarse)
    if any(factor not in (1, 2, 4, 8) for factor in factors) or any(
        s not in (None, f) for s, f in zip(scales, factors)
    ):
        raise CannotLower
    return factors


@lowering("upsample_nearest2d.default")
def _upsample(site: Site, x: View, output_size: Any, *scales: Any) -> View:
    height, width = _exact_factors(site.sizes, x.sizes, scales)
    return site.compute(lambda body, at: body.read(x, [*at[:-2], at[-2] // height, at[-1] // width]))


@lowering("upsample_nearest2d_backward.default")
def _upsample_backward(site: Site, grad: View, output_size: Any, input_size: Any, *scales: Any) -> View:
    _exact_factors(grad.sizes, site.sizes, scales)
    tiles = _tiles(grad, site.sizes)
    return site.reduce("sum", tiles.sizes, [4, 5], lambda body, at: body.read(tiles, at), site.output())


@lowering("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(site: Site, grad: View, x: View) -> View:
    height, width = _tile(x.sizes, grad.sizes)

    def element(body: Body, at: Position) -> Value:
        value = body.read(grad, [*at[:-2], at[-2] // height, at[-1] // width])
        return value.to(arithmetic_type(x.dtype)) / height / width

    return site.compute(element)
