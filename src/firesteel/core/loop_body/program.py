"""Straight-line scalar programs: the bodies of loops, before they become kernels.

They use the instructions of `ir`, with other attributes where `ir` has numbered arguments: an `Index` for `index`,
a Python expression for `scalar`, and a `Address` for loads and stores. A mask is the last of `args`.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from firesteel.core.ir import FLOATS, NARROW_FLOATS, Instruction
from firesteel.core.loop_body.indexing import Computed, Index, Variable
from firesteel.core.size import Polynomial, Size

Number: TypeAlias = bool | int | float

EFFECTS = ("store", "accumulate", "check")


class CannotLower(Exception):
    """This call has no lowering after all, so PyTorch runs it."""


class Address(NamedTuple):
    """Element `index` of a `tensors.Buffer`."""

    buffer: Any
    index: Index  # type: ignore[assignment]


class Runtime(NamedTuple):
    """A float or bool that the Python expression `text` gives at run time."""

    text: str
    dtype: str


def is_float(dtype: str) -> bool:
    return dtype in FLOATS or dtype in NARROW_FLOATS


def arithmetic_type(dtype: str) -> str:
    return "float32" if dtype in NARROW_FLOATS else dtype


def index_of(instruction: Instruction) -> Index | None:
    attr = instruction.attr
    return attr.index if isinstance(attr, Address) else attr if isinstance(attr, Index) else None


def inputs_of(instruction: Instruction) -> tuple[int, ...]:
    """The values read, those inside an index included."""
    index = index_of(instruction)
    if index is None or index.is_affine():
        return instruction.args
    return instruction.args + tuple(atom.value for atom in index.atoms() if isinstance(atom, Computed))


def _overflows(number: Number, dtype: str) -> bool:
    if is_float(dtype):
        return math.isfinite(number) and abs(number) > torch.finfo(getattr(torch, dtype)).max
    if dtype == "bool":
        return False
    limits = torch.iinfo(getattr(torch, dtype))
    return not limits.min <= number <= limits.max


class BodyBuilder:
    """Instructions in order of use. An instruction that is already there is not added again."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}

    def add(self, op: str, dtype: str, args: tuple[int, ...] = (), attr: object = None) -> int:
        instruction = Instruction(op, dtype, args, attr)
        number = self._numbers.setdefault(instruction, len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def emit(self, op: str, dtype: str, *args: "Value", attr: object = None) -> "Value":
        return Value(self, self.add(op, dtype, tuple([arg.number for arg in args]), attr), dtype)

    def include(
        self,
        instructions: Sequence[Instruction],
        variables: Mapping[Variable, Index],
        load: Callable[[Instruction, list[int]], int | None] | None = None,
    ) -> list[int]:
        """Copies instructions with variables replaced, and returns their new numbers.

        `load` may answer a load with the number of a value to use instead.
        """
        numbers: list[int] = []
        for instruction in instructions:
            op, dtype, args, attr = instruction
            if op == "load" and load is not None and (known := load(instruction, numbers)) is not None:
                numbers.append(known)
                continue
            if op == "index":
                attr = attr.substitute(variables, numbers)
            elif isinstance(attr, Address):
                attr = Address(attr.buffer, attr.index.substitute(variables, numbers))
            numbers.append(self.add(op, dtype, tuple([numbers[arg] for arg in args]), attr))
        return numbers

    def index(self, index: Index | Size) -> "Value":
        if not isinstance(index, Index):
            index = Index({}, index)
        if not index.terms and isinstance(index.offset, int):
            return self.emit("const", "int64", attr=index.offset)
        return self.emit("index", "int64", attr=index)

    def scalar(self, number: Number | Polynomial | Runtime, dtype: str) -> "Value":
        """A Python number as a `dtype`, rounded as PyTorch rounds a Scalar."""
        if isinstance(number, Polynomial):
            return self.index(number).to(dtype)
        if isinstance(number, Runtime):
            passed = "float64" if number.dtype == "float64" else "int64"
            return self.emit("scalar", passed, attr=number.text).to(dtype)
        if not isinstance(number, bool | int | float) or _overflows(number, dtype):
            raise CannotLower  # Some operators wrap such a number around or make it infinite, and others raise.
        if dtype in NARROW_FLOATS:
            return self.scalar(number, "float32").to(dtype)
        if dtype in FLOATS:
            rounded = struct.unpack("f", struct.pack("f", number))[0] if dtype == "float32" else float(number)
            return self.emit("const", dtype, attr=rounded.hex())
        return self.emit("const", dtype, attr=bool(number) if dtype == "bool" else int(number))

    def check(self, ok: "Value", code: int | str) -> None:
        self.emit("check", "bool", ok, attr=code)


_BOOLEAN = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Value:
    """A value of a program, with Python's operators. A number beside it takes its type."""

    __slots__ = ("program", "number", "dtype")

    def __init__(self, program: BodyBuilder, number: int, dtype: str) -> None:
        self.program = program
        self.number = number
        self.dtype = dtype

    def like(self, other: "Value | Number | Polynomial") -> "Value":
        return other if isinstance(other, Value) else self.program.scalar(other, self.dtype)

    def to(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        if "float32" not in (dtype, self.dtype) and (dtype in NARROW_FLOATS or self.dtype in NARROW_FLOATS):
            return self.to("float32").to(dtype)
        return self.program.emit("cast", dtype, self)

    def bits(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.program.emit("bitcast", dtype, self)

    def apply(self, op: str, *others: "Value | Number | Polynomial") -> "Value":
        if self.dtype == "bool":
            op = _BOOLEAN.get(op, op)
            if op not in ("and", "or", "xor", "not"):
                raise CannotLower
        return self.program.emit(op, self.dtype, self, *[self.like(other) for other in others])

    def compare(self, op: str, other: "Value | Number | Polynomial") -> "Value":
        left, right = self, self.like(other)
        if self.dtype == "bool":
            left, right = left.to("uint8"), right.to("uint8")
        return self.program.emit(op, "bool", left, right)

    def where(self, if_true: "Value | Number", if_false: "Value | Number") -> "Value":
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        wide = arithmetic_type(typed.dtype)
        choices = [typed.like(choice).to(wide) for choice in (if_true, if_false)]
        return self.program.emit("where", wide, self, *choices).to(typed.dtype)

    def is_nan(self) -> "Value":
        return self.compare("ne", self)

    def as_index(self, extent: Size) -> Index:
        """This int64 value, which the caller has kept from 0 up to `extent`."""
        return Index({Computed(self.number, extent): 1})

    def __add__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: Number) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: Number) -> "Value":
        return self.like(other) / self

    def __and__(self, other: "Value | Number") -> "Value":
        return self.apply("and", other)

    def __or__(self, other: "Value | Number") -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: "Value | Number") -> "Value":
        return self.apply("xor", other)

    def __rshift__(self, other: "Value | Number") -> "Value":
        return self.apply("shr", other)

    def __lt__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.compare("lt", other)

    def __le__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.compare("le", other)

    def __gt__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.like(other) < self

    def __ge__(self, other: "Value | Number | Polynomial") -> "Value":
        return self.like(other) <= self

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __invert__(self) -> "Value":
        return self.apply("not")

    __radd__ = __add__
    __rmul__ = __mul__
