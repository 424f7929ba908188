"""The gradient of a convolution's weight: a sum over all output pixels, in direct, Winograd's or depthwise form.

A task sums a block of filters by a block of channels over a share of the pixels, in its own memory, and then writes
that in PyTorch's layout. If there are too few blocks for the threads, the shares' sums are added up afterwards.
"""

import abc
from typing import NamedTuple

from firesteel.core.code import OUT_OF_MEMORY
from firesteel.devices.cpu import bounds, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import depthwise, tiles, transforms, workers
from firesteel.devices.cpu.gemm.convolution.addresses import AddressTables
from firesteel.devices.cpu.gemm.convolution.depthwise import LineTables, Strip
from firesteel.devices.cpu.gemm.convolution.geometry import Convolution, loops
from firesteel.devices.cpu.gemm.convolution.tiles import IndirectProduct, Tiles
from firesteel.devices.cpu.gemm.convolution.transforms import NOT_FINITE, OUTPUTS, PATCH, POINTS, TAPS
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, STATUS, Field, at
from firesteel.devices.cpu.gemm.packing import spans
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, VOID, Index, IRValue, ceil_div, round_up

DEPTHWISE_BLOCK = 256
_TASKS_PER_THREAD = 3
_SMALL_WEIGHT = 3  # times smaller than a thread's share of the image and the gradient


class WeightGradient(NamedTuple):
    """A depthwise convolution counts as one group, whose filters have one channel."""

    convolution: Convolution
    unpack: Field
    groups: Field
    filters: Field
    block_filters: Field
    block_channels: Field
    chunk: Field  # how many pixels or patches are packed at a time
    tiles: Tiles = Tiles(0, 0)
    merged: Field = 1  # as for `AddressTables`; if above 1, a block has all the channels
    fallback: Field = 0  # the routine to call if a sum is not finite, and its slots
    fallback_slots: Field = 0
    shares: Field = 0  # The routine fills in the rest.
    partial_sums: Field = 0

    @property
    def blocks(self) -> tuple[IRValue, IRValue]:
        return ceil_div(self.filters, self.block_filters), ceil_div(
            self.convolution.geometry.channels, self.block_channels
        )

    @property
    def elements(self) -> IRValue:
        return self.groups * self.filters * self.convolution.geometry.channels * self.convolution.geometry.taps


class _Summation(abc.ABC):
    """A worker. `sums` has a row of filters for each channel and tap, in that order."""

    sums: IRValue

    def __init__(self, builder: Builder, tiling: Tiling, plan: WeightGradient) -> None:
        self.builder, self.tiling, self.plan, self.convolution = builder, tiling, plan, plan.convolution
        self.geometry, self.vector = plan.convolution.geometry, F32[tiling.lanes]
        self.sums_pitch: Index = plan.block_filters + PAD

    @staticmethod
    @abc.abstractmethod
    def size(convolution: Convolution) -> tuple[IRValue, IRValue]:
        """How many units there are to share out, and how many multiply-adds they take."""

    @abc.abstractmethod
    def add_up(self, first: IRValue, end: IRValue) -> None:
        """Sets `sums` from a range of units that is not empty."""

    def emit(self) -> None:
        builder, plan, geometry = self.builder, self.plan, self.geometry
        (across, down), units = plan.blocks, self.size(self.convolution)[0]
        with workers.each_task(builder) as task:
            share, block = task // (plan.groups * across * down), task % (plan.groups * across * down)
            self.group = block // (across * down)
            self.filter, self.channel = block // down % across * plan.block_filters, block % down * plan.block_channels
            self.filters = builder.min(plan.filters - self.filter, plan.block_filters)
            self.channels = builder.min(geometry.channels - self.channel, plan.block_channels)
            self.add_up(units * share // plan.shares, units * (share + 1) // plan.shares)
            partial = plan.partial_sums + (share - 1) * plan.elements * ELEMENT
            place = ((self.group * plan.filters + self.filter) * geometry.channels + self.channel) * geometry.taps
            target = at(builder.select(share > 0, partial, self.convolution.weight.address), ELEMENT, place)
            pitch, length = geometry.channels * geometry.taps, self.channels * geometry.taps
            native.invoke(builder, plan.unpack, self.sums, self.sums_pitch, target, pitch, self.filters, length)


class _DirectSummation(_Summation):
    """The depth of the GEMM is a chunk of pixels. Its left operand is packed in columns one vector wide."""

    @staticmethod
    def size(convolution: Convolution) -> tuple[IRValue, IRValue]:
        geometry = convolution.geometry
        return geometry.pixels, geometry.pixels * geometry.groups * geometry.filters * geometry.channels * geometry.taps

    def __init__(self, builder: Builder, tiling: Tiling, plan: WeightGradient) -> None:
        super().__init__(builder, tiling, plan)
        self.tables = AddressTables(builder, self.convolution, plan.chunk, plan.merged)
        rows = self.geometry.taps * plan.block_channels
        self.column_pitch, self.panel_pitch = plan.chunk * tiling.lanes + PAD, plan.chunk * tiling.columns + PAD
        self.runs = self.geometry.taps // plan.merged
        self.run_pitch = ceil_div(plan.merged * plan.block_channels, tiling.lanes) * self.column_pitch
        sizes = [self.runs * self.run_pitch, plan.block_filters // tiling.columns * self.panel_pitch]
        areas = native.scratch(builder, [*sizes, rows * self.sums_pitch, 2 * rows, 2 * rows, *self.tables.sizes])
        self.images, self.grads, self.sums, self.sources, self.targets = areas[:5]
        self.tables.place(areas[5:])

    def _pack(
        self, table: IRValue, pixels: IRValue, first: IRValue, count: IRValue, packed: IRValue, width: int
    ) -> None:
        """Copies a range of channels of the pixels in a table to panels of a width."""
        builder, pitch = self.builder, self.plan.chunk * width + PAD
        with builder.loop(0, pixels) as pixel:
            source = at(builder.load(PTR, table, pixel), ELEMENT, first)
            for start, lanes in spans(builder, count, self.vector.lanes):
                value = vectors.load_first(builder, self.vector, at(source, ELEMENT, start), lanes)
                place = (start >> width.bit_length() - 1) * pitch + (start & width - 1)
                builder.store(value, at(packed, ELEMENT, pixel * width), place)

    def add_up(self, first: IRValue, end: IRValue) -> None:
        builder, geometry, tables, lanes = self.builder, self.geometry, self.tables, self.tiling.lanes
        plan = self.plan
        with loops(builder, self.runs, plan.merged, self.channels) as (run, step, channel):
            tap, element = run * plan.merged + step, step * self.channels + channel
            row, place = tap * self.channels + channel, element // lanes * self.column_pitch + element % lanes
            builder.store(at(self.images, ELEMENT, run * self.run_pitch + place), self.sources, row)
            builder.store(at(self.sums, ELEMENT, (channel * geometry.taps + tap) * self.sums_pitch), self.targets, row)
        with builder.loop(first, end, plan.chunk) as start:
            pixels = tables.fill(start, builder.min(start + plan.chunk, end), [builder.value(0)] * 3)
            filter, channel = self.group * geometry.filters + self.filter, self.group * geometry.channels + self.channel
            self._pack(tables.targets, pixels, filter, self.filters, self.grads, self.tiling.columns)
            with builder.loop(0, self.runs) as run:
                table = builder.offset(tables.sources, I64, run * tables.pitch)
                packed = at(self.images, ELEMENT, run * self.run_pitch)
                self._pack(table, pixels, channel, plan.merged * self.channels, packed, lanes)
            operands = self.sources, 0, self.grads, self.panel_pitch, self.targets, 0
            product = IndirectProduct(
                geometry.taps * self.channels, round_up(self.filters, lanes), pixels, *operands, start - first
            )
            tiles.multiply(builder, plan.tiles, product._replace(**self._next_chunk(start + pixels)))

    def _next_chunk(self, start: IRValue) -> dict[str, IRValue]:
        """The memory to fetch ahead: the image's if it is pixel for pixel the wider, and else the gradient's."""
        builder, (geometry, image, _, grad, *_) = self.builder, self.convolution
        of_image = (
            geometry.taps.eq(1) & geometry.across.size.eq(geometry.across.outputs) & (self.channels > self.filters)
        )
        pitch = builder.select(of_image, geometry.image_pitch, geometry.result_pitch)
        ahead = builder.select(of_image, image.address, grad.address) + start * pitch
        return {"ahead": ahead, "ahead_bytes": self.plan.chunk * pitch}


class _WinogradSummation(_Summation):
    """At each point the depth of the GEMM is a chunk of patches."""

    @staticmethod
    def size(convolution: Convolution) -> tuple[IRValue, IRValue]:
        patches, geometry = transforms.count_patches(convolution), convolution.geometry
        return patches, patches * POINTS * geometry.filters * geometry.channels * geometry.deep.taps

    def __init__(self, builder: Builder, tiling: Tiling, plan: WeightGradient, ragged: bool) -> None:
        super().__init__(builder, tiling, plan)
        self.ragged, self.squares = ragged, self.geometry.deep.taps
        rows, widest = self.squares * plan.block_channels, builder.max(self.geometry.channels, self.geometry.filters)
        self.planes = plan.chunk * rows + PAD, plan.chunk * plan.block_filters + PAD, rows * plan.block_filters + PAD
        sizes = [*(POINTS * plane for plane in self.planes), rows * TAPS * TAPS * self.sums_pitch, 2 * rows, 2 * rows]
        areas = native.scratch(builder, [*sizes, widest])
        self.images, self.grads, self.products, self.sums, self.sources, self.targets, self.zeros = areas
        builder.clear(self.zeros, widest * ELEMENT)
        self.probe, self.held = transforms.FiniteProbe(builder), workers.Held(builder)

    def emit(self) -> None:
        super().emit()
        self.builder.ret(self.probe.status)

    def _evaluate(self, start: IRValue, patches: IRValue, square: IRValue | None) -> None:
        """The image at a tap of the first axis, in columns one vector wide, or else the gradient, in panels."""
        first, total, packed, width, plane = self.filter, self.filters, self.grads, self.tiling.columns, self.planes[1]
        along: transforms.Line = transforms.of_outputs
        side, pitch = OUTPUTS, self.geometry.result_pitch
        if square is not None:
            first, total, width, plane = self.channel, self.channels, self.tiling.lanes, self.planes[0]
            along, side, pitch = transforms.of_image, PATCH, self.geometry.image_pitch
            packed = at(self.images, ELEMENT, square * self.plan.block_channels * self.plan.chunk)
        with self.builder.loop(0, patches) as patch:
            pixels = transforms.pixels_of(self.convolution, start + patch, square, self.zeros)
            for channel, count in transforms.each_vector(total, self.ragged):
                place = ((channel >> width.bit_length() - 1) * self.plan.chunk + patch) * width + (channel & width - 1)
                columns = transforms.columns_of(pixels, side, first + channel, count, pitch)
                transforms.evaluate(along, columns, at(packed, ELEMENT, place), plane)

    def _multiply(self, patches: IRValue, point: IRValue, accumulates: IRValue) -> None:
        image_plane, grad_plane, product_plane = (plane * ELEMENT for plane in self.planes)
        product = IndirectProduct(
            rows=self.squares * self.channels,
            columns=round_up(self.filters, self.tiling.lanes),
            depth=patches,
            sources=self.sources,
            source_shift=point * image_plane,
            weights=at(self.grads, grad_plane, point),
            panel_pitch=self.plan.chunk * self.tiling.columns,
            targets=self.targets,
            target_shift=point * product_plane,
            accumulates=accumulates,
            ahead=at(self.grads, grad_plane, point + 1),
            ahead_bytes=grad_plane,
        )
        tiles.multiply(self.builder, self.plan.tiles, product)

    def add_up(self, first: IRValue, end: IRValue) -> None:
        builder, plan, lanes = self.builder, self.plan, self.tiling.lanes
        with loops(builder, self.squares, self.channels) as (square, channel):
            row, place = (
                square * self.channels + channel,
                (square * plan.block_channels + (channel & -lanes)) * plan.chunk,
            )
            builder.store(at(self.images, ELEMENT, place + (channel & lanes - 1)), self.sources, row)
            builder.store(
                at(self.products, ELEMENT, (channel * self.squares + square) * plan.block_filters), self.targets, row
            )
        with builder.loop(first, end, plan.chunk) as start:
            patches = builder.min(end - start, plan.chunk)
            with builder.loop(0, self.squares) as square:
                self._evaluate(start, patches, square)
            with self.held.unless(start * plan.filters + self.filter):
                self._evaluate(start, patches, None)
            with builder.loop(0, POINTS) as point:
                self._multiply(patches, point, start - first)
        with builder.loop(0, self.channels * self.squares) as row, builder.loop(0, self.filters, lanes) as filter:
            sums = at(self.sums, ELEMENT, row * (TAPS * TAPS) * self.sums_pitch + filter)
            products = at(self.products, ELEMENT, row * plan.block_filters + filter)
            for x, values in transforms.interpolate(transforms.to_filter, products, self.planes[2]):
                self.probe.show(values)
                for y, value in enumerate(values):
                    builder.store(value, sums, self.sums_pitch * (y * TAPS + x))


class _DepthwiseSummation(_Summation):
    @staticmethod
    def size(convolution: Convolution) -> tuple[IRValue, IRValue]:
        return depthwise.count_units(convolution), depthwise.work_of(convolution)

    def __init__(self, builder: Builder, tiling: Tiling, plan: WeightGradient, strip: Strip) -> None:
        super().__init__(builder, tiling, plan)
        self.strip, self.tables, self.sums_pitch = (
            strip,
            LineTables(builder, self.convolution, strip),
            DEPTHWISE_BLOCK + PAD,
        )
        self.sums, *areas = native.scratch(builder, [self.geometry.taps * self.sums_pitch, *self.tables.sizes])
        self.tables.place(areas)

    def add_up(self, first: IRValue, end: IRValue) -> None:
        builder, lanes, tap_bytes = self.builder, self.strip.lanes, self.builder.value(self.sums_pitch * ELEMENT)
        builder.clear(self.sums, self.geometry.taps * tap_bytes)
        with builder.loop(first, end) as unit:
            self.tables.sweep(
                unit,
                self.convolution.result.address,
                self.sums.to(I64),
                tap_bytes,
                (self.filter, self.filter + self.filters),
            )
        last = round_up(self.filters, lanes) - lanes
        with builder.loop(0, self.geometry.taps) as tap:
            sums = at(self.sums, tap_bytes, tap)
            builder.store(builder.load(F32[lanes], sums, last), sums, self.filters - lanes)  # the overlapping vector


def _emit_routine(module: Module, tiling: Tiling, kind: type[_Summation], *options: Strip | bool) -> None:
    with module.function(workers.WORKER, workers.PARAMETERS, STATUS, exported=False) as builder:
        kind(builder, tiling, native.read(builder, WeightGradient, builder.arguments[0]), *options).emit()
    with module.function(ENTRY, [PTR], STATUS) as builder:
        plan = native.read(builder, WeightGradient, builder.arguments[0])
        (units, work), (across, down), weight = (
            kind.size(plan.convolution),
            plan.blocks,
            plan.convolution.weight.address,
        )
        with builder.when(units.eq(0)):
            builder.clear(weight.to(PTR), plan.elements * ELEMENT)
            builder.ret(builder.const(STATUS, 0))
        threads, blocks = workers.repaid_by(work), plan.groups * across * down
        enough = (blocks % threads).eq(0) | (blocks >= _TASKS_PER_THREAD * threads)
        geometry = plan.convolution.geometry
        # Pixels that stay with their core are worth more than the partial sums cost, if the weight is small.
        enough &= (
            geometry.pixels * (geometry.image_pitch + geometry.result_pitch)
            < _SMALL_WEIGHT * threads * plan.elements * ELEMENT
        )
        shares = builder.select(enough, 1, builder.min(threads, units))
        size = (shares - 1) * plan.elements * ELEMENT + 1
        partial_sums = builder.call("malloc", PTR, size)
        with builder.when(partial_sums.eq(0)):
            builder.ret(builder.const(STATUS, OUT_OF_MEMORY))
        bounds.share_memory(builder, partial_sums, size)
        slots = native.write(builder, plan._replace(shares=shares, partial_sums=partial_sums.to(I64)))
        status = workers.run(builder, slots, shares * blocks, threads)
        with builder.loop(0, shares - 1) as share:
            for start, count in spans(builder, plan.elements, tiling.lanes):
                places = at(weight, ELEMENT, start), at(partial_sums, ELEMENT, share * plan.elements + start)
                total, part = (vectors.load_first(builder, F32[tiling.lanes], place, count) for place in places)
                vectors.store_first(total + part, places[0], count)
        builder.call("free", VOID, partial_sums)
        with builder.when(status.eq(NOT_FINITE)):
            builder.ret(native.invoke(builder, plan.fallback, plan.fallback_slots.to(PTR), returns=STATUS))
        builder.ret(status)


def emit_direct(module: Module, tiling: Tiling) -> None:
    """This and the next two are routines whose slots are a `WeightGradient`."""
    _emit_routine(module, tiling, _DirectSummation)


def emit_winograd(module: Module, tiling: Tiling, ragged: bool) -> None:
    _emit_routine(module, tiling, _WinogradSummation, ragged)


def emit_depthwise(module: Module, tiling: Tiling, strip: Strip) -> None:
    depthwise.emit_gradient_strips(module, tiling, strip, DEPTHWISE_BLOCK + PAD)
    _emit_routine(module, tiling, _DepthwiseSummation, strip)
