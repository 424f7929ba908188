"""Accumulators, for reductions and for scans."""

import math
import operator

from firesteel.core import ir
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.kernels import operations
from firesteel.devices.cpu.values import F64, IRValue

BLOCK_STEPS = 16
"""How many values each lane of a long float sum adds before it moves its total into a float64."""

_SCAN_GROUP = 4
"""How many float32 values a scan combines among themselves. Their product cannot overflow a float64."""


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


def _combine(kind: str, dtype: str, left: IRValue, right: IRValue) -> IRValue:
    """Of equal extremes, such as 0.0 and -0.0, the right one wins."""
    if kind in ("max", "min"):
        return operations.extremum(kind, left, right, dtype)
    return (operator.add if kind == "sum" else operator.mul)(left, right)


class Accumulator:
    """One running result in each lane."""

    def __init__(self, builder: Builder, instruction: ir.Instruction, lanes: int, blocked: bool) -> None:
        self.builder, self.kind, self.dtype = builder, instruction.attr, instruction.dtype
        self.identity = builder.const(operations.register_type(self.dtype)[lanes], _identity(self.kind, self.dtype))
        self.running = builder.variable(self.identity)
        self.total = builder.variable(0, F64[lanes]) if blocked and is_float_sum(instruction) else None

    def _combine(self, left: IRValue, right: IRValue) -> IRValue:
        return _combine(self.kind, self.dtype, left, right)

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


class Scan:
    """The carried value: one for the row if vectors lie `along_row`, and otherwise one for each lane."""

    def __init__(self, builder: Builder, instruction: ir.Instruction, lanes: int, along_row: bool) -> None:
        self.builder, self.kind, self.dtype = builder, instruction.attr, instruction.dtype
        self.along_row, self.lanes = along_row, lanes
        self.type = operations.register_type(self.dtype)
        arithmetic = self.kind in ("sum", "prod") and self.dtype in ir.FLOATS
        # Float64 has no wider type to hide another order of rounding in, so it goes one element at a time.
        self.group = 1 if arithmetic and self.type is F64 else min(lanes, _SCAN_GROUP)
        carried = (F64 if arithmetic else self.type)[self.group if along_row else lanes]
        self.identity = builder.const(carried, _identity(self.kind, self.dtype))
        self.carried = builder.variable(self.identity)

    def _combine(self, earlier: IRValue, later: IRValue) -> IRValue:
        return _combine(self.kind, self.dtype, earlier, later)

    def add(self, value: IRValue, live: IRValue | None) -> IRValue:
        """The results up to and including each lane of `value`."""
        value, group = value.splat(self.lanes), self.group
        if not self.along_row:
            self.carried.set(total := self._combine(self.carried.get(), value.to(self.identity.type)))
            return total.to(self.type)
        if live is not None:
            value = self.builder.select(live, value, _identity(self.kind, self.dtype))
        results, carried = [], self.carried.get()
        for first in range(0, self.lanes, group):
            part = value.shuffle(range(first, first + group)).to(self.identity.type)
            for shift in (1 << step for step in range(group.bit_length() - 1)):
                earlier = part.shuffle(
                    [lane - shift if lane >= shift else group for lane in range(group)], self.identity
                )
                part = self._combine(earlier, part)
            results.append(self._combine(carried, part).to(self.type))
            carried = self._combine(carried, part.shuffle([group - 1] * group))
        self.carried.set(carried)
        return vectors.concatenate(results)
