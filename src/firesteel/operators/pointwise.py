"""Elementwise operators, with eager's promotion, rounding and special cases."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from firesteel.core.ir import ITEM_SIZES, MATH, NARROW_FLOATS, ZERO_DIVISION, constant
from firesteel.core.loop_body.program import CannotLower, Number, Runtime, Value, arithmetic_type, is_float
from firesteel.core.loop_body.tensors import Body, View, dtype_name
from firesteel.core.registry import define, lowering
from firesteel.operators.site import Position, Site

define("div floor_divide remainder fmod", fails_on="zero_divisor")
define("where floor_divide", inference="miniature")
define("frac deg2rad rad2deg logaddexp logaddexp2 logit logit_backward xlogy sinc", from_table=True, dtypes="float")
define("nan_to_num isneginf isposinf", from_table=True, dtypes="exact")


def _category(dtype: str) -> int:
    return 2 if is_float(dtype) else int(dtype != "bool")


def promote(*operands: Any) -> str:
    """`torch.result_type`: a 0-d tensor counts only if it is of a higher category, and then a number likewise."""
    ranks: list[list[str]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, View):
            ranks[0 if operand.sizes else 1].append(operand.dtype)
        elif isinstance(operand, float) or (isinstance(operand, Runtime) and operand.dtype == "float64"):
            ranks[2].append(dtype_name(torch.get_default_dtype()))
        else:
            ranks[2].append("bool" if isinstance(operand, bool | Runtime) else "int64")
    if any(dtype.startswith("float8") for rank in ranks for dtype in rank) and len({*ranks[0], *ranks[1]}) > 1:
        raise CannotLower
    joined = [
        dtype_name(functools.reduce(torch.promote_types, [getattr(torch, dtype) for dtype in rank]))
        for rank in ranks
        if rank
    ]
    return max(joined, key=_category)


def fetch(body: Body, at: Position, operand: Any, dtype: str) -> Value:
    """An element of a tensor, or a number, as a `dtype`."""
    return body.read(operand, at).to(dtype) if isinstance(operand, View) else body.scalar(operand, dtype)


def elementwise(
    site: Site, function: Callable[..., Value], *operands: Any, dtype: str | None = None, unrounded: int = 1 << 30
) -> View:
    """Converts operands to `dtype`, by default the result's, and applies `function` in float32 if that is narrow.

    From position `unrounded` on, numbers and 0-d tensors keep float32 precision instead.
    """
    common = dtype or site.dtype
    wide = arithmetic_type(common)

    def element(body: Body, at: Position) -> Value:
        values = []
        for place, operand in enumerate(operands):
            precise = place >= unrounded and not (isinstance(operand, View) and operand.sizes)
            values.append(fetch(body, at, operand, wide if precise else common).to(wide))
        return function(*values)

    return site.compute(element)


def known(value: Value) -> Number | None:
    instruction = value.program.instructions[value.number]
    return constant(instruction) if instruction.op == "const" else None


def _sign_bit(x: Value) -> Value:
    if is_float(x.dtype):
        return x.bits(f"int{8 * ITEM_SIZES[x.dtype]}") < 0
    return x < 0


def _copysign(magnitude: Value, sign: Value) -> Value:
    size = magnitude.apply("abs")
    return _sign_bit(sign).where(-size, size)


def _sign(x: Value) -> Value:
    return x if x.dtype == "bool" else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op) if is_float(x.dtype) else x


def _shift(op: str) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        top = 8 * ITEM_SIZES[x.dtype] - 1
        fits = (count >= 0) & (count <= top)
        shifted = x.apply(op, fits.where(count, top))
        return shifted if op == "shr" and not x.dtype.startswith("u") else fits.where(shifted, 0)

    return shift


def _integer_division(a: Value, b: Value) -> tuple[Value, Value]:
    """The truncated quotient and its remainder."""
    if known(b) not in (None, 0, -1):
        return a / b, a.apply("rem", b)
    nonzero = b.compare("ne", 0)
    a.program.check(nonzero, ZERO_DIVISION)
    if a.dtype.startswith("u"):
        safe = nonzero.where(b, 1)
        return a / safe, a.apply("rem", safe)
    negates = b.compare("eq", -1)  # The least integer by -1 overflows.
    safe = (nonzero & ~negates).where(b, 1)
    return negates.where(-a, a / safe), a.apply("rem", safe)


def _fmod(a: Value, b: Value) -> Value:
    return a.apply("fmod", b) if is_float(a.dtype) else _integer_division(a, b)[1]


def _overshoots(rest: Value, b: Value) -> Value:
    return rest.compare("ne", 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    return _overshoots(rest, b).where(rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    if not is_float(a.dtype):
        return _integer_division(a, b)[0] - _overshoots(rest, b).to(a.dtype)
    quotient = (a - rest) / b
    quotient = _overshoots(rest, b).where(quotient - 1, quotient)
    floor = quotient.apply("floor")
    nearest = (quotient - floor > 0.5).where(floor + 1, floor)
    return b.compare("eq", 0).where(a / b, quotient.compare("eq", 0).where(_copysign(a.like(0), a / b), nearest))


def _truncating_divide(a: Value, b: Value) -> Value:
    return (a / b).apply("trunc") if is_float(a.dtype) else _integer_division(a, b)[0]


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    near_start = weight.apply("abs") < 0.5
    return near_start.where(weight, weight - 1).apply("fma", end - start, near_start.where(start, end))


def _calling(op: str) -> Callable[..., Value]:
    return lambda first, *rest: first.apply(op, *rest)


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: _calling(name) for name in (*sorted(MATH - {"pow", "fmod"}), "sqrt", "neg")},
    **{f"{name}.default": _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    **{f"bitwise_{name}": _calling(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift("shl")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift("shr")),
    **dict.fromkeys(("sign", "sgn"), _sign),
    "abs": lambda x: x if x.dtype.startswith("u") else x.apply("abs"),
    "maximum": _calling("max"),
    "minimum": _calling("min"),
    "copysign": _copysign,
    "fmod": _fmod,
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
}
_TESTS: dict[str, Callable[..., Value]] = {
    "eq": lambda a, b: a.compare("eq", b),
    "ne": lambda a, b: a.compare("ne", b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": Value.is_nan,
    "isinf": lambda x: x.apply("abs").compare("eq", math.inf) if is_float(x.dtype) else x.is_nan(),
    "signbit": _sign_bit,
}


def define_pointwise(names: str, function: Callable[..., Value], **facts: object) -> None:
    """Lowers operators to a function of one element of each operand, all in the result's dtype."""
    define(names, lowering=lambda site, *operands: elementwise(site, function, *operands), **facts)


def _test(function: Callable[..., Value], site: Site, *operands: Any) -> View:
    return elementwise(site, function, *operands, dtype=promote(*operands))


def _logical(op: str, site: Site, *operands: Any) -> View:
    return elementwise(site, _calling(op), *operands, dtype="bool")


for _name, _function in _ARITHMETIC.items():
    define_pointwise(_name, _function)
define_pointwise("heaviside", lambda x, at_zero: x.compare("eq", 0).where(at_zero, (x > 0).to(x.dtype)), pointwise=True)
for _name, _function in _TESTS.items():
    lowering(_name)(functools.partial(_test, _function))
for _name in ("and", "or", "xor", "not"):
    lowering(f"logical_{_name}")(functools.partial(_logical, _name))


def _add_scaled(a: Value, b: Value, factor: Value) -> Value:
    return b.apply("fma", factor, a) if is_float(a.dtype) else a + b * factor


@lowering("add.Tensor add.Scalar")
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> View:
    if alpha == 1:
        return elementwise(site, Value.__add__, a, b)
    return elementwise(site, _add_scaled, a, b, alpha)


@lowering("sub.Tensor sub.Scalar")
def _sub(site: Site, a: Any, b: Any, alpha: Any = 1) -> View:
    if alpha == 1:
        return elementwise(site, Value.__sub__, a, b)
    return elementwise(site, lambda a, b, factor: _add_scaled(a, b, -factor), a, b, alpha)


@lowering("rsub")
def _rsub(site: Site, a: Any, b: Any, alpha: Any = 1) -> View:
    return _sub(site, b, a, alpha)


@lowering("mul.Tensor mul.Scalar")
def _mul(site: Site, a: Any, b: Any) -> View:
    return elementwise(site, Value.__mul__, a, b, unrounded=1)


@lowering("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> View:
    if rounding_mode is None:
        return elementwise(site, Value.__truediv__, a, b, unrounded=1)
    if site.dtype in NARROW_FLOATS:
        raise CannotLower  # Eager rounds between the steps, differently for each kind of operand.
    return elementwise(site, _floor_divide if rounding_mode == "floor" else _truncating_divide, a, b)


lowering("floor_divide")(functools.partial(_div, rounding_mode="floor"))

_POWERS: dict[float, Callable[[Value], Value]] = {
    0.5: _calling("sqrt"),
    -0.5: _ARITHMETIC["rsqrt"],
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _whole_power(base: Value, exponent: int) -> Value:
    if exponent <= 1:
        return base if exponent else base.like(1)
    half = _whole_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _power_in_halves(base: Value, halves: int) -> Value:
    """A float32 power by multiplying in float64, which is as accurate as `pow` and several times faster."""
    wide = base.to("float64")
    if halves % 2:
        size = wide.apply("abs")
        power = _whole_power(size, abs(halves) // 2) * size.apply("sqrt")
        power = ((wide < 0) & (wide > -math.inf)).where(math.nan, power)
    else:
        power = _whole_power(wide, abs(halves) // 2)
    return (power if halves > 0 else 1 / power).to(base.dtype)


@lowering("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(site: Site, base: Any, exponent: Any) -> View:
    floats = is_float(site.dtype)
    if isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3) or (not floats and exponent > 0):
            return elementwise(site, lambda x: _whole_power(x, int(exponent)), base)
        if floats and exponent in _POWERS:
            return elementwise(site, _POWERS[exponent], base)
        if floats and site.dtype != "float64" and abs(exponent) <= 16 and exponent % 0.5 == 0:
            return elementwise(site, lambda x: _power_in_halves(x, int(2 * exponent)), base)
    if not floats:
        raise CannotLower
    return elementwise(site, _calling("pow"), base, exponent)


@lowering("clamp clamp_min")
def _clamp(site: Site, x: View, low: Any = None, high: Any = None) -> View:
    limits = [(op, limit) for op, limit in (("max", low), ("min", high)) if limit is not None]

    def clamp(value: Value, *bounds: Value) -> Value:
        for (op, limit), bound in zip(limits, bounds):
            if isinstance(limit, int | float) and not math.isnan(limit):
                value = (value < bound if op == "max" else value > bound).where(bound, value)
            else:
                value = value.apply(op, bound)
        return value

    return elementwise(site, clamp, x, *[limit for _, limit in limits])


@lowering("clamp_max")
def _clamp_max(site: Site, x: View, high: Any) -> View:
    return _clamp(site, x, None, high)


@lowering("lerp")
def _interpolate(site: Site, start: View, end: View, weight: Any) -> View:
    return elementwise(site, _lerp, start, end, weight, unrounded=2)


@lowering("addcmul")
def _addcmul(site: Site, x: View, a: View, b: View, value: Any = 1) -> View:
    return elementwise(site, lambda x, a, b, factor: x + factor * a * b, x, a, b, value, unrounded=3)


@lowering("addcdiv")
def _addcdiv(site: Site, x: View, a: View, b: View, value: Any = 1) -> View:
    return elementwise(site, lambda x, a, b, factor: x + factor * a / b, x, a, b, value, unrounded=3)


@lowering("where.self")
def _where(site: Site, condition: View, a: Any, b: Any) -> View:
    def element(body: Body, at: Position) -> Value:
        return fetch(body, at, condition, "bool").where(fetch(body, at, a, site.dtype), fetch(body, at, b, site.dtype))

    return site.compute(element)


@lowering("masked_fill", pointwise=True, inference="miniature")
def _masked_fill(site: Site, x: View, mask: View, value: Any) -> View:
    return _where(site, mask, value, x)
