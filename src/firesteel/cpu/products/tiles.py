"""The micro-kernels: `c = addend + a @ b` for one cache block, a register tile at a time.

`a` has words of depth side by side and any row stride, so a float32 row-major matrix needs no packing. A strip of its
rows stays in the first-level cache while panels of `b`, each `Tiling.columns` wide, stream from the second.
"""

from typing import NamedTuple

from firesteel.cpu.builder import Builder, Module
from firesteel.cpu.products.native import ENTRY, LINE, WORD, Field, at, ceil_div, invoke, read, write
from firesteel.cpu.products.tiling import Tiling
from firesteel.cpu.values import BF16, F32, I64, PTR, VOID, Index, Value

UNROLL = 4


class Block(NamedTuple):
    """Addresses are integers and strides count words. `b` must be readable up to a whole panel's width."""

    rows: Field
    columns: Field
    depth: Field
    a: Field
    a_stride: Field
    b: Field
    b_stride: Field  # from one word of depth to the next
    b_pitch: Field  # from one panel to the next
    c: Field
    c_stride: Field
    addend: Field = 0  # none, or `c` itself, or a bias row with stride 0
    addend_stride: Field = 0
    lookahead: Field = 0  # none, or the address of two `Lookahead` records


class Lookahead(NamedTuple):
    """Memory that will be packed next. A few lines are fetched after each tile, which hides the wait for them."""

    row: Field
    rows: Field
    row_bytes: Field
    stride_bytes: Field
    lines_per_tile: Field
    done_bytes: Field = 0


def multiply(builder: Builder, function: Value, block: Block) -> None:
    """Calls the function of `emit_block`."""
    fields = [field.to(I64) if isinstance(field, Value) else field for field in block]
    invoke(builder, function, write(builder, Block(*fields)))


def multiply_add(tiling: Tiling, left: Value, right: Value, total: Value) -> Value:
    builder, target = total.builder, tiling.target
    if not tiling.pairs:
        return builder.muladd(left, right, total)
    if target.has_bfloat16_dot:
        name = f"x86.avx512bf16.dpbf16ps.{target.vector_bits}" if target.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return builder.call(f"llvm.{name}", total.type, total, right.view(BF16), left.view(BF16), pure=True)
    total = builder.muladd((left.bits << 16).view(F32), (right.bits << 16).view(F32), total)
    return builder.muladd((left.bits & 0xFFFF_0000).view(F32), (right.bits & 0xFFFF_0000).view(F32), total)


def _fetch_ahead(builder: Builder, cursor: Value) -> None:
    ahead = read(builder, Lookahead, cursor)
    with builder.when(ahead.rows > 0):
        row, rows, done = (builder.variable(field) for field in (ahead.row, ahead.rows, ahead.done_bytes))
        with builder.loop(0, ahead.lines_per_tile):
            builder.prefetch(at(row.get(), 1, done.get()), 2)
            ended = done.get() + LINE >= ahead.row_bytes
            done.set(builder.select(ended, 0, done.get() + LINE))
            row.set(row.get() + builder.select(ended, ahead.stride_bytes, 0))
            rows.set(rows.get() - ended.to(I64))
        for name, variable in (("row", row), ("rows", rows), ("done_bytes", done)):
            builder.store(variable.get(), cursor, Lookahead._fields.index(name))


def _emit_tile(module: Module, tiling: Tiling, rows: int, width: int) -> str:
    """A tile of `rows` by `width` vectors. With fewer rows left, the last is computed and stored more than once."""
    name, lanes = f"tile{rows}x{width}", tiling.lanes
    vector = F32[lanes]
    with module.function(name, [PTR] * 5 + [I64], exported=False) as builder:
        slots, a, b, c, addend, last_row = builder.arguments
        block = read(builder, Block, slots)
        row_numbers = [builder.min(last_row, row) if row else builder.value(0) for row in range(rows)]
        a_rows = [at(a, WORD, row * block.a_stride) for row in row_numbers]
        for row in row_numbers:
            for line in range(ceil_div(width * lanes * WORD, LINE)):
                builder.prefetch(at(at(c, WORD, row * block.c_stride), LINE, line))
        totals = [[builder.variable(0.0, vector) for _ in range(width)] for _ in range(rows)]
        b_row = builder.variable(b)

        def steps(depth: Value, count: int) -> None:
            by_lane = tiling.target.is_arm and count > 1
            starts = [builder.offset(row, F32, depth) for row in a_rows]
            runs = [builder.load(F32[count], start) for start in starts] if by_lane else []
            for step in range(count):
                rights = [builder.load(vector, b_row.get(), column * lanes) for column in range(width)]
                b_row.set(at(b_row.get(), WORD, block.b_stride))
                for row in range(rows):
                    if by_lane:
                        left = runs[row].shuffle([step] * lanes)
                    else:
                        left = builder.load(F32, starts[row], step).splat(lanes)
                    for right, total in zip(rights, totals[row]):
                        total.set(multiply_add(tiling, left, right, total.get()))

        unrolled = block.depth & -UNROLL
        with builder.loop(0, unrolled, UNROLL) as depth:
            # Four rounds move one cache line along each row, and fetch that line for eight rows of the next strip.
            upcoming = at(a, WORD, ((depth >> 2 & 3) + rows) * block.a_stride + depth)
            builder.prefetch(upcoming, 2)
            builder.prefetch(at(upcoming, 4 * WORD, block.a_stride), 2)
            steps(depth, UNROLL)
        with builder.loop(unrolled, block.depth) as depth:
            steps(depth, 1)

        with builder.when(addend.ne(0)):
            addend_stride = read(builder, Block, slots).addend_stride
            for row, row_totals in zip(row_numbers, totals):
                for column, total in enumerate(row_totals):
                    total.set(total.get() + builder.load(vector, at(addend, WORD, row * addend_stride), column * lanes))
        for row, row_totals in zip(row_numbers, totals):
            for column, total in enumerate(row_totals):
                builder.store(total.get(), at(c, WORD, row * block.c_stride), column * lanes)
    return name


def _emit_any_tile(module: Module, tiling: Tiling) -> str:
    """Takes a tile's arguments and the number of columns, and runs the smallest tile that covers them."""
    narrow = _emit_tile(module, tiling, tiling.rows, tiling.vectors // 2)
    wide = {rows: _emit_tile(module, tiling, rows, tiling.vectors) for rows in (2, 4, tiling.rows)}
    with module.function("tile", [PTR] * 5 + [I64, I64], exported=False) as builder:
        *arguments, last_row, columns = builder.arguments
        choices = [(columns <= tiling.columns // 2, narrow), *((last_row < rows, wide[rows]) for rows in (2, 4))]
        for fits, name in [*choices, (builder.value(1).ne(0), wide[tiling.rows])]:
            with builder.when(fits):
                builder.call(name, VOID, *arguments, last_row)
                builder.ret()
    return "tile"


def _copy_rows(target: Value, target_stride: Index, source: Value, stride: Index, rows: Value, words: Value) -> None:
    with rows.builder.loop(0, rows) as row:
        rows.builder.copy(at(target, WORD, row * target_stride), at(source, WORD, row * stride), words * WORD)


def emit_block(module: Module, tiling: Tiling) -> None:
    """`void entry(Block *)`. A tile that would reach past the last column goes through a buffer on the stack."""
    tile, full = _emit_any_tile(module, tiling), tiling.columns
    with module.function(ENTRY, [PTR]) as builder:
        slots = builder.arguments[0]
        block = read(builder, Block, slots)
        spare = builder.allocate(F32, tiling.rows * full)
        spare_slots = write(builder, block._replace(c_stride=full, addend_stride=full))
        adds, null = block.addend.ne(0), builder.const(PTR, 0)
        with builder.loop(0, block.rows, tiling.rows) as row:
            rows = builder.min(block.rows - row, tiling.rows)
            a = at(block.a, WORD, row * block.a_stride)
            with builder.loop(0, ceil_div(block.columns, full)) as panel:
                columns = builder.min(block.columns - panel * full, full)
                b = at(block.b, WORD, panel * block.b_pitch)
                c = at(block.c, WORD, row * block.c_stride + panel * full)
                addend = at(block.addend, WORD, row * block.addend_stride + panel * full)
                whole = (columns % (full // 2)).eq(0)
                with builder.when(whole):
                    builder.call(tile, VOID, slots, a, b, c, builder.select(adds, addend, null), rows - 1, columns)
                with builder.when(~whole):
                    with builder.when(adds):
                        _copy_rows(spare, full, addend, block.addend_stride, rows, columns)
                    staged = builder.select(adds, spare, null)
                    builder.call(tile, VOID, spare_slots, a, b, spare, staged, rows - 1, columns)
                    _copy_rows(c, block.c_stride, spare, full, rows, columns)
                with builder.when(block.lookahead.ne(0)), builder.loop(0, 2) as cursor:
                    _fetch_ahead(builder, at(block.lookahead, 8 * len(Lookahead._fields), cursor))
