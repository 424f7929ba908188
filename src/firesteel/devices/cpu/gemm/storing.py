"""Turns float32 sums into results: scales them, adds the bias and rounds to the result's type.

A store is `void entry(Output *, ptr sums, sums_stride, batch, first_row, rows, first_column, columns)`. The sums may
lie in the result itself. Here the `line` of a `Strided` is the row, and its `depth` the column.
"""

from typing import NamedTuple

import torch

from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm.native import ENTRY, WORD, at, read
from firesteel.devices.cpu.gemm.packing import PARAMETERS, Strided, load_floats, spans, store_floats


class Output(NamedTuple):
    result: Strided
    bias: Strided = Strided()
    row_scales: Strided = Strided()
    column_scales: Strided = Strided()


class Term(NamedTuple):
    """A tensor that is broadcast to the result. Along a row it has unit stride, or is constant."""

    dtype: torch.dtype
    varies: bool


class Storing(NamedTuple):
    """`result = alpha * (sums * row_scales * column_scales) + beta * bias`, with the terms that are present."""

    dtype: torch.dtype
    bias: Term | None = None
    row_scales: Term | None = None
    column_scales: Term | None = None
    alpha: float = 1.0
    beta: float = 1.0


def emit_store(module: Module, storing: Storing) -> None:
    lanes = module.target.lanes
    with module.function(ENTRY, PARAMETERS) as builder:
        slots, sums, sums_stride, batch, first_row, rows, first_column, columns = builder.arguments
        output = read(builder, Output, slots)
        with builder.loop(0, rows) as row:
            starts = {
                name: getattr(output, name).address(term.dtype.itemsize, batch, first_row + row, first_column)
                for name in ("row_scales", "column_scales", "bias")
                if (term := getattr(storing, name))
            }
            constants = {
                name: load_floats(start, getattr(storing, name).dtype, 1)
                for name, start in starts.items()
                if not getattr(storing, name).varies
            }
            result = output.result.address(storing.dtype.itemsize, batch, first_row + row, first_column)
            for column, count in spans(builder, columns, lanes):
                terms = dict(constants)
                for name in sorted(starts.keys() - constants.keys()):
                    dtype = getattr(storing, name).dtype
                    terms[name] = load_floats(at(starts[name], dtype.itemsize, column), dtype, lanes, count)
                value = load_floats(at(sums, WORD, row * sums_stride + column), torch.float32, lanes, count)
                for name in ("row_scales", "column_scales"):
                    value = value * terms[name] if name in terms else value
                if storing.alpha != 1:
                    value *= storing.alpha
                if storing.bias:
                    value += terms["bias"] if storing.beta == 1 else terms["bias"] * storing.beta
                store_floats(value, at(result, storing.dtype.itemsize, column), storing.dtype, count)
