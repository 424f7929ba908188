"""LLVM types, constants and SSA values. Arithmetic on an `IRValue` writes an instruction through its builder."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from firesteel.devices.cpu.builder import Builder  # a circle for types only: a value holds its builder


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """A scalar or vector type; `F32[8]` is eight floats and `F32[1]` is `F32`. Compare with `is`."""

    text: str
    bits: int
    is_float: bool
    lanes: int = 1
    scalar_type: Type | None = None

    @property
    def element(self) -> Type:
        return self.scalar_type or self

    @property
    def suffix(self) -> str:
        """How the type is spelt in the name of an intrinsic."""
        name = {"ptr": "p0", "bfloat": "bf16"}.get(self.element.text, f"{'f' if self.is_float else 'i'}{self.bits}")
        return name if self.lanes == 1 else f"v{self.lanes}{name}"

    @property
    def integer(self) -> Type:
        """The integer type of the same shape."""
        return INTEGERS[self.bits][self.lanes]

    def __getitem__(self, lanes: int) -> Type:
        return _vector(self.element, lanes)

    def __repr__(self) -> str:
        return self.text


@functools.cache
def _vector(element: Type, lanes: int) -> Type:
    if lanes == 1:
        return element
    made = Type(f"<{lanes} x {element}>", element.bits, element.is_float, lanes, element)
    return _INTERNED.setdefault(made.text, made)


_INTERNED: dict[str, Type] = {}
INTEGERS = {bits: Type(f"i{bits}", bits, False) for bits in (1, 8, 16, 32, 64)}
I1, I8, I16, I32, I64 = INTEGERS.values()
F16, BF16 = Type("half", 16, True), Type("bfloat", 16, True)
F32, F64 = Type("float", 32, True), Type("double", 64, True)
PTR, VOID = Type("ptr", 64, False), Type("void", 0, False)


def round_to_float32(number: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def literal(type: Type, number: float | Sequence[float]) -> str:
    """The text of a constant: one number for all lanes, or one for each."""
    if not isinstance(number, int | float):
        if type.lanes == 1:
            return literal(type, number[0])
        return "<" + ", ".join(f"{type.element} {literal(type.element, each)}" for each in number) + ">"
    if type.lanes > 1:
        return f"splat ({type.element} {literal(type.element, number)})"
    if type.is_float:
        return "0x" + struct.pack(">d", number if type is F64 else round_to_float32(number)).hex()
    if type is PTR:
        return f"inttoptr (i64 {number} to ptr)" if number else "null"
    if type is I1:
        return "true" if number else "false"
    return str(wrapped(type, number))


def wrapped(type: Type, number: float) -> int:
    """The signed integer of that width with the same low bits."""
    half = 1 << type.bits - 1
    return (int(number) + half) % (2 * half) - half


class IRValue:
    """An SSA value or a constant. Python numbers and scalars beside a vector are converted and broadcast.

    Integers are signed: `//` and `%` truncate towards zero as in C, while `>>` is a logical shift. Equality is
    spelt `eq` and `ne`. Nothing is reassociated or contracted.
    """

    __slots__ = ("builder", "type", "text", "depth", "constant")

    def __init__(self, builder: Builder, type: Type, text: str, depth: int, constant: float | None = None) -> None:
        self.builder, self.type, self.text, self.depth, self.constant = builder, type, text, depth, constant

    def __repr__(self) -> str:
        return f"{self.type.text} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until the code runs: use Builder.when or Builder.select")

    def __add__(self, other: Operand) -> IRValue:
        return self.builder.binary("add", self, other)

    def __sub__(self, other: Operand) -> IRValue:
        return self.builder.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> IRValue:
        return self.builder.binary("sub", other, self)

    def __mul__(self, other: Operand) -> IRValue:
        return self.builder.binary("mul", self, other)

    def __truediv__(self, other: Operand) -> IRValue:
        return self.builder.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> IRValue:
        return self.builder.binary("fdiv", other, self)

    def __floordiv__(self, other: Operand) -> IRValue:
        return self.builder.binary("sdiv", self, other)

    def __rfloordiv__(self, other: Operand) -> IRValue:
        return self.builder.binary("sdiv", other, self)

    def __mod__(self, other: Operand) -> IRValue:
        return self.builder.binary("srem", self, other)

    def __rmod__(self, other: Operand) -> IRValue:
        return self.builder.binary("srem", other, self)

    def __and__(self, other: Operand) -> IRValue:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> IRValue:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> IRValue:
        return self.builder.binary("xor", self, other)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> IRValue:
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> IRValue:
        return self.builder.binary("lshr", self, other)

    def __neg__(self) -> IRValue:
        return self.builder.pure(self.type, f"fneg {self}", self) if self.type.is_float else 0 - self

    def __invert__(self) -> IRValue:
        return self ^ -1

    def __abs__(self) -> IRValue:
        return self.builder.intrinsic("fabs", self) if self.type.is_float else self.builder.max(self, -self)

    def __lt__(self, other: Operand) -> IRValue:
        return self._compare("olt", "slt", other)

    def __le__(self, other: Operand) -> IRValue:
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Operand) -> IRValue:
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Operand) -> IRValue:
        return self._compare("oge", "sge", other)

    def eq(self, other: Operand) -> IRValue:
        return self._compare("oeq", "eq", other)

    def ne(self, other: Operand) -> IRValue:
        return self._compare("une", "ne", other)

    def _compare(self, of_floats: str, of_integers: str, other: Operand) -> IRValue:
        return self.builder.compare(of_floats if self.type.is_float else of_integers, self, other)

    def is_nan(self) -> IRValue:
        return self.builder.compare("uno", self, self)

    def to(self, element: Type, *, signed: bool = True) -> IRValue:
        """Converts each lane's value. A truth value becomes 0 or 1."""
        source, goal = self.type, element[self.type.lanes]
        if goal is source:
            return self
        signed = signed and source.bits > 1
        if source.element is PTR or goal.element is PTR:
            opcode = "ptrtoint" if source.element is PTR else "inttoptr"
        elif source.is_float and goal.is_float:
            opcode = "fpext" if goal.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi"
        elif goal.is_float:
            opcode = "sitofp" if signed else "uitofp"
        else:
            opcode = "trunc" if goal.bits < source.bits else "sext" if signed else "zext"
        return self.builder.pure(goal, f"{opcode} {self} to {goal}", self)

    def view(self, element: Type) -> IRValue:
        """The same bits as elements of another type; the number of lanes follows."""
        goal = element[self.type.lanes * self.type.bits // element.bits]
        return self if goal is self.type else self.builder.pure(goal, f"bitcast {self} to {goal}", self)

    @property
    def bits(self) -> IRValue:
        return self.view(self.type.integer)

    def splat(self, lanes: int) -> IRValue:
        """A scalar in every lane. A vector that has that many lanes already is returned as it is."""
        if self.type.lanes == lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"cannot broadcast {self.type} to {lanes} lanes")
        vector, builder = self.type[lanes], self.builder
        if self.constant is not None:
            return builder.const(vector, self.constant)
        first = builder.pure(vector, f"insertelement {vector} poison, {self}, i32 0", self)
        return builder.pure(vector, f"shufflevector {first}, {vector} poison, {I32[lanes]} zeroinitializer", first)

    def lane(self, position: Index) -> IRValue:
        if self.type.lanes == 1:
            return self
        position = self.builder.value(position)
        return self.builder.pure(self.type.element, f"extractelement {self}, {position}", self, position)

    def shuffle(self, picks: Sequence[int], other: IRValue | None = None) -> IRValue:
        """Lanes chosen from this vector followed by `other`."""
        if other is None and len(picks) == 1:
            return self.lane(picks[0])
        other = self if other is None else other
        text = f"shufflevector {self}, {other}, {I32[len(picks)]} {literal(I32[len(picks)], picks)}"
        return self.builder.pure(self.type[len(picks)], text, self, other)


Operand = IRValue | int | float
Index = IRValue | int
Integer = TypeVar("Integer", int, IRValue)


def ceil_div(number: Integer, divisor: Integer | int) -> Integer:
    return (number + divisor - 1) // divisor


def round_up(number: Integer, multiple: Integer | int) -> Integer:
    return ceil_div(number, multiple) * multiple
