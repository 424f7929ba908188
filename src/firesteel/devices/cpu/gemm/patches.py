"""Convolution as a GEMM: the left operand's packer gathers each output pixel's patch of the image.

Images are channels-last. A block of depth is a range of channels at every tap of the filter. It is packed tap by tap,
so that patches are copied in runs; the weight's packer reorders its rows to match (`Packing.taps`).
"""

from typing import NamedTuple

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.blocked import Gemm
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, at
from firesteel.devices.cpu.gemm.packing import PARAMETERS, spans
from firesteel.devices.cpu.values import F32, I64, IRValue


class Axis(NamedTuple):
    """The height or the width."""

    size: Field
    outputs: Field
    taps: Field
    stride: Field
    padding: Field
    dilation: Field


class Geometry(NamedTuple):
    images: Field
    channels: Field
    down: Axis
    across: Axis


class Convolution(NamedTuple):
    """The GEMM's `rows` are not known in Python if a size is symbolic, so the routine fills them in."""

    geometry: Geometry
    multiply: Field  # the routine of `blocked.emit_gemm`
    gemm: Gemm


def emit_convolution(module: Module) -> None:
    """A routine whose slots are a `Convolution`."""
    with module.function(ENTRY, PARAMETERS[:1], native.STATUS) as builder:
        (images, _, down, across), multiply, _ = native.read(builder, Convolution, builder.arguments[0])
        gemm = native.locate(builder, Convolution, builder.arguments[0], "gemm")
        builder.store(images * down.outputs * across.outputs, gemm, native.position(Gemm, "rows"))
        builder.ret(native.invoke(builder, multiply, gemm, returns=native.STATUS))


def _copy_run(target: IRValue, source: IRValue, length: IRValue) -> None:
    """Writes zeros from the end of the run to the end of its last vector."""
    builder = target.builder
    vector = F32[builder.target.lanes]
    for start, count in spans(builder, length, vector.lanes):
        builder.store(vectors.load_first(builder, vector, at(source, ELEMENT, start), count), target, start)


def emit_pack_patches(module: Module) -> None:
    """A packer for the left operand of the GEMM in a `Convolution`."""
    with module.function(ENTRY, PARAMETERS) as builder:
        factor, packed, pitch, _, first_pixel, pixels, first_depth, depth = builder.arguments
        slots = builder.offset(factor, I64, -native.position(Convolution, "gemm") - native.position(Gemm, "left"))
        (_, channels, down, across), _, gemm = native.read(builder, Convolution, slots)
        taps, lanes = down.taps * across.taps, module.target.lanes
        held, image = depth // taps, gemm.left.matrix.values.address(ELEMENT, 0, 0, first_depth // taps)
        # With all the channels and no dilation, a row of taps is one run of memory.
        merged = builder.select(held.eq(channels) & across.dilation.eq(1), across.taps, 1)
        with builder.loop(0, pixels) as line:
            pixel = first_pixel + line
            row = pixel // across.outputs
            number, left = row // down.outputs, (pixel - row * across.outputs) * across.stride - across.padding
            top = (row - number * down.outputs) * down.stride - down.padding
            # Most patches are clear of the edges, and followed by enough of the image to be read in whole vectors.
            right, bottom = left + (across.taps - 1) * across.dilation, top + (down.taps - 1) * down.dilation
            slack = (down.size - 1 - bottom) * across.size * channels
            easy = (top >= 0) & (left >= 0) & (right < across.size) & (slack >= lanes) & merged.eq(across.taps)
            with builder.when(easy), builder.loop(0, down.taps) as tap_y:
                source = at(
                    image, ELEMENT, ((number * down.size + top + tap_y * down.dilation) * across.size + left) * channels
                )
                target = at(packed, ELEMENT, line * pitch + tap_y * merged * held)
                with builder.loop(0, merged * held, lanes) as step:
                    builder.store(builder.load(F32[lanes], source, step), target, step)
            with (
                builder.when(~easy),
                builder.loop(0, down.taps) as tap_y,
                builder.loop(0, across.taps, merged) as tap_x,
            ):
                y, x = top + tap_y * down.dilation, left + tap_x * across.dilation
                start, end = builder.max(x, 0), builder.min(x + merged, across.size)
                inside = builder.select((y >= 0) & (y < down.size), end - start, 0)
                target = at(packed, ELEMENT, line * pitch + (tap_y * across.taps + tap_x) * held)
                with builder.when(inside < merged):
                    builder.clear(target, merged * held * ELEMENT)
                with builder.when(inside > 0):
                    source = at(image, ELEMENT, ((number * down.size + y) * across.size + start) * channels)
                    _copy_run(at(target, ELEMENT, (start - x) * held), source, inside * held)
