"""The transforms of Winograd's minimal filtering F(4x4, 3x3), and their transposes, which the weight's gradient needs.

The points on each axis are 0, ±5/8, ±3/2 and infinity, which round better than small integers do.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm.convolution.geometry import Convolution, is_within
from firesteel.devices.cpu.gemm.native import ELEMENT, STATUS, at
from firesteel.devices.cpu.gemm.packing import spans
from firesteel.devices.cpu.values import F32, I64, PTR, Index, IRValue, ceil_div

OUTPUTS, PATCH, TAPS = 4, 6, 3
POINTS = PATCH * PATCH
NOT_FINITE = 1
"""A worker's status if a result was not finite. Such a value would have spread over its whole patch."""

_NEAR, _FAR = 0.625, 1.5
# The divisors of Lagrange interpolation. They are usually put with the filter, and here go with the outputs.
_AT_ZERO = (_NEAR * _FAR) ** -2
_AT_NEAR, _AT_FAR = (1 / (2 * own**2 * (own**2 - other**2)) for own, other in ((_NEAR, _FAR), (_FAR, _NEAR)))

Line = Callable[[Sequence[IRValue]], list[IRValue]]


def _plus(total: IRValue, factor: float, value: IRValue) -> IRValue:
    return total.builder.muladd(value, factor, total)


def of_image(d: Sequence[IRValue]) -> list[IRValue]:
    ends = [_plus(_plus(d[4 + n], -(_NEAR**2) - _FAR**2, d[2 + n]), (_NEAR * _FAR) ** 2, d[n]) for n in (0, 1)]
    pairs = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = _plus(d[4], -(other**2), d[2]), _plus(d[3], -(other**2), d[1])
        pairs += [_plus(even, point, odd), _plus(even, -point, odd)]
    return [ends[0], *pairs, ends[1]]


def of_filter(g: Sequence[IRValue]) -> list[IRValue]:
    pairs = [_plus(_plus(g[0], point**2, g[2]), sign * point, g[1]) for point in (_NEAR, _FAR) for sign in (1, -1)]
    return [g[0], *pairs, g[2]]


def to_outputs(m: Sequence[IRValue]) -> list[IRValue]:
    parts = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    outputs = [_plus(parts[n % 2][0] * (_AT_NEAR * _NEAR**n), _AT_FAR * _FAR**n, parts[n % 2][1]) for n in range(4)]
    return [_plus(outputs[0], _AT_ZERO, m[0]), *outputs[1:3], outputs[3] + m[5]]


def of_outputs(y: Sequence[IRValue]) -> list[IRValue]:
    """The transpose of `to_outputs`, without the divisors."""
    pairs = []
    for point in (_NEAR, _FAR):
        even, odd = _plus(y[0], point**2, y[2]), _plus(y[1], point**2, y[3])
        pairs += [_plus(even, point, odd), _plus(even, -point, odd)]
    return [y[0], *pairs, y[3]]


def to_filter(m: Sequence[IRValue]) -> list[IRValue]:
    """The transpose of `of_filter`, with the divisors."""
    parts = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    taps = [_plus(parts[n % 2][0] * (_AT_NEAR * _NEAR**n), _AT_FAR * _FAR**n, parts[n % 2][1]) for n in range(TAPS)]
    return [_plus(taps[0], _AT_ZERO, m[0]), taps[1], taps[2] + m[5]]


def evaluate(along: Line, columns: Iterable[Sequence[IRValue]], start: IRValue, plane: Index) -> None:
    """Transforms a square of vectors, and writes its points `plane` elements apart."""
    builder, target = start.builder, start.builder.variable(start.builder.opaque(start))
    for row in zip(*map(along, columns)):
        for value in along(row):
            builder.store(value, target.get())
            target.set(at(target.get(), ELEMENT, plane))


def interpolate(along: Line, start: IRValue, plane: Index) -> Iterator[tuple[int, list[IRValue]]]:
    """The numbered columns of the square that points which lie `plane` elements apart give."""
    builder, source = start.builder, start.builder.variable(start.builder.opaque(start))

    def following() -> IRValue:
        address = source.get()
        source.set(at(address, ELEMENT, plane))
        return builder.load(F32[builder.target.lanes], address)

    rows = [along([following() for _ in range(PATCH)]) for _ in range(PATCH)]
    return enumerate(map(along, zip(*rows)))


def each_vector(channels: IRValue, ragged: bool) -> Iterator[tuple[IRValue, IRValue | None]]:
    """As `spans`, but with no code for a last, partial vector unless the channels are `ragged`."""
    builder = channels.builder
    if ragged:
        yield from spans(builder, channels, builder.target.lanes)
        return
    with builder.loop(0, channels, builder.target.lanes) as start:
        yield start, None


def columns_of(
    table: IRValue, side: int, channel: IRValue, count: IRValue | None, pitch: IRValue
) -> Iterator[list[IRValue]]:
    """Loads a vector from each pixel in a table of `pixels_of`, and fetches those that the next patch adds."""
    builder = table.builder
    channel = builder.opaque(channel)
    for column in range(side):
        pixels = [at(builder.load(PTR, table, row * side + column), ELEMENT, channel) for row in range(side)]
        for pixel in pixels if column >= side - OUTPUTS else ():
            builder.prefetch(at(pixel, OUTPUTS, pitch))
        yield [vectors.load_first(builder, F32[builder.target.lanes], pixel, count) for pixel in pixels]


def count_patches(convolution: Convolution) -> IRValue:
    images, *_, deep, down, across = convolution.geometry
    return images * deep.outputs * ceil_div(down.outputs, OUTPUTS) * ceil_div(across.outputs, OUTPUTS)


def corner(convolution: Convolution, patch: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """The plane of the result that a patch lies in, and the row and column of its first output."""
    down, across = (ceil_div(axis.outputs, OUTPUTS) for axis in convolution.geometry.axes[1:])
    return patch // across // down, patch // across % down * OUTPUTS, patch % across * OUTPUTS


def pixels_of(convolution: Convolution, patch: IRValue, tap: IRValue | None, elsewhere: IRValue) -> IRValue:
    """A table of the addresses of a patch's pixels: in the image at a tap of the first axis, or else in the result.

    Those outside are `elsewhere`.
    """
    builder, (geometry, image, _, result, *_) = patch.builder, convolution
    (plane, top, left), (deep, down, across) = corner(convolution, patch), geometry.axes
    side, origin, pitch, height, width = OUTPUTS, result.address, geometry.result_pitch, down.outputs, across.outputs
    if tap is not None:
        z = plane % deep.outputs * deep.stride - deep.padding + tap * deep.dilation
        side, origin, pitch, height = PATCH, image.address, geometry.image_pitch, down.size
        plane, width = plane // deep.outputs * deep.size + z, is_within(z, deep.size).to(I64) * across.size
        top, left = top - down.padding, left - across.padding
    table = builder.allocate(I64, side * side)
    with builder.loop(0, side) as row:
        start = origin + ((plane * height + top + row) * width + left) * pitch
        limit = is_within(top + row, height).to(I64) * width
        for column in range(side):
            address = builder.select(is_within(left + column, limit), start + pitch * column, elsewhere.to(I64))
            builder.store(address, table, row * side + column)
    return table


class FiniteProbe:
    """Notes whether the sum of any vectors that it is shown is not finite."""

    def __init__(self, builder: Builder) -> None:
        self._bits = builder.variable(0.0, F32[builder.target.lanes])

    def show(self, values: Sequence[IRValue]) -> None:
        value = sum(values[1:], values[0])
        self._bits.set((self._bits.get().bits | (value - value).bits).view(F32))

    @property
    def status(self) -> IRValue:
        return vectors.any_lane(self._bits.get().is_nan()).to(STATUS) * NOT_FINITE
