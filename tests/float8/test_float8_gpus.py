"""Every recipe on every kind of GPU, with CPU tensors and a `_scaled_mm` that refuses what that GPU's would."""

import copy
import dataclasses
import functools
import warnings

import pytest
import torch
from devices.cuda import rules
from torch import nn
from torch._subclasses import FakeTensorMode

import firesteel
from firesteel import float8
from firesteel.float8 import gpu_products, hardware, products
from firesteel.float8.casts import WHOLE, ScaledMatrix
from firesteel.runtime import support
from firesteel.torch_private import float8 as private

WITHOUT_UNIT = [("sm_70", "12.6"), ("sm_75", "13.0"), ("sm_86", "13.0"), ("gfx90a", "7.0"), ("gfx950", "6.4")]
WITH_UNIT = [
    *(("sm_89", "13.0"), ("sm_90", "12.8"), ("sm_90", "13.0"), ("sm_100", "13.0"), ("sm_110", "13.0")),
    *(("sm_120", "12.8"), ("gfx942", "6.4"), ("gfx950", "7.0"), ("gfx1201", "7.0")),
]
RECIPES = [name.value for name in float8.Float8LinearRecipeName]


@pytest.fixture
def calls(monkeypatch, gpu):
    """The dtype of the first scale of each product that reaches the unit."""
    seen = []

    def scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum=False):
        assert not rules.broken_rules(gpu, a, b, scale_a, scale_b, None, None, out_dtype, use_fast_accum)
        seen.append(scale_a.dtype)
        return rules.multiplied(a, b, scale_a, scale_b).to(out_dtype)

    monkeypatch.setattr(gpu_products, "scaled_mm", scaled_mm)
    with rules.as_gpu(*gpu):
        yield seen


def step(recipe, dtype, emulate, wrap=lambda layer: layer):
    torch.manual_seed(0)
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    layer = float8.convert_to_float8_training(nn.Linear(150, 135, dtype=dtype), config=config)
    x, grad = torch.randn(131, 150, dtype=dtype, requires_grad=True), torch.randn(131, 135, dtype=dtype)
    result = wrap(layer)(x)
    return result, torch.autograd.grad(result, [x, layer.weight], grad)


def test_the_gpus_cover_the_table():
    assert {hardware._find_row(*gpu) for gpu in WITH_UNIT} == set(range(len(hardware._UNITS)))


@pytest.mark.parametrize("gpu", WITHOUT_UNIT + WITH_UNIT, ids="-".join)
def test_every_recipe_gives_what_emulation_gives(gpu, calls):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for recipe in RECIPES:
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                calls.clear()
                torch.testing.assert_close(step(recipe, dtype, False), step(recipe, dtype, True))
                is_mx = recipe == "mxfp8" and gpu[0] in ("sm_100", "sm_120") and dtype != torch.float16
                count = {"blockwise": 0, "mxfp8": 3 * is_mx, "rowwise_with_gw_hp": 2}.get(recipe, 3) * (
                    gpu in WITH_UNIT
                )
                assert calls == [torch.float8_e8m0fnu if is_mx else torch.float32] * count
    assert ["emulated" in str(each.message) for each in warned] == [True] * (gpu in WITHOUT_UNIT)


@pytest.mark.filterwarnings("ignore:PyTorch has no float8")
@pytest.mark.parametrize("gpu", [("sm_75", "13.0")])
def test_a_trace_for_a_gpu_without_a_unit_holds_no_float8_product(gpu, calls, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with FakeTensorMode():
        data = torch.empty(16, 16, dtype=torch.float8_e4m3fn, device="cuda")
        operand = ScaledMatrix(data, torch.empty((), device="cuda"))
        assert products.product(operand, operand, torch.float32).is_cuda and not calls


@pytest.mark.parametrize("gpu, recipe", [(("sm_89", "13.0"), "rowwise"), (("sm_90", "13.0"), "tensorwise")])
def test_without_triton_pytorch_gets_operands_that_it_takes(gpu, recipe, monkeypatch):
    checked = []

    def scaled_mm(*args, **kwargs):
        checked.append(rules.broken_rules(gpu, *args, **kwargs))
        return torch._scaled_mm(*args, **kwargs)

    want, find = step(recipe, torch.float32, True), support._Operators.__missing__
    monkeypatch.setattr(
        support._Operators, "__missing__", lambda *key: scaled_mm if "_scaled_mm" in key[1] else find(*key)
    )
    monkeypatch.setattr("firesteel.devices.cpu.device", lambda _: None)
    with rules.as_gpu(*gpu):
        got = step(recipe, torch.float32, False, functools.partial(firesteel.compile, fullgraph=True))
    torch.testing.assert_close(got, want)
    assert checked == [[]] * 3


@pytest.mark.parametrize("gpu", [("sm_100", "13.0")])
def test_mxfp8_compiles_to_the_block_scaled_product(gpu, calls):
    got = step("mxfp8", torch.float32, False, functools.partial(firesteel.compile, fullgraph=True))
    torch.testing.assert_close(got, step("mxfp8", torch.float32, True))
    assert calls == [torch.float8_e8m0fnu] * 3


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_code_keeps_its_value_in_the_formats_of_an_mi300(dtype):
    data, unit = (
        torch.arange(256, dtype=torch.uint8).view(dtype),
        hardware._UNITS[hardware._find_row("gfx942", "6.4")][2],
    )
    native, factor = gpu_products._native(unit, data, torch.ones(()))
    want = data.float().masked_fill(data.float().isinf(), torch.nan)
    assert native.dtype in unit.formats
    torch.testing.assert_close(native.float() * factor, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("gpu", [("sm_90", "13.0")])
def test_no_float8_copy_of_a_weight_waits_for_the_backward(gpu, calls):
    layer, saved = float8.convert_to_float8_training(nn.Linear(64, 256)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, copy.copy):
        layer(torch.randn(16, 64, requires_grad=True))
    assert sum(each.nbytes for each in saved if each is not layer.weight) < 16 * 64 + 16


@pytest.mark.parametrize("gpu", [("sm_90", "13.0")])
def test_stacked_experts_take_one_grouped_product(gpu, calls, monkeypatch):
    def grouped(a, b, scale_a, scale_b, ends, out_dtype):
        torch._scaled_grouped_mm(*(each.to("meta") for each in (a, b, scale_a, scale_b, ends)), out_dtype=out_dtype)
        runs = (a.float() * scale_a[:, None]).tensor_split(ends[:-1].tolist())
        return torch.cat([*map(torch.mm, runs, b.float() * scale_b[:, None])]).to(out_dtype)

    monkeypatch.setattr(private, "scaled_grouped_mm", grouped)
    x, weights = torch.randn(21, 32, dtype=torch.bfloat16), torch.randn(3, 32, 48, dtype=torch.bfloat16).mT
    casts = [torch.float8_e4m3fn, (1, WHOLE), "power_of_2"] * 2
    multiply = functools.partial(
        torch.ops.firesteel.grouped_float8_mm, x, weights, torch.tensor([5, 0, 16]), *casts, x.dtype
    )
    torch.testing.assert_close(multiply(False), multiply(True))
    assert not calls
