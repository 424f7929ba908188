"""Transcendental functions of scalars and vectors.

The float32 functions that models spend their time in are written out inline. The others call the SLEEF vector
library that PyTorch carries, or else libm, lane by lane. A scalar takes the same path as a vector, so that kernels
agree on a value that both compute. The errors are listed in docs/numerics.md.

Polynomials list the lowest power first. Unless it says otherwise, each is a minimax fit rounded to float32.
"""

import functools
import math
from collections.abc import Callable, Sequence

from firesteel.core import c_symbols
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.values import F32, F64, IRValue

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375  # Nine bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, for the relative error of exp and of expm1.
_EXP = (0.49999994, 0.16666521, 0.041668262, 0.008368672, 0.0013820967)
_EXPM1 = (0.5, 0.16666666, 0.041666493, 0.008333545, 0.0013932327, 0.00019762487)
# (log(1 + f) - f) / f^2 for 1 + f between sqrt(1/2) and sqrt(2).
_LOG = (-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317)
# erf(x) / x - 1 in x^2 for x up to the seam, and log2(erfc(x)) in x - seam from there to 4.
_ERF_SEAM = 0.875
_ERF_NEAR = (0.12837915, -0.37612504, 0.112819076, -0.02676947, 0.0049967575, -0.00060061767)
_ERF_FAR = (-2.2113984, -3.506054, -1.1925884, -0.06710671, 0.0154419495, -0.0024813933, 0.00019099221)
# log2(erfc(x)) / x up to 4, for the absolute error of erfc; and 2^r for |r| <= 1/2.
_LOG2_ERFC = (-1.6279197, -0.91825616, -0.14924969, 0.02995364, -0.002730573, -0.0002876594, 7.352772e-05)
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671518, 0.0013264742)
# The Taylor series of sin(r) / r in r^2, in float64. The high part of pi has 28 bits.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
_PI_HIGH = round(math.pi * 2**26) / 2**26
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)

# SLEEF's forms of these are undefined or inexact for some large arguments.
_LIBM_ONLY = frozenset({"sinh", "cosh", "asinh", "acosh", "fmod", "erfc", "lgamma"})
_SLEEF_ACCURACY = {"hypot": "u05"}


def call(name: str, *operands: IRValue) -> IRValue:
    """The function that libm calls `name`, on float32 or float64 operands of one type."""
    if operands[0].type.element is F32 and name in _INLINE:
        return _INLINE[name](*operands)
    return _sleef(name, operands) if _sleef_symbol(name, operands[0]) else _libm(name, operands)


def _polynomial(x: IRValue, coefficients: Sequence[float]) -> IRValue:
    result = x.builder.const(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = x.builder.muladd(result, x, coefficient)
    return result


def _clamp(x: IRValue, low: float, high: float) -> IRValue:
    """Keeps NaN."""
    return x.builder.min(high, x.builder.max(low, x))


def _reduce(x: IRValue, coefficients: Sequence[float]) -> tuple[IRValue, IRValue]:
    """`(k, e)` with `exp(x) = 2^k (1 + e)`. The integer k is in the low 22 bits of its lane."""
    builder = x.builder
    shifted = builder.muladd(x, _LOG2_E, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = builder.muladd(whole, -_LN2_LOW, builder.muladd(whole, -_LN2_HIGH, x))
    return shifted.bits, builder.muladd(rest * rest, _polynomial(rest, coefficients), rest)


def _power_of_two(exponent: IRValue, offset: int = 0) -> IRValue:
    """Only the low nine bits of `exponent` count, and 2^-127 comes out as zero."""
    return ((exponent + (127 + offset)) << 23).view(F32)


def exp(x: IRValue) -> IRValue:
    """Float32 only."""
    # Two factors reach subnormal and infinite results. Far below, as under a mask of -inf, one factor is exactly zero,
    # which avoids the slow path that some processors take on underflow.
    exponent, fraction = _reduce(_clamp(x, -176.0, 89.0), _EXP)
    half = exponent >> 1
    first = _power_of_two(half)
    return x.builder.muladd(fraction, first, first) * _power_of_two(exponent - half)


def absolute_exp(x: IRValue) -> IRValue:
    """A cheaper float32 `exp` that stops falling at -20, where it no longer shows beside 1."""
    builder, x, rounder = x.builder, _clamp(x, -20.0, 89.0), _ROUNDER + 126
    shifted = builder.muladd(x, _LOG2_E, rounder)
    whole = shifted - rounder
    rest = builder.muladd(whole, -_LN2_LOW, builder.muladd(whole, -_LN2_HIGH, x))
    # Half the power of two, and twice the rest, so that the largest results overflow as they should.
    return _polynomial(rest, [2 * term for term in (1.0, 1.0, *_EXP)]) * (shifted.bits << 23).view(F32)


def flushed_exp(x: IRValue) -> IRValue:
    """A cheaper `exp` for a softmax's float32 `x`, which is below 88. It gives zero below -80, so never a subnormal."""
    builder, rounder = x.builder, _ROUNDER + 127
    shifted = builder.muladd(x, _LOG2_E, rounder)
    rest = builder.muladd(shifted - rounder, -math.log(2), x)
    return builder.select(x < -80.0, 0.0, _polynomial(rest, (1.0, 1.0, *_EXP)) * (shifted.bits << 23).view(F32))


def _expm1(x: IRValue) -> IRValue:
    exponent, fraction = _reduce(_clamp(x, -20.0, 89.0), _EXPM1)
    half = _power_of_two(exponent, -1)
    return x.builder.select(abs(x) < 2.0**-25, x, x.builder.muladd(half, fraction, half - 0.5) * 2.0)


def _tanh(x: IRValue) -> IRValue:
    builder = x.builder
    exponent, fraction = _reduce(builder.min(10.0, abs(x)) * 2.0, _EXPM1)
    scale = _power_of_two(exponent)
    grown = builder.muladd(scale, fraction, scale - 1.0)
    return builder.intrinsic("copysign", grown / (grown + 2.0), x)


def _erf(x: IRValue) -> IRValue:
    builder, size = x.builder, abs(x)
    near = builder.muladd(size, _polynomial(size * size, _ERF_NEAR), size)
    power = _polynomial(builder.min(4.0, size) - _ERF_SEAM, _ERF_FAR)
    shifted = power + _ROUNDER
    rest = (power - (shifted - _ROUNDER)) * math.log(2)
    growth = _polynomial(rest, (1.0, 1.0, *_EXP))
    far = builder.muladd(growth, -_power_of_two(shifted.bits), 1.0)
    return builder.intrinsic("copysign", builder.select(size >= _ERF_SEAM, far, near), x)


def absolute_erf(x: IRValue) -> IRValue:
    """A float32 `erf` at half the cost, whose error is small beside 1 and not beside its own value."""
    builder, rounder = x.builder, _ROUNDER + 127
    size = builder.min(4.03, abs(x))
    slope = _polynomial(size, _LOG2_ERFC)
    shifted = builder.muladd(slope, size, rounder)
    growth = _polynomial(builder.muladd(slope, size, rounder - shifted), _EXP2)
    return builder.intrinsic("copysign", builder.muladd(growth, -(shifted.bits << 23).view(F32), 1.0), x)


def _log(x: IRValue, correction: IRValue | None = None) -> IRValue:
    """`correction`, a small term, is added before the last roundings."""
    builder = x.builder
    subnormal = x < 2.0**-126
    bits = builder.select(subnormal, x * 2.0**24, x).bits
    exponent = builder.binary("ashr", bits - 0x3F35_04F3, 23)
    fraction = (bits - (exponent << 23)).view(F32) - 1.0
    whole = builder.select(subnormal, exponent - 24, exponent).to(F32)
    small = whole * _LN2_LOW if correction is None else builder.muladd(whole, _LN2_LOW, correction)
    small = builder.muladd(fraction * fraction, _polynomial(fraction, _LOG), small)
    result = builder.muladd(whole, _LN2_HIGH, fraction + small)
    special = builder.select(x.eq(0), -math.inf, builder.select(x < 0, math.nan, x))
    return builder.select((x > 0) & (x < math.inf), result, special)


def _log1p(x: IRValue) -> IRValue:
    total = x + 1.0
    return x.builder.select(abs(x) < 2.0**-25, x, _log(total, (x - (total - 1.0)) / total))


def _sine(name: str, phase: float, x: IRValue) -> IRValue:
    """`sin(x + phase * pi)`, in float64. Huge arguments need an exact reduction, which libm has."""
    builder, wide = x.builder, x.to(F64)
    shifted = builder.muladd(wide, 1 / math.pi, phase) + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52 - phase
    rest = builder.muladd(turns, -_PI_LOW, builder.muladd(turns, -_PI_HIGH, wide))
    signed = ((rest * _polynomial(rest * rest, _SINE)).bits ^ shifted.bits << 63).view(F64)
    result, huge = builder.variable(signed.to(F32)), abs(x) > 2.0**22
    with builder.when(vectors.any_lane(huge)):
        result.set(builder.select(huge, _libm(name, [x]), result.get()))
    return result.get()


_INLINE: dict[str, Callable[[IRValue], IRValue]] = {
    "exp": exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "erf": _erf,
    "log": _log,
    "log1p": _log1p,
    "sin": functools.partial(_sine, "sin", 0.0),
    "cos": functools.partial(_sine, "cos", 0.5),
}


def _register_lanes(x: IRValue) -> int:
    features = x.builder.target.features
    return (512 if "avx512dq" in features else 256 if "avx2" in features else 128) // x.type.bits


def _sleef_symbol(name: str, x: IRValue) -> str | None:
    if name in _LIBM_ONLY:
        return None
    symbol = (
        f"Sleef_{name}{'d' if x.type.element is F64 else 'f'}{_register_lanes(x)}_{_SLEEF_ACCURACY.get(name, 'u10')}"
    )
    try:
        c_symbols.address_of(symbol)
    except LookupError:
        return None
    return symbol


def _sleef(name: str, operands: Sequence[IRValue]) -> IRValue:
    first = operands[0]
    symbol, lanes, width = str(_sleef_symbol(name, first)), first.type.lanes, _register_lanes(first)
    parts = []
    for start in range(0, lanes, width):
        picks = [(start + lane) % lanes for lane in range(width)]
        pieces = [each.splat(width) if lanes == 1 else each.shuffle(picks) for each in operands]
        parts.append(first.builder.call(symbol, first.type[width], *pieces, pure=True))
    return vectors.concatenate(parts).shuffle(range(lanes))


def _libm(name: str, operands: Sequence[IRValue]) -> IRValue:
    builder, type = operands[0].builder, operands[0].type
    symbol = name + ("f" if type.element is F32 else "")
    if type.lanes == 1:
        return builder.call(symbol, type, *operands, pure=True)
    spilled = [builder.allocate(type) for _ in operands]
    for operand, memory in zip(operands, spilled):
        builder.store(operand, memory)
    with builder.loop(0, type.lanes) as lane:
        result = builder.call(symbol, type.element, *(builder.load(type.element, each, lane) for each in spilled))
        builder.store(result, spilled[0], lane)
    return builder.load(type, spilled[0])
