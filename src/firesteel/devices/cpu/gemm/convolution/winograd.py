"""3x3 convolution by Winograd's minimal filtering, with a quarter of the multiplications.

Each 6x6 patch of the image and each filter is evaluated at 36 points. There the convolution is 36 independent GEMMs
over the channels, whose results are interpolated back to 4x4 outputs. A task is a chunk of patches by a block of
filters. A worker keeps whichever of the two its next task shares. In three dimensions, the taps along the first axis
count as more channels.

If an output is not finite, the direct form runs again, and puts such values where eager does.
"""

from typing import NamedTuple

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import tiles, transforms, weights, workers
from firesteel.devices.cpu.gemm.convolution.addresses import fill_evenly
from firesteel.devices.cpu.gemm.convolution.direct import Direct
from firesteel.devices.cpu.gemm.convolution.geometry import loops
from firesteel.devices.cpu.gemm.convolution.tiles import IndirectProduct, Tiles
from firesteel.devices.cpu.gemm.convolution.transforms import NOT_FINITE, OUTPUTS, PATCH, POINTS, TAPS
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, STATUS, Field, at
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, Integer, IRValue, ceil_div, round_up


class Winograd(NamedTuple):
    """There is one group."""

    direct: Direct
    convolve: Field  # the routine of `direct.emit_direct`
    tiles: Tiles  # for whole vectors of filters
    evaluate: Field  # the function of `emit_evaluate`, or 0 if the weight's panels are followed by all its blocks
    block: Field  # filters
    slice: Field  # The channels that are evaluated at a time. If there are more, the filters are not kept.
    chunk: Field  # patches


def filter_plane(filters: Integer, depth: Integer) -> Integer:
    """Elements from one point of a block of evaluated filters to the next. Each point has panels of all the filters."""
    return filters * depth + PAD


def emit_evaluate(module: Module, tiling: Tiling) -> None:
    """`void entry(ptr panel, tap_pitch, ptr evaluated, plane, filters, channels, squares)`, for one panel."""
    vector = F32[tiling.lanes]
    with module.function(ENTRY, [PTR, I64, PTR] + [I64] * 4) as builder:
        panel, tap_pitch, evaluated, plane, filters, channels, squares = builder.arguments
        with loops(builder, squares, channels) as (square, channel), builder.loop(0, filters, tiling.lanes) as column:
            source = at(panel, ELEMENT, square * (TAPS * TAPS) * tap_pitch + channel * tiling.columns + column)
            taps = [builder.load(vector, source, tap_pitch * tap) for tap in range(TAPS * TAPS)]
            target = at(evaluated, ELEMENT, (square * channels + channel) * tiling.columns + column)
            transforms.evaluate(transforms.of_filter, [taps[x::TAPS] for x in range(TAPS)], target, plane)


class _Worker:
    def __init__(self, builder: Builder, tiling: Tiling, ragged: bool) -> None:
        self.builder, self.tiling, self.ragged = builder, tiling, ragged
        self.plan = plan = native.read(builder, Winograd, builder.arguments[0])
        self.convolution, geometry = plan.direct.convolution, plan.direct.convolution.geometry
        self.squares, self.depth = geometry.deep.taps, geometry.deep.taps * plan.slice
        self.image_plane, self.sum_plane = plan.chunk * self.depth + PAD, plan.chunk * plan.block + PAD
        self.filter_plane, self.staged_pitch = filter_plane(plan.block, self.depth), (plan.slice + 1) * tiling.columns
        self.panel_pitch = geometry.taps * plan.direct.tap_pitch
        sizes = [
            ceil_div(geometry.channels, plan.slice) * POINTS * self.image_plane,
            builder.select(plan.evaluate.ne(0), POINTS * self.filter_plane, 0),
            POINTS * self.sum_plane,
            geometry.taps * self.staged_pitch,
            builder.max(geometry.channels, geometry.filters),
            plan.block,
            *[2 * plan.chunk] * 2,
        ]
        areas = native.scratch(builder, sizes)
        self.images, self.evaluated, self.sums, self.staged, self.zeros, self.unused, self.sources, self.targets = areas
        builder.clear(self.zeros, sizes[4] * ELEMENT)
        fill_evenly(self.sources, plan.chunk, self.images, self.depth)
        fill_evenly(self.targets, plan.chunk, self.sums, plan.block)
        self.probe = transforms.FiniteProbe(builder)

    def emit(self) -> None:
        builder, plan, geometry = self.builder, self.plan, self.convolution.geometry
        (blocks, chunks), patches = _counts(plan), transforms.count_patches(self.convolution)
        held_patches, held_filters = workers.Held(builder), workers.Held(builder)
        by_chunk = plan.slice < geometry.channels
        with workers.each_task(builder) as task:
            block = builder.select(by_chunk, task % blocks, task // chunks)
            chunk = builder.select(by_chunk, task // blocks, task % chunks)
            first_patch, first_filter = chunk * plan.chunk, block * plan.block
            count = builder.min(patches - first_patch, plan.chunk)
            filters = builder.min(geometry.filters - first_filter, plan.block)
            with held_patches.unless(chunk), builder.loop(0, count) as patch:
                self._evaluate_patch(first_patch, patch)
            with builder.loop(0, geometry.channels, plan.slice) as channel:
                channels = builder.min(geometry.channels - channel, plan.slice)
                with builder.when(plan.evaluate.ne(0)), held_filters.unless(block * geometry.channels + channel):
                    self._evaluate_filters(first_filter, filters, channel, channels)
                self._multiply(block, count, filters, channel, channels)
            with builder.loop(0, count) as patch:
                self._interpolate(first_patch, patch, first_filter, filters)
        builder.ret(self.probe.status)

    def _evaluate_patch(self, first: IRValue, patch: IRValue) -> None:
        builder, geometry, length = self.builder, self.convolution.geometry, self.plan.slice
        with builder.loop(0, self.squares) as square:
            pixels = transforms.pixels_of(self.convolution, first + patch, square, self.zeros)
            with builder.loop(0, ceil_div(geometry.channels, length)) as number:
                channels = builder.min(geometry.channels - number * length, length)
                start = number * POINTS * self.image_plane + patch * self.depth + square * channels
                # A partial vector is written whole, over what comes later.
                for channel, count in transforms.each_vector(channels, self.ragged):
                    columns = transforms.columns_of(
                        pixels, PATCH, number * length + channel, count, geometry.image_pitch
                    )
                    target = at(self.images, ELEMENT, start + channel)
                    transforms.evaluate(transforms.of_image, columns, target, self.image_plane)

    def _panel(self, filter: IRValue) -> IRValue:
        return at(self.convolution.weight.address, ELEMENT, filter // self.tiling.columns * self.panel_pitch)

    def _evaluate_filters(self, first: IRValue, filters: IRValue, channel: IRValue, channels: IRValue) -> None:
        builder, plan, width, packs = self.builder, self.plan, self.tiling.columns, self.plan.direct.pack.ne(0)
        with builder.loop(0, filters, width) as column:
            count = builder.min(filters - column, width)
            with builder.when(packs):
                ranges = first + column, count, channel, channels
                weights.pack(builder, plan.direct.pack, self.staged, self.staged_pitch, 0, *ranges)
            panel = builder.select(packs, self.staged, at(self._panel(first + column), ELEMENT, channel * width))
            pitch = builder.select(packs, self.staged_pitch, plan.direct.tap_pitch)
            target = at(self.evaluated, ELEMENT, column * self.depth)
            native.invoke(
                builder, plan.evaluate, panel, pitch, target, self.filter_plane, count, channels, self.squares
            )

    def _multiply(self, block: IRValue, count: IRValue, filters: IRValue, channel: IRValue, channels: IRValue) -> None:
        builder, plan, geometry = self.builder, self.plan, self.convolution.geometry
        stored = self._panel(geometry.filters + self.tiling.columns - 1)
        stored = at(stored, ELEMENT, block * POINTS * self.filter_plane)
        evaluated = builder.select(plan.evaluate.ne(0), self.evaluated, stored)
        # With slices, each fetches its share of the next block's weights. Otherwise a point fetches the next point's.
        sliced, following = (plan.slice < geometry.channels) & plan.direct.in_order.ne(0), (block + 1) * plan.block
        raw = at(self.convolution.weight.address, ELEMENT, following * geometry.channels * geometry.taps)
        following = builder.select(plan.direct.pack.ne(0), raw, self._panel(following))
        share = plan.block * self.depth * (TAPS * TAPS * ELEMENT // POINTS)
        with builder.loop(0, POINTS) as point:
            turn, own = channel // plan.slice * POINTS + point, at(evaluated, ELEMENT, point * self.filter_plane)
            product = IndirectProduct(
                rows=count,
                columns=round_up(filters, self.tiling.lanes),
                depth=self.squares * channels,
                sources=self.sources,
                source_shift=turn * self.image_plane * ELEMENT,
                weights=own,
                panel_pitch=self.depth * self.tiling.columns,
                targets=self.targets,
                target_shift=point * self.sum_plane * ELEMENT,
                accumulates=channel,
                ahead=builder.select(sliced, at(following, share, turn), at(own, ELEMENT, self.filter_plane)),
                ahead_bytes=builder.select(sliced, share, self.filter_plane * ELEMENT),
            )
            tiles.multiply(builder, plan.tiles, product)

    def _interpolate(self, first_patch: IRValue, patch: IRValue, first: IRValue, filters: IRValue) -> None:
        builder, (geometry, _, _, _, bias, store) = self.builder, self.convolution
        pixels = transforms.pixels_of(self.convolution, first_patch + patch, None, at(self.unused, -ELEMENT, first))
        biases = builder.select(bias.base.ne(0), bias.address.to(PTR), self.zeros)
        for column, count in transforms.each_vector(filters, self.ragged):
            added = vectors.load_first(builder, F32[self.tiling.lanes], at(biases, ELEMENT, first + column), count)
            sums = at(self.sums, ELEMENT, patch * self.plan.block + column)
            filter = builder.opaque(first + column)
            for x, values in transforms.interpolate(transforms.to_outputs, sums, self.sum_plane):
                self.probe.show(values)
                for y, value in enumerate(values):
                    pixel = at(builder.load(PTR, pixels, y * OUTPUTS + x), ELEMENT, filter)
                    vectors.store_first(value + added, pixel, count)
                    builder.prefetch(at(pixel, OUTPUTS, geometry.result_pitch))
        (plane, top, left), (_, down, across) = transforms.corner(self.convolution, first_patch + patch), geometry.axes
        with builder.loop(top, builder.min(top + OUTPUTS, down.outputs)) as row:
            pixel = (plane * down.outputs + row) * across.outputs + left
            store.run(builder, 0, pixel, builder.min(across.outputs - left, OUTPUTS), first, filters)


def _counts(plan: Winograd) -> tuple[IRValue, IRValue]:
    """The blocks and the chunks."""
    convolution = plan.direct.convolution
    return ceil_div(convolution.geometry.filters, plan.block), ceil_div(
        transforms.count_patches(convolution), plan.chunk
    )


def emit_winograd(module: Module, tiling: Tiling, ragged: bool) -> None:
    """A routine whose slots are a `Winograd`. Unless `ragged`, channels and filters are whole vectors."""
    with module.function(workers.WORKER, workers.PARAMETERS, STATUS, exported=False) as builder:
        _Worker(builder, tiling, ragged).emit()
    with module.function(ENTRY, [PTR], STATUS) as builder:
        (slots,) = builder.arguments
        plan = native.read(builder, Winograd, slots)
        convolution, (blocks, chunks) = plan.direct.convolution, _counts(plan)
        work = transforms.count_patches(convolution) * POINTS * convolution.geometry.filters
        status = workers.run(
            builder,
            slots,
            blocks * chunks,
            workers.repaid_by(work * convolution.geometry.channels * convolution.geometry.deep.taps),
        )
        with builder.when(status.eq(NOT_FINITE)):
            builder.ret(native.invoke(builder, plan.convolve, slots, returns=STATUS))
        builder.ret(status)
