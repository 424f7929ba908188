"""3x3 convolution by Winograd's minimal filtering F(4x4, 3x3), with a quarter of the multiplications.

Each 6x6 patch of the image and each filter is evaluated at 36 points. There the convolution is 36 independent matrix
GEMMs over the channels, whose results are interpolated back to 4x4 outputs. The points on each axis are 0, ±5/8,
±3/2 and infinity, which round better than small integers do.

A value that is not finite would spread over its whole patch, so if an output is not finite the direct form runs again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import microkernels, native
from firesteel.devices.cpu.gemm.microkernels import CacheBlock
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, STATUS, Field, at, even_share, invoke
from firesteel.devices.cpu.gemm.patches import Convolution
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, Index, IRValue, ceil_div, round_up

CHANNEL_MULTIPLE = 16
OUTPUTS, PATCH, TAPS = 4, 6, 3
_POINTS = PATCH * PATCH
_NEAR, _FAR = 0.625, 1.5
_MOST_PATCHES, _MOST_ELEMENTS = 120, 1 << 20
_NOT_FINITE = 1


class Winograd(NamedTuple):
    pack: Field  # the weight's packer, with the depth in its own order
    convolve: Field  # the routine of `patches.emit_convolution`
    direct: Convolution


def _plus(total: IRValue, factor: float, value: IRValue) -> IRValue:
    return total.builder.muladd(value, factor, total)


def _of_image(d: Sequence[IRValue]) -> list[IRValue]:
    ends = [_plus(_plus(d[4 + n], -(_NEAR**2) - _FAR**2, d[2 + n]), (_NEAR * _FAR) ** 2, d[n]) for n in (0, 1)]
    pairs = []
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even, odd = _plus(d[4], -(other**2), d[2]), _plus(d[3], -(other**2), d[1])
        pairs += [_plus(even, point, odd), _plus(even, -point, odd)]
    return [ends[0], *pairs, ends[1]]


def _of_filter(g: Sequence[IRValue]) -> list[IRValue]:
    pairs = [_plus(_plus(g[0], point**2, g[2]), sign * point, g[1]) for point in (_NEAR, _FAR) for sign in (1, -1)]
    return [g[0], *pairs, g[2]]


def _to_outputs(m: Sequence[IRValue]) -> list[IRValue]:
    """Includes the divisors of Lagrange interpolation, which are usually put with the filter."""
    near, far = 1 / (2 * _NEAR**2 * (_NEAR**2 - _FAR**2)), 1 / (2 * _FAR**2 * (_FAR**2 - _NEAR**2))
    parts = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    outputs = [_plus(parts[n % 2][0] * (near * _NEAR**n), far * _FAR**n, parts[n % 2][1]) for n in range(OUTPUTS)]
    return [_plus(outputs[0], (_NEAR * _FAR) ** -2, m[0]), *outputs[1:3], outputs[3] + m[5]]


def _transform(
    builder: Builder,
    along: Callable[[Sequence[IRValue]], list[IRValue]],
    size: int,
    get: Callable[[int, IRValue], IRValue],
    put: Callable[[IRValue, int, IRValue], None],
) -> None:
    """Applies `along` to the columns of a square of vectors and then to the rows. Both callbacks take row, column."""
    vector = F32[builder.target.lanes]
    between = builder.allocate(vector, _POINTS)
    with builder.loop(0, size) as column:
        results = along([get(row, column) for row in range(size)])
        for index, result in enumerate(results):
            builder.store(result, at(between, ELEMENT * vector.lanes, column), index * PATCH * vector.lanes)
    with builder.loop(0, len(results)) as row:
        start = at(between, ELEMENT * vector.lanes * PATCH, row)
        for index, result in enumerate(along([builder.load(vector, start, n * vector.lanes) for n in range(size)])):
            put(row, index, result)


class _Task:
    """Computes a range of output channels for a range of patches."""

    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self.builder, self.tiling, self.vector = builder, tiling, F32[tiling.lanes]
        self.slots, most_patches, most_filters, task = builder.arguments
        self.pack, _, (self.geometry, _, self.gemm) = native.read(builder, Winograd, self.slots)
        ranges = ceil_div(self.gemm.columns, most_filters)
        self.first_patch, self.first_filter = task // ranges * most_patches, task % ranges * most_filters
        self.patches = builder.min(_count_patches(self.geometry) - self.first_patch, most_patches)
        self.filters = builder.min(self.gemm.columns - self.first_filter, most_filters)
        # With few patches a block of evaluated filters is used just once or twice, so it has to stay in the cache.
        few = self.patches < 40
        self.block_filters = builder.select(few, tiling.columns, max(tiling.columns, 64))
        limit = builder.select(few, builder.max(self.gemm.block_elements // (_POINTS * tiling.columns), 64), 256)
        self.block_channels = even_share(self.geometry.channels, limit, CHANNEL_MULTIPLE)
        self.panel_pitch = self.block_channels * tiling.columns
        self.image_plane, self.image_stride = self.geometry.channels, _POINTS * self.geometry.channels + PAD
        self.filter_plane = self.block_channels * self.block_filters + PAD
        self.sum_plane, self.sum_stride = self.block_filters, _POINTS * self.block_filters + PAD
        sizes = [self.patches * self.image_stride, _POINTS * self.filter_plane, self.patches * self.sum_stride]
        sizes += [TAPS * TAPS * self.panel_pitch, self.geometry.channels, self.block_filters]
        memory = native.scratch(builder, sizes)
        self.images, self.evaluated, self.sums, self.staged, self.zeros, self.unused = memory
        self.probe = builder.variable(0.0, self.vector)

    def emit(self) -> None:
        builder, channels, panel = self.builder, self.geometry.channels, self.tiling.columns
        builder.clear(self.zeros, channels * ELEMENT)
        with builder.loop(0, self.patches) as patch:
            self._evaluate_patch(patch)
        with builder.loop(0, self.filters, self.block_filters) as start:
            first, filters = self.first_filter + start, builder.min(self.filters - start, self.block_filters)
            with builder.loop(0, channels, self.block_channels) as channel:
                deep = builder.min(channels - channel, self.block_channels)
                with builder.loop(0, filters, panel) as column:
                    target = at(self.evaluated, ELEMENT, column * self.block_channels)
                    self._evaluate_filters(target, first + column, builder.min(filters - column, panel), channel, deep)
                with builder.loop(0, _POINTS) as point:
                    a = at(self.images, ELEMENT, point * self.image_plane + channel), self.image_stride
                    b = at(self.evaluated, ELEMENT, point * self.filter_plane), panel, self.panel_pitch
                    c = at(self.sums, ELEMENT, point * self.sum_plane).to(I64), self.sum_stride
                    block = CacheBlock(
                        self.patches, filters, deep, *a, *b, *c, builder.select(channel > 0, c[0], 0), c[1]
                    )
                    microkernels.multiply(builder, self.gemm.block, block)
            with builder.loop(0, self.patches) as patch:
                self._interpolate(patch, first, filters)
        builder.ret(vectors.any_lane(self.probe.get().is_nan()).to(STATUS) * _NOT_FINITE)

    def _pixels(self, patch: IRValue, image: bool, origin: IRValue, elsewhere: IRValue) -> IRValue:
        """A table of the addresses of a patch's pixels, in the image or the result. Those outside are `elsewhere`."""
        builder, (_, channels, down, across), side = self.builder, self.geometry, PATCH if image else OUTPUTS
        row, number = (self.first_patch + patch) // ceil_div(across.outputs, OUTPUTS), self.first_patch + patch
        top, left = (
            row % ceil_div(down.outputs, OUTPUTS) * OUTPUTS,
            number % ceil_div(across.outputs, OUTPUTS) * OUTPUTS,
        )
        height, width, pitch = down.outputs, across.outputs, self.gemm.columns
        if image:
            top, left, height, width, pitch = (
                top - down.padding,
                left - across.padding,
                down.size,
                across.size,
                channels,
            )
        table, first_row = builder.allocate(PTR, side * side), row // ceil_div(down.outputs, OUTPUTS) * height
        with builder.loop(0, side) as step:
            y = top + step
            for column in range(side):
                x = left + column
                inside = builder.compare("ult", y, height) & builder.compare("ult", x, width)
                address = at(origin, ELEMENT, ((first_row + y) * width + x) * pitch)
                builder.store(builder.select(inside, address, elsewhere), table, step * side + column)
        return table

    def _putter(self, start: IRValue, plane: IRValue) -> Callable[[IRValue, int, IRValue], None]:
        def put(row: IRValue, column: int, value: IRValue) -> None:
            self.builder.store(value, at(start, ELEMENT, row * (PATCH * plane)), plane * column)

        return put

    def _evaluate_patch(self, patch: IRValue) -> None:
        builder, channels = self.builder, self.geometry.channels
        pixels = self._pixels(patch, True, self.gemm.left.matrix.values.address(ELEMENT, 0, 0, 0), self.zeros)
        with builder.loop(0, channels, self.tiling.lanes) as channel:

            def get(row: int, column: IRValue) -> IRValue:
                return builder.load(self.vector, builder.load(PTR, pixels, column + row * PATCH), channel)

            put = self._putter(at(self.images, ELEMENT, patch * self.image_stride + channel), self.image_plane)
            _transform(builder, _of_image, PATCH, get, put)

    def _evaluate_filters(
        self, target: IRValue, first: IRValue, filters: IRValue, channel: IRValue, deep: IRValue
    ) -> None:
        builder, panel, taps = self.builder, self.tiling.columns, TAPS * TAPS
        weight = builder.offset(self.slots, I64, native.position(Winograd, "direct", "gemm", "right"))
        invoke(builder, self.pack, weight, self.staged, 0, 0, first, filters, channel * taps, deep * taps)
        with builder.loop(0, deep) as step, builder.loop(0, filters, self.tiling.lanes) as column:
            source = at(self.staged, ELEMENT, step * (taps * panel) + column)
            put = self._putter(at(target, ELEMENT, step * panel + column), self.filter_plane)
            columns = [
                _of_filter([builder.load(self.vector, source, (y * TAPS + x) * panel) for y in range(TAPS)])
                for x in range(TAPS)
            ]
            for row, values in enumerate(zip(*columns)):
                for index, value in enumerate(_of_filter(values)):
                    put(builder.value(row), index, value)

    def _interpolate(self, patch: IRValue, first: IRValue, filters: IRValue) -> None:
        builder, (result, bias, *_) = self.builder, self.gemm.output
        pixels = self._pixels(patch, False, result.address(ELEMENT, 0, 0, first), self.unused)
        with builder.loop(0, filters, self.tiling.lanes) as column:
            sums = at(self.sums, ELEMENT, patch * self.sum_stride + column)
            added = builder.load(
                self.vector, builder.select(bias.base.ne(0), bias.address(ELEMENT, 0, 0, first + column), self.zeros)
            )

            def get(row: int, step: Index) -> IRValue:
                return builder.load(
                    self.vector, at(sums, ELEMENT, self.sum_plane * step), self.sum_plane * (row * PATCH)
                )

            def put(row: IRValue, step: int, value: IRValue) -> None:
                builder.store(value + added, builder.load(PTR, pixels, row * OUTPUTS + step), column)
                self.probe.set((self.probe.get().bits | (value - value).bits).view(F32))

            _transform(builder, _to_outputs, PATCH, get, put)


def _count_patches(geometry: Field) -> IRValue:
    return geometry.images * ceil_div(geometry.down.outputs, OUTPUTS) * ceil_div(geometry.across.outputs, OUTPUTS)


def emit_winograd(module: Module, tiling: Tiling) -> None:
    """A routine whose slots are a `Winograd`. Both channel counts are multiples of `CHANNEL_MULTIPLE`."""
    with module.function("task", [PTR, I64, I64, I64], STATUS, exported=False) as builder:
        _Task(builder, tiling).emit()
    with module.function(ENTRY, [PTR], STATUS) as builder:
        slots = builder.arguments[0]
        _, convolve, (geometry, _, gemm) = native.read(builder, Winograd, slots)
        patches, filters = _count_patches(geometry), gemm.columns
        threads = native.threads_for(builder, patches * _POINTS * filters * geometry.channels)
        # Tasks that share patches evaluate them again, and likewise filters, so the longer side is the one to cut.
        limit = builder.max(
            builder.min(_MOST_ELEMENTS // (_POINTS * geometry.channels), _MOST_PATCHES), 4 * tiling.rows
        )
        down = builder.max(ceil_div(patches, limit), 1)
        down = builder.select(2 * patches > filters, builder.min(round_up(down, threads), ceil_div(patches, 24)), down)
        most_patches = ceil_div(builder.max(patches, 1), builder.max(down, 1))
        down = ceil_div(patches, most_patches)
        across = builder.select((down % threads).eq(0) | (down > 4 * threads), 1, threads)
        most_filters = round_up(ceil_div(filters, across), tiling.columns)
        tasks = down * ceil_div(filters, most_filters)
        status = native.run_tasks(builder, threads, tasks, "task", slots, most_patches, most_filters)
        with builder.when(status.eq(_NOT_FINITE)):
            builder.ret(invoke(builder, convolve, native.locate(builder, Winograd, slots, "direct"), returns=STATUS))
        builder.ret(status)
