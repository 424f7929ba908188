"""Attention's forward for many queries. It works transposed, with one query in each lane of a vector.

So a query's running maximum and sum need no work across lanes, and keys and values need no transposing: their elements
are broadcast. A task is a range of one head's queries:

    for each block of keys:         copy those keys and values, as float32
        for each panel of queries:  weights = exp(keys @ panel - maxima); sums = sums * decay + values' @ weights
"""

import math
from typing import NamedTuple

import torch

from firesteel.devices.cpu import maths, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.attention_kernels import Attention, AttentionPass, Types
from firesteel.devices.cpu.gemm.microkernels import pinned
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, Field, at, even_share, invoke
from firesteel.devices.cpu.gemm.packing import Matrix, Strided
from firesteel.devices.cpu.gemm.score_functions import ScoreFunction, ScoreTile
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I32, I64, PTR, Index, IRValue, ceil_div, round_up

_KEYS = 128
_QUERIES = 768
_VECTORS = 3
"""Across a panel of queries. The last panel may have one fewer."""

_UNROLL = 4


def _tile_rows(tiling: Tiling) -> int:
    """With `_VECTORS` sums in each, they take three quarters of the registers."""
    return tiling.target.registers // 4


class _PanelStep(NamedTuple):
    """A block of keys meets a panel of queries. All but `keys` and `values` have a panel's width."""

    keys: Field
    values: Field
    stride: Field  # of both
    key_count: Field
    width: Field
    queries: Field
    scores: Field
    mask: Field
    keep: Field  # 1.0 for each weight that dropout keeps, and otherwise 0.0
    sums: Field  # a row of maxima, a row of totals, and a row for each column of the output
    scale: Field  # the bits of a float32
    diagonal: Field  # the last key that the first query sees
    first: Field  # whether `sums` holds nothing yet
    score_function: ScoreFunction
    tile: ScoreTile


class _StepWriter:
    """Writes the function for a `_PanelStep` whose panel has `count` vectors."""

    def __init__(self, builder: Builder, tiling: Tiling, count: int, types: Types) -> None:
        self.builder, self.tiling, self.types = builder, tiling, types
        self.step = native.read(builder, _PanelStep, builder.arguments[0])
        self.vector, self.pitch = F32[tiling.lanes], _VECTORS * tiling.lanes
        self.columns = range(0, count * tiling.lanes, tiling.lanes)

    def _load(self, base: IRValue, row: Index) -> list[IRValue]:
        start = at(base, self.pitch * ELEMENT, row)
        return [self.builder.load(self.vector, start, column) for column in self.columns]

    def _store(self, values: list[IRValue], base: IRValue, row: Index) -> None:
        start = at(base, self.pitch * ELEMENT, row)
        for value, column in zip(values, self.columns):
            self.builder.store(value, start, column)

    def _product(
        self, left: IRValue, row_stride: Index, depth_stride: Index, right: IRValue, depth: IRValue
    ) -> list[list[IRValue]]:
        """A register tile of `left @ right`."""
        builder, rows = self.builder, range(_tile_rows(self.tiling))
        totals = [[builder.variable(0.0, self.vector) for _ in self.columns] for _ in rows]
        a, b = builder.variable(left), builder.variable(right.to(PTR))

        def steps(count: int) -> None:
            for _ in range(count):
                start, rights = a.get(), self._load(b.get(), 0)
                for row in rows:
                    element = builder.load(F32, start, builder.value(row_stride) * row).splat(self.tiling.lanes)
                    for vector, total in zip(rights, totals[row]):
                        total.set(pinned(self.tiling, builder.muladd(element, vector, total.get())))
                a.set(at(start, ELEMENT, depth_stride))
                b.set(at(b.get(), ELEMENT, self.pitch))

        with builder.loop(0, depth & -_UNROLL, _UNROLL):
            steps(_UNROLL)
        with builder.loop(depth & -_UNROLL, depth):
            steps(1)
        return [[total.get() for total in row] for row in totals]

    def _scores(self) -> None:
        builder, step = self.builder, self.step
        with builder.loop(0, step.key_count, _tile_rows(self.tiling)) as top:
            tile = self._product(at(step.keys, ELEMENT, top * step.stride), step.stride, 1, step.queries, step.width)
            scale = builder.load(F32, native.locate(builder, _PanelStep, builder.arguments[0], "scale"))
            scores, mask = (at(base, self.pitch * ELEMENT, top) for base in (step.scores, step.mask))
            for row, products in enumerate(tile):
                scaled = [product * scale for product in products]
                if self.types.mask:
                    scaled = [score + added for score, added in zip(scaled, self._load(mask, row))]
                self._store(scaled, scores, row)
        with builder.loop(builder.max(step.diagonal + 1, 0), step.key_count) as key:
            hidden = [
                vectors.first_lanes(builder, self.tiling.lanes, key - step.diagonal - lane) for lane in self.columns
            ]
            pairs = zip(hidden, self._load(step.scores, key))
            self._store([builder.select(lanes, -math.inf, score) for lanes, score in pairs], step.scores, key)

    def _weights(self, decay: IRValue) -> None:
        """Turns the scores into unnormalised probabilities, and leaves in `decay` the factor for those before."""
        builder, step = self.builder, self.step
        before = self._load(step.sums, 0)
        maxima = list(map(builder.variable, before))
        with builder.loop(0, step.key_count) as key:
            for score, largest in zip(self._load(step.scores, key), maxima):
                largest.set(builder.max(score, largest.get()))
        after = [largest.get() for largest in maxima]
        self._store(after, step.sums, 0)
        shifts = [builder.select(largest.eq(-math.inf), 0.0, largest) for largest in after]
        factors = [maths.flushed_exp(old - shift) for old, shift in zip(before, shifts)]
        self._store(factors, decay, 0)
        totals = [builder.variable(0.0, self.vector) for _ in self.columns]
        with builder.loop(0, step.key_count) as key:
            weights = [maths.flushed_exp(score - shift) for score, shift in zip(self._load(step.scores, key), shifts)]
            for weight, total in zip(weights, totals):
                total.set(total.get() + weight)
            if self.types.has_dropout:
                weights = [weight * kept for weight, kept in zip(weights, self._load(step.keep, key))]
            self._store(weights, step.scores, key)
        earlier = zip(self._load(step.sums, 1), factors, totals)
        self._store([builder.muladd(old, factor, total.get()) for old, factor, total in earlier], step.sums, 1)

    def emit(self) -> None:
        builder, step, decay = self.builder, self.step, self.builder.allocate(F32, self.pitch)
        self._scores()
        if self.types.has_score_function:
            step.score_function.apply(builder, step.tile)
        self._weights(decay)
        with builder.loop(0, step.width, _tile_rows(self.tiling)) as top:
            tile = self._product(at(step.values, ELEMENT, top), 1, step.stride, step.scores, step.key_count)
            sums = at(step.sums, self.pitch * ELEMENT, top + 2)
            with builder.when(step.first.ne(0)):
                for row, added in enumerate(tile):
                    self._store(added, sums, row)
            with builder.when(step.first.eq(0)):
                for row, added in enumerate(tile):
                    self._store([*map(builder.muladd, self._load(sums, row), self._load(decay, 0), added)], sums, row)


class _ForwardPass(AttentionPass):
    def emit(self) -> None:
        builder, problem = self.builder, self.problem
        _, share, task = builder.arguments
        ranges, self.pitch = ceil_div(problem.queries, share), _VECTORS * self.lanes
        self.batch, self.head = task // ranges // problem.heads, task // ranges % problem.heads
        # The last queries see the most keys, so they go first.
        first = (ranges - 1 - task % ranges) * share
        count, key_head = builder.min(problem.queries - first, share), self.head // self.group
        # An odd number of cache lines spreads a column of values over all the cache's sets.
        self.stride, height = round_up(problem.width, PAD) | PAD, round_up(problem.width, PAD) + 2
        sizes = (
            [share * height] * 2
            + [(_KEYS + PAD) * self.stride] * 2
            + [_KEYS * self.pitch] * 3
            + [self.pitch * self.stride]
        )
        queries, sums, keys, values, scores, mask, keep, outputs = native.scratch(builder, sizes)

        with builder.loop(0, count, self.pitch) as top:
            rows, own = builder.min(count - top, self.pitch), at(queries, ELEMENT, top * height)
            with builder.when(rows < self.pitch):
                builder.clear(own, self.pitch * height * ELEMENT)
            self.pack("left_transposed", own, self.pitch, problem.query, self.head, first + top, rows)
            own = at(sums, ELEMENT, top * height)
            builder.clear(own, builder.select(self.starts_cleared, height, 2) * (self.pitch * ELEMENT))
            for column in range(0, self.pitch, self.lanes):
                builder.store(builder.const(F32[self.lanes], -math.inf), own, column)

        all_keys = self.visible(first + count - 1, builder.value(0), problem.keys)
        block = even_share(all_keys, _KEYS, PAD)
        with builder.loop(0, all_keys, block) as first_key:
            held = builder.min(all_keys - first_key, block)
            is_packed = builder.variable(0)
            with builder.loop(0, count, self.pitch) as top:
                rows = builder.min(count - top, self.pitch)
                skipped, seen = self.span(first + top, rows, first_key, held)
                with builder.when(seen > 0):
                    with builder.when(is_packed.get().eq(0)):
                        self.pack("left", keys, self.stride, problem.key, key_head, first_key, held)
                        self.pack("left", values, self.stride, problem.value, key_head, first_key, held)
                        is_packed.set(1)
                    part = first + top, rows, first_key, seen
                    if self.types.mask:
                        self._pack_mask("mask", self.types.mask, mask, *part)
                    if self.types.has_dropout:
                        self._pack_mask("keep", torch.uint8, keep, *part)
                    panel, own = (at(base, ELEMENT, top * height) for base in (queries, sums))
                    diagonal = builder.select(problem.causal.ne(0), first + top - first_key, seen)
                    shown, taken = [at(base, ELEMENT, skipped * self.stride) for base in (keys, values)], seen - skipped
                    is_first = first_key.eq(0) & ~self.starts_cleared
                    fields = *shown, self.stride, taken, problem.width, panel, scores, mask, keep, own
                    place = self.batch, self.head, first_key + skipped, taken, first + top, rows
                    tile = ScoreTile(scores.to(I64), 0, self.pitch, *place)
                    numbers = [field.to(I64) for field in (*fields, self.scale.bits, diagonal, is_first)]
                    step = _PanelStep._make([*numbers, problem.score_function, tile])
                    wide, narrow = (builder.symbol(f"step{count}") for count in (_VECTORS, _VECTORS - 1))
                    function = builder.select(rows > self.pitch - self.lanes, wide, narrow)
                    invoke(builder, function, native.write(builder, step))

        with builder.loop(0, count, self.pitch) as top:
            self._finish(at(sums, ELEMENT, top * height), outputs, first + top, builder.min(count - top, self.pitch))

    def _pack_mask(
        self,
        name: str,
        dtype: torch.dtype,
        packed: IRValue,
        query: IRValue,
        rows: IRValue,
        first_key: IRValue,
        keys: IRValue,
    ) -> None:
        builder, mask = self.builder, getattr(self.problem, name)
        start = at(self.address(mask, self.head, query, dtype), dtype.itemsize, first_key).to(I64)
        source = native.write(builder, Matrix(Strided(start, line_stride=1, depth_stride=mask.depth_stride)))
        packer = getattr(self.problem.packers, f"{name}_transposed")
        invoke(builder, packer, source, packed, self.pitch, 0, 0, keys, 0, rows)

    def _finish(self, sums: IRValue, outputs: IRValue, query: IRValue, rows: IRValue) -> None:
        builder, problem, vector = self.builder, self.problem, F32[self.lanes]
        with builder.loop(0, rows, self.lanes) as column:
            # As in PyTorch, a query that is masked from every key gives zeros.
            largest, total = (builder.load(vector, sums, column + row * self.pitch) for row in range(2))
            total = builder.select(total.eq(0.0), 1.0, total)
            if not self.types.has_score_function:  # `flex_attention` reports -inf for such a query.
                largest = builder.select(largest.eq(-math.inf), 0.0, largest)
            builder.store(largest + maths.call("log", total), sums, column)
            builder.store(self.keep_scale / total, sums, column + self.pitch)
        source = Strided(at(sums, ELEMENT, 2 * self.pitch).to(I64), line_stride=1, depth_stride=self.pitch)
        record = native.write(builder, Matrix(source))
        invoke(builder, problem.packers.float_transposed, record, outputs, self.stride, 0, 0, rows, 0, problem.width)
        with builder.loop(0, rows) as row:
            factor, logsumexp = builder.load(F32, sums, row + self.pitch), builder.load(F32, sums, row)
            self.store_row(at(outputs, ELEMENT, row * self.stride), problem.output, self.head, query + row, factor)
            builder.store(logsumexp, self.address(problem.logsumexp, self.head, query + row, torch.float32))


def emit_forward(module: Module, tiling: Tiling, types: Types) -> None:
    """A routine whose slots are an `Attention`."""
    for count in (_VECTORS, _VECTORS - 1):
        with module.function(f"step{count}", [PTR], exported=False) as builder:
            _StepWriter(builder, tiling, count, types).emit()
    with module.function("task", [PTR, I64, I64], I32, exported=False) as builder:
        _ForwardPass(builder, tiling, types).emit()
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        problem = native.read(builder, Attention, slots)
        heads, queries = problem.batch * problem.heads, builder.max(problem.queries, 1)
        threads = native.threads_for(builder, heads * builder.max(queries, 8) * problem.keys * problem.width * 4)
        ranges = ceil_div(3 * threads - 2, builder.max(heads, 1))
        share = even_share(queries, builder.min(ceil_div(queries, ranges), _QUERIES), _VECTORS * tiling.lanes)
        status = native.run_tasks(builder, threads, heads * ceil_div(problem.queries, share), "task", slots, share)
        builder.ret(status | problem.score_function.error(builder) if types.has_score_function else status)
