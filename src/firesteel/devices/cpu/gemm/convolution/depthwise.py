"""Depthwise convolutions, in which each filter reads one channel. A vector holds neighbouring channels.

A strip of output pixels is computed together, so that each pixel of the image is loaded once for a whole run of taps
across. The pixels come from tables of addresses, which also account for padding and for a spread image.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import workers
from firesteel.devices.cpu.gemm.convolution.geometry import ADDRESS, Convolution, is_within, loops
from firesteel.devices.cpu.gemm.microkernels import pinned
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, STATUS, Field, at
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, VOID, Index, IRValue, ceil_div

WIDEST_RUN = 7
SEGMENT = 112
"""The most pixels of a line whose addresses are listed at a time."""

_STRIPS = (8, 7, 4, 2, 1)
_ENTRY = ADDRESS // ELEMENT
_PARAMETERS = [PTR, PTR] + [I64] * 5  # slots, runs, their number, column, the first output, and a range of channels
_TAP_WORK = 4  # A tap takes as long as this many multiply-adds of a GEMM.


class Strip(NamedTuple):
    """What the code of a strip depends on. There are at least `lanes` channels."""

    run: int  # all the taps across, or 1
    stride: int
    lanes: int


class Depthwise(NamedTuple):
    """The weight has a row of channels for each tap."""

    convolution: Convolution
    reversed_taps: Field


class LineTables:
    """Lists the runs of taps for a segment of a line. A run is the address of a table and that of its first tap.

    `line_at` gives the address of a line of the images, by its number, if they are not where the convolution says.
    """

    def __init__(
        self,
        builder: Builder,
        convolution: Convolution,
        strip: Strip,
        line_at: Callable[[IRValue], IRValue] | None = None,
    ) -> None:
        self._builder, self._convolution, self._strip = builder, convolution, strip
        self._line_at = line_at or (lambda line: convolution.image.address + line * convolution.geometry.line_pitch)
        self._held, geometry = workers.Held(builder), convolution.geometry
        self._reach = (geometry.across.taps - 1) * geometry.across.dilation + 1
        self._pitch = (SEGMENT - 1) * strip.stride + self._reach + PAD
        entries = [geometry.deep.taps * geometry.down.taps * self._pitch, self._pitch, 2 * geometry.taps]
        self.sizes = [*(count * _ENTRY for count in entries), geometry.groups]

    def place(self, areas: list[IRValue]) -> None:
        self._tables, self._offsets, self._runs, self._zeros = areas
        self._builder.clear(self._zeros, self._convolution.geometry.image_pitch)

    def _fill(self, line: IRValue, first: IRValue, pixels: IRValue, taps: IRValue, tap_bytes: IRValue) -> IRValue:
        builder, geometry = self._builder, self._convolution.geometry
        (deep, down, across), lanes = geometry.axes, builder.target.lanes // _ENTRY
        columns = (pixels - 1) * self._strip.stride + self._reach
        with self._held.unless(first), builder.loop(0, columns) as column:
            x = first * self._strip.stride - across.padding + column
            exists = (x % across.spread).eq(0) & is_within(x // across.spread, across.size)
            builder.store(builder.select(exists, x // across.spread * geometry.image_pitch, -1), self._offsets, column)
        (number, *position), runs = geometry.locate(line), builder.variable(0)
        with loops(builder, deep.taps, down.taps) as tap:
            z, y = (axis.position(own, step) for axis, own, step in zip(geometry.axes, position, tap))
            source, exists = geometry.image_line(number, z // deep.spread, y // down.spread)
            with builder.when(exists & (z % deep.spread | y % down.spread).eq(0)):
                row = tap[0] * down.taps + tap[1]
                table, start = at(self._tables, ADDRESS, row * self._pitch), self._line_at(source)
                with builder.loop(0, columns, lanes) as column:
                    offsets = builder.load(I64[lanes], self._offsets, column)
                    pixel = builder.select(offsets < 0, self._zeros.to(I64), offsets + start)
                    builder.store(pixel, table, column)
                with builder.loop(0, across.taps, self._strip.run) as x:
                    builder.store(at(table, ADDRESS, x * across.dilation), self._runs, 2 * runs.get())
                    builder.store(taps + (row * across.taps + x) * tap_bytes, self._runs, 2 * runs.get() + 1)
                    runs.set(runs.get() + 1)
        return runs.get()

    def sweep(
        self, unit: IRValue, result: IRValue, taps: IRValue, tap_bytes: IRValue, channels: tuple[Index, Index]
    ) -> tuple[IRValue, IRValue]:
        """Calls the strips of one of `count_units`, and returns the first of its pixels and their number."""
        builder, geometry = self._builder, self._convolution.geometry
        segments = ceil_div(geometry.across.outputs, SEGMENT)
        line, first = unit // segments, unit % segments * SEGMENT
        pixels, pixel = builder.min(geometry.across.outputs - first, SEGMENT), line * geometry.across.outputs + first
        runs, done = self._fill(line, first, pixels, taps, tap_bytes), builder.variable(0)
        with builder.repeat_while(lambda: done.get() < pixels):
            left, length = pixels - done.get(), builder.value(1)
            for choice in (2, 4, 7, 8):
                length = builder.select(left >= choice, choice, length)
            length = builder.select((left % 7).eq(0) & (left % 8).ne(0), 7, length)
            output = result + (pixel + done.get()) * geometry.result_pitch
            column = done.get() * self._strip.stride
            for choice in builder.switch(length, _STRIPS):
                builder.call(f"strip{choice}", VOID, builder.arguments[0], self._runs, runs, column, output, *channels)
            done.set(done.get() + length)
        return pixel, pixels


def count_units(convolution: Convolution) -> IRValue:
    """A unit is a segment of a line."""
    return convolution.geometry.lines * ceil_div(convolution.geometry.across.outputs, SEGMENT)


def work_of(convolution: Convolution) -> IRValue:
    geometry = convolution.geometry
    return geometry.pixels * geometry.groups * geometry.taps * _TAP_WORK


@contextmanager
def _each_vector(builder: Builder, strip: Strip) -> Iterator[tuple[IRValue, IRValue]]:
    """Gives a vector's place in the range of channels, and its first channel. The last may overlap the one before."""
    first, end = builder.arguments[-2:]
    with builder.loop(first, end, strip.lanes) as channel:
        yield channel - first, builder.min(channel, end - strip.lanes)


def _pixels(
    builder: Builder, strip: Strip, length: int, run: IRValue, channel: IRValue
) -> Iterator[tuple[IRValue, list[tuple[int, int]]]]:
    """Each pixel that a run reads, with the outputs and taps that it serves."""
    _, runs, _, column, *_ = builder.arguments
    table = at(builder.load(PTR, runs, 2 * run), ADDRESS, column)
    for x in range((length - 1) * strip.stride + strip.run):
        uses = [(output, x - output * strip.stride) for output in range(length)]
        if uses := [(output, tap) for output, tap in uses if 0 <= tap < strip.run]:
            yield builder.load(F32[strip.lanes], builder.load(PTR, table, x), channel), uses


def _emit_strip(builder: Builder, tiling: Tiling, strip: Strip, length: int) -> None:
    slots, runs, count, _, output, *_ = builder.arguments
    (geometry, _, _, _, bias, _), reversed_taps = native.read(builder, Depthwise, slots)
    vector, tap_step = F32[strip.lanes], builder.select(reversed_taps.ne(0), -geometry.groups, geometry.groups)
    with _each_vector(builder, strip) as (_, channel):
        added = builder.variable(0.0, vector)
        with builder.when(bias.base.ne(0)):
            added.set(builder.load(vector, bias.address.to(PTR), channel))
        totals = [builder.variable(added.get()) for _ in range(length)]
        with builder.loop(0, count) as run:
            taps = at(builder.load(PTR, runs, 2 * run + 1), ELEMENT, channel)
            factors = [builder.load(vector, taps, tap_step * tap) for tap in range(strip.run)]
            for pixel, uses in _pixels(builder, strip, length, run, channel):
                for own, tap in uses:
                    totals[own].set(_in_order(tiling, builder.muladd(pixel, factors[tap], totals[own].get())))
        for own, total in enumerate(totals):
            builder.store(total.get(), at(output, ELEMENT, channel), geometry.groups * own)


def _in_order(tiling: Tiling, value: IRValue) -> IRValue:
    return pinned(tiling, value) if value.type.lanes == tiling.lanes else value


def emit_gradient_strips(module: Module, tiling: Tiling, strip: Strip, pitch: int) -> None:
    """Strips that add to each tap's sums, which lie `pitch` apart. An overlapping vector has sums of its own."""
    vector = F32[strip.lanes]
    for length in _STRIPS:
        with module.function(f"strip{length}", _PARAMETERS, exported=False) as builder:
            slots, runs, count, _, output, *_ = builder.arguments
            channels = native.read(builder, Convolution, slots).geometry.groups
            with _each_vector(builder, strip) as (place, channel):
                grads = [builder.load(vector, at(output, ELEMENT, channel), channels * own) for own in range(length)]
                with builder.loop(0, count) as run:
                    sums = at(builder.load(PTR, runs, 2 * run + 1), ELEMENT, place)
                    totals = [builder.const(vector, 0.0)] * strip.run
                    for pixel, uses in _pixels(builder, strip, length, run, channel):
                        for own, tap in uses:
                            totals[tap] = _in_order(tiling, builder.muladd(pixel, grads[own], totals[tap]))
                    for tap, total in enumerate(totals):
                        builder.store(total + builder.load(vector, sums, tap * pitch), sums, tap * pitch)


def emit_strips(module: Module, tiling: Tiling, strip: Strip) -> None:
    """For a routine whose slots start with a `Depthwise`."""
    for length in _STRIPS:
        with module.function(f"strip{length}", _PARAMETERS, exported=False) as builder:
            _emit_strip(builder, tiling, strip, length)


def emit_depthwise(module: Module, tiling: Tiling, strip: Strip) -> None:
    """A routine whose slots are a `Depthwise`."""
    emit_strips(module, tiling, strip)
    with module.function(workers.WORKER, workers.PARAMETERS, STATUS, exported=False) as builder:
        convolution, reversed_taps = native.read(builder, Depthwise, builder.arguments[0])
        geometry, tables = convolution.geometry, LineTables(builder, convolution, strip)
        tables.place(native.scratch(builder, tables.sizes))
        taps = convolution.weight.address + reversed_taps * (geometry.taps - 1) * geometry.image_pitch
        tap_bytes = (1 - 2 * reversed_taps) * geometry.image_pitch
        with workers.each_task(builder) as unit:
            pixels = tables.sweep(unit, convolution.result.address, taps, tap_bytes, (0, geometry.groups))
            convolution.store.run(builder, 0, *pixels, 0, geometry.groups)
    with module.function(ENTRY, [PTR], STATUS) as builder:
        convolution = native.read(builder, Convolution, builder.arguments[0])
        threads = workers.repaid_by(work_of(convolution))
        builder.ret(workers.run(builder, builder.arguments[0], count_units(convolution), threads))
