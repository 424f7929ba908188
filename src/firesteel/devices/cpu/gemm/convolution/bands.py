"""A depthwise convolution in two dimensions with its neighbours, one line at a time.

The convolution before it writes to a ring of a few lines, and the pointwise one after it reads a single line. Both are
in the worker's own memory. A stage is told of a tensor whose current line happens to lie there.
"""

import itertools
from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import depthwise, tiles, weights, workers
from firesteel.devices.cpu.gemm.convolution.addresses import AddressTables
from firesteel.devices.cpu.gemm.convolution.depthwise import SEGMENT, Depthwise, LineTables, Strip
from firesteel.devices.cpu.gemm.convolution.direct import Direct
from firesteel.devices.cpu.gemm.convolution.geometry import ADDRESS, Convolution, Start
from firesteel.devices.cpu.gemm.convolution.tiles import IndirectProduct
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, STATUS, Field, at
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import I64, PTR, Index, IRValue, ceil_div, round_up

_TASKS_PER_WORKER = 4
_SIZE, _START = -2, -1  # in place of a stage's first pixel


class Neighbour(NamedTuple):
    function: Field = 0  # that of `emit_neighbour`, or 0 if there is none
    slots: Field = 0  # a `Direct` with one group
    work: Field = 0  # multiply-adds for each pixel


class BandStore(NamedTuple):
    """The number of a store's arguments, and a bit for each that stands for the lines in the worker's memory."""

    arguments: Field = 0
    mask: Field = 0


class Chain(NamedTuple):
    depthwise: Depthwise
    before: Neighbour
    after: Neighbour
    store_before: BandStore
    store: BandStore


def emit_neighbour(module: Module, tiling: Tiling) -> None:
    """`i64 entry(Direct *, ptr memory, image, result, store_arguments, first, end)` computes a range of pixels.

    With `first` at `_SIZE` it returns the elements of memory that it needs, and at `_START` it prepares them.
    """
    with module.function(ENTRY, [PTR, PTR] + [I64] * 5, I64) as builder:
        slots, memory, image, result, arguments, first, end = builder.arguments
        direct = native.read(builder, Direct, slots)
        convolution = direct.convolution._replace(image=Start(image), result=Start(result))
        (geometry, _, weight, _, bias, store), packs = convolution, direct.pack.ne(0)
        tables, panel_pitch = (
            AddressTables(builder, convolution, tiling.chunk, direct.merged),
            geometry.taps * direct.tap_pitch,
        )
        sizes = [builder.select(packs, ceil_div(geometry.filters, tiling.columns) * panel_pitch, 0), *tables.sizes]
        *starts, size = itertools.accumulate((round_up(each, PAD) for each in sizes), initial=builder.value(0))
        with builder.when(first.eq(_SIZE)):
            builder.ret(size)
        own, *areas = (at(memory, ELEMENT, start) for start in starts)
        tables.place(areas)
        with builder.when(first.eq(_START)):
            with builder.when(packs):
                weights.pack(builder, direct.pack, own, direct.tap_pitch, 0, 0, geometry.filters, 0, geometry.channels)
            builder.ret(size)
        chunk = native.even_share(end - first, builder.min(direct.chunk, tiling.chunk), tiling.rows)
        with builder.loop(first, end, chunk) as start:
            rows = tables.fill(
                start, builder.min(start + chunk, end), [builder.value(0)] * 3, direct.tap_pitch * ELEMENT
            )
            product = IndirectProduct(
                rows=rows,
                columns=geometry.filters,
                depth=geometry.channels * direct.merged,
                sources=tables.sources,
                source_shift=0,
                weights=builder.select(packs, own.to(I64), weight.address),
                panel_pitch=panel_pitch,
                targets=tables.targets,
                target_shift=0,
                bias=builder.select(bias.base.ne(0), bias.address, 0),
                runs=tables.runs,
                run_starts=tables.run_starts,
                table_pitch=tables.pitch,
                ahead=tables.sources,
            )
            tiles.multiply(builder, direct.tiles, product)
            store._replace(arguments=arguments).run(builder, 0, start, rows, 0, geometry.filters)


class _ChainWorker:
    def __init__(self, builder: Builder, strip: Strip) -> None:
        self.builder, self.chain = builder, native.read(builder, Chain, builder.arguments[0])
        self.convolution, (_, before, after, *stores) = self.chain.depthwise.convolution, self.chain
        self.geometry = geometry = self.convolution.geometry
        self.has_before, self.has_after = before.function.ne(0), after.function.ne(0)
        self.ring_lines = (geometry.down.taps - 1) * geometry.down.dilation + 1
        self.ring_pitch = round_up(geometry.across.size * geometry.groups, PAD) + PAD
        self.tables = LineTables(builder, self.convolution, strip, self._input_line)
        sizes = [
            builder.select(self.has_before, self.ring_lines * self.ring_pitch, 0),
            geometry.across.outputs * geometry.groups,
        ]
        sizes += [self._prepare(each, builder.const(PTR, 0), _SIZE) for each in (before, after)]
        sizes += [store.arguments * (ADDRESS // ELEMENT) for store in stores]
        areas = native.scratch(builder, [*sizes, *self.tables.sizes])
        self.ring, self.line, self.before, self.after, self.arguments_before, self.arguments = areas[: len(sizes)]
        self.tables.place(areas[len(sizes) :])
        self._prepare(before, self.before, _START)
        self._prepare(after, self.after, _START)

    def _prepare(self, stage: Neighbour, memory: IRValue, request: int) -> IRValue:
        size = self.builder.variable(0)
        with self.builder.when(stage.function.ne(0)):
            size.set(self._call(stage, memory, 0, 0, 0, request, 0))
        return size.get()

    def _call(self, stage: Neighbour, memory: IRValue, *arguments: Index) -> IRValue:
        return native.invoke(self.builder, stage.function, stage.slots.to(PTR), memory, *arguments, returns=I64)

    def _input_line(self, number: IRValue) -> IRValue:
        in_ring = at(self.ring, ELEMENT, number % self.ring_lines * self.ring_pitch).to(I64)
        return self.builder.select(
            self.has_before, in_ring, self.convolution.image.address + number * self.geometry.line_pitch
        )

    def _with_band(self, given: IRValue, store: BandStore, own: IRValue, tensor: IRValue) -> IRValue:
        """A copy of a store's arguments, with `tensor` for those that have no memory."""
        builder = self.builder
        with builder.loop(0, store.arguments) as place:
            is_band = (store.mask >> builder.min(place, 63) & 1).ne(0)
            builder.store(builder.select(is_band, tensor, builder.load(I64, given.to(PTR), place)), own, place)
        return own.to(I64)

    def _produce(self, number: IRValue) -> None:
        chain, width = self.chain, self.geometry.across.size
        stage = native.read(self.builder, Convolution, chain.before.slots.to(PTR))
        tensor = self._input_line(number) - number * self.geometry.line_pitch
        arguments = self._with_band(stage.store.arguments, chain.store_before, self.arguments_before, tensor)
        self._call(
            chain.before, self.before, stage.image.address, tensor, arguments, number * width, (number + 1) * width
        )

    def _finish(self, line: IRValue) -> None:
        builder, chain, geometry, (_, _, weight, result, _, store) = (
            self.builder,
            self.chain,
            self.geometry,
            self.convolution,
        )
        width, segments = geometry.across.outputs, ceil_div(geometry.across.outputs, SEGMENT)
        tensor = builder.select(
            self.has_after, self.line.to(I64) - line * width * geometry.result_pitch, result.address
        )
        store = store._replace(arguments=self._with_band(store.arguments, chain.store, self.arguments, tensor))
        with builder.loop(line * segments, (line + 1) * segments) as unit:
            pixels = self.tables.sweep(unit, tensor, weight.address, geometry.image_pitch, (0, geometry.groups))
            store.run(builder, 0, *pixels, 0, geometry.groups)
        with builder.when(self.has_after):
            stage = native.read(builder, Convolution, chain.after.slots.to(PTR))
            addresses = tensor, stage.result.address, stage.store.arguments
            self._call(chain.after, self.after, *addresses, line * width, (line + 1) * width)

    def emit(self) -> None:
        builder, geometry, down, tasks = self.builder, self.geometry, self.geometry.down, self.builder.arguments[2]
        following, made = builder.variable(0), builder.variable(0)  # the next line of the result, and of the ring
        with (
            workers.each_task(builder) as task,
            builder.loop(*(geometry.lines * (task + n) // tasks for n in (0, 1))) as line,
        ):
            image, top = line // down.outputs * down.size, down.position(line % down.outputs, 0)
            first, end = (image + builder.min(builder.max(y, 0), down.size) for y in (top, top + self.ring_lines))
            with builder.when(self.has_before):
                made.set(builder.select(line.eq(following.get()), builder.max(made.get(), first), first))
                with builder.loop(made.get(), end) as number:
                    self._produce(number)
                    made.set(number + 1)
            following.set(line + 1)
            self._finish(line)


def emit_chain(module: Module, tiling: Tiling, strip: Strip) -> None:
    """A routine whose slots are a `Chain`."""
    depthwise.emit_strips(module, tiling, strip)
    with module.function(workers.WORKER, workers.PARAMETERS, STATUS, exported=False) as builder:
        _ChainWorker(builder, strip).emit()
    with module.function(ENTRY, [PTR], STATUS) as builder:
        (convolution, _), before, after, *_ = native.read(builder, Chain, builder.arguments[0])
        geometry = convolution.geometry
        threads = workers.repaid_by(depthwise.work_of(convolution) + geometry.pixels * (before.work + after.work))
        tasks = builder.min(threads * _TASKS_PER_WORKER, geometry.lines)
        builder.ret(workers.run(builder, builder.arguments[0], tasks, threads))
