"""Triton for casts. On an H100 the plain ones would cost a float8 kernel more time than its memory traffic does."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.core import ir
from firesteel.devices.cuda.operations import bitcast, type_text

# The conversion of pairs runs at four times the rate of the single one. With a zero beside it, it leaves a float32.
ROUND_TO_BFLOAT16 = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
# If it saw this cast, Triton would transpose the narrow input and repeat all the arithmetic for the second layout.
WIDEN_BFLOAT16 = "mov.b32 $0, {0, $1};"
# Triton's own cast converts pairs, and the ptxas 12.8 that it ships miscompiles code that takes such a pair apart.
SATURATE_TO_FLOAT8 = "cvt.rn.satfinite.{}x2.f32 $0, 0f00000000, $1;"
_DIRECT_FLOAT8 = 89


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
    "float8_e4m3fn": Float8(3, 7, 0x7E, "e4m3"),
    "float8_e5m2": Float8(2, 15, 0x7B, "e5m2"),
    "float8_e4m3fnuz": Float8(3, 8, 0x7F, None),
    "float8_e5m2fnuz": Float8(2, 16, 0x7F, None),
}


class Casts:
    """`text_of(number)` gives the text of a value; `helper(name, parameters, body)` defines and names a function."""

    def __init__(
        self,
        steps: Sequence[ir.Instruction],
        capability: int,
        text_of: Callable[[int], str],
        helper: Callable[[str, Sequence[str], Sequence[str]], str],
    ) -> None:
        self._steps, self._capability, self._text_of, self._helper = steps, capability, text_of, helper

    def text(self, number: int, goal: str) -> str:
        """The value `number` as a `goal`."""
        step, value = self._steps[number], self._text_of(number)
        if step.dtype in FLOAT8:
            return f"{self._helper(f'from_{step.dtype}', 'x', _decoder(step.dtype))}({value})"
        if goal in FLOAT8:
            return self._to_float8(number, goal)
        if step.dtype == "bfloat16":
            return self._widened(number)
        if goal == "bool":
            return f"{value} != 0"
        if step.dtype in ir.FLOATS and goal in ir.INTEGERS and ir.ITEM_SIZES[goal] < 4:  # PyTorch wraps; PTX clamps.
            value += ".to(tl.int64)" if goal == "uint8" else ".to(tl.int32)"
        return f"{value}.to({type_text(goal)})"

    def _widened(self, number: int) -> str:
        step = self._steps[number]
        if step.op != "cast":
            return self._assembly("widen", WIDEN_BFLOAT16, "=r,h", bitcast(self._text_of(number), "int16"))
        (source,) = step.args
        if self._fits_bfloat16(source):
            return self._text_of(source)
        return self._assembly("round_to_bfloat16", ROUND_TO_BFLOAT16, "=r,r", self._text_of(source))

    def _assembly(self, name: str, code: str, constraints: str, value: str, dtype: str = "float32") -> str:
        body = [f"return tl.inline_asm_elementwise({code!r}, {constraints!r}, [x], tl.{dtype}, True, 1)"]
        return f"{self._helper(name, 'x', body)}({value})"

    def _fits_bfloat16(self, number: int) -> bool:
        step = self._steps[number]
        if step.op in ("abs", "neg"):
            return self._fits_bfloat16(step.args[0])
        return step.op == "cast" and self._steps[step.args[0]].dtype in ("bfloat16", *FLOAT8)

    def _to_float8(self, number: int, goal: str) -> str:
        """The hardware's cast saturates, so it stands for a clamp to the format's range and the cast after it."""
        format = FLOAT8[goal]
        if format.hardware and self._capability >= _DIRECT_FLOAT8:
            above = self._unclamped(number, format.largest)
            unclamped = None if above is None else self._unclamped(above, -format.largest)
            if unclamped is not None:
                code = SATURATE_TO_FLOAT8.format(format.hardware)
                return (
                    self._assembly(f"saturate_to_{goal}", code, "=h,r", self._text_of(unclamped), "int16")
                    + ".to(tl.uint8)"
                )
        return f"{self._helper(f'to_{goal}', 'x', _encoder(goal))}({self._text_of(number)})"

    def _unclamped(self, number: int, limit: float) -> int | None:
        """If the value is another one, kept from passing `limit` as seen from zero, that other one."""
        step = self._steps[number]
        if step.op == ("min" if limit > 0 else "max"):
            value, bound = step.args
        elif step.op == "where":
            test, bound, value = step.args
            if self._steps[test][:3] != ("lt", "bool", (bound, value) if limit > 0 else (value, bound)):
                return None
        else:
            return None
        return value if self._steps[bound].op == "const" and ir.constant(self._steps[bound]) == limit else None


def _encoder(dtype: str) -> list[str]:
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


def _decoder(dtype: str) -> list[str]:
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
