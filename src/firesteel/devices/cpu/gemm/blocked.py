"""The blocked GEMM: cuts the result into parts, at least one for each thread, and each part into cache blocks.

Threads share nothing and never wait for each other. Each packs what it needs into its own memory, whose size is
bounded whatever the operands' sizes:

    for each block of depth:
        for each block of columns:      pack that block of the right operand, for the second-level cache
            for each chunk of rows:     pack it the first time round, multiply, and store it the last time round
"""

from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import microkernels, native
from firesteel.devices.cpu.gemm.epilogues import Output
from firesteel.devices.cpu.gemm.microkernels import CacheBlock, Lookahead
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, LINE, PAD, Field, at, even_share, invoke
from firesteel.devices.cpu.gemm.packing import Matrix, Strided
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I32, I64, PTR, IRValue, ceil_div, round_up

_MOST_LINES_PER_TILE = 24
_ROWS_THAT_HIDE_MEMORY = 40
"""With fewer, a part waits for its prepacked panels to arrive."""

_PART_LIMIT = 1056
"""The most rows or columns in a part, which bounds a thread's memory."""

_TASKS_PER_THREAD = 6
_NARROWEST_TASK = 64
"""Cores that are shared run at unequal speeds, so a thread needs several tasks. Each reads the left operand again."""

_DEPTH_MULTIPLE = 32  # of which a block's depth, in unpacked values, is a multiple


class Factor(NamedTuple):
    """An operand and its packer. A right operand with none is in panels already, whose pitch is its `line_stride`."""

    matrix: Matrix
    pack: Field
    item_size: Field


class Gemm(NamedTuple):
    batch: Field
    rows: Field
    columns: Field
    depth: Field
    left: Factor
    right: Factor
    output: Output
    block: Field  # the function of `microkernels.emit_block`
    epilogue: Field  # 0 if the sums are the result, in which case the micro-kernel adds the bias
    transpose: Field  # a packer if `output` describes the transposed result, or 0
    left_is_packed: Field  # whether the left operand can be read as packed elements where it lies
    sums_in_place: Field  # whether the result can hold the sums
    block_depth: Field
    block_elements: Field


class _Partition(NamedTuple):
    """The sizes of a part and of a block. Depth counts unpacked values."""

    rows: Field
    columns: Field
    block_columns: Field
    block_depth: Field
    task_columns: Field


def _plan(builder: Builder, tiling: Tiling, gemm: Gemm, threads: IRValue, packs_left: IRValue) -> _Partition:
    """Tries each grid of parts that gives every thread one, and takes that whose slowest thread finishes first."""
    row_granule, column_granule = tiling.rows if tiling.rows % 2 else 2, tiling.columns
    best_cost, best_rows, best_columns = builder.variable(2**62), builder.variable(0), builder.variable(0)
    packs_right = gemm.right.pack.ne(0)
    with builder.loop(1, threads + 1) as down, builder.loop(1, threads // down + 1) as across:
        rows = even_share(gemm.rows, builder.min(ceil_div(gemm.rows, down), _PART_LIMIT), row_granule)
        columns = even_share(gemm.columns, builder.min(ceil_div(gemm.columns, across), _PART_LIMIT), column_granule)
        parts = gemm.batch * ceil_div(gemm.rows, rows) * ceil_div(gemm.columns, columns)
        # Packing an element takes about as long as one vector's multiply-adds.
        packed = builder.select(packs_right, columns, 0) + builder.select(packs_left, rows, 0)
        work = builder.select(packs_right, rows, builder.max(rows, _ROWS_THAT_HIDE_MEMORY)) * columns
        # The kernels before and after share out rows, so threads that share out columns wait for each other's caches.
        exchanged = builder.select(across > 1, 2 * rows, 0)
        cost = ceil_div(parts, threads) * (work + (packed + exchanged) * (tiling.lanes * tiling.pack_factor))
        with builder.when(cost < best_cost.get()):
            for variable, value in ((best_cost, cost), (best_rows, rows), (best_columns, columns)):
                variable.set(value)
    rows, columns = best_rows.get(), best_columns.get()
    # Prepacked panels cost nothing to meet again, so a part is about one chunk, which is read from memory only once.
    rows = builder.select(packs_right, rows, even_share(rows, tiling.chunk + 2 * tiling.rows, tiling.rows))
    # A right operand that lies in rows costs a page lookup for each, which only many rows of the result can repay.
    repaid = builder.intrinsic("sqrt", rows.to(F32)).to(I64) * 24
    in_rows = gemm.right.matrix.values.depth_stride.ne(1) & packs_right
    # A little more depth is better than a second pass over the result.
    stretched = gemm.block_depth * 3 // 2
    deepest = builder.select(gemm.depth <= stretched * tiling.pack_factor, stretched, gemm.block_depth)
    elements = builder.select(in_rows, builder.min(repaid, deepest), deepest)
    # A narrow part leaves room for more depth, and then the left operand is read in longer runs.
    elements = builder.max(elements, builder.min(gemm.block_elements // columns, 4 * gemm.block_depth))
    depth = even_share(gemm.depth, elements * tiling.pack_factor, _DEPTH_MULTIPLE)
    widest = builder.max(gemm.block_elements * tiling.pack_factor // depth, column_granule)
    # With no packed left operand to share, each block of columns is a task, and a faster thread takes more of them.
    parts = gemm.batch * ceil_div(gemm.rows, rows) * ceil_div(gemm.columns, columns)
    narrow = builder.max(ceil_div(columns, ceil_div(threads * _TASKS_PER_THREAD, parts)), _NARROWEST_TASK)
    widest = builder.select(packs_left | threads.eq(1), widest, builder.min(widest, narrow))
    block_columns = even_share(columns, widest, column_granule)
    return _Partition(rows, columns, block_columns, depth, builder.select(packs_left, columns, block_columns))


class _Part:
    """Writes the function that computes one part."""

    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.slots, plan, task = builder.arguments
        self.gemm = gemm = native.read(builder, Gemm, self.slots)
        self.plan = native.read(builder, _Partition, plan)
        down, across = ceil_div(gemm.rows, self.plan.rows), ceil_div(gemm.columns, self.plan.columns)
        pieces = ceil_div(self.plan.columns, self.plan.task_columns)
        part, piece = task // pieces, task % pieces
        self.batch = part // (down * across)
        self.first_row = part // across % down * self.plan.rows
        self.first_column = part % across * self.plan.columns + piece * self.plan.task_columns
        end = builder.min(gemm.columns, (part % across + 1) * self.plan.columns)
        self.rows = builder.min(gemm.rows - self.first_row, self.plan.rows)
        self.columns = builder.min(end - self.first_column, self.plan.task_columns)
        self.packs_left, self.packs_right = _packs_left(tiling, gemm), gemm.right.pack.ne(0)

    def _allocate(self) -> None:
        builder, tiling, plan, gemm = self.builder, self.tiling, self.plan, self.gemm
        elements = round_up(plan.block_depth // tiling.pack_factor, PAD)
        self.left_stride = elements + PAD
        self.panel_pitch = elements * tiling.columns + PAD
        self.sums_stride = round_up(plan.task_columns, PAD) + PAD
        # What is used only once goes to the same place for every chunk, and so stays in the cache.
        self.keeps_left, self.keeps_sums = plan.block_columns < self.columns, plan.block_depth < gemm.depth
        all_rows = round_up(plan.rows, tiling.chunk)
        sizes = [
            ceil_div(plan.block_columns, tiling.columns) * self.panel_pitch,
            builder.select(self.keeps_left & self.packs_left, all_rows, tiling.chunk) * self.left_stride,
            builder.select(self.keeps_sums & gemm.sums_in_place.eq(0), all_rows, tiling.chunk) * self.sums_stride,
            self.sums_stride * tiling.chunk,
        ]
        self.right, self.left, self.sums, self.transposed = native.scratch(builder, sizes)

    def _pack(self, side: str, packed: IRValue, pitch: IRValue, *block: IRValue) -> None:
        factor = native.locate(self.builder, Gemm, self.slots, side)
        invoke(self.builder, getattr(self.gemm, side).pack, factor, packed, pitch, self.batch, *block)

    def _prepacked(self, column: IRValue, depth: IRValue) -> IRValue:
        panels, tiling = self.gemm.right.matrix.values, self.tiling
        return panels.address(ELEMENT, self.batch, column // tiling.columns, depth // tiling.pack_factor).to(I64)

    def _fetch_right(self, column: IRValue, columns: IRValue, depth: IRValue, deep: IRValue) -> None:
        """Packs or finds a block of the right operand, and finds the block that follows, or the next task's first."""
        builder, gemm, packs = self.builder, self.gemm, self.packs_right
        with builder.when(packs):
            self._pack("right", self.right, self.panel_pitch, self.first_column + column, columns, depth, deep)
        self.b = (
            builder.select(packs, self.right.to(I64), self._prepacked(self.first_column + column, depth)),
            self.tiling.columns,
            builder.select(packs, self.panel_pitch, gemm.right.matrix.values.line_stride),
        )
        wraps, last = column + columns >= self.columns, depth + deep >= gemm.depth
        column = self.first_column + builder.select(wraps & ~last, 0, column + columns)
        depth = builder.select(wraps, builder.select(last, 0, depth + deep), depth)
        self.lookahead = builder.select(packs, self._look_ahead(column, columns, depth).to(I64), 0)
        self.next_panel = builder.select(packs, 0, self._prepacked(column, depth))

    def _look_ahead(self, column: IRValue, columns: IRValue, depth: IRValue) -> IRValue:
        builder, gemm, tiling = self.builder, self.gemm, self.tiling
        deep = builder.min(gemm.depth - depth, self.plan.block_depth)
        values, size = gemm.right.matrix.values, gemm.right.item_size
        along_depth = values.depth_stride.eq(1)
        runs = builder.select(column < gemm.columns, builder.select(along_depth, columns, deep), 0)
        run_bytes = builder.select(along_depth, deep, columns) * size
        stride = builder.select(along_depth, values.line_stride, values.depth_stride) * size
        tile_count = ceil_div(self.rows, tiling.rows) * ceil_div(columns, tiling.columns)
        pace = builder.min(ceil_div(runs * ceil_div(run_bytes, LINE), tile_count), _MOST_LINES_PER_TILE)
        start = values.address(size, self.batch, column, depth).to(I64)
        return native.write(builder, Lookahead(start, runs, run_bytes, stride, pace))

    def emit(self) -> None:
        builder, tiling, plan, gemm = self.builder, self.tiling, self.plan, self.gemm
        self._allocate()
        with builder.loop(0, builder.max(gemm.depth, 1), plan.block_depth) as depth:
            deep = builder.min(gemm.depth - depth, plan.block_depth)
            with builder.loop(0, self.columns, plan.block_columns) as column:
                columns = builder.min(self.columns - column, plan.block_columns)
                self._fetch_right(column, columns, depth, deep)
                with builder.loop(0, self.rows, tiling.chunk) as row:
                    self._chunk(row, builder.min(self.rows - row, tiling.chunk), column, columns, depth, deep)

    def _chunk(
        self, row: IRValue, rows: IRValue, column: IRValue, columns: IRValue, depth: IRValue, deep: IRValue
    ) -> None:
        builder, tiling, gemm = self.builder, self.tiling, self.gemm
        top, start = self.first_row + row, self.first_column + column
        packed = at(self.left, ELEMENT, builder.select(self.keeps_left, row, 0) * self.left_stride)
        with builder.when(self.packs_left & column.eq(0)):
            self._pack("left", packed, self.left_stride, top, rows, depth, deep)

        left, (result, bias, *_) = gemm.left.matrix.values, gemm.output
        a = builder.select(self.packs_left, packed, left.address(ELEMENT // tiling.pack_factor, self.batch, top, depth))
        a_stride = builder.select(self.packs_left, self.left_stride, left.line_stride // tiling.pack_factor)
        in_place = gemm.sums_in_place.ne(0)
        own = at(self.sums, ELEMENT, builder.select(self.keeps_sums, row * self.sums_stride + column, 0))
        c = builder.select(in_place, result.address(ELEMENT, self.batch, top, start), own)
        c_stride = builder.select(in_place, result.line_stride, self.sums_stride)
        adds_bias = gemm.epilogue.eq(0) & bias.base.ne(0)
        first_addend = builder.select(adds_bias, bias.address(ELEMENT, self.batch, top, start), builder.const(PTR, 0))
        addend = builder.select(depth.eq(0), first_addend, c), builder.select(depth.eq(0), bias.line_stride, c_stride)
        ahead = self.lookahead, builder.select(row.eq(0), self.next_panel, 0)
        elements = ceil_div(deep, tiling.pack_factor)
        block = CacheBlock(rows, columns, elements, a, a_stride, *self.b, c, c_stride, *addend, *ahead)
        microkernels.multiply(builder, gemm.block, block)
        with builder.when((depth + deep >= gemm.depth) & gemm.epilogue.ne(0)):
            self._store(c, c_stride, top, rows, start, columns)
        with builder.when((depth + deep >= gemm.depth) & gemm.epilogue.eq(0)):
            gemm.output.store.run(builder, self.batch, top, rows, start, columns)

    def _store(
        self, sums: IRValue, stride: IRValue, top: IRValue, rows: IRValue, start: IRValue, columns: IRValue
    ) -> None:
        builder, gemm, chunk = self.builder, self.gemm, self.tiling.chunk
        output = native.locate(builder, Gemm, self.slots, "output")
        with builder.when(gemm.transpose.eq(0)):
            invoke(builder, gemm.epilogue, output, sums, stride, self.batch, top, rows, start, columns)
        with builder.when(gemm.transpose.ne(0)):
            source = native.write(builder, Matrix(Strided(sums.to(I64), line_stride=1, depth_stride=stride)))
            invoke(builder, gemm.transpose, source, self.transposed, chunk, 0, 0, columns, 0, rows)
            invoke(builder, gemm.epilogue, output, self.transposed, chunk, self.batch, start, columns, top, rows)


def _packs_left(tiling: Tiling, gemm: Gemm) -> IRValue:
    odd = (gemm.depth | gemm.left.matrix.values.line_stride) & tiling.pack_factor - 1
    return gemm.left_is_packed.eq(0) | odd.ne(0)


def emit_gemm(module: Module, tiling: Tiling) -> None:
    """A routine whose slots are a `Gemm`."""
    with module.function("part", [PTR, PTR, I64], I32, exported=False) as builder:
        _Part(builder, tiling).emit()
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        gemm = native.read(builder, Gemm, slots)
        results = gemm.batch * gemm.rows * gemm.columns
        with builder.when(results > 0):
            threads = native.threads_for(builder, results * builder.max(gemm.depth, tiling.lanes))
            plan = _plan(builder, tiling, gemm, threads, _packs_left(tiling, gemm))
            parts = gemm.batch * ceil_div(gemm.rows, plan.rows) * ceil_div(gemm.columns, plan.columns)
            tasks = parts * ceil_div(plan.columns, plan.task_columns)
            builder.ret(native.run_tasks(builder, threads, tasks, "part", slots, native.write(builder, plan)))
