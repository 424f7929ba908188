"""Attention for a few queries, as in decoding. It reads keys and values where they lie, and packs nothing."""

import math

import torch

from firesteel.devices.cpu import maths, vectors
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.attention_kernels import Attention, AttentionPass, Types
from firesteel.devices.cpu.gemm.native import ENTRY, at
from firesteel.devices.cpu.gemm.packing import load_floats, store_floats
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I32, I64, PTR, IRValue

MOST_QUERIES = 4
WIDEST = 256
"""The code is unrolled over a head's width."""

_SUMS = 8
_KEYS = 256
"""Values are summed in blocks of this many, so that rounding errors grow slowly."""


class _QueryPass(AttentionPass):
    """A task is one query of one head."""

    def emit(self, width: int) -> None:
        builder, problem, lanes = self.builder, self.problem, self.lanes
        task = builder.arguments[1]
        self.query, head = task % problem.queries, task // problem.queries
        self.batch, self.head = head // problem.heads, head % problem.heads
        self.key_head = self.head // self.group
        self.pieces = [(start, None if start + lanes <= width else width - start) for start in range(0, width, lanes)]
        keys = self.visible(self.query, builder.value(0), problem.keys)
        weights, sums = native.scratch(builder, [keys + lanes, width])
        self._dot_products(weights, keys)
        total, largest = self._soften(weights, keys)
        builder.clear(sums, len(self.pieces) * lanes * native.ELEMENT)
        with builder.loop(0, keys, _KEYS) as first:
            for start in range(0, len(self.pieces), _SUMS):
                self._add_values(weights, first, builder.min(first + _KEYS, keys), start, sums)
        total = builder.select(total.eq(0.0), 1.0, total)  # As in PyTorch, a query that sees no key gives zeros.
        dtype, output = self.types.values, self.address(problem.output, self.head, self.query)
        for start, count in self.pieces:
            value = builder.load(F32[lanes], sums, start) * (1.0 / total)
            store_floats(value, at(output, dtype.itemsize, start), dtype, count)
        logsumexp = self.address(problem.logsumexp, self.head, self.query, torch.float32)
        builder.store(largest + maths.call("log", total), logsumexp)

    def _vector(self, row: IRValue, piece: tuple[int, int | None]) -> IRValue:
        return load_floats(at(row, self.types.values.itemsize, piece[0]), self.types.values, self.lanes, piece[1])

    def _dot_products(self, products: IRValue, keys: IRValue) -> None:
        builder, problem = self.builder, self.problem
        query = [self._vector(self.address(problem.query, self.head, self.query), piece) for piece in self.pieces]
        partial = builder.allocate(F32, self.lanes**2)
        with builder.loop(0, keys, self.lanes) as first:
            with builder.loop(0, self.lanes) as step:
                key = self.address(problem.key, self.key_head, builder.min(first + step, keys - 1))
                total = builder.const(F32[self.lanes], 0.0)
                for factor, piece in zip(query, self.pieces):
                    total = builder.muladd(factor, self._vector(key, piece), total)
                builder.store(total, partial, step * self.lanes)
            rows = [builder.load(F32[self.lanes], partial, step * self.lanes) for step in range(self.lanes)]
            columns = vectors.transpose(rows)
            while len(columns) > 1:
                columns = [even + odd for even, odd in zip(columns[::2], columns[1::2])]
            builder.store(columns[0], products, first)

    def _soften(self, products: IRValue, keys: IRValue) -> tuple[IRValue, IRValue]:
        """Turns dot products into unnormalised probabilities. Returns their sum, and the shift that they had."""
        builder, vector = self.builder, F32[self.lanes]
        running, total = builder.variable(-math.inf, vector), builder.variable(0.0, vector)
        for column, score in self.scores(products, self.query, builder.value(0), keys, keys):
            builder.store(score, products, column)
            running.set(builder.max(score, running.get()))
        largest = vectors.fold(running.get(), builder.max)
        shift = builder.select(largest.eq(-math.inf), 0.0, largest)
        with builder.loop(0, keys, self.lanes) as column:
            weight = maths.flushed_exp(builder.load(vector, products, column) - shift)
            builder.store(weight, products, column)
            total.set(total.get() + weight)
        return vectors.fold(total.get(), IRValue.__add__), shift

    def _add_values(self, weights: IRValue, first: IRValue, end: IRValue, first_piece: int, sums: IRValue) -> None:
        builder, vector, pieces = self.builder, F32[self.lanes], self.pieces[first_piece : first_piece + _SUMS]
        totals = [builder.variable(0.0, vector) for _ in pieces]
        with builder.loop(first, end) as key:
            weight, row = builder.load(F32, weights, key), self.address(self.problem.value, self.key_head, key)
            for total, piece in zip(totals, pieces):
                total.set(builder.muladd(weight, self._vector(row, piece), total.get()))
        for total, (start, _) in zip(totals, pieces):
            builder.store(builder.load(vector, sums, start) + total.get(), sums, start)


def emit_attention_rows(module: Module, tiling: Tiling, types: Types, width: int) -> None:
    """A routine whose slots are an `Attention`."""
    with module.function("task", [PTR, I64], I32, exported=False) as builder:
        _QueryPass(builder, tiling, types).emit(width)
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        problem = native.read(builder, Attention, slots)
        tasks = problem.batch * problem.heads * problem.queries
        threads = native.threads_for(builder, tasks * problem.keys * (width * 8))
        builder.ret(native.run_tasks(builder, threads, tasks, "task", slots))
