"""The micro-kernels: `c = addend + a @ b` for one cache block, a register tile at a time.

`a` has unit stride in depth and any row stride, so a float32 row-major matrix needs no packing. A strip of its
rows stays in the first-level cache while panels of `b`, each `Tiling.columns` wide, stream from the second. If `b` is
not in the cache yet, the loops are the other way round: all the strips meet one panel while the next is fetched.
"""

from typing import NamedTuple

from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, LINE, Field, at, invoke, read, write
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import BF16, F32, I64, PTR, Index, IRValue, ceil_div

UNROLL = 4
_LINES_AHEAD = 24
"""How far ahead `b` is fetched where each load takes a whole line, which outruns the processor's own fetching."""


class CacheBlock(NamedTuple):
    """Addresses are integers and strides count packed elements. The rows of `b` are read in whole vectors."""

    rows: Field
    columns: Field
    depth: Field
    a: Field
    a_stride: Field
    b: Field
    b_stride: Field  # from one step of depth to the next
    b_pitch: Field  # from one panel to the next
    c: Field
    c_stride: Field
    addend: Field = 0  # none, or `c` itself, or a bias row with stride 0
    addend_stride: Field = 0
    lookahead: Field = 0  # none, or the address of a `Lookahead`
    next_panel: Field = 0  # none if `b` is in the cache, or else the panel to fetch during the last one


class Lookahead(NamedTuple):
    """Memory that will be packed next. A few lines are fetched after each tile, which hides the wait for them."""

    row: Field
    rows: Field
    row_bytes: Field
    stride_bytes: Field
    lines_per_tile: Field
    done_bytes: Field = 0


def multiply(builder: Builder, function: IRValue, block: CacheBlock) -> None:
    """Calls the function of `emit_block`."""
    fields = [field.to(I64) if isinstance(field, IRValue) else field for field in block]
    invoke(builder, function, write(builder, CacheBlock(*fields)))


def multiply_add(tiling: Tiling, left: IRValue, right: IRValue, total: IRValue) -> IRValue:
    builder, target = total.builder, tiling.target
    if not tiling.pairs:
        return builder.muladd(left, right, total)
    if target.has_bfloat16_dot and tiling.fits_registers:
        name = f"x86.avx512bf16.dpbf16ps.{target.vector_bits}" if target.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return builder.call(f"llvm.{name}", total.type, total, right.view(BF16), left.view(BF16), pure=True)
    total = builder.muladd((left.bits << 16).view(F32), (right.bits << 16).view(F32), total)
    return builder.muladd((left.bits & 0xFFFF_0000).view(F32), (right.bits & 0xFFFF_0000).view(F32), total)


def _fetch_ahead(builder: Builder, cursor: IRValue) -> None:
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


def pinned(tiling: Tiling, value: IRValue) -> IRValue:
    """The value, computed before any later load. Left alone, LLVM hoists loads until the sums spill."""
    if not tiling.fits_registers:
        return value
    register = "w" if value.builder.target.is_arm else "v"
    return value.builder.effect(
        value.type, f'call {value.type} asm sideeffect "", "={register},0,~{{memory}}"({value})'
    )


class _Tile(NamedTuple):
    """The arguments of a tile. Every `UNROLL` steps it fetches `ahead` and `ahead + gap`, and moves on by `pace`."""

    a: Field
    b: Field
    c: Field
    addend: Field
    last_row: Field
    ahead: Field
    c_stride: Field
    addend_stride: Field
    pace: Field
    gap: Field


def _emit_tile(module: Module, tiling: Tiling, rows: int, width: int) -> str:
    """A tile of `rows` by `width` vectors. With fewer rows left, the last is computed and stored more than once."""
    name, lanes = f"tile{rows}x{width}", tiling.lanes
    vector = F32[lanes]
    with module.function(name, [PTR, PTR], exported=False) as builder:
        block, tile = read(builder, CacheBlock, builder.arguments[0]), read(builder, _Tile, builder.arguments[1])

        def each_row(base: IRValue, stride: IRValue, last_row: IRValue) -> list[IRValue]:
            starts = [base.to(PTR)]
            for row in range(1, rows):
                starts.append(at(starts[-1], ELEMENT, builder.select(last_row >= row, stride, 0)))
            return starts

        for start in each_row(tile.c, tile.c_stride, tile.last_row):
            for line in range(ceil_div(width * lanes * ELEMENT, LINE)):
                builder.prefetch(at(start, LINE, line))
        a_rows = each_row(tile.a, block.a_stride, tile.last_row)
        totals = [[builder.variable(0.0, vector) for _ in range(width)] for _ in range(rows)]
        b_row, ahead = builder.variable(tile.b.to(PTR)), builder.variable(tile.ahead.to(PTR))

        def steps(depth: IRValue, count: int) -> None:
            by_lane = tiling.by_lane and count > 1
            starts = [builder.offset(row, F32, depth) for row in a_rows]
            runs = [builder.load(F32[count], start) for start in starts] if by_lane else []
            for step in range(count):
                rights = [builder.load(vector, b_row.get(), column * lanes) for column in range(width)]
                for column in range(width if tiling.whole_lines else 0):
                    builder.prefetch(at(b_row.get(), LINE, _LINES_AHEAD + column))
                b_row.set(at(b_row.get(), ELEMENT, block.b_stride))
                for row in range(rows):
                    if by_lane:
                        left = runs[row].shuffle([step] * lanes)
                    else:
                        left = builder.load(F32, starts[row], step).splat(lanes)
                    for right, total in zip(rights, totals[row]):
                        total.set(pinned(tiling, multiply_add(tiling, left, right, total.get())))

        unrolled = block.depth & -UNROLL
        with builder.loop(0, unrolled, UNROLL) as depth:
            builder.prefetch(ahead.get(), 2)
            builder.prefetch(at(ahead.get(), 1, tile.gap), 2)
            ahead.set(at(ahead.get(), 1, tile.pace))
            steps(depth, UNROLL)
        with builder.loop(unrolled, block.depth) as depth:
            steps(depth, 1)

        # Reading the arguments again keeps them out of the registers that the loop needs.
        tile = read(builder, _Tile, builder.arguments[1])
        with builder.when(tile.addend.ne(0)):
            for start, row_totals in zip(each_row(tile.addend, tile.addend_stride, tile.last_row), totals):
                for column, total in enumerate(row_totals):
                    total.set(total.get() + builder.load(vector, start, column * lanes))
        for start, row_totals in zip(each_row(tile.c, tile.c_stride, tile.last_row), totals):
            for column, total in enumerate(row_totals):
                builder.store(total.get(), start, column * lanes)
    return name


def _copy_rows(
    target: IRValue, target_stride: Index, source: IRValue, stride: Index, rows: IRValue, elements: IRValue
) -> None:
    with rows.builder.loop(0, rows) as row:
        rows.builder.copy(
            at(target, ELEMENT, row * target_stride), at(source, ELEMENT, row * stride), elements * ELEMENT
        )


def emit_block(module: Module, tiling: Tiling) -> None:
    """`void entry(CacheBlock *)`. A tile that would reach past the last column goes through a buffer on the stack.

    No tile is a vector wider than it must be. That vector would be stale memory, and on Intel's processors a subnormal
    in it would make each multiply-add a hundred times slower.
    """
    narrow = {width: _emit_tile(module, tiling, tiling.rows, width) for width in range(tiling.vectors - 1, 0, -1)}
    wide = {rows: _emit_tile(module, tiling, rows, tiling.vectors) for rows in (tiling.rows, 4, 2)}
    full, half = tiling.columns, ceil_div(tiling.rows, 2)
    with module.function(ENTRY, [PTR]) as builder:
        block = read(builder, CacheBlock, builder.arguments[0])
        spare = builder.allocate(F32, tiling.rows * full).to(I64)
        adds, cold = block.addend.ne(0), block.next_panel.ne(0)
        strips, panels = ceil_div(block.rows, tiling.rows), ceil_div(block.columns, full)
        outer_count, inner_count = builder.select(cold, panels, strips), builder.select(cold, strips, panels)
        # The tiles of the inner loop fetch the next strip or panel: in equal shares if it is one run of memory, or else
        # two rows each. A row is fetched backwards, or with a stride of whole pages it would crowd the cache set that
        # is being read.
        dense = cold | (block.a_stride <= block.depth + 2 * LINE)
        step_bytes = builder.select(cold, block.b_stride, tiling.rows) * (UNROLL * ELEMENT)
        pace = builder.select(dense, ceil_div(step_bytes, builder.max(inner_count, 1)), -UNROLL * ELEMENT)
        share = builder.select(dense, block.depth // UNROLL * pace, block.a_stride * ELEMENT)
        gap = builder.select(dense, builder.max(pace >> 1, LINE), half * ELEMENT * block.a_stride)
        lead = tiling.rows * ELEMENT * block.a_stride + builder.select(dense, 0, block.depth * ELEMENT - LINE)
        with builder.loop(0, outer_count) as outer:
            next_strip = block.a + outer * block.a_stride * (tiling.rows * ELEMENT) + lead
            next_panel = block.b + (outer + 1) * block.b_pitch * ELEMENT
            ahead = builder.select(cold, builder.select(outer + 1 < panels, next_panel, block.next_panel), next_strip)
            with builder.loop(0, inner_count) as inner:
                row, panel = builder.select(cold, inner, outer) * tiling.rows, builder.select(cold, outer, inner)
                rows = builder.min(block.rows - row, tiling.rows)
                columns = builder.min(block.columns - panel * full, full)
                c = block.c + (row * block.c_stride + panel * full) * ELEMENT
                addend = block.addend + (row * block.addend_stride + panel * full) * ELEMENT
                ragged = (columns & tiling.lanes - 1).ne(0)
                with builder.when(ragged & adds):
                    _copy_rows(spare, full, addend, block.addend_stride, rows, columns)
                tile = _Tile(
                    a=block.a + row * block.a_stride * ELEMENT,
                    b=block.b + panel * block.b_pitch * ELEMENT,
                    c=builder.select(ragged, spare, c),
                    addend=builder.select(adds, builder.select(ragged, spare, addend), 0),
                    last_row=rows - 1,
                    ahead=ahead + builder.select(dense | (inner < half), inner, 0) * share,
                    c_stride=builder.select(ragged, full, block.c_stride),
                    addend_stride=builder.select(ragged, full, block.addend_stride),
                    pace=pace,
                    gap=gap,
                )
                function = builder.symbol(wide[tiling.rows])
                for limit in (4, 2):
                    function = builder.select(rows <= limit, builder.symbol(wide[limit]), function)
                for width, name in narrow.items():
                    function = builder.select(columns <= width * tiling.lanes, builder.symbol(name), function)
                invoke(builder, function, builder.arguments[0], write(builder, tile))
                with builder.when(ragged):
                    _copy_rows(c, block.c_stride, spare, full, rows, columns)
                with builder.when(block.lookahead.ne(0)):
                    _fetch_ahead(builder, block.lookahead.to(PTR))
