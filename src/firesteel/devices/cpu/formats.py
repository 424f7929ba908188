"""Conversions between float32 and the narrow floating-point formats, with PyTorch's results bit for bit.

Only the sign and payload of a float16 or bfloat16 NaN may differ, as they do between PyTorch's own code paths.
"""

import functools
import math
from dataclasses import dataclass

import torch

from firesteel.devices.cpu.values import F16, F32, F64, I8, I16, I32, I64, IRValue, Type

_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000


@dataclass(frozen=True)
class _Format:
    bits: int
    mantissa: int
    bias: int
    largest: int  # The code of the largest finite value.
    unsigned_zero: bool = False  # The code of -0 is the only NaN.


_FORMATS = {
    torch.float16: _Format(16, 10, 15, 0x7BFF),
    torch.float8_e4m3fn: _Format(8, 3, 7, 0x7E),
    torch.float8_e5m2: _Format(8, 2, 15, 0x7B),
    torch.float8_e4m3fnuz: _Format(8, 3, 8, 0x7F, unsigned_zero=True),
    torch.float8_e5m2fnuz: _Format(8, 2, 16, 0x7F, unsigned_zero=True),
}
NARROW = frozenset({*_FORMATS, torch.bfloat16, torch.float8_e8m0fnu})


def storage_type(dtype: torch.dtype) -> Type:
    """What one element is in memory. The narrow floats are held as integers."""
    return {torch.float32: F32, torch.float64: F64}.get(dtype) or {1: I8, 2: I16, 4: I32, 8: I64}[dtype.itemsize]


@functools.cache
def _e4m3fn_saturates() -> bool:
    """From PyTorch 2.12 an overflow gives the largest value; before, NaN."""
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    return (major, minor) >= (2, 12)


@functools.cache
def _e8m0_carry() -> int:
    """What to add to a subnormal's bits before cutting them. Versions of PyTorch round up from different points."""
    probe = torch.tensor(0x50_0000, dtype=torch.int32, device="cpu").view(torch.float32)
    return 0x3F_FFFF if probe.to(torch.float8_e8m0fnu).view(torch.uint8).item() else 0x20_0000


def widen(stored: IRValue, dtype: torch.dtype) -> IRValue:
    """The float32 value of each stored element. Float32 and float64 pass through."""
    builder = stored.builder
    if dtype not in NARROW:
        return stored
    if dtype == torch.bfloat16:
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype == torch.float8_e8m0fnu:
        code = stored.to(I32, signed=False)
        return builder.select(code.eq(0xFF), math.nan, builder.max(code << 23, 1 << 22).view(F32))
    if not builder.target.converts_float16 or _FORMATS[dtype].unsigned_zero:
        return _widen_with_integers(stored, dtype)
    if dtype == torch.float16:
        return stored.view(F16).to(F32)
    if dtype == torch.float8_e5m2:
        return (stored.to(I16) << 8).view(F16).to(F32)
    # An e4m3fn code, moved into float16's fields, is the value divided by 256. Adding one to the code of NaN carries
    # into the top bit of the exponent, which makes a NaN there too.
    shifted = stored.to(I16) << 7
    half = shifted ^ ((shifted ^ ((shifted & 0x3F80) + 0x80)) & 0x4000)
    return half.view(F16).to(F32) * 256.0


def _widen_with_integers(stored: IRValue, dtype: torch.dtype) -> IRValue:
    builder, form = stored.builder, _FORMATS[dtype]
    code = stored.to(I32, signed=False)
    sign_bit = 1 << form.bits - 1
    magnitude = code & sign_bit - 1
    normal = ((magnitude << 23 - form.mantissa) + (127 - form.bias << 23)).view(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (1 - form.bias - form.mantissa)
    value = builder.select(magnitude < 1 << form.mantissa, subnormal, normal)
    if form.unsigned_zero:
        value = builder.select(code.eq(sign_bit), math.nan, value)
    else:
        value = builder.select(magnitude > form.largest, math.nan, value)
        if dtype != torch.float8_e4m3fn:
            value = builder.select(magnitude.eq(form.largest + 1), math.inf, value)
    return (value.bits | (code & sign_bit) << 32 - form.bits).view(F32)


def narrow(value: IRValue, dtype: torch.dtype) -> IRValue:
    """The stored form of each float32, rounded to nearest and ties to even. Float32 and float64 pass through."""
    builder = value.builder
    if dtype not in NARROW:
        return value
    if dtype == torch.bfloat16:
        return (_round_to_bfloat16(value) >> 16).to(I16)
    if dtype == torch.float16 and builder.target.converts_float16:
        # Without the fence LLVM moves earlier operations into float16, and may then call helpers that no library has.
        return builder.intrinsic("arithmetic.fence", value).to(F16).view(I16)
    if dtype == torch.float8_e8m0fnu:
        magnitude = value.bits & ~_SIGN
        rounded = (magnitude + builder.select(magnitude < 1 << 23, builder.const(I32, _e8m0_carry()), 0x40_0000)) >> 23
        return builder.min(rounded, 0xFF).to(I8)
    return _narrow_with_integers(value, dtype)


def rounded(value: IRValue, dtype: torch.dtype) -> IRValue:
    """`widen(narrow(value))`: the nearest value that `dtype` holds, as float32."""
    if dtype == torch.bfloat16:
        return (_round_to_bfloat16(value) & 0xFFFF_0000).view(F32)
    return widen(narrow(value, dtype), dtype)


def _round_to_bfloat16(value: IRValue) -> IRValue:
    """The result is in the upper half of each lane."""
    bits = value.bits
    return value.builder.select(value.is_nan(), 0x7FC0_0000, bits + 0x7FFF + (bits >> 16 & 1))


def _narrow_with_integers(value: IRValue, dtype: torch.dtype) -> IRValue:
    """Lets the floating-point adder round: adding a large power of two leaves just the format's digits."""
    builder, form = value.builder, _FORMATS[dtype]
    dropped, sign_bit = 23 - form.mantissa, 1 << form.bits - 1
    saturates = dtype == torch.float8_e4m3fn and _e4m3fn_saturates()
    overflow = form.largest + (not saturates)
    magnitude = value.bits & ~_SIGN
    limited = builder.min(magnitude, (overflow << dropped) + (127 - form.bias << 23))
    least_normal = 128 - form.bias << 23
    exponent = builder.max(limited & _INFINITY, least_normal)
    # Adding counts units of the last place, the hidden one included, on top of the code's exponent in the low bits.
    rounder = exponent + (exponent >> dropped) + ((dropped << 23) - (least_normal >> dropped))
    code = (limited.view(F32) + rounder.view(F32)).bits
    if not form.unsigned_zero:
        is_nan = magnitude > _INFINITY
        code = code + is_nan.to(I32) if saturates else code | is_nan.to(I32) * (sign_bit - 1)
    code = code.to(storage_type(dtype))
    negative = (value.bits < 0) & code.ne(0) if form.unsigned_zero else value.bits < 0
    return code | builder.select(negative, builder.const(code.type, sign_bit), 0)
