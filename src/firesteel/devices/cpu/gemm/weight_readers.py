"""How a GEMM with few rows turns its right operand into float32 vectors, as it reads it.

With narrow values that can take longer than the memory does. So bfloat16 and e4m3 have readers of their own.
"""

import math

import torch

from firesteel.core.ir import Kernel
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm.fused import LoadEmitter
from firesteel.devices.cpu.gemm.native import LINE
from firesteel.devices.cpu.gemm.packing import Matrix, load_floats
from firesteel.devices.cpu.values import F16, F32, I8, I16, I32, Index, IRValue

_PREFETCH_BYTES = 512


class WeightReader:
    """Reads `step` consecutive values at a time. They come in `order`, and divided by 2 to the `exponent`."""

    exponent = 0
    registers = 1, 1
    """How many it needs for each line that is being read, and how many more in all."""

    def __init__(self, builder: Builder, matrix: Matrix, dtype: torch.dtype, load: Kernel | None, batch: Index) -> None:
        self.builder, self.values, self.dtype, self.batch = builder, matrix.values, dtype, batch
        self.lanes = builder.target.lanes
        self.load = load and LoadEmitter(builder, load, matrix.load_arguments)

    @property
    def order(self) -> list[int]:
        return list(range(self.lanes))

    @property
    def step(self) -> int:
        return len(self.order)

    def along_depth(self, line: IRValue, depth: IRValue, count: IRValue | None) -> list[IRValue]:
        """`depth` is a multiple of `step`. Values from `count` on are zeros."""
        if self.load:
            return [self.load.floats(self.batch, line, depth, self.lanes, count, aligned=True)]
        return [load_floats(self._prefetched(self._address(line, depth)), self.dtype, self.lanes, count)]

    def across_lines(self, line: IRValue, depth: IRValue, count: IRValue | None) -> IRValue:
        """One vector, in order."""
        if self.load:
            return self.load.floats(self.batch, depth, line, self.lanes, count)
        values, size = self.values._replace(line_stride=self.builder.value(1)), self.dtype.itemsize
        return load_floats(
            self._prefetched(values.address(size, self.batch, line, depth)), self.dtype, self.lanes, count
        )

    def start_line(self, line: IRValue) -> None:
        """Asks early for what `along_depth` reads before its own requests have any effect."""
        if not self.load:
            for offset in range(0, _PREFETCH_BYTES, LINE):
                self.builder.prefetch(self.builder.offset(self._address(line, 0), I8, offset))

    def add_nans(
        self, first: IRValue, lines: IRValue, depth: IRValue, sums: IRValue, stride: Index, rows: Index
    ) -> None:
        """Called at the end, for a reader that took NaNs for numbers."""

    def _prefetched(self, address: IRValue) -> IRValue:
        """The processor's own prefetcher stops at each page."""
        self.builder.prefetch(self.builder.offset(address, I8, _PREFETCH_BYTES))
        return address

    def _address(self, line: IRValue, depth: Index) -> IRValue:
        size = self.dtype.itemsize
        return self.builder.offset(self.values.address(size, self.batch, line, 0), I8, depth * size)


class Bfloat16Reader(WeightReader):
    """Reads pairs of values as float32. A shift gives the first of each pair, and a mask the second."""

    registers = 1, 2

    @property
    def order(self) -> list[int]:
        return [*range(0, 2 * self.lanes, 2), *range(1, 2 * self.lanes, 2)]

    def along_depth(self, line: IRValue, depth: IRValue, count: IRValue | None) -> list[IRValue]:
        address = self._prefetched(self._address(line, depth))
        pairs = vectors.load_first(self.builder, I16[self.step], address, count).view(I32)
        return [(pairs << 16).view(F32), (pairs & 0xFFFF_0000).view(F32)]


class E4m3Reader(WeightReader):
    """Moves the bits of a vector of codes into the fields of wider floats, with no step across lanes.

    Subnormal codes become subnormal floats. AMD's Zen multiplies those at full speed, but converts float16 slowly, so
    there the wider float is float32. Elsewhere it is float16.
    """

    registers = 2, 4

    def __init__(self, builder: Builder, matrix: Matrix, batch: Index) -> None:
        super().__init__(builder, matrix, torch.float8_e4m3fn, None, batch)
        self._direct = builder.target.cpu.startswith("znver") or not builder.target.converts_float16
        self.exponent = 120 if self._direct else 8  # The difference between the formats' biases.
        self._largest = builder.variable(0, I8[self.step])  # Of the codes read so far, with the sign shifted out.

    @property
    def order(self) -> list[int]:
        firsts, stride = ((0, 2, 1, 3), 4) if self._direct else ((0, 1), 2)
        return [position for first in firsts for position in range(first, 4 * self.lanes, stride)]

    def along_depth(self, line: IRValue, depth: IRValue, count: IRValue | None) -> list[IRValue]:
        builder, shift = self.builder, 4 if self._direct else 1
        codes = vectors.load_first(builder, I8[self.step], self._prefetched(self._address(line, depth)), count)
        self._largest.set(builder.intrinsic("umax", self._largest.get(), codes + codes))
        pairs = codes.view(I16)
        if self.step == 32 and "avx2" in builder.target.features:
            factors = builder.const(codes.type, [1 << 8 - shift, 0] * 16)
            even = builder.call("llvm.x86.avx2.pmadd.ub.sw", pairs.type, factors, codes, pure=True)
        else:
            even = builder.binary("ashr", pairs << 8, shift)
        moved = even, builder.binary("ashr", pairs, shift)
        if self._direct:
            return [(bits & 0x87F0_0000).view(F32) for each in moved for bits in (each.view(I32) << 16, each.view(I32))]
        return [half.view(F16).to(F32) for each in moved for half in vectors.halves(each & 0xBF80)]

    def add_nans(
        self, first: IRValue, lines: IRValue, depth: IRValue, sums: IRValue, stride: Index, rows: Index
    ) -> None:
        builder = self.builder
        with builder.when(vectors.any_lane(self._largest.get().eq(0xFE))):
            with builder.loop(0, lines) as line, builder.loop(0, depth) as position:
                code = builder.load(I8, self._address(first + line, position))
                with builder.when((code & 0x7F).eq(0x7F)), builder.loop(0, rows) as row:
                    builder.store(builder.const(F32, math.nan), sums, row * stride + line)
