"""Accumulators."""

import math
import operator

from firesteel.core import ir
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.kernels import operations
from firesteel.devices.cpu.values import F64, IRValue

BLOCK_STEPS = 16
"""How many values each lane of a long float sum adds before it moves its total into a float64."""


def is_float_sum(instruction: ir.Instruction) -> bool:
    return instruction.op == "reduce" and instruction.attr == "sum" and instruction.dtype in ir.FLOATS


def _identity(kind: str, dtype: str) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype in ir.FLOATS:
        return -math.inf if kind == "max" else math.inf
    if operations.is_unsigned(dtype):
        return 0 if kind == "max" else -1
    half = 1 << 8 * ir.ITEM_SIZES[dtype] - 1
    return -half if kind == "max" else half - 1


class Accumulator:
    """One running result in each lane."""

    def __init__(self, builder: Builder, instruction: ir.Instruction, lanes: int, blocked: bool) -> None:
        self.builder, self.kind, self.dtype = builder, instruction.attr, instruction.dtype
        self.identity = builder.const(operations.register_type(self.dtype)[lanes], _identity(self.kind, self.dtype))
        self.running = builder.variable(self.identity)
        self.total = builder.variable(0, F64[lanes]) if blocked and is_float_sum(instruction) else None

    def _combine(self, left: IRValue, right: IRValue) -> IRValue:
        if self.kind in ("max", "min"):
            return operations.extremum(self.kind, left, right, self.dtype)
        return (operator.add if self.kind == "sum" else operator.mul)(left, right)

    def add(self, value: IRValue, live: IRValue | None) -> None:
        if live is not None:
            value = self.builder.select(live, value, self.identity)
        self.running.set(self._combine(value, self.running.get()))

    def end_block(self) -> None:
        if self.total is not None:
            self.total.set(self.total.get() + self.running.get().to(F64))
            self.running.set(self.identity)

    def result(self, *, across_lanes: bool) -> IRValue:
        value = (self.total or self.running).get()
        return (vectors.fold(value, self._combine) if across_lanes else value).to(self.identity.type)
