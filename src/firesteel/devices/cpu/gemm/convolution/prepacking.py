"""Packs a frozen weight once: all its panels, and after them, if Winograd's form keeps any, its evaluated blocks."""

from typing import NamedTuple

from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution import weights
from firesteel.devices.cpu.gemm.convolution.geometry import Convolution
from firesteel.devices.cpu.gemm.convolution.transforms import POINTS, TAPS
from firesteel.devices.cpu.gemm.convolution.winograd import filter_plane
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, STATUS, Field, at
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import PTR, ceil_div


class WeightPacking(NamedTuple):
    """The convolution's `result` receives the packed weight."""

    convolution: Convolution
    pack: Field
    tap_pitch: Field
    evaluate: Field = 0
    block: Field = 0


def emit_prepack(module: Module, tiling: Tiling) -> None:
    """A routine whose slots are a `WeightPacking`."""
    with module.function(ENTRY, [PTR], STATUS) as builder:
        convolution, pack, tap_pitch, evaluate, block = native.read(builder, WeightPacking, builder.arguments[0])
        geometry, packed, width = convolution.geometry, convolution.result.address, tiling.columns
        panels, pitch, channels = ceil_div(geometry.filters, width), geometry.taps * tap_pitch, geometry.channels
        with builder.parallel(geometry.groups * panels) as numbers, builder.loop(*numbers) as number:
            panel, first = at(packed, ELEMENT, number * pitch), number % panels * width
            filters = builder.min(geometry.filters - first, width)
            weights.pack(builder, pack, panel, tap_pitch, number // panels, first, filters, 0, channels)
            with builder.when(evaluate.ne(0)):
                squares = geometry.taps // (TAPS * TAPS)
                plane = filter_plane(block, squares * channels)
                place = panels * pitch + first // block * POINTS * plane + first % block * squares * channels
                target = at(packed, ELEMENT, place)
                native.invoke(builder, evaluate, panel, tap_pitch, target, plane, filters, channels, squares)
