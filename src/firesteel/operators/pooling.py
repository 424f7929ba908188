"""Pooling in two and three dimensions, with small windows written out, and upsampling by repetition."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from firesteel.core.ir import BOUNDS_ERROR
from firesteel.core.layout import dense_strides, stride_order
from firesteel.core.loop_body.indexing import Index, unflatten
from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type, is_float
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import define, lowering
from firesteel.core.size import Size, divide_exactly, product
from firesteel.operators.indexing import checked, scatter
from firesteel.operators.movement import within
from firesteel.operators.reductions import mean
from firesteel.operators.site import Position, Site

for _rank in (2, 3):
    for _name in ("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        define(_name.format(_rank), _name.format(_rank) + "_backward", integers="indices")
    define(f"max_pool{_rank}d_with_indices max_pool{_rank}d_with_indices_backward", integers="indices")
define("max_pool2d_backward max_unpool2d max_unpool3d", integers="indices")


_LARGEST_WINDOW = 27


class _Window(NamedTuple):
    """It covers the last `rank` dimensions."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def rank(self) -> int:
        return len(self.size)

    def corner(self, at: Position) -> list[Index]:
        return [own * stride - padding for own, stride, padding in zip(at[-self.rank :], self.stride, self.padding)]

    def taps(self, body: Body, x: View, at: Position, outside: float) -> Iterator[tuple[Size, Value]]:
        """For each element of the window, how far from the corner it is in row-major order, and its value."""
        extents = x.sizes[-self.rank :]
        for steps in itertools.product(*map(range, self.size)):
            shifts = [step * dilation for step, dilation in zip(steps, self.dilation)]
            position, mask = [own + shift for own, shift in zip(self.corner(at), shifts)], None
            for own, extent in zip(position, extents):
                mask = within(body, own, extent, mask)
            value = body.read(x, [*at[: -self.rank], *position], mask).to(arithmetic_type(x.dtype))
            distance = sum(shift * pitch for shift, pitch in zip(shifts, dense_strides(extents)))
            yield distance, value if mask is None else mask.where(value, outside)

    def divide(
        self, total: Value, x: View, at: Position, ceil_mode: bool, count_padding: bool, divisor: int | None
    ) -> Value:
        """By the number of elements that an average at this position counts."""
        if divisor is not None:
            return total / divisor
        if not ceil_mode and (count_padding or not any(self.padding)):
            return total / math.prod(self.size)
        lengths = []
        for corner, size, padding, extent in zip(self.corner(at), self.size, self.padding, x.sizes[-self.rank :]):
            margin, start = padding if count_padding else 0, total.program.index(corner).to("int32")
            lengths.append((start + size).apply("min", extent + margin) - start.apply("max", -margin))
        return total / math.prod(lengths[1:], start=lengths[0]).to(total.dtype)


def _window(rank: int, x: View, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> _Window:
    parts = [
        [part] * rank if isinstance(part, int) else (list(part) * rank)[:rank]
        for part in (size, stride or size, padding, dilation)
    ]
    if not is_float(x.dtype) or not all(isinstance(number, int) for part in parts for number in part):
        raise CannotLower
    if math.prod(parts[0]) > _LARGEST_WINDOW:
        raise CannotLower
    return _Window(*parts)


def _max_pool(
    rank: int,
    site: Site,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[View, View]:
    window = _window(rank, x, size, stride, padding, dilation)
    if max(window.dilation) > 1 and any(window.padding):
        raise CannotLower  # A window may then hold nothing but padding.
    pitches = dense_strides(x.sizes[-rank:])
    reach = pitches[0] * window.size[0] * window.dilation[0]
    counter = "int32" if isinstance(reach, int) and reach < 2**31 else "int64"

    def search(body: Body, at: Position) -> tuple[Value, Value]:
        best, found = body.scalar(-math.inf, arithmetic_type(x.dtype)), body.scalar(-1, counter)
        for distance, value in window.taps(body, x, at, -math.inf):
            better = (value > best) | value.is_nan()
            best, found = better.where(value, best), better.where(body.scalar(distance, counter), found)
        return best, found

    def place(body: Body, at: Position) -> Value:
        found, first_inside = search(body, at)[1], body.scalar(0, "int64")
        winner = found.to("int64")
        for corner, pitch in zip(map(body.index, window.corner(at)), pitches):
            first_inside, winner = first_inside + corner.apply("max", 0) * pitch, winner + corner * pitch
        return (found < 0).where(first_inside, winner)

    return site.compute(lambda body, at: search(body, at)[0]), site.compute(place, site.output(1))


def _max_pool_backward(rank: int, site: Site, grad: View, x: View, *options: Any) -> View:
    extents = x.sizes[-rank:]

    def locate(body: Body, at: Position) -> Position:
        flat = checked(body.read(options[-1], at), product(extents), BOUNDS_ERROR)
        return [*at[:-rank], *unflatten(flat, extents, dense_strides(extents))]

    return scatter(site, 0, grad.sizes, locate, range(len(x.sizes))[-rank:], grad, accumulate=True)


def _average_pool(
    rank: int,
    site: Site,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> View:
    window = _window(rank, x, size, stride, padding)

    def element(body: Body, at: Position) -> Value:
        total = sum((value for _, value in window.taps(body, x, at, 0)), body.scalar(0, arithmetic_type(x.dtype)))
        return window.divide(total, x, at, ceil_mode, count_padding, divisor)

    return site.compute(element)


def _average_pool_backward(
    rank: int, site: Site, grad: View, x: View, size: Any, stride: Any, padding: Any, *counting: Any
) -> View:
    """Each element gathers from the windows that cover it."""
    window, wide = _window(rank, x, size, stride, padding), arithmetic_type(x.dtype)
    shares = site.allocate(wide, grad.sizes, dense_strides(grad.sizes, stride_order(site.output().strides)))
    site.compute(lambda body, at: window.divide(body.read(grad, at).to(wide), x, at, *counting), shares)

    def element(body: Body, at: Position) -> Value:
        total = body.scalar(0, wide)
        for backs in itertools.product(*[range(-(-size // step)) for size, step in zip(window.size, window.stride)]):
            source, mask = list(at[:-rank]), None
            for axis, back in enumerate(backs):
                padded, step = at[axis - rank] + window.padding[axis], window.stride[axis]
                source.append(padded // step - back)
                mask = within(body, source[-1], grad.sizes[axis - rank], mask)
                if (back + 1) * step > window.size[axis]:
                    mask = within(body, padded % step + back * step, window.size[axis], mask)
            value = body.read(shares, source, mask)
            total = total + (value if mask is None else mask.where(value, 0))
        return total

    return site.compute(element)


for _rank in (2, 3):
    lowering(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    lowering(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    lowering(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    lowering(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))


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
