"""Copies a block of an operand into the layout that the micro-kernels read, converting and scaling it on the way.

Both operands are seen as `lines` by `depth`: the lines are the rows of the left one and the columns of the right one.
A packer is `void entry(Matrix *, ptr packed, pitch, batch, first_line, lines, first_depth, depth)`. It writes whole
vectors, so past the ends too. For the left operand `pitch` is the row stride, and for the right one the distance
between panels.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from firesteel.core.ir import Kernel
from firesteel.devices.cpu import formats, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm.fused import LoadEmitter
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, at, read
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I16, I64, PTR, Index, IRValue

PARAMETERS = [PTR, PTR] + [I64] * 6


class Strided(NamedTuple):
    """A batch of matrices. Offset and strides count elements."""

    base: Field = 0
    offset: Field = 0
    batch_stride: Field = 0
    line_stride: Field = 0
    depth_stride: Field = 0

    def address(self, size: Index, batch: Index, line: Index, depth: Index) -> IRValue:
        index = self.offset + self.batch_stride * batch + self.line_stride * line + self.depth_stride * depth
        return at(self.base, size, index)


class Matrix(NamedTuple):
    """If the values have unit stride across lines, so must the scales. With a load, only `load_arguments` counts."""

    values: Strided
    scales: Strided = Strided()
    load_arguments: Field = 0


class Packing(NamedTuple):
    dtype: torch.dtype
    right: bool
    along_depth: bool  # whether the source has unit stride in depth, or else across lines
    scale_block: int = 0  # if not 0, a multiple of 32: each line has a float32 scale for that many values
    load: Kernel | None = None


def load_floats(address: IRValue, dtype: torch.dtype, lanes: int, count: Index | None = None) -> IRValue:
    """Consecutive elements as float32: the first `count`, and then zeros."""
    stored = vectors.load_first(address.builder, formats.storage_type(dtype)[lanes], address, count)
    return formats.widen(stored, dtype) if dtype.is_floating_point else stored.to(F32, signed=dtype.is_signed)


def store_floats(value: IRValue, address: IRValue, dtype: torch.dtype, count: Index | None = None) -> None:
    vectors.store_first(formats.narrow(value, dtype), address, count)


def spans(builder: Builder, total: IRValue, step: int) -> Iterator[tuple[IRValue, IRValue | None]]:
    """Writes the caller's loop body twice: for each whole `step`, with a count of None, and for what is left."""
    whole = total & -step
    with builder.loop(0, whole, step) as start:
        yield start, None
    with builder.when(whole < total):
        yield whole, total - whole


class _BlockReader:
    """Reads vectors of packed elements out of the block that a packer was given."""

    def __init__(self, builder: Builder, tiling: Tiling, packing: Packing) -> None:
        self.builder, self.tiling, self.packing = builder, tiling, packing
        slots, _, _, self.batch, self.first_line, self.lines, self.first_depth, self.depth = builder.arguments
        self.values, self.scales, arguments = read(builder, Matrix, slots)
        self.load = packing.load and LoadEmitter(builder, packing.load, arguments)
        self.origin = self.values.address(packing.dtype.itemsize, self.batch, self.first_line, self.first_depth)

    def _floats(self, line: IRValue, depth: IRValue, lanes: int, count: IRValue | None) -> IRValue:
        if self.load:
            line, depth = self.first_line + line, self.first_depth + depth
            if self.packing.along_depth:
                return self.load.floats(self.batch, line, depth, lanes, count, aligned=True)
            return self.load.floats(self.batch, depth, line, lanes, count)
        dtype, block, values = self.packing.dtype, self.packing.scale_block, self.values
        index = line * values.line_stride + depth if self.packing.along_depth else depth * values.depth_stride + line
        address = at(self.origin, dtype.itemsize, index)
        # Runs are too short for the processor to learn, so each load asks for its like some runs further on.
        ahead = values.line_stride if self.packing.along_depth else values.depth_stride * self.tiling.pack_factor
        self.builder.prefetch(at(address, dtype.itemsize, ahead * max(self.tiling.lanes, 8)))
        floats = load_floats(address, dtype, lanes, count)
        if not block:
            return floats
        address = self.scales.address(ELEMENT, self.batch, self.first_line + line, (self.first_depth + depth) // block)
        if not self.packing.along_depth:
            return floats * load_floats(address, torch.float32, lanes, count)
        floats *= self.builder.load(F32, address)
        if count is None:
            return floats
        return self.builder.select(vectors.first_lanes(self.builder, lanes, count), floats, 0.0)

    def along_depth(self, line: IRValue, element: IRValue, count: IRValue | None) -> IRValue:
        lanes, pack_factor = self.tiling.lanes, self.tiling.pack_factor
        floats = self._floats(line, element * pack_factor, lanes * pack_factor, count)
        return (floats.bits >> 16).to(I16).view(F32) if self.tiling.pairs else floats

    def across_lines(self, line: IRValue, element: IRValue, count: IRValue | None) -> IRValue:
        builder, lanes, first = self.builder, self.tiling.lanes, element * self.tiling.pack_factor
        low = self._floats(line, first, lanes, count)
        if not self.tiling.pairs:
            return low
        high = self._floats(line, builder.min(first + 1, self.depth - 1), lanes, count).bits & 0xFFFF_0000
        return (low.bits >> 16 | builder.select(first + 1 < self.depth, high, 0)).view(F32)


def position(tiling: Tiling, right: bool, pitch: IRValue, line: IRValue, element: IRValue) -> IRValue:
    """Where a packed element lies in its block."""
    if not right:
        return line * pitch + element
    return (line >> tiling.columns.bit_length() - 1) * pitch + (line & tiling.columns - 1) + element * tiling.columns


def _square(builder: Builder, lanes: int, row: Callable[[Index], IRValue], unrolled: bool) -> list[IRValue]:
    """`row(0)` to `row(lanes - 1)`. Going through the stack is slower, and takes a fraction of the time to compile."""
    if unrolled:
        return [row(step) for step in range(lanes)]
    staging = builder.allocate(F32, lanes * lanes)
    with builder.loop(0, lanes) as step:
        builder.store(row(step), staging, step * lanes)
    return [builder.load(F32[lanes], staging, step * lanes) for step in range(lanes)]


def emit_pack(module: Module, tiling: Tiling, packing: Packing) -> None:
    """With `tiling.pairs` the values, once scaled, must be exact in bfloat16."""
    lanes, shift = tiling.lanes, tiling.pack_factor - 1
    with module.function(ENTRY, PARAMETERS) as builder:
        packed, pitch = builder.arguments[1:3]
        source = _BlockReader(builder, tiling, packing)
        elements = (source.depth + shift) >> shift

        def put(line: IRValue, element: IRValue, count: IRValue | None) -> None:
            """Packs a vector, or where source and layout run in different directions, a square of them."""

            def row(step: Index) -> IRValue:
                if packing.along_depth:
                    return source.along_depth(builder.min(line + step, source.lines - 1), element, count)
                return source.across_lines(line, builder.min(element + step, elements - 1), count)

            where = position(tiling, packing.right, pitch, line, element)
            if packing.along_depth != packing.right:
                read_vector = source.along_depth if packing.along_depth else source.across_lines
                return builder.store(read_vector(line, element, count), packed, where)
            unrolled = count is None and not packing.scale_block and not packing.load
            for step, column in enumerate(vectors.transpose(_square(builder, lanes, row, unrolled))):
                builder.store(column, packed, where + step * (tiling.columns if packing.right else pitch))

        outer_step = lanes if packing.along_depth == packing.right else 1
        if packing.along_depth:
            with builder.loop(0, source.lines, outer_step) as line:
                for depth, count in spans(builder, source.depth, lanes << shift):
                    put(line, depth >> shift, count)
        else:
            with builder.loop(0, elements, outer_step) as element:
                for line, count in spans(builder, source.lines, lanes):
                    put(line, element, count)
