"""Triton for each operation on values. A float8 value is held as its byte."""

import ctypes
import math
import struct
from collections.abc import Sequence

from firesteel.core import ir

_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "add": "+", "sub": "-", "mul": "*", "rem": "%"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_BUILTIN = ("where", "fma", "abs", "floor", "ceil")


def type_text(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else "tl.uint8" if dtype.startswith("float8") else f"tl.{dtype}"


def signature_type(dtype: str) -> str:
    """The name of a type in memory, as a Triton signature spells it."""
    if dtype == "bool" or dtype.startswith("float8"):
        return "u8"
    return dtype.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


def constant(value: float, dtype: str, shape: Sequence[int] = ()) -> str:
    if dtype in ir.FLOATS:
        if dtype == "float32":
            value = ctypes.c_float(value).value
        if not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0):  # Triton has no such literals.
            real, whole, integer = ("f", "i", "int32") if dtype == "float32" else ("d", "q", "int64")
            return bitcast(constant(struct.unpack(whole, struct.pack(real, value))[0], integer, shape), dtype)
    return f"tl.full({list(shape)}, {float(value) if dtype in ir.FLOATS else int(value)!r}, {type_text(dtype)})"


def identity(reduction: str, dtype: str) -> float:
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype in ir.FLOATS:
        return math.inf if reduction == "min" else -math.inf
    bits = 1 if dtype == "bool" else 8 * ir.ITEM_SIZES[dtype]
    low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    return low if reduction == "max" else low + 2**bits - 1


def bitcast(value: str, dtype: str) -> str:
    return f"{value}.to({type_text(dtype)}, bitcast=True)"


def apply(op: str, dtype: str, args: Sequence[str]) -> str:
    """`dtype` is that of the last operand."""
    real, listed = dtype in ir.FLOATS, ", ".join(args)
    if op in ("max", "min"):
        if dtype == "bool":
            return apply("or" if op == "max" else "and", dtype, args)
        return f"tl.{op}imum({listed}{', tl.PropagateNan.ALL' if real else ''})"
    if op in _INFIX:
        return f"{args[0]} {_INFIX[op]} {args[1]}"
    if op == "div":
        return f"tl.div_rn({listed})" if dtype == "float32" else f"{args[0]} {'/' if real else '//'} {args[1]}"
    if op == "neg":  # Triton's minus subtracts from zero, which loses the sign of a zero.
        return f"{args[0]} * -1.0" if real else f"-{args[0]}"
    if op == "not":
        return f"{args[0]} ^ {constant(-1 if dtype.startswith('int') else identity('min', dtype), dtype)}"
    if op == "sqrt":
        return f"tl.sqrt{'_rn' if dtype == 'float32' else ''}({listed})"
    return f"tl.{op}({listed})" if op in _BUILTIN else f"libdevice.{'rint' if op == 'round' else op}({listed})"
