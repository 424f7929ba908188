"""Attention's backward, in float32 on the GEMM's packers and micro-kernels.

Scores exist only for a chunk of queries by a block of keys at a time. The probabilities are recomputed from the
logarithm of each query's sum. Keys that a causal chunk cannot see are skipped.
"""

import math
from typing import NamedTuple

import torch

from firesteel.devices.cpu import maths, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import microkernels, native
from firesteel.devices.cpu.gemm.attention_kernels import Attention, AttentionPass, Types
from firesteel.devices.cpu.gemm.microkernels import CacheBlock
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, at, even_share, invoke
from firesteel.devices.cpu.gemm.packing import Matrix, Strided, load_floats, spans
from firesteel.devices.cpu.gemm.score_functions import ScoreTile
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I32, I64, PTR, Index, IRValue, ceil_div, round_up

_KEYS = 256


class _Rows(NamedTuple):
    """Float32 rows in working memory."""

    start: IRValue
    stride: Index

    def row(self, index: Index) -> IRValue:
        return at(self.start, ELEMENT, self.start.builder.value(index) * self.stride)


class _BackwardPass(AttentionPass):
    """A task is one key head with all the query heads that share it, so that no two tasks add to one gradient."""

    def __init__(self, builder: Builder, tiling: Tiling, types: Types) -> None:
        super().__init__(builder, tiling, types)
        problem = self.problem
        self.block_keys = even_share(problem.keys, _KEYS // 2 if types.has_score_function else _KEYS, tiling.columns)
        self.padded_width = self.padded(problem.width)
        self.stride = round_up(problem.width, tiling.columns) + PAD
        self.score_stride = self.block_keys + PAD
        # The pitches and sizes of a block of keys or values as a right operand, with width or with keys as its depth.
        self.wide_pitch, self.long_pitch = (depth * tiling.columns + PAD for depth in (self.stride, self.block_keys))
        self.wide_size = self.block_keys // tiling.columns * self.wide_pitch
        self.long_size = ceil_div(problem.width, tiling.columns) * self.long_pitch

    def padded(self, columns: IRValue) -> IRValue:
        """As many columns as the tiles compute anyway."""
        return round_up(columns, self.lanes)

    def multiply(
        self, sizes: tuple[IRValue, ...], a: _Rows, b: tuple[Index, ...], c: _Rows, adds: IRValue | None = None
    ) -> None:
        """`sizes` are rows, columns and depth; `b` is an address, a stride and a pitch."""
        addend = 0 if adds is None else self.builder.select(adds, c.start.to(I64), 0)
        microkernels.multiply(self.builder, self.problem.block, CacheBlock(*sizes, *a, *b, *c, addend, c.stride))  # type: ignore[call-arg]

    def emit(self) -> None:
        builder, problem, tiling = self.builder, self.problem, self.tiling
        task, chunk = builder.arguments[-1], 8 * tiling.rows
        self.batch, key_head = task // problem.key_heads, task % problem.key_heads
        self.turned_stride = round_up(chunk, PAD) + PAD
        sizes = [self.wide_size, self.wide_size, self.long_size, self.group * problem.queries * self.stride]
        sizes += [self.stride * self.score_stride] * 2 + [chunk * self.score_stride] * 2
        sizes += [chunk * self.stride, self.stride * self.turned_stride]
        memory = native.scratch(builder, [*sizes, self.block_keys * self.stride])
        self.keys, self.values, self.keys_turned, grad_queries, *memory = memory
        self.grad_keys, self.grad_values, self.weights, self.slopes = (_Rows(p, self.score_stride) for p in memory[:4])
        self.packed, self.turned, unturned = (
            _Rows(memory[4], self.stride),
            _Rows(memory[5], self.turned_stride),
            memory[6],
        )

        builder.clear(grad_queries, builder.select(self.starts_cleared, sizes[3] * ELEMENT, 0))
        with builder.loop(0, problem.keys, self.block_keys) as first_key:
            held = builder.min(problem.keys - first_key, self.block_keys)
            self.pack("right", self.keys, self.wide_pitch, problem.key, key_head, first_key, held)
            self.pack("right", self.values, self.wide_pitch, problem.value, key_head, first_key, held)
            self.pack("right_transposed", self.keys_turned, self.long_pitch, problem.key, key_head, first_key, held)
            gradients = (self.grad_keys, problem.grad_key), (self.grad_values, problem.grad_value)
            for sums, _ in gradients:
                builder.clear(sums.start, problem.width * self.score_stride * ELEMENT)
            with builder.loop(0, self.group) as member, builder.loop(0, problem.queries, chunk) as top:
                self.head, rows = key_head * self.group + member, builder.min(problem.queries - top, chunk)
                _, seen = self.span(top, rows, first_key, held)
                with builder.when(seen > 0):
                    result = _Rows(
                        at(grad_queries, ELEMENT, (member * problem.queries + top) * self.stride), self.stride
                    )
                    self._chunk(top, rows, first_key, seen, result)
            for sums, tensor in gradients:
                source = native.write(
                    builder, Matrix(Strided(sums.start.to(I64), line_stride=1, depth_stride=sums.stride))
                )
                packer = problem.packers.float_transposed
                invoke(builder, packer, source, unturned, self.stride, 0, 0, held, 0, problem.width)
                with builder.loop(0, held) as row:
                    self.store_row(at(unturned, ELEMENT, row * self.stride), tensor, key_head, first_key + row, 1.0)
        with builder.loop(0, self.group) as member, builder.loop(0, problem.queries) as row:
            source = at(grad_queries, ELEMENT, (member * problem.queries + row) * self.stride)
            self.store_row(source, problem.grad_query, key_head * self.group + member, row, 1.0)

    def _chunk(self, top: IRValue, rows: IRValue, first_key: IRValue, keys: IRValue, grad_query: _Rows) -> None:
        builder, problem, panel = self.builder, self.problem, self.tiling.columns
        columns = self.padded(keys)
        for tensor, right, result in (
            (problem.query, self.keys, self.weights),
            (problem.grad_output, self.values, self.slopes),
        ):
            self.pack("left", *self.packed, tensor, self.head, top, rows)
            self.multiply((rows, columns, problem.width), self.packed, (right, panel, self.wide_pitch), result)
        with builder.loop(0, rows) as row:
            self._differentiate(row, top + row, first_key, keys, columns)
        turned = self.keys_turned, panel, self.long_pitch
        self.multiply(
            (rows, self.padded_width, keys), self.slopes, turned, grad_query, first_key.ne(0) | self.starts_cleared
        )
        # These two gradients are summed transposed, so that weights and slopes serve as right operands as they lie.
        for tensor, factors, sums in (
            (problem.query, self.slopes, self.grad_keys),
            (problem.grad_output, self.weights, self.grad_values),
        ):
            self.pack("left_transposed", *self.turned, tensor, self.head, top, rows)
            self.multiply((problem.width, columns, rows), self.turned, (*factors, panel), sums, rows > 0)

    def _differentiate(self, row: IRValue, query: IRValue, first_key: IRValue, keys: IRValue, columns: IRValue) -> None:
        """Turns a query's products into probabilities, and the gradients of those into the products' gradients."""
        builder, problem, dtype, vector = self.builder, self.problem, self.types.values, F32[self.lanes]
        weights, slopes, grad_output = self.weights.row(row), self.slopes.row(row), self.packed.row(row)
        output, total = self.address(problem.output, self.head, query), builder.variable(0.0, vector)
        for column, count in spans(builder, problem.width, self.lanes):
            value = load_floats(at(output, dtype.itemsize, column), dtype, self.lanes, count)
            total.set(builder.muladd(value, builder.load(vector, grad_output, column), total.get()))
        mean_slope = vectors.fold(total.get(), IRValue.__add__)
        logsumexp = builder.load(F32, self.address(problem.logsumexp, self.head, query, torch.float32))
        if self.types.has_score_function:
            mean_slope -= builder.load(F32, self.address(problem.grad_logsumexp, self.head, query, torch.float32))
            logsumexp = builder.select(logsumexp.eq(-math.inf), 0.0, logsumexp)
            with builder.loop(0, columns, self.lanes) as column:
                builder.store(builder.load(vector, weights, column) * self.scale, weights, column)
                builder.store((builder.load(vector, slopes, column) - mean_slope) * self.scale, slopes, column)
            rows = weights.to(I64), slopes.to(I64), 0
            problem.score_function.apply(builder, ScoreTile(*rows, self.batch, self.head, query, 1, first_key, keys))
            with builder.loop(0, columns, self.lanes) as column:
                inside = vectors.first_lanes(builder, self.lanes, keys - column)
                weight = builder.select(
                    inside, maths.flushed_exp(builder.load(vector, weights, column) - logsumexp), 0.0
                )
                builder.store(weight, weights, column)
                builder.store(weight * builder.load(vector, slopes, column), slopes, column)
            return
        for column, score in self.scores(weights, query, first_key, keys, columns):
            weight, slope = maths.flushed_exp(score - logsumexp), builder.load(vector, slopes, column)
            kept = weight
            if self.types.has_dropout:
                factor = self._keep_factors(query, first_key + column, keys - column)
                kept, slope = weight * factor, slope * factor
            builder.store(kept, weights, column)
            builder.store(weight * (slope - mean_slope) * self.scale, slopes, column)

    def _keep_factors(self, query: IRValue, key: IRValue, left: IRValue) -> IRValue:
        """What dropout multiplies a vector of weights by. Few processors can mask a load of bytes, so only a row's last
        vector is loaded in part.
        """
        builder, lanes = self.builder, self.lanes
        start = at(self.address(self.problem.keep, self.head, query, torch.uint8), 1, key)
        kept = builder.variable(0.0, F32[lanes])
        with builder.when(left >= lanes):
            kept.set(load_floats(start, torch.uint8, lanes))
        with builder.when(left < lanes):
            kept.set(load_floats(start, torch.uint8, lanes, left))
        return kept.get() * self.keep_scale


def emit_backward(module: Module, tiling: Tiling, types: Types) -> None:
    """A routine whose slots are an `Attention`."""
    with module.function("task", [PTR, I64], I32, exported=False) as builder:
        _BackwardPass(builder, tiling, types).emit()
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        problem = native.read(builder, Attention, slots)
        heads = problem.batch * problem.heads
        threads = native.threads_for(
            builder, heads * builder.max(problem.queries, 8) * problem.keys * problem.width * 4
        )
        status = native.run_tasks(builder, threads, problem.batch * problem.key_heads, "task", slots)
        builder.ret(status | problem.score_function.error(builder) if types.has_score_function else status)
