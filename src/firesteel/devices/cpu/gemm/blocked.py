"""The general matrix product: cuts the result into one part for each thread, and each part into cache blocks.

Threads share nothing and never wait for each other. Each packs what it needs into its own memory, whose size is
bounded whatever the operands' sizes:

    for each block of depth:
        for each block of columns:      pack that block of the right operand, for the second-level cache
            for each chunk of rows:     pack it the first time round, multiply, and store it the last time round
"""

from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native, tiles
from firesteel.devices.cpu.gemm.native import ENTRY, LINE, PAD, WORD, Field, at, ceil_div, even_share, invoke, round_up
from firesteel.devices.cpu.gemm.packing import Matrix, Strided
from firesteel.devices.cpu.gemm.storing import Output
from firesteel.devices.cpu.gemm.tiles import CacheBlock, Lookahead
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I32, I64, PTR, IRValue

_MOST_LINES_PER_TILE = 24
_PART_LIMIT = 1056
"""The most rows or columns in a part, which bounds a thread's memory."""


class Factor(NamedTuple):
    """An operand and its packer."""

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
    block: Field  # the function of `tiles.emit_block`
    store: Field  # 0 if the sums are the result, in which case the tiles add the bias
    transpose: Field  # a packer if `output` describes the transposed product, or 0
    left_is_packed: Field  # whether the left operand is words already
    sums_in_place: Field  # whether the result can hold the sums
    block_depth: Field
    block_words: Field
    depth_multiple: Field = 32  # of which a block's depth, in elements, is a multiple


class _Partition(NamedTuple):
    """The sizes of a part and of a block. Depth counts elements."""

    rows: Field
    columns: Field
    block_columns: Field
    block_depth: Field
    task_columns: Field


def _plan(builder: Builder, tiling: Tiling, product: Gemm, threads: IRValue, packs_left: IRValue) -> _Partition:
    """Tries each grid of parts that gives every thread one, and takes that whose slowest thread finishes first."""
    row_granule, column_granule = tiling.rows, tiling.columns
    best_cost, best_rows, best_columns = builder.variable(2**62), builder.variable(0), builder.variable(0)
    with builder.loop(1, threads + 1) as down, builder.loop(1, threads // down + 1) as across:
        rows = even_share(product.rows, builder.min(ceil_div(product.rows, down), _PART_LIMIT), row_granule)
        columns = even_share(
            product.columns, builder.min(ceil_div(product.columns, across), _PART_LIMIT), column_granule
        )
        parts = product.batch * ceil_div(product.rows, rows) * ceil_div(product.columns, columns)
        # Packing an element takes about as long as one vector's multiply-adds.
        packing = (columns + builder.select(packs_left, rows, 0)) * (tiling.lanes * tiling.per_word)
        cost = ceil_div(parts, threads) * (rows * columns + packing)
        with builder.when(cost < best_cost.get()):
            for variable, value in ((best_cost, cost), (best_rows, rows), (best_columns, columns)):
                variable.set(value)
    columns = best_columns.get()
    # A right operand that lies in rows costs a page lookup for each, which only many rows of the result can repay.
    repaid = builder.intrinsic("sqrt", best_rows.get().to(F32)).to(I64) * 24
    in_rows = product.right.matrix.values.depth_stride.ne(1)
    # A little more depth is better than a second pass over the result.
    stretched = product.block_depth * 3 // 2
    deepest = builder.select(product.depth <= stretched * tiling.per_word, stretched, product.block_depth)
    words = builder.select(in_rows, builder.min(repaid, deepest), deepest)
    # A narrow part leaves room for more depth, and then the left operand is read in longer runs.
    words = builder.max(words, builder.min(product.block_words // columns, 4 * product.block_depth))
    depth = even_share(product.depth, words * tiling.per_word, product.depth_multiple)
    widest = builder.max(product.block_words * tiling.per_word // depth, column_granule)
    block_columns = even_share(columns, widest, column_granule)
    # With no packed left operand to share, each block of columns is a task, and a faster thread takes more of them.
    return _Partition(
        best_rows.get(), columns, block_columns, depth, builder.select(packs_left, columns, block_columns)
    )


class _Part:
    """Writes the function that computes one part."""

    def __init__(self, builder: Builder, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.slots, plan, task = builder.arguments
        self.product = product = native.read(builder, Gemm, self.slots)
        self.plan = native.read(builder, _Partition, plan)
        down, across = ceil_div(product.rows, self.plan.rows), ceil_div(product.columns, self.plan.columns)
        piece, part = task // (product.batch * down * across), task % (product.batch * down * across)
        self.batch = part // (down * across)
        self.first_row = part // across % down * self.plan.rows
        self.first_column = part % across * self.plan.columns + piece * self.plan.task_columns
        end = builder.min(product.columns, (part % across + 1) * self.plan.columns)
        self.rows = builder.min(product.rows - self.first_row, self.plan.rows)
        self.columns = builder.min(end - self.first_column, self.plan.task_columns)
        self.packs_left = _packs_left(tiling, product)

    def _allocate(self) -> None:
        builder, tiling, plan, product = self.builder, self.tiling, self.plan, self.product
        words = round_up(plan.block_depth // tiling.per_word, PAD)
        self.left_stride = words + PAD
        self.panel_pitch = words * tiling.columns + PAD
        self.sums_stride = round_up(plan.task_columns, PAD) + PAD
        # What is used only once goes to the same place for every chunk, and so stays in the cache.
        self.keeps_left, self.keeps_sums = plan.block_columns < self.columns, plan.block_depth < product.depth
        all_rows = round_up(plan.rows, tiling.chunk)
        sizes = [
            ceil_div(plan.block_columns, tiling.columns) * self.panel_pitch,
            builder.select(self.keeps_left & self.packs_left, all_rows, tiling.chunk) * self.left_stride,
            builder.select(self.keeps_sums & product.sums_in_place.eq(0), all_rows, tiling.chunk) * self.sums_stride,
            self.sums_stride * tiling.chunk,
        ]
        self.right, self.left, self.sums, self.transposed = native.scratch(builder, sizes)

    def _pack(self, side: str, packed: IRValue, pitch: IRValue, *block: IRValue) -> None:
        factor = native.locate(self.builder, Gemm, self.slots, side)
        invoke(self.builder, getattr(self.product, side).pack, factor, packed, pitch, self.batch, *block)

    def _look_ahead(self, column: IRValue, columns: IRValue, depth: IRValue, deep: IRValue) -> IRValue:
        """A `Lookahead` for the block of the right operand that follows this one, or the next task's first."""
        builder, product, tiling = self.builder, self.product, self.tiling
        wraps, last = column + columns >= self.columns, depth + deep >= product.depth
        column = self.first_column + builder.select(wraps & ~last, 0, column + columns)
        depth = builder.select(wraps, builder.select(last, 0, depth + deep), depth)
        deep = builder.min(product.depth - depth, self.plan.block_depth)

        values, size = product.right.matrix.values, product.right.item_size
        along_depth = values.depth_stride.eq(1)
        runs = builder.select(column < product.columns, builder.select(along_depth, columns, deep), 0)
        run_bytes = builder.select(along_depth, deep, columns) * size
        stride = builder.select(along_depth, values.line_stride, values.depth_stride) * size
        tile_count = ceil_div(self.rows, tiling.rows) * ceil_div(columns, tiling.columns)
        pace = builder.min(ceil_div(runs * ceil_div(run_bytes, LINE), tile_count), _MOST_LINES_PER_TILE)
        start = values.address(size, self.batch, column, depth).to(I64)
        return native.write(builder, Lookahead(start, runs, run_bytes, stride, pace))

    def emit(self) -> None:
        builder, tiling, plan, product = self.builder, self.tiling, self.plan, self.product
        self._allocate()
        with builder.loop(0, builder.max(product.depth, 1), plan.block_depth) as depth:
            deep = builder.min(product.depth - depth, plan.block_depth)
            with builder.loop(0, self.columns, plan.block_columns) as column:
                columns = builder.min(self.columns - column, plan.block_columns)
                self._pack("right", self.right, self.panel_pitch, self.first_column + column, columns, depth, deep)
                self.lookahead = self._look_ahead(column, columns, depth, deep)
                with builder.loop(0, self.rows, tiling.chunk) as row:
                    self._chunk(row, builder.min(self.rows - row, tiling.chunk), column, columns, depth, deep)

    def _chunk(
        self, row: IRValue, rows: IRValue, column: IRValue, columns: IRValue, depth: IRValue, deep: IRValue
    ) -> None:
        builder, tiling, product = self.builder, self.tiling, self.product
        top, start = self.first_row + row, self.first_column + column
        packed = at(self.left, WORD, builder.select(self.keeps_left, row, 0) * self.left_stride)
        with builder.when(self.packs_left & column.eq(0)):
            self._pack("left", packed, self.left_stride, top, rows, depth, deep)

        left, (result, bias, *_) = product.left.matrix.values, product.output
        a = builder.select(self.packs_left, packed, left.address(WORD // tiling.per_word, self.batch, top, depth))
        a_stride = builder.select(self.packs_left, self.left_stride, left.line_stride // tiling.per_word)
        in_place = product.sums_in_place.ne(0)
        own = at(self.sums, WORD, builder.select(self.keeps_sums, row * self.sums_stride + column, 0))
        c = builder.select(in_place, result.address(WORD, self.batch, top, start), own)
        c_stride = builder.select(in_place, result.line_stride, self.sums_stride)
        adds_bias = product.store.eq(0) & bias.base.ne(0)
        first_addend = builder.select(adds_bias, bias.address(WORD, self.batch, top, start), builder.const(PTR, 0))
        addend = builder.select(depth.eq(0), first_addend, c), builder.select(depth.eq(0), bias.line_stride, c_stride)
        b = self.right, tiling.columns, self.panel_pitch
        words = ceil_div(deep, tiling.per_word)
        block = CacheBlock(rows, columns, words, a, a_stride, *b, c, c_stride, *addend, self.lookahead)
        tiles.multiply(builder, product.block, block)
        with builder.when((depth + deep >= product.depth) & product.store.ne(0)):
            self._store(c, c_stride, top, rows, start, columns)

    def _store(
        self, sums: IRValue, stride: IRValue, top: IRValue, rows: IRValue, start: IRValue, columns: IRValue
    ) -> None:
        builder, product, chunk = self.builder, self.product, self.tiling.chunk
        output = native.locate(builder, Gemm, self.slots, "output")
        with builder.when(product.transpose.eq(0)):
            invoke(builder, product.store, output, sums, stride, self.batch, top, rows, start, columns)
        with builder.when(product.transpose.ne(0)):
            source = native.write(builder, Matrix(Strided(sums.to(I64), line_stride=1, depth_stride=stride)))
            invoke(builder, product.transpose, source, self.transposed, chunk, 0, 0, columns, 0, rows)
            invoke(builder, product.store, output, self.transposed, chunk, self.batch, start, columns, top, rows)


def _packs_left(tiling: Tiling, product: Gemm) -> IRValue:
    odd = (product.depth | product.left.matrix.values.line_stride) & tiling.per_word - 1
    return product.left_is_packed.eq(0) | odd.ne(0)


def emit_product(module: Module, tiling: Tiling) -> None:
    """A routine whose slots are a `Gemm`."""
    with module.function("part", [PTR, PTR, I64], I32, exported=False) as builder:
        _Part(builder, tiling).emit()
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        product = native.read(builder, Gemm, slots)
        results = product.batch * product.rows * product.columns
        with builder.when(results > 0):
            threads = native.threads_for(builder, results * builder.max(product.depth, tiling.lanes))
            plan = _plan(builder, tiling, product, threads, _packs_left(tiling, product))
            parts = product.batch * ceil_div(product.rows, plan.rows) * ceil_div(product.columns, plan.columns)
            tasks = parts * ceil_div(plan.columns, plan.task_columns)
            builder.ret(native.run_tasks(builder, threads, tasks, "part", slots, native.write(builder, plan)))
