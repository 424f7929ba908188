"""The arithmetic of the kernel IR, on scalars and vectors alike."""

import operator
from collections.abc import Callable

import torch

from firesteel.core import ir
from firesteel.devices.cpu import formats, maths
from firesteel.devices.cpu.values import F32, F64, I1, I32, I64, IRValue, Type

_OPERATORS: dict[str, Callable[..., IRValue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "eq": IRValue.eq,
    "ne": IRValue.ne,
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "fma": "fmuladd"}


def storage_type(dtype: str) -> Type:
    return formats.storage_type(getattr(torch, dtype))


def register_type(dtype: str) -> Type:
    return I1 if dtype == "bool" else storage_type(dtype)


def is_unsigned(dtype: str) -> bool:
    return dtype == "bool" or dtype.startswith("uint")


def apply(op: str, dtype: str, operands: list[IRValue], operand_dtype: str) -> IRValue:
    """`dtype` is that of the result, and `operand_dtype` that of the last operand."""
    first, builder = operands[0], operands[0].builder
    unsigned = is_unsigned(operand_dtype)
    if op in _OPERATORS:
        return _OPERATORS[op](*operands)
    if op in ir.MATH:
        return maths.call(op, *builder.unify(*operands))
    if op in _INTRINSICS and first.type.is_float:
        return builder.intrinsic(_INTRINSICS[op], *operands)
    match op:
        case "fma":
            return first * operands[1] + operands[2]
        case "where":
            return builder.select(*operands)
        case "cast":
            return _cast(first, operand_dtype, dtype)
        case "bitcast":
            stored = first.to(storage_type(operand_dtype)).view(storage_type(dtype))
            return stored.ne(0) if dtype == "bool" else stored
        case "lt" | "le":
            return builder.compare(("o" if first.type.is_float else "u" if unsigned else "s") + op, *operands)
        case "abs":
            return first if unsigned else abs(first)
        case "max" | "min":
            return extremum(op, first, operands[1], operand_dtype)
        case "shr":
            return builder.binary("lshr" if unsigned else "ashr", *operands)
        case "div" if first.type.is_float:
            return first / operands[1]
        case "div" | "rem":
            return _divide(op, first, operands[1], unsigned)
    raise NotImplementedError(f"the CPU back end has no operation {op!r} on {operand_dtype}")


def extremum(op: str, left: IRValue, right: IRValue, dtype: str) -> IRValue:
    """ "max" or "min", which is NaN if either operand is."""
    builder = left.builder
    if dtype == "bool":
        return left | right if op == "max" else left & right
    if not left.type.is_float:
        return builder.intrinsic(("u" if is_unsigned(dtype) else "s") + op, left, right)
    pick = builder.max if op == "max" else builder.min
    for bound, other in ((right, left), (left, right)):
        if bound.constant is not None and bound.constant == bound.constant:
            return pick(bound, other)
    return builder.select(left.is_nan(), left, pick(left, right))


def _divide(op: str, dividend: IRValue, divisor: IRValue, unsigned: bool) -> IRValue:
    """Never traps, whatever idle lanes hold, and so can move out of loops."""
    builder = dividend.builder
    dividend, divisor = builder.unify(dividend, divisor)
    opcode = ("u" if unsigned else "s") + op
    if divisor.constant is not None and divisor.constant > 0:
        return builder.binary(opcode, dividend, divisor)
    awkward = divisor.eq(0) if unsigned else divisor.eq(0) | divisor.eq(-1)
    safe = builder.select(awkward, 1, divisor)
    result = builder.pure(dividend.type, f"{opcode} {dividend}, {safe.text}", dividend, safe)
    return builder.select(awkward, -dividend, result) if op == "div" else result


def _cast(value: IRValue, source: str, goal: str) -> IRValue:
    if source == goal:
        return value
    if source in ir.NARROW_FLOATS:
        return _cast(formats.widen(value, getattr(torch, source)), "float32", goal)
    if goal in ir.NARROW_FLOATS:
        return formats.narrow(_cast(value, source, "float32"), getattr(torch, goal))
    if goal == "bool":
        return value.ne(0)
    element = register_type(goal)
    if source in ir.FLOATS and goal in ir.INTEGERS:
        return _truncate(value, goal).to(element)
    if source == "bool" and element in (F32, F64):
        return value.builder.select(value, value.builder.const(element, 1), 0)
    return value.to(element, signed=not is_unsigned(source))


def _truncate(value: IRValue, goal: str) -> IRValue:
    """Through the width that a C++ compiler uses, so that values out of range give what they give in eager."""
    builder = value.builder
    wide = (I64 if goal in ("int64", "uint64", "uint32", "uint8") else I32)[value.type.lanes]
    opcode = "fptoui" if goal == "uint64" else "fptosi"
    if not builder.target.is_x86:
        return builder.call(f"llvm.{opcode}.sat.{wide.suffix}.{value.type.suffix}", wide, value, pure=True)
    limit = 2.0 ** (wide.bits - 1)
    result = builder.select(abs(value) < limit, value.to(wide), -int(limit))
    if goal == "uint64":
        return builder.select((value >= limit) & (value < 2 * limit), (value - limit).to(wide) ^ int(limit), result)
    return result
