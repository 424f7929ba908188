import pytest
import torch
from devices.cpu.cpu_support import RUNNABLE, elementwise

from firesteel.devices.cpu import formats, maths
from firesteel.devices.cpu.values import F32

DTYPES = sorted(formats.NARROW, key=str)
each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def near_every_tie():
    """Each float32 whose low 12 bits are zero, which includes every tie of every format, and both its neighbours."""
    upper = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    return torch.cat([upper, upper + 1, upper - 1]).view(torch.float32)


def assert_same_bits(actual, expected):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[actual.element_size()]
    same = actual.view(integer) == expected.view(integer)
    if actual.element_size() > 1:
        same |= actual.isnan() & expected.isnan()
    assert same.all()


@each_target
@each_dtype
def test_every_code_widens_as_in_pytorch(dtype, target):
    codes = torch.arange(2**16).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    assert_same_bits(elementwise(lambda x: formats.widen(x, dtype), [codes], torch.float32, target), codes.float())


@each_target
@each_dtype
def test_narrowing_rounds_as_in_pytorch(dtype, target):
    values = near_every_tie()
    assert_same_bits(elementwise(lambda x: formats.narrow(x, dtype), [values], dtype, target), values.to(dtype))


@each_target
@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_float64_reaches_float16_by_two_roundings_as_in_pytorch(target, lanes):
    def twice(x):
        rounded = formats.rounded(x.to(F32), torch.float16)
        return formats.narrow(rounded + formats.rounded(maths.call("tanh", rounded), torch.float16), torch.float16)

    values = torch.tensor([16 + 2**-7 + 2**-30, -3.0, 0.0], dtype=torch.float64)
    expected = values.float().half() + values.float().half().tanh()
    assert_same_bits(elementwise(twice, [values], torch.float16, target, lanes), expected)


@each_dtype
def test_scalars_round_as_vectors_do(dtype):
    values = near_every_tie()[::7].contiguous()
    actual = elementwise(lambda x: formats.rounded(x, dtype), [values], torch.float32, lanes=1)
    assert_same_bits(actual, values.to(dtype).float())
