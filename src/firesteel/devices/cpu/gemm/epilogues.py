"""A GEMM's epilogue turns float32 sums into results: it scales them, adds the bias and rounds to the result's type.

It is `void entry(Output *, ptr sums, sums_stride, batch, first_row, rows, first_column, columns)`. The sums may
lie in the result itself. Last it runs the routine's store on them.
Here the `line` of a `Strided` is the row, and its `depth` the column.
"""

from typing import NamedTuple

import torch

from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm.fused import Store
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, at, read
from firesteel.devices.cpu.gemm.packing import PARAMETERS, Strided, load_floats, spans, store_floats


class Output(NamedTuple):
    result: Strided
    bias: Strided = Strided()
    row_scales: Strided = Strided()
    column_scales: Strided = Strided()
    store: Store = Store()


class Term(NamedTuple):
    """A tensor that is broadcast to the result. Along a row it has unit stride, or is constant."""

    dtype: torch.dtype
    varies: bool


class Epilogue(NamedTuple):
    """`result = alpha * (sums * row_scales * column_scales) + beta * bias`, with the terms that are present."""

    dtype: torch.dtype
    bias: Term | None = None
    row_scales: Term | None = None
    column_scales: Term | None = None
    alpha: float = 1.0
    beta: float = 1.0


def emit_epilogue(module: Module, epilogue: Epilogue) -> None:
    lanes = module.target.lanes
    with module.function(ENTRY, PARAMETERS) as builder:
        slots, sums, sums_stride, batch, first_row, rows, first_column, columns = builder.arguments
        output = read(builder, Output, slots)
        with builder.loop(0, rows) as row:
            starts = {
                name: getattr(output, name).address(term.dtype.itemsize, batch, first_row + row, first_column)
                for name in ("row_scales", "column_scales", "bias")
                if (term := getattr(epilogue, name))
            }
            constants = {
                name: load_floats(start, getattr(epilogue, name).dtype, 1)
                for name, start in starts.items()
                if not getattr(epilogue, name).varies
            }
            result = output.result.address(epilogue.dtype.itemsize, batch, first_row + row, first_column)
            for column, count in spans(builder, columns, lanes):
                terms = dict(constants)
                for name in sorted(starts.keys() - constants.keys()):
                    dtype = getattr(epilogue, name).dtype
                    terms[name] = load_floats(at(starts[name], dtype.itemsize, column), dtype, lanes, count)
                value = load_floats(at(sums, ELEMENT, row * sums_stride + column), torch.float32, lanes, count)
                for name in ("row_scales", "column_scales"):
                    value = value * terms[name] if name in terms else value
                if epilogue.alpha != 1:
                    value *= epilogue.alpha
                if epilogue.bias:
                    value += terms["bias"] if epilogue.beta == 1 else terms["bias"] * epilogue.beta
                store_floats(value, at(result, epilogue.dtype.itemsize, column), epilogue.dtype, count)
        output.store.run(builder, batch, first_row, rows, first_column, columns)
