"""What the attention routines share: their arguments, and how a task reads, masks and writes rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import Field, at, invoke
from firesteel.devices.cpu.gemm.packing import Matrix, Strided, load_floats, spans, store_floats
from firesteel.devices.cpu.gemm.score_functions import ScoreFunction
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, F64, I64, Index, IRValue

Heads = Strided
"""A tensor whose lines are heads and whose depth is rows. A fourth dimension has unit stride."""


class Packers(NamedTuple):
    """For the left and right operands of a GEMM, from a tensor's rows or from its columns."""

    left: Field = 0
    right: Field = 0
    left_transposed: Field = 0
    right_transposed: Field = 0
    float_transposed: Field = 0
    mask_transposed: Field = 0
    keep_transposed: Field = 0


class Attention(NamedTuple):
    batch: Field
    heads: Field
    key_heads: Field
    queries: Field
    keys: Field
    width: Field
    scale: Field  # the bits of a float64; NaN for one over the root of the width
    keep_scale: Field  # the bits of a float64: the factor for the weights that dropout keeps
    causal: Field
    block: Field
    packers: Packers
    query: Heads
    key: Heads
    value: Heads
    output: Heads
    logsumexp: Heads
    mask: Heads = Heads()
    keep: Heads = Heads()  # only with dropout: a boolean for each weight
    grad_output: Heads = Heads()
    grad_query: Heads = Heads()
    grad_key: Heads = Heads()
    grad_value: Heads = Heads()
    score_function: ScoreFunction = ScoreFunction()
    grad_logsumexp: Heads = Heads()  # only with a score function


class Types(NamedTuple):
    values: torch.dtype
    mask: torch.dtype | None
    has_score_function: bool = False
    has_dropout: bool = False


class AttentionPass:
    """One task of a routine. `head` is the query head in hand."""

    head: IRValue

    def __init__(self, builder: Builder, tiling: Tiling, types: Types) -> None:
        self.builder, self.tiling, self.types, self.lanes = builder, tiling, types, tiling.lanes
        self.problem = problem = native.read(builder, Attention, builder.arguments[0])
        given, usual = problem.scale.view(F64), 1.0 / builder.intrinsic("sqrt", problem.width.to(F64))
        self.scale = builder.select(given.is_nan(), usual, given).to(F32)
        self.keep_scale = problem.keep_scale.view(F64).to(F32)
        self.group = problem.heads // problem.key_heads
        self.batch = builder.value(0)
        # Otherwise every query meets the first block of keys, which then overwrites its sums.
        self.starts_cleared = problem.keys >= 0 if types.has_score_function else problem.keys.eq(0)

    def address(self, tensor: Heads, head: IRValue, row: Index, dtype: torch.dtype | None = None) -> IRValue:
        return tensor.address((dtype or self.types.values).itemsize, self.batch, head, row)

    def pack(
        self, packer: str, packed: IRValue, pitch: Index, tensor: Heads, head: IRValue, first: IRValue, rows: IRValue
    ) -> None:
        start, width = self.address(tensor, head, first).to(I64), self.problem.width
        if packer.endswith("transposed"):
            source, lines, depth = Strided(start, line_stride=1, depth_stride=tensor.depth_stride), width, rows
        else:
            source, lines, depth = Strided(start, line_stride=tensor.depth_stride, depth_stride=1), rows, width
        record = native.write(self.builder, Matrix(source))
        invoke(self.builder, getattr(self.problem.packers, packer), record, packed, pitch, 0, 0, lines, 0, depth)

    def visible(self, query: IRValue, first_key: IRValue, keys: IRValue) -> IRValue:
        """How many keys of a block the query sees; negative or zero for none."""
        return self.builder.select(self.problem.causal.ne(0), self.builder.min(query + 1 - first_key, keys), keys)

    def span(self, query: IRValue, queries: IRValue, first_key: IRValue, keys: IRValue) -> tuple[IRValue, IRValue]:
        """The first and the end of the keys in a block that any of these queries may see."""
        if self.types.has_score_function:
            return self.problem.score_function.span(self.batch, self.head, query, queries, first_key, keys)
        return self.builder.value(0), self.visible(query + queries - 1, first_key, keys)

    def scores(
        self, row: IRValue, query: IRValue, first_key: IRValue, keys: IRValue, columns: IRValue
    ) -> Iterator[tuple[IRValue, IRValue]]:
        """Loops over a row of dot products, giving each vector's position and its scaled and masked scores."""
        builder, lanes, dtype = self.builder, self.lanes, self.types.mask
        seen = self.visible(query, first_key, keys)
        mask = (
            at(self.address(self.problem.mask, self.head, query, dtype), dtype.itemsize, first_key) if dtype else None
        )
        with builder.loop(0, columns, lanes) as column:
            score = builder.load(F32[lanes], row, column) * self.scale
            if mask is not None and dtype:
                count = builder.max(builder.min(keys - column, lanes), 0)
                score += load_floats(at(mask, dtype.itemsize, column), dtype, lanes, count)
            yield column, builder.select(vectors.first_lanes(builder, lanes, seen - column), score, -math.inf)

    def store_row(self, source: IRValue, tensor: Heads, head: IRValue, row: IRValue, factor: IRValue | float) -> None:
        dtype, start = self.types.values, self.address(tensor, head, row)
        for column, count in spans(self.builder, self.problem.width, self.lanes):
            value = self.builder.load(F32[self.lanes], source, column) * factor
            store_floats(value, at(start, dtype.itemsize, column), dtype, count)
