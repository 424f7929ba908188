"""Code for processors that this machine may not have is built, and must use their vector registers."""

import re

import pytest
import torch
from devices.cpu.cpu_support import elementwise_module
from devices.cpu.kernel_support import CASES

from firesteel.devices.cpu import formats, jit, kernels, maths, targets

REGISTERS = {"avx512": r"%zmm", "neon": r"\bv\d+\.(4s|2d|16b)|\bq\d+\b"}
each_foreign = pytest.mark.parametrize("name", REGISTERS)


@each_foreign
@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("case", ["broadcast", "strided", "transposed", "softmax", "columns", "padded", "scattered"])
def test_kernels_build(case, symbolic, name):
    module = kernels.kernel_module(CASES[case](symbolic)[0].kernel(), targets.NAMED[name])
    assert re.search(REGISTERS[name], jit.assembly(module))


@each_foreign
def test_conversions_and_maths_build_without_calls_to_a_runtime_library(name):
    def everything(x):
        for dtype in sorted(formats.NARROW, key=str):
            x = formats.widen(formats.narrow(x, dtype), dtype)
        for function in ("exp", "expm1", "log", "log1p", "tanh", "erf"):
            x = maths.call(function, x)
        return x

    text = jit.assembly(elementwise_module(everything, [torch.float32], torch.float32, targets.NAMED[name]))
    assert re.search(REGISTERS[name], text)
    assert not re.search(r"\b(callq|bl|blr)\b", text)


def test_the_host_can_be_held_to_a_lesser_target(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert targets.host.__wrapped__().vector_bits == 128
