"""Triton for each operation on values. A float8 value is held as its byte."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from firesteel.loops import ir

_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "add": "+", "sub": "-", "mul": "*", "rem": "%"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_BUILTIN = ("where", "fma", "abs", "floor", "ceil")
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


class Float8(NamedTuple):
    mantissa: int
    bias: int
    largest_code: int
    hardware: str | None

    @property
    def largest(self) -> float:
        fraction = 1 + self.largest_code % 2**self.mantissa / 2**self.mantissa
        return math.ldexp(fraction, (self.largest_code >> self.mantissa) - self.bias)


FLOAT8 = {
    "float8_e4m3fn": Float8(3, 7, 0x7E, "tl.float8e4nv"),
    "float8_e5m2": Float8(2, 15, 0x7B, "tl.float8e5"),
    "float8_e4m3fnuz": Float8(3, 8, 0x7F, None),
    "float8_e5m2fnuz": Float8(2, 16, 0x7F, None),
}


def type_text(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else "tl.uint8" if dtype in FLOAT8 else f"tl.{dtype}"


def signature_type(dtype: str) -> str:
    """The name of a type in memory, as a Triton signature spells it."""
    if dtype == "bool" or dtype in FLOAT8:
        return "u8"
    return dtype.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


def constant(value: float, dtype: str, shape: Sequence[int] = ()) -> str:
    if dtype in ir.FLOATS:
        if dtype == "float32":
            value = (
                torch.tensor(value, dtype=torch.float64, device="cpu").float().item() if abs(value) > 3e38 else value
            )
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


def cast(value: str, source: str, goal: str) -> str:
    """For all but float8."""
    if goal == "bool":
        return f"{value} != 0"
    if source in ir.FLOATS and goal in ir.INTEGERS and ir.ITEM_SIZES[goal] < 4:  # PyTorch wraps; the GPU would clamp.
        value += ".to(tl.int64)" if goal == "uint8" else ".to(tl.int32)"
    return f"{value}.to({type_text(goal)})"


def hardware_encoding(value: str, dtype: str) -> str:
    """One instruction, which saturates."""
    return bitcast(f"{value}.to({FLOAT8[dtype].hardware})", "uint8")


def encoder(dtype: str) -> list[str]:
    """The body of a function from float32 `x` to the byte that `Tensor.to` gives."""
    mantissa, bias, largest_code, _ = FLOAT8[dtype]
    dropped = 23 - mantissa
    # Adding this puts a subnormal's last bit in the last place of a float32, so the addition does the rounding.
    anchor = 127 + 24 - bias - mantissa
    lines = [
        "bits = x.to(tl.int32, bitcast=True)",
        "sign = (bits >> 24) & 0x80",
        "size = tl.minimum(bits & 0x7FFFFFFF, 0x7F000000)",
        f"normal = (size + {2 ** (dropped - 1) - 1 - ((127 - bias) << 23)} + ((size >> {dropped}) & 1)) >> {dropped}",
        f"small = (tl.abs(x) + {2.0 ** (anchor - 127)}).to(tl.int32, bitcast=True) - {anchor << 23}",
        f"code = tl.where(size < {(128 - bias) << 23}, small, normal)",
    ]
    if dtype.endswith("uz"):
        return [
            *lines,
            f"return tl.where(code > {largest_code}, 0x80, tl.where(code == 0, 0, code | sign)).to(tl.uint8)",
        ]
    overflow = torch.tensor(1e9, dtype=torch.float32, device="cpu").to(getattr(torch, dtype)).view(torch.uint8).item()
    return [*lines, f"return (tl.where(x != x, 0x7F, tl.minimum(code, {overflow})) | sign).to(tl.uint8)"]


def decoder(dtype: str) -> list[str]:
    """The body of a function from the byte `x` to its float32 value."""
    if dtype == "float8_e5m2":
        return ["return (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)"]
    mantissa, bias, _, _ = FLOAT8[dtype]
    is_nan = "code == 0x80" if dtype.endswith("uz") else "(code & 0x7F) == 0x7F"
    return [
        "code = x.to(tl.int32)",
        f"bits = ((code & 0x7F) << {23 - mantissa}) | ((code & 0x80) << 24)",
        f"return tl.where({is_nan}, 0x7FC00000, bits).to(tl.float32, bitcast=True) * {2.0 ** (127 - bias)}",
    ]
