"""The register tiles of an indirect GEMM, which finds the rows of its left operand and of its result in tables.

The depth comes in runs, one for each tap of a filter, and each run has its own table. So an image is read where it
lies, and a row of padding is the address of some zeros.
"""

import functools
from typing import NamedTuple

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.convolution.geometry import ADDRESS
from firesteel.devices.cpu.gemm.microkernels import UNROLL, pinned
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, LINE, Field, at, compiled
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I64, PTR, IRValue, ceil_div

_PARAMETERS = [PTR] + [I64] * 4  # the product, the first row, the number of rows, and the range of columns
_LINES_AHEAD = 16


class Tiles(NamedTuple):
    multiply: Field
    edge: Field  # the tile for a last panel that is not whole, or 0


class IndirectProduct(NamedTuple):
    """`targets = addend + sources @ weights`. The addend is the targets themselves, or the bias, or nothing."""

    rows: Field
    columns: Field
    depth: Field  # of one run
    sources: Field  # a table for each run, `table_pitch` entries apart
    source_shift: Field  # bytes to add to each entry
    weights: Field  # panels, `panel_pitch` elements apart
    panel_pitch: Field
    targets: Field
    target_shift: Field
    accumulates: Field = 0
    bias: Field = 0
    runs: Field = 1
    run_starts: Field = 0  # if there are several runs, a table of how many bytes into a panel each starts
    table_pitch: Field = 0
    ahead: Field = 0  # memory that is needed next, to be fetched meanwhile
    ahead_bytes: Field = 0


class _Call(NamedTuple):
    product: IndirectProduct
    edge: Field
    pace: Field  # bytes fetched ahead for every `UNROLL` steps


def tiles_for(tiling: Tiling, columns: int, step: int = 1) -> Tiles:
    """For blocks of whole panels out of so many `columns`, and sources whose elements lie `step` apart."""
    rest = columns % tiling.columns
    edge = compiled(_emit_edge, tiling.target, tiling, step, rest) if rest else 0
    return Tiles(compiled(_emit_multiply, tiling.target, tiling, step), edge)


def multiply(builder: Builder, tiles: Tiles, product: IndirectProduct) -> None:
    fields = [field.to(I64) if isinstance(field, IRValue) else field for field in product]
    native.invoke(builder, tiles.multiply, native.write(builder, _Call(IndirectProduct(*fields), tiles.edge, 0)))


def _emit_multiply(module: Module, tiling: Tiling, step: int) -> None:
    """Cuts the rows into strips of nearly equal heights, so that no tile is left with too few sums to hide latency."""
    heights = range(tiling.rows, tiling.rows - 3, -1)
    for rows in heights:
        with module.function(f"strip{rows}", _PARAMETERS, exported=False) as builder:
            _emit_strip(builder, tiling, step, rows, tiling.columns, short=rows == heights[-1])
    with module.function(ENTRY, [PTR]) as builder:
        (slots,), whole_panels = builder.arguments, -tiling.columns
        product, edge, _ = native.read(builder, _Call, slots)
        strips, whole = ceil_div(product.rows, tiling.rows), product.columns & whole_panels
        with builder.when(product.ahead_bytes > 0):
            turns = strips * ceil_div(product.columns, tiling.columns) * product.runs * (product.depth // UNROLL)
            pace = builder.min(ceil_div(product.ahead_bytes, builder.max(turns, 1)), LINE)
            builder.store(pace, slots, native.position(_Call, "pace"))
        least = product.rows // builder.max(strips, 1)
        taller = product.rows - least * strips
        with builder.loop(0, strips) as strip:
            row, rows = strip * least + builder.min(strip, taller), least + (strip < taller).to(I64)
            function = builder.symbol(f"strip{heights[-1]}")
            for height in heights[:-1]:
                function = builder.select(rows.eq(height), builder.symbol(f"strip{height}"), function)
            native.invoke(builder, function, slots, row, rows, 0, whole)
            with builder.when(whole < product.columns):
                native.invoke(builder, edge, slots, row, rows, whole, product.columns)


def _emit_edge(module: Module, tiling: Tiling, step: int, columns: int) -> None:
    with module.function(ENTRY, _PARAMETERS) as builder:
        _emit_strip(builder, tiling, step, tiling.rows, columns, short=True)


def _store_first(value: IRValue, address: IRValue, count: int) -> None:
    """Before AVX-512, a few plain stores are much faster than a masked one."""
    if count == value.type.lanes or "avx512f" in value.builder.target.features:
        return vectors.store_first(value, address, count)
    for piece in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
        start = count & -2 * piece
        value.builder.store(value.shuffle(range(start, start + piece)), address, start)


def _emit_strip(builder: Builder, tiling: Tiling, step: int, rows: int, columns: int, short: bool) -> None:
    """Tiles of `rows` by `columns`, side by side. If `short`, there may be fewer rows, and the last repeats."""
    slots, first_row, count, first_column, end_column = builder.arguments
    lanes, vector, width = tiling.lanes, F32[tiling.lanes], ceil_div(columns, tiling.lanes)
    places = [builder.min(count - 1, row) if short and row else row for row in range(rows)]
    read = functools.partial(native.read, builder, _Call, slots)  # Reading late keeps registers free for the loop.

    def addresses(table: IRValue, shift: IRValue) -> list[IRValue]:
        return [at(builder.load(PTR, at(table, ADDRESS, first_row), place), 1, shift) for place in places]

    with builder.loop(first_column, end_column, tiling.columns) as column:
        product = read().product
        for start in addresses(product.targets, product.target_shift + column * ELEMENT):
            for line in range(ceil_div(width * lanes * ELEMENT, LINE)):
                builder.prefetch(at(start, LINE, line))
        totals = [[builder.variable(0.0, vector) for _ in range(width)] for _ in range(rows)]
        panel = at(product.weights, ELEMENT, (column >> tiling.columns.bit_length() - 1) * product.panel_pitch)
        ahead = builder.variable(product.ahead.to(PTR))
        with builder.loop(0, product.runs) as run:
            product, _, pace = read()
            sources = addresses(at(product.sources, ADDRESS, run * product.table_pitch), product.source_shift)
            weights = builder.variable(panel)
            with builder.when(product.run_starts.ne(0)):
                weights.set(at(panel, 1, builder.load(I64, product.run_starts.to(PTR), run)))

            def steps(depth: IRValue, number: int) -> None:
                by_lane = tiling.by_lane and number > 1 and step == 1
                starts, right = [at(source, ELEMENT * step, depth) for source in sources], weights.get()
                lefts = [builder.load(F32[number], start) for start in starts] if by_lane else []
                for each in range(number):
                    first = each * tiling.columns
                    rights = [builder.load(vector, right, first + n * lanes) for n in range(width)]
                    for n in range(width if tiling.whole_lines else 0):
                        builder.prefetch(at(right, ELEMENT, first + (_LINES_AHEAD + n) * lanes))
                    for row in range(rows):
                        if by_lane:
                            left = lefts[row].shuffle([each] * lanes)
                        else:
                            left = builder.load(F32, starts[row], each * step).splat(lanes)
                        for factor, total in zip(rights, totals[row]):
                            total.set(pinned(tiling, builder.muladd(left, factor, total.get())))
                weights.set(at(right, ELEMENT, number * tiling.columns))

            unrolled = product.depth & -UNROLL
            with builder.loop(0, unrolled, UNROLL) as depth:
                builder.prefetch(ahead.get(), 2)
                ahead.set(at(ahead.get(), 1, pace))
                steps(depth, UNROLL)
            with builder.loop(unrolled, product.depth) as depth:
                steps(depth, 1)
        builder.store(ahead.get().to(I64), slots, native.position(_Call, "product", "ahead"))

        product = read().product
        targets = addresses(product.targets, product.target_shift + column * ELEMENT)
        counts = [min(columns - n * lanes, lanes) for n in range(width)]
        with builder.when(product.accumulates.ne(0)):
            for start, row_totals in zip(targets, totals):
                for n, total in enumerate(row_totals):
                    total.set(
                        total.get() + vectors.load_first(builder, vector, at(start, ELEMENT, n * lanes), counts[n])
                    )
        with builder.when(product.bias.ne(0)):
            for n in range(width):
                bias = vectors.load_first(builder, vector, at(product.bias, ELEMENT, column + n * lanes), counts[n])
                for row_totals in totals:
                    row_totals[n].set(row_totals[n].get() + bias)
        for start, row_totals in zip(targets, totals):
            for n, total in enumerate(row_totals):
                _store_first(total.get(), at(start, ELEMENT, n * lanes), counts[n])
