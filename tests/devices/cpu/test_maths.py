import math

import mpmath
import numpy
import pytest
import torch
from devices.cpu.cpu_support import HOST, RUNNABLE, elementwise

from firesteel.core import ir
from firesteel.devices.cpu import maths

BINARY = {"pow", "atan2", "hypot", "fmod"}
INLINE_ULPS = {"exp": 1.1, "expm1": 1.6, "log": 1.0, "log1p": 1.0, "tanh": 2.6, "erf": 1.5, "sin": 0.6, "cos": 0.6}
LIBM_ULPS = {"sinh": 2, "cosh": 2, "asinh": 2, "acosh": 2, "erfc": 5, "lgamma": 7, "fmod": 0}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, math.inf, -math.inf, math.nan]
EXACT = {"lgamma": lambda x: mpmath.loggamma(x).real, "log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}
EXACT |= {"exp2": lambda x: mpmath.power(2, x), "fmod": math.fmod}


def generated(name, inputs, **options):
    return elementwise(lambda *values: maths.call(name, *values), inputs, inputs[0].dtype, **options)


def float32_ulps(name, inputs, **options):
    """The largest error against float64. Where the result is NaN, infinite or an exact zero it must be just that."""
    actual = generated(name, inputs, **options)
    wide = [each.double() for each in inputs]
    exact = (
        torch.from_numpy(numpy.fmod(*map(torch.Tensor.numpy, wide))) if name == "fmod" else getattr(torch, name)(*wide)
    )
    special = ~exact.float().isfinite() | (exact == 0)
    torch.testing.assert_close(actual[special], exact.float()[special], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[exact == 0], exact.signbit()[exact == 0])
    unit = torch.exp2(torch.frexp(exact).exponent.double() - 24).clamp(min=2.0**-149)
    return ((actual.double() - exact).abs() / unit).masked_fill(special, 0).max().item()


def float32_samples(name):
    generator = torch.Generator().manual_seed(0)
    anywhere = torch.randint(-(2**31), 2**31, (40_000,), generator=generator).int().view(torch.float32)
    usual = [torch.randn(20_000, generator=generator) * scale for scale in (1, 40)]
    values, special = torch.cat([anywhere, *usual]), torch.tensor(SPECIAL)
    if name not in BINARY:
        return [torch.cat([values, special])]
    return [torch.cat(pair) for pair in zip((values, values.roll(1)), torch.cartesian_prod(special, special).t())]


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
@pytest.mark.parametrize("name", sorted(INLINE_ULPS))
def test_inline_functions_keep_their_stated_error(name, target):
    assert float32_ulps(name, float32_samples(name), target=target) <= INLINE_ULPS[name]


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
def test_the_cheaper_forms_keep_their_stated_error(target):
    (x,) = float32_samples("erf")
    erf = elementwise(maths.absolute_erf, [x], x.dtype, target=target)
    torch.testing.assert_close(erf.double(), x.double().erf(), rtol=0, atol=3e-7, equal_nan=True)
    assert torch.equal(erf[x.abs() > 4.1], x[x.abs() > 4.1].sign())
    grown = elementwise(maths.absolute_exp, [x], x.dtype, target=target)
    torch.testing.assert_close(grown, x.double().exp().float(), rtol=1.5e-7, atol=3e-9, equal_nan=True)
    x = -x.abs()
    exp = elementwise(maths.flushed_exp, [x], x.dtype, target=target)
    exact = x.double().exp().masked_fill(x < -80, 0)
    torch.testing.assert_close(exp.double(), exact, rtol=5e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(exp.double(), exact, rtol=0, atol=1.2e-7, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", sorted(ir.MATH - INLINE_ULPS.keys()))
def test_library_functions_keep_their_stated_error_in_float32(name):
    assert float32_ulps(name, float32_samples(name)) <= LIBM_ULPS.get(name, 1.1)


@pytest.mark.parametrize("name", sorted(ir.MATH))
def test_functions_keep_their_stated_error_in_float64(name):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(300, dtype=torch.float64, generator=generator) * torch.logspace(-3, 2, 300)
    inputs = [values, values.roll(7)][: 1 + (name in BINARY)]
    actual, eager = generated(name, inputs), getattr(torch, name)(*inputs)
    finite = eager.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], equal_nan=True)
    with mpmath.workdps(40):
        for result, *arguments in zip(*(each[finite].tolist() for each in (actual, *inputs))):
            exact = (EXACT.get(name) or getattr(mpmath, name))(*arguments)
            assert abs(result - exact) <= LIBM_ULPS.get(name, 1.1) * math.ulp(float(exact))


@pytest.mark.parametrize("name", ["exp", "tanh", "sin", "pow", "cosh"])
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_the_result_does_not_depend_on_the_width(name, lanes):
    inputs = float32_samples(name)
    expected = generated(name, inputs, target=HOST)
    torch.testing.assert_close(generated(name, inputs, lanes=lanes), expected, rtol=0, atol=0, equal_nan=True)
