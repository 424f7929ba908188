"""Moves weights between PyTorch's layout and the panels that the tiles read.

A panel holds `Tiling.columns` filters: for each tap, for each channel, a row with an element of each filter.
"""

from collections.abc import Callable

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution.geometry import Convolution
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, at
from firesteel.devices.cpu.gemm.packing import spans
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, Index, IRValue

_CHANNELS_AHEAD = 8


def tap_pitch(tiling: Tiling, channels: int) -> int:
    """Elements from one tap of a panel to the next. A spare row keeps the taps out of each other's cache sets."""
    return (channels + (channels % 32 == 0)) * tiling.columns


def _transposed(
    source: IRValue, pitch: Index, lines: IRValue, length: IRValue, put: Callable[[IRValue, IRValue], None]
) -> None:
    """Calls `put(position, vector)` for each position along up to a vector's worth of lines. The last line repeats."""
    builder = source.builder
    vector = F32[builder.target.lanes]
    starts = [at(source, ELEMENT, builder.min(lines - 1, line) * pitch) for line in range(vector.lanes)]
    for start, count in spans(builder, length, vector.lanes):
        rows = [vectors.load_first(builder, vector, at(line, ELEMENT, start), count) for line in starts]
        for step, column in enumerate(vectors.transpose(rows)):
            with builder.when(count is None or step == 0 or count > step):
                put(start + step, column)


def emit_pack(module: Module, tiling: Tiling, transposed: bool) -> None:
    """`void entry(Convolution *, ptr panels, tap_pitch, group, first_filter, filters, first_channel, channels)`."""
    lanes, vector = tiling.lanes, F32[tiling.lanes]
    with module.function(ENTRY, [PTR, PTR] + [I64] * 6) as builder:
        slots, panels, pitch, group, first_filter, filters, first_channel, channels = builder.arguments
        geometry, _, weight, *_ = native.read(builder, Convolution, slots)
        taps = geometry.taps

        def column_of(filter: IRValue) -> IRValue:
            return at(panels, ELEMENT, filter // tiling.columns * (taps * pitch) + (filter & tiling.columns - 1))

        if transposed:
            with builder.loop(0, channels) as channel, builder.loop(0, filters, lanes) as filter:
                row = (group * geometry.channels + first_channel + channel) * geometry.filters + first_filter + filter
                source, target = at(weight.address, ELEMENT, row * taps), column_of(filter)
                target, count = at(target, ELEMENT, channel * tiling.columns), builder.min(filters - filter, lanes)
                with builder.loop(0, taps * lanes, native.PAD) as element:
                    builder.prefetch(at(source, ELEMENT, _CHANNELS_AHEAD * geometry.filters * taps + element))

                def put_reversed(tap: IRValue, value: IRValue) -> None:
                    builder.store(value, target, (taps - 1 - tap) * pitch)

                with builder.when(taps.eq(1)):
                    builder.store(vectors.load_first(builder, vector, source, count), target)
                with builder.when(taps > 1):
                    _transposed(source, taps, count, taps, put_reversed)
            return
        with builder.loop(0, filters, lanes) as filter:
            row = (group * geometry.filters + first_filter + filter) * geometry.channels + first_channel
            source, target, place = at(weight.address, ELEMENT, row * taps), column_of(filter), builder.variable(0)

            def put(_: IRValue, value: IRValue) -> None:
                builder.store(value, target, place.get())
                following = place.get() + pitch
                place.set(
                    builder.select(following < taps * pitch, following, following + (tiling.columns - taps * pitch))
                )

            _transposed(source, geometry.channels * taps, filters - filter, channels * taps, put)


def emit_unpack(module: Module) -> None:
    """`void entry(ptr sums, sums_pitch, ptr weight, weight_pitch, filters, length)`, which transposes.

    `sums` has `length` rows with an element for each filter, and whole vectors of them may be read.
    """
    lanes = module.target.lanes
    with module.function(ENTRY, [PTR, I64, PTR, I64, I64, I64]) as builder:
        sums, sums_pitch, weight, weight_pitch, filters, length = builder.arguments
        with builder.loop(0, filters, lanes) as filter:
            # In reverse, a line past the last filter is overwritten by the last.
            targets = [at(weight, ELEMENT, builder.min(filters - 1, filter + n) * weight_pitch) for n in range(lanes)]
            for start, count in spans(builder, length, lanes):
                places = [start + n if count is None else builder.min(start + n, length - 1) for n in range(lanes)]
                rows = [builder.load(F32[lanes], at(sums, ELEMENT, filter), place * sums_pitch) for place in places]
                for target, line in reversed([*zip(targets, vectors.transpose(rows))]):
                    vectors.store_first(line, at(target, ELEMENT, start), count)


def pack(builder: Builder, function: IRValue, panels: IRValue, pitch: Index, group: Index, *ranges: Index) -> None:
    """Calls the function of `emit_pack`, in a routine whose slots start with the `Convolution`."""
    native.invoke(builder, function, builder.arguments[0], panels, pitch, group, *ranges)
