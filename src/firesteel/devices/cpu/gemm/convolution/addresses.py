"""The tables that tell an indirect GEMM where each tap of each output pixel lies in the image.

With a spread image, the output pixels fall into phases by their positions modulo the spreads. All pixels of a phase
meet real pixels at the same taps, and the other taps are left out.
"""

from typing import NamedTuple

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution.geometry import ADDRESS, Convolution, is_within, loops
from firesteel.devices.cpu.gemm.convolution.workers import Held
from firesteel.devices.cpu.gemm.native import ELEMENT, PAD, at
from firesteel.devices.cpu.values import F32, I64, Index, IRValue, ceil_div

_ENTRY = ADDRESS // ELEMENT


class _Shift(NamedTuple):
    """From a pixel's corner to one of its taps."""

    z: native.Field
    y: native.Field
    x: native.Field


class AddressTables:
    """For up to `most` pixels at a time. With `merged` above 1, all the taps across are one run.

    Such a run is copied if it is partly padding.
    """

    def __init__(self, builder: Builder, convolution: Convolution, most: Index, merged: IRValue) -> None:
        self._builder, self._convolution, self._merged = builder, convolution, merged
        self._phase, self._runs = Held(builder), builder.variable(0)
        geometry = convolution.geometry
        self.pitch = builder.value(most + PAD)  # Whole vectors are written.
        self._zero_count = geometry.groups * geometry.channels * merged
        tables = [geometry.taps * self.pitch, self.pitch, geometry.taps, geometry.taps * len(_Shift._fields)]
        self.sizes = [*(entries * _ENTRY for entries in tables), self._zero_count]
        self.sizes.append(builder.select(self._merged > 1, geometry.taps * geometry.channels * self.pitch, 0))

    def place(self, areas: list[IRValue]) -> None:
        """Takes working memory of `sizes`."""
        self.sources, self.targets, self.run_starts, self._shifts, self._zeros, self._copies = areas
        self._builder.clear(self._zeros, self._zero_count * ELEMENT)

    @property
    def runs(self) -> IRValue:
        return self._runs.get()

    def _list_taps(self, phase: list[IRValue], tap_bytes: Index) -> None:
        builder, (deep, down, across) = self._builder, self._convolution.geometry.axes
        self._runs.set(0)
        with loops(builder, deep.taps, down.taps) as (z, y), builder.loop(0, across.taps, self._merged) as x:
            axes = deep, down, across
            shifts = [own - axis.padding + tap * axis.dilation for own, axis, tap in zip(phase, axes, (z, y, x))]
            gaps = [shift % axis.spread for shift, axis in zip(shifts, axes)]
            with builder.when((gaps[0] | gaps[1] | gaps[2]).eq(0)):
                run = self._runs.get()
                builder.store(((z * down.taps + y) * across.taps + x) * tap_bytes, self.run_starts, run)
                for place, (shift, axis) in enumerate(zip(shifts, axes)):
                    builder.store(shift // axis.spread, self._shifts, run * len(axes) + place)
                self._runs.set(run + 1)

    def fill(self, first: IRValue, end: IRValue, phase: list[IRValue], tap_bytes: Index = 0) -> IRValue:
        """Lists those of a range of pixels that are of a phase, and returns their number."""
        builder, (geometry, image, _, result, *_) = self._builder, self._convolution
        deep, down, across = geometry.axes
        with self._phase.unless((phase[0] * down.spread + phase[1]) * across.spread + phase[2]):
            self._list_taps(phase, tap_bytes)
        lanes, listed = builder.target.lanes // _ENTRY, builder.variable(0)
        steps = vectors.iota(builder, I64[lanes])
        x_steps, source_step = steps * across.stride, across.stride * geometry.image_pitch
        source_steps, target_steps = steps * source_step, steps * (across.spread * geometry.result_pitch)
        clear_from = ceil_div(across.padding, across.stride)  # the outputs whose merged runs hold no padding
        clear_to = builder.max(across.size + across.padding - across.taps + across.stride, 0) // across.stride
        with builder.loop(first // across.outputs, ceil_div(end, across.outputs)) as line:
            number, z, y = geometry.locate(line)
            start = line * across.outputs
            ends = builder.max(first - start, 0), builder.min(end - start, across.outputs)
            left, right = (ceil_div(each - phase[2], across.spread) for each in ends)
            with builder.when((z % deep.spread).eq(phase[0]) & (y % down.spread).eq(phase[1])):
                z, y, slot = z // deep.spread * deep.stride, y // down.spread * down.stride, listed.get() - left
                with builder.loop(left, right, lanes) as x:
                    target = result.address + (start + phase[2] + x * across.spread) * geometry.result_pitch
                    builder.store(target_steps + target, self.targets, slot + x)
                with builder.loop(0, self._runs.get()) as run:
                    shift = native.read(builder, _Shift, at(self._shifts, ADDRESS * len(_Shift._fields), run))
                    source, exists = geometry.image_line(number, z + shift.z, y + shift.y)
                    offset = source * geometry.line_pitch
                    origin = image.address + offset + shift.x * geometry.image_pitch
                    table, width = at(self.sources, ADDRESS, run * self.pitch + slot), exists.to(I64) * across.size
                    with builder.loop(left, right, lanes) as x:
                        inside = is_within(x_steps + (x * across.stride + shift.x), width)
                        sources = source_steps + (origin + x * source_step)
                        builder.store(builder.select(inside, sources, self._zeros.to(I64)), table, x)
                    with builder.when((self._merged > 1) & exists):
                        for ends in ((left, builder.min(right, clear_from)), (builder.max(left, clear_to), right)):
                            with builder.loop(*ends) as x:
                                copy = at(
                                    self._copies, self._merged * geometry.image_pitch, run * self.pitch + slot + x
                                )
                                self._copy_run(copy, image.address + offset, x * across.stride + shift.x)
                                builder.store(copy, table, x)
                listed.set(slot + right)
        return listed.get()

    def _copy_run(self, copy: IRValue, line: IRValue, first: IRValue) -> None:
        builder, geometry = self._builder, self._convolution.geometry
        start, length = first * geometry.channels, geometry.across.size * geometry.channels
        with builder.loop(0, self._merged * geometry.channels) as element:
            source = builder.select(is_within(start + element, length), at(line, ELEMENT, start + element), self._zeros)
            builder.store(builder.load(F32, source), copy, element)


def fill_evenly(table: IRValue, count: Index, start: IRValue, pitch: Index) -> None:
    """Lists rows that lie `pitch` elements apart."""
    with table.builder.loop(0, count) as row:
        table.builder.store(at(start, ELEMENT, row * pitch), table, row)
