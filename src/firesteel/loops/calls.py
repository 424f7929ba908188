"""The steps that are not loops: lines of Python, and the routines of a device."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from firesteel.core import ir
from firesteel.core.graphs import OperatorUse
from firesteel.core.loop_body.tensors import Buffer, View
from firesteel.core.size import Size
from firesteel.loops.device import Match
from firesteel.loops.nests import Nest


@dataclass(eq=False)
class Statement:
    """Lines of Python. No later loop may move before a `barrier`, which defines a symbol or checks a precondition.

    The results in `conformed` are afterwards copied to the strides that were traced, if anything reads them.
    """

    lines: list[str]
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    barrier: bool = False
    conformed: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class RoutineStep:
    """`store` and `loads` are the loops that `routine_fusion` has moved into it."""

    match: Match
    device: torch.device
    operands: list[View]
    results: list[View]
    operator: OperatorUse
    store: Nest | None = None
    loads: dict[int, Nest] = field(default_factory=dict)

    @property
    def reads(self) -> list[Buffer]:
        operands = [view.buffer for position, view in enumerate(self.operands) if position not in self.loads]
        loaded = _accessed("load", self.store, *self.loads.values())
        return operands + [buffer for buffer in loaded if buffer is not self.results[0].buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results] + _accessed("store", self.store)

    @property
    def operators(self) -> tuple[OperatorUse, ...]:
        before = [use for nest in self.loads.values() for use in nest.operators]
        return tuple(dict.fromkeys([*before, self.operator, *(self.store.operators if self.store else ())]))

    def routine(self, scalars: "ScalarArguments") -> ir.Routine:
        operands, results = (tuple(map(scalars.layout, views)) for views in (self.operands, self.results))
        return ir.Routine(self.match.name, self.match.options, operands, results, scalars.dtypes)


def _accessed(op: str, *nests: Nest | None) -> list[Buffer]:
    return [step.attr.buffer for nest in nests if nest for step in nest.instructions if step.op == op]


class ScalarArguments:
    """Numbers the run-time values that one kernel or routine needs."""

    def __init__(self) -> None:
        self._positions: dict[tuple[str, str], int] = {}

    def position(self, text: str, dtype: str) -> int:
        return self._positions.setdefault((text, dtype), len(self._positions))

    def size(self, size: Size) -> ir.KernelSize:
        return size if isinstance(size, int) else ir.Scalar(self.position(repr(size), "int64"))

    def layout(self, view: View) -> ir.KernelLayout:
        sizes, strides = (tuple(map(self.size, values)) for values in (view.sizes, view.strides))
        return ir.KernelLayout(view.dtype, sizes, strides, self.size(view.offset))

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(text for text, _ in self._positions)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(dtype for _, dtype in self._positions)


def conform_text(buffer: Buffer, addressed: bool = True) -> str:
    """Python that gives a library's result its traced strides. Its sizes must be right only if it is `addressed`.

    Tracing can only guess the size of some workspaces, which library calls merely pass to each other.
    """
    tensor = buffer.name
    if addressed and not buffer.opaque:
        tensor = f"readable({tensor}, torch.{buffer.dtype}, {buffer.device.type == 'cpu'})"
    return f"{buffer.name} = {'conform' if addressed else 'pass_on'}({tensor}, {buffer.sizes}, {buffer.strides})"


def literal_text(value: object, keep: Callable[[object], str]) -> str:
    """Python for a constant argument. `keep` stores what cannot be written down, and returns an expression for it."""
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if isinstance(value, complex):
        return f"complex({literal_text(value.real, keep)}, {literal_text(value.imag, keep)})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    return keep(value)


_PLAIN_FUNCTIONS: dict[object, str] = {
    torch.sym_max: "torch.sym_max",  # Unlike the builtins, these two return a float if either operand is one.
    torch.sym_min: "torch.sym_min",
    torch.sym_float: "float",
    torch.sym_int: "int",
    torch.sym_not: "operator.not_",
}


def function_text(function: object, keep: Callable[[object], str]) -> str:
    """Python for a function on numbers."""
    name = getattr(function, "__name__", "")
    for module in (operator, math):
        if getattr(module, name, None) is function:
            return f"{module.__name__}.{name}"
    if function in (round, abs, int, float, bool, min, max, pow):
        return name
    return _PLAIN_FUNCTIONS.get(function) or (
        f"torch.{name}" if getattr(torch, name, None) is function else keep(function)
    )
