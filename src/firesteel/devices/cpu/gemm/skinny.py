"""GEMMs with a few rows, as in decoding. They read the right operand once, where it lies, and pack nothing."""

from typing import NamedTuple

import torch

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.epilogues import Output
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, at, even_share, invoke
from firesteel.devices.cpu.gemm.packing import Strided, load_floats, spans
from firesteel.devices.cpu.values import F32, I32, I64, PTR, Index, IRValue, ceil_div, round_up

MOST_ROWS = 4
_COLUMNS = 1024
_STREAMS = 4
"""How many rows or columns of the right operand are read together."""


class Skinny(NamedTuple):
    batch: Field
    rows: Field
    columns: Field
    depth: Field
    left: Strided
    right: Strided
    output: Output
    store: Field


class Shape(NamedTuple):
    """`rows` is at least the GEMM's. With `along_depth` both operands have unit stride in depth."""

    left: torch.dtype
    right: torch.dtype
    rows: int
    along_depth: bool


def _dot_products(
    shape: Shape, lefts: list[IRValue], right: IRValue, problem: Skinny, columns: IRValue, sums: IRValue
) -> None:
    builder, lanes = sums.builder, sums.builder.target.lanes
    streams = _STREAMS if (shape.rows + 1) * _STREAMS < builder.target.registers else _STREAMS // 2
    with builder.loop(0, columns, streams) as column:
        starts = [builder.min(column + step, columns - 1) * problem.right.line_stride for step in range(streams)]
        totals = [[builder.variable(0.0, F32[lanes]) for _ in starts] for _ in lefts]
        for depth, count in spans(builder, problem.depth, lanes):
            addresses = [at(at(right, shape.right.itemsize, start), shape.right.itemsize, depth) for start in starts]
            weights = [load_floats(address, shape.right, lanes, count) for address in addresses]
            for left, row_totals in zip(lefts, totals):
                inputs = load_floats(at(left, shape.left.itemsize, depth), shape.left, lanes, count)
                for weight, total in zip(weights, row_totals):
                    total.set(builder.muladd(inputs, weight, total.get()))
        for row, row_totals in enumerate(totals):
            for step, total in enumerate(row_totals):
                builder.store(vectors.fold(total.get(), IRValue.__add__), sums, column + (row * _COLUMNS + step))


def _scaled_rows(
    shape: Shape, lefts: list[IRValue], right: IRValue, problem: Skinny, columns: IRValue, sums: IRValue
) -> None:
    builder, lanes = sums.builder, sums.builder.target.lanes
    streams = _STREAMS if (shape.rows + 1) * _STREAMS < builder.target.registers else _STREAMS // 2

    def add_rows(depths: list[IRValue]) -> None:
        factors = [
            [
                load_floats(at(left, shape.left.itemsize, depth * problem.left.depth_stride), shape.left, 1)
                for depth in depths
            ]
            for left in lefts
        ]
        starts = [at(right, shape.right.itemsize, depth * problem.right.depth_stride) for depth in depths]
        for column, count in spans(builder, columns, lanes):
            weights = [
                load_floats(at(start, shape.right.itemsize, column), shape.right, lanes, count) for start in starts
            ]
            for row, row_factors in enumerate(factors):
                total = builder.load(F32[lanes], sums, column + row * _COLUMNS)
                for factor, weight in zip(row_factors, weights):
                    total = builder.muladd(factor, weight, total)
                builder.store(total, sums, column + row * _COLUMNS)

    for row in range(shape.rows):
        builder.clear(at(sums, ELEMENT, row * _COLUMNS), round_up(columns, lanes) * ELEMENT)
    whole = problem.depth & -streams
    with builder.loop(0, whole, streams) as depth:
        add_rows([depth + step for step in range(streams)])
    with builder.loop(whole, problem.depth) as depth:
        add_rows([depth])


def _emit_part(builder: Builder, shape: Shape) -> None:
    slots, width, task = builder.arguments
    problem = native.read(builder, Skinny, slots)
    across = ceil_div(problem.columns, width)
    batch, first = task // across, task % across * width
    columns = builder.min(problem.columns - first, width)
    rows: list[Index] = [0, *(builder.min(problem.rows - 1, row) for row in range(1, shape.rows))]
    lefts = [problem.left.address(shape.left.itemsize, batch, row, 0) for row in rows]
    right = problem.right.address(shape.right.itemsize, batch, first, 0)
    sums = builder.allocate(F32, shape.rows * _COLUMNS)
    (_dot_products if shape.along_depth else _scaled_rows)(shape, lefts, right, problem, columns, sums)
    output = native.locate(builder, Skinny, slots, "output")
    invoke(builder, problem.store, output, sums, _COLUMNS, batch, 0, problem.rows, first, columns)


def emit_skinny(module: Module, shape: Shape) -> None:
    """A routine whose slots are a `Skinny`."""
    with module.function("part", [PTR, I64, I64], I32, exported=False) as builder:
        _emit_part(builder, shape)
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        problem = native.read(builder, Skinny, slots)
        with builder.when(problem.batch * problem.rows * problem.columns > 0):
            # Reading an element from memory takes about as long as eight multiply-adds.
            threads = native.threads_for(builder, problem.batch * problem.columns * problem.depth * 8)
            share = ceil_div(problem.columns, ceil_div(threads, problem.batch))
            width = even_share(share, _COLUMNS, module.target.lanes)
            parts = problem.batch * ceil_div(problem.columns, width)
            builder.ret(native.run_tasks(builder, threads, parts, "part", slots, width))
