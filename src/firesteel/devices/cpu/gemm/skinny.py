"""GEMMs with a few rows, as in decoding. They read the right operand once, where it lies, and never pack it."""

from typing import NamedTuple

import torch

from firesteel.core.ir import Kernel, KernelSize
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.epilogues import Output
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, Field, at, even_share, invoke
from firesteel.devices.cpu.gemm.packing import Matrix, Strided, load_floats, spans
from firesteel.devices.cpu.gemm.weight_readers import Bfloat16Reader, E4m3Reader, WeightReader
from firesteel.devices.cpu.values import F32, I32, I64, PTR, Index, IRValue, ceil_div, round_up

_TILE_ROWS = 4
_COLUMNS = 2048
_DEPTH = 16384
"""The most columns in a task, and the most depth in one pass. They bound a thread's memory."""

_MOST_PARTIAL_SUMS = 1 << 16
"""One thread adds up what all have found for their own slices of the depth."""

_STREAMS = 4
"""How many lines of the right operand are read together, if the registers allow."""


class Skinny(NamedTuple):
    batch: Field
    rows: Field
    columns: Field
    depth: Field
    left: Strided
    right: Matrix
    output: Output
    store: Field


class Shape(NamedTuple):
    """`rows` are multiplied at once. With `along_depth` both operands have unit stride in depth."""

    left: torch.dtype
    right: torch.dtype
    rows: int
    along_depth: bool
    load: Kernel | None = None


def most_rows(along_depth: bool) -> int:
    """Beyond this, packing pays."""
    return 16 if along_depth else _TILE_ROWS


def tile_rows(rows: KernelSize) -> int:
    """How many rows to multiply at once, so that the last tile wastes least."""
    return ceil_div(rows, ceil_div(rows, _TILE_ROWS)) if isinstance(rows, int) and rows else _TILE_ROWS


class _Columns:
    """Writes the code for `columns` columns of one matrix of the batch, from column `first` on."""

    sums: IRValue

    def __init__(
        self, builder: Builder, shape: Shape, problem: Skinny, batch: Index, first: Index, columns: IRValue
    ) -> None:
        self.builder, self.shape, self.problem, self.lanes = builder, shape, problem, builder.target.lanes
        self.batch, self.first, self.columns = builder.value(batch), builder.value(first), columns
        self.rows = round_up(problem.rows, shape.rows)
        if shape.right == torch.float8_e4m3fn and shape.along_depth and not shape.load:
            self.reader: WeightReader = E4m3Reader(builder, problem.right, self.batch)
        elif shape.right == torch.bfloat16 and shape.along_depth and not shape.load:
            self.reader = Bfloat16Reader(builder, problem.right, shape.right, None, self.batch)
        else:
            self.reader = WeightReader(builder, problem.right, shape.right, shape.load, self.batch)
        each, more = self.reader.registers
        self.streams = min(_STREAMS, (builder.target.registers - more) // (shape.rows + each))
        self.sums_stride = round_up(self.columns, PAD) + PAD
        self.sums_size = self.rows * self.sums_stride

    def compute(self) -> None:
        builder, problem = self.builder, self.problem
        self.left_stride = round_up(builder.min(problem.depth, _DEPTH), self.reader.step) + PAD
        sizes = [self.sums_size, self.rows * self.left_stride, self.rows]
        self.sums, self.left, self.factors = native.scratch(builder, sizes)
        if not self.shape.along_depth:
            return self.sum_scaled_rows(builder.value(0), problem.depth)
        with builder.loop(0, self.columns, ceil_div(self.columns, self.streams)) as column:
            self.reader.start_line(self.first + column)
        builder.clear(self.sums, self.sums_size * ELEMENT)
        with builder.loop(0, problem.depth, _DEPTH) as start:
            deep = builder.min(problem.depth - start, _DEPTH)
            with builder.loop(0, self.rows) as row:
                self._copy_left_row(row, start, deep)
            self._add_dot_products(start, deep)
        self.reader.add_nans(self.first, self.columns, problem.depth, self.sums, self.sums_stride, self.rows)

    def sum_scaled_rows(self, start: IRValue, end: IRValue) -> None:
        """For a row-major right operand, over that range of depth."""
        builder, share = self.builder, (end - start) // self.streams
        builder.clear(self.sums, self.sums_size * ELEMENT)
        with builder.loop(start, start + share) as depth:
            self._add_scaled_rows([depth + share * stream for stream in range(self.streams)])
        with builder.loop(start + share * self.streams, end) as depth:
            self._add_scaled_rows([depth])

    def store(self) -> None:
        output = native.locate(self.builder, Skinny, self.builder.arguments[0], "output")
        block = self.batch, 0, self.problem.rows, self.first, self.columns
        invoke(self.builder, self.problem.store, output, self.sums, self.sums_stride, *block)

    def _left_address(self, row: IRValue | int, depth: IRValue) -> IRValue:
        """The last tile is filled up with repeats of the last row."""
        row = self.builder.min(self.problem.rows - 1, row)
        return self.problem.left.address(self.shape.left.itemsize, self.batch, row, depth)

    def _copy_left_row(self, row: IRValue, start: IRValue, deep: IRValue) -> None:
        """As float32, in the reader's order, and multiplied by as much of the reader's power of two as it can bear."""
        builder, reader, dtype = self.builder, self.reader, self.shape.left
        source, copy = self._left_address(row, start), at(self.left, ELEMENT, row * self.left_stride)
        largest = builder.variable(0, I32[self.lanes])
        builder.store(builder.const(F32[reader.step], 0.0), copy, builder.max(deep - 1, 0) & -reader.step)
        for depth, count in spans(builder, deep, self.lanes):
            values = load_floats(at(source, dtype.itemsize, depth), dtype, self.lanes, count)
            builder.store(values, copy, depth)
            if reader.exponent:
                largest.set(builder.max(values.bits & 0x7FFF_FFFF, largest.get()))
        scale: IRValue | float = 1.0
        if reader.exponent:
            room = 253 - (vectors.fold(largest.get(), builder.max) >> 23)
            power = builder.max(builder.min(room, reader.exponent), 0)
            builder.store(((127 + reader.exponent - power) << 23).view(F32), self.factors, row)
            scale = ((power + 127) << 23).view(F32)
        if reader.step > self.lanes:
            with builder.loop(0, deep, reader.step) as depth:
                builder.store(builder.load(F32[reader.step], copy, depth).shuffle(reader.order) * scale, copy, depth)

    def _add_dot_products(self, start: IRValue, deep: IRValue) -> None:
        """Each stream goes through a range of columns of its own. The processor prefetches those long runs well."""
        builder, lanes, reader, tile = self.builder, self.lanes, self.reader, range(self.shape.rows)
        share = ceil_div(self.columns, self.streams)
        with builder.loop(0, share) as step, builder.loop(0, self.rows, self.shape.rows) as top:
            columns = [step + share * stream for stream in range(self.streams)]
            lines = [self.first + builder.min(column, self.columns - 1) for column in columns]
            lefts = [at(self.left, ELEMENT, (top + row) * self.left_stride) for row in tile]
            totals = [[builder.variable(0.0, F32[lanes]) for _ in lines] for _ in tile]
            for depth, count in spans(builder, deep, reader.step):
                weights = [reader.along_depth(line, start + depth, count) for line in lines]
                for part, vectors_of_part in enumerate(zip(*weights)):
                    for left, row_totals in zip(lefts, totals):
                        inputs = builder.load(F32[lanes], left, depth + part * lanes)
                        for weight, total in zip(vectors_of_part, row_totals):
                            total.set(builder.muladd(inputs, weight, total.get()))
            for row, row_totals in enumerate(totals):
                sums = at(self.sums, ELEMENT, (top + row) * self.sums_stride)
                factor = builder.load(F32, self.factors, top + row) if reader.exponent else 1.0
                for column, total in zip(columns, row_totals):
                    product = vectors.fold(total.get(), IRValue.__add__) * factor
                    builder.store(builder.load(F32, sums, column) + product, sums, column)

    def _add_scaled_rows(self, depths: list[IRValue]) -> None:
        builder, dtype, tile = self.builder, self.shape.left, range(self.shape.rows)
        factors = [[load_floats(self._left_address(row, depth), dtype, 1) for depth in depths] for row in tile]
        for column, count in spans(builder, self.columns, self.lanes):
            weights = [self.reader.across_lines(self.first + column, depth, count) for depth in depths]
            for row, row_factors in enumerate(factors):
                total = builder.load(F32[self.lanes], self.sums, column + self.sums_stride * row)
                for factor, weight in zip(row_factors, weights):
                    total = builder.muladd(factor, weight, total)
                builder.store(total, self.sums, column + self.sums_stride * row)


def _emit_part(builder: Builder, shape: Shape) -> None:
    slots, width, task = builder.arguments
    problem = native.read(builder, Skinny, slots)
    across = ceil_div(problem.columns, width)
    first = task % across * width
    part = _Columns(builder, shape, problem, task // across, first, builder.min(problem.columns - first, width))
    part.compute()
    part.store()


def _emit_slice(builder: Builder, shape: Shape) -> None:
    slots, sums, slices, task = builder.arguments
    problem = native.read(builder, Skinny, slots)
    whole = _Columns(builder, shape, problem, 0, 0, problem.columns)
    whole.sums = at(sums, ELEMENT, whole.sums_size * task)
    whole.sum_scaled_rows(problem.depth * task // slices, problem.depth * (task + 1) // slices)


def _share_depth(builder: Builder, shape: Shape, problem: Skinny, threads: IRValue) -> None:
    """Sharing the columns of a narrow row-major operand would leave each thread short runs of memory."""
    whole, vector = _Columns(builder, shape, problem, 0, 0, problem.columns), F32[builder.target.lanes]
    with builder.when(problem.batch.eq(1) & (threads > 1) & (whole.sums_size * threads <= _MOST_PARTIAL_SUMS)):
        (whole.sums,) = native.scratch(builder, [whole.sums_size * threads])
        native.run_tasks(builder, threads, threads, "slice", builder.arguments[0], whole.sums, threads)
        with builder.loop(1, threads) as other, builder.loop(0, whole.sums_size, vector.lanes) as position:
            partial = builder.load(vector, whole.sums, whole.sums_size * other + position)
            builder.store(builder.load(vector, whole.sums, position) + partial, whole.sums, position)
        whole.store()
        builder.ret(builder.const(I32, 0))


def emit_skinny(module: Module, shape: Shape) -> None:
    """A routine whose slots are a `Skinny`."""
    shares_depth = not shape.along_depth and not module.target.checked  # A check knows only its own thread's memory.
    with module.function("part", [PTR, I64, I64], I32, exported=False) as builder:
        _emit_part(builder, shape)
    if shares_depth:
        with module.function("slice", [PTR, PTR, I64, I64], I32, exported=False) as builder:
            _emit_slice(builder, shape)
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        problem = native.read(builder, Skinny, slots)
        with builder.when(problem.batch * problem.rows * problem.columns > 0):
            # Reading an element from memory takes about as long as eight multiply-adds.
            threads = native.threads_for(builder, problem.batch * problem.columns * problem.depth * 8)
            if shares_depth:
                _share_depth(builder, shape, problem, threads)
            share = ceil_div(problem.columns, ceil_div(threads, problem.batch))
            width = even_share(share, _COLUMNS, module.target.lanes)
            parts = problem.batch * ceil_div(problem.columns, width)
            builder.ret(native.run_tasks(builder, threads, parts, "part", slots, width))
