"""The loop IR inside a routine: the kernel that is its store, and the bodies that are its operands' loads."""

from typing import NamedTuple

import torch

from firesteel.core import ir
from firesteel.devices.cpu import formats, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import ENTRY, Field, Slots, TensorArgument
from firesteel.devices.cpu.kernels.body import BodyEmitter
from firesteel.devices.cpu.kernels.memory import KernelFrame
from firesteel.devices.cpu.kernels.plan import LoopPlan
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import F64, I32, I64, PTR, Index, IRValue


class Store(NamedTuple):
    """The store of a routine whose result is a batch of matrices, with `batch_rows` rows in each."""

    function: Field = 0
    arguments: Field = 0
    batch_rows: Field = 0

    def run(
        self, builder: Builder, batch: Index, first_row: Index, rows: Index, first_column: Index, columns: Index
    ) -> None:
        """Call it after writing that block of the result, which it may overwrite. With no store it does nothing."""
        with builder.when(self.function.ne(0)):
            top = self.batch_rows * batch + first_row
            native.invoke(builder, self.function, self.arguments.to(PTR), top, rows, first_column, columns)


def store_of(routine: ir.Routine, target: Target, batch_rows: ir.KernelSize = 0) -> Store:
    if routine.store is None:
        return Store()
    arguments = _arguments(routine.store, len(routine.operands) + len(routine.results))
    return Store(native.compiled_for_use(_emit_store, target, without_extents(routine.store)), arguments, batch_rows)


def load_of(routine: ir.Routine, position: int) -> tuple[ir.Kernel | None, Slots | int]:
    """An operand's load, if it has one, and the field that `LoadEmitter` takes as its arguments."""
    first = len(routine.operands) + len(routine.results) + (len(routine.store.buffers) if routine.store else 0)
    for own, kernel in routine.loads:
        if own == position:
            return without_extents(kernel), _arguments(kernel, first)
        first += len(kernel.buffers)
    return None, 0


def _arguments(kernel: ir.Kernel, first: int) -> Slots:
    buffers = map(TensorArgument, range(first, first + len(kernel.buffers)))
    return Slots((*buffers, *map(ir.Scalar, range(len(kernel.scalars)))))


def without_extents(kernel: ir.Kernel) -> ir.Kernel:
    """The routine gives the ranges of the loops, so kernels that differ only in those can share their code."""
    return ir.Kernel((ir.Scalar(-1),) * len(kernel.outer), (), kernel.buffers, kernel.scalars, kernel.blocks)


def _frame(builder: Builder, kernel: ir.Kernel, slots: IRValue) -> KernelFrame:
    first = len(kernel.buffers)
    return KernelFrame(
        builder,
        [builder.load(PTR, slots, position) for position in range(first)],
        [builder.load(F64 if dtype == "float64" else I64, slots, first + n) for n, dtype in enumerate(kernel.scalars)],
        builder.variable(0, I32).address,
    )


def _emit_store(module: Module, kernel: ir.Kernel) -> None:
    # Two registers at a time hide the latency of a polynomial.
    lanes = module.target.lanes * (2 if any(each.op in ir.MATH for each in kernel.instructions) else 1)
    with module.function(ENTRY, [PTR] + [I64] * 4) as builder:
        slots, first_row, rows, first_column, columns = builder.arguments
        body = BodyEmitter(_frame(builder, kernel, slots), kernel, LoopPlan(1, lanes))
        with builder.when((rows > 0) & (columns > 0)):
            body.hoist()
            with builder.loop(first_row, first_row + rows) as row, body.at(0, row):
                body.hoist()
                body.sweep(1, first_column, first_column + columns, body.iteration)


class LoadEmitter:
    """Computes vectors of an operand that has no memory. Its columns are the dimension that `Operand.unit` named."""

    def __init__(self, builder: Builder, kernel: ir.Kernel, arguments: IRValue) -> None:
        self._kernel, self._frame = kernel, _frame(builder, kernel, arguments.to(PTR))

    def floats(
        self, batch: Index, row: Index, column: Index, lanes: int, count: IRValue | None = None, aligned: bool = False
    ) -> IRValue:
        """Consecutive elements as float32: the first `count`, at least one, and then zeros.

        If `aligned`, `column` is a multiple of `lanes`. A scale for each group of columns is then loaded only once.
        """
        builder, kernel = self._frame.builder, self._kernel
        position = [*map(builder.value, (batch, row, column))][-len(kernel.outer) :]
        body = BodyEmitter(self._frame, kernel, LoopPlan(len(position) - 1, lanes))
        body.counters, body.count = dict(enumerate(position)), count
        counter = ir.Instruction("index", "int64", (), ir.Affine((*[0] * (len(position) - 1), 1)))
        for number, instruction in enumerate(kernel.instructions):
            if aligned and instruction.op == "div":
                dividend, divisor = (kernel.instructions[each] for each in instruction.args)
                if dividend == counter and divisor.op == "const" and divisor.attr > 0 and divisor.attr % lanes == 0:
                    body.values[number] = builder.binary("udiv", position[-1], divisor.attr)
        body.iteration()
        value = body.values[len(kernel.instructions) - 1].splat(lanes)
        value = formats.widen(value, getattr(torch, kernel.instructions[-1].dtype))
        return value if count is None else builder.select(vectors.first_lanes(builder, lanes, count), value, 0.0)
