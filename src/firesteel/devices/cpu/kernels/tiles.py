"""Transposed operands, which pass through a square tile on the stack so that the kernel sees them as contiguous."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.kernels import operations
from firesteel.devices.cpu.kernels.memory import OUT_OF_BOUNDS
from firesteel.devices.cpu.values import I1, I64, PTR, VOID, IRValue, Type

if TYPE_CHECKING:
    from firesteel.devices.cpu.kernels.body import BodyEmitter  # a circle for types only: a pass stages its operands

SIDE = 64


@contextmanager
def staged(body: "BodyEmitter", ranges: dict[int, tuple[IRValue, IRValue]], numbers: Sequence[int]) -> Iterator[None]:
    """Fills the tiles of loads on entry, and writes out those of stores on exit."""
    builder, frame, vector, across = body.builder, body.frame, body.plan.vector, body.plan.across
    if vector is None or across is None or not numbers:
        yield
        return
    (row, row_stop), (column, column_stop) = ranges[across], ranges[vector]
    rows, columns = row_stop - row, column_stop - column

    def copy(number: int, tile: IRValue, element: Type, inwards: bool) -> None:
        access = body.kernel.instructions[number].attr
        with body.at(across, row), body.at(vector, column):
            corner = builder.offset(frame.buffers[access.buffer], element, body.first_index(access.index))
        stride, allowed = frame.size(access.index.strides[vector]), builder.const(I1, True)
        if frame.bounds is not None:
            for offset in (0, rows - 1, (columns - 1) * stride, (columns - 1) * stride + rows - 1):
                allowed = allowed & frame.within(access.buffer, builder.offset(corner, element, offset), element)
            frame.fail(~allowed, OUT_OF_BOUNDS)
        with builder.when(allowed):
            builder.call(_transposer(builder.module, element, inwards), VOID, tile, corner, stride, rows, columns)

    def address_in(tile: IRValue, element: Type) -> IRValue:
        return builder.offset(tile, element, (body.counters[across] - row) * SIDE + (body.counters[vector] - column))

    stores = []
    for number in numbers:
        instruction = body.kernel.instructions[number]
        element = operations.storage_type(body.kernel.buffers[instruction.attr.buffer])
        tile = builder.allocate(element, SIDE * SIDE)
        body.staged[number] = functools.partial(address_in, tile, element)
        if instruction.op == "load":
            # Idle lanes are read with the rest, and must hold defined values.
            with builder.when((columns % body.plan.lanes).ne(0)):
                builder.clear(tile, SIDE * SIDE * element.bits // 8)
            copy(number, tile, element, inwards=True)
        else:
            stores.append((number, tile, element))
    yield
    for store in stores:
        copy(*store, inwards=False)


def _transposer(module: Module, element: Type, inwards: bool) -> str:
    """Defines a function that copies between `tile[row][column]` and `memory[column * stride + row]`."""
    name = f"transpose.{'in' if inwards else 'out'}.{element.suffix}"
    if name in module.definitions:
        return name
    side = min(8, module.target.vector_bits // element.bits)
    with module.function(name, [PTR, PTR, I64, I64, I64], exported=False) as builder:
        tile, memory, stride, rows, columns = builder.arguments

        def move(row: IRValue, column: IRValue, size: int) -> None:
            in_tile = [builder.offset(tile, element, (row + step) * SIDE + column) for step in range(size)]
            in_memory = [builder.offset(memory, element, (column + step) * stride + row) for step in range(size)]
            sources, destinations = (in_memory, in_tile) if inwards else (in_tile, in_memory)
            lines = vectors.transpose([builder.load(element[size], source) for source in sources])
            for line, destination in zip(lines, destinations):
                builder.store(line, destination)

        whole_rows, whole_columns = rows & -side, columns & -side
        with builder.loop(0, whole_columns, side) as column, builder.loop(0, whole_rows, side) as row:
            move(row, column, side)
        with builder.when((whole_rows < rows) | (whole_columns < columns)), builder.loop(0, columns) as column:
            with builder.loop(builder.select(column < whole_columns, whole_rows, 0), rows) as row:
                move(row, column, 1)
    return name
