"""Overflow stays visible through float8 layers, and scales that cannot be used are replaced."""

import copy
import math

import pytest
import torch
from float8.float8_helpers import RECIPES, convert, results_of, worst_db
from torch import nn

import firesteel
from firesteel import float8
from firesteel.float8 import sync_float8_amax_and_scale_history as sync


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def warmed(recipe="delayed"):
    model, x, grad = convert(nn.Linear(32, 32, bias=False), recipe), torch.randn(8, 32), torch.randn(8, 32) * 1e-4
    want = results_of(model, x, grad)
    if recipe == "delayed":
        sync(model)
    return model, x, grad, want


def with_one(tensor, value):
    tensor = tensor.clone()
    tensor[1, 2] = value
    return tensor


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_non_finite_operand_gives_non_finite_results(recipe, compiled):
    model, x, grad, want = warmed(recipe)
    step = firesteel.compile(model, fullgraph=True) if compiled else model
    for bad in (math.inf, -math.inf, math.nan):
        output, _, grad_weight = results_of(step, with_one(x, bad), grad)
        assert not output[1].isfinite().any() and not grad_weight[:, 2].isfinite().any()
        _, grad_x, grad_weight = results_of(step, x, with_one(grad, bad))
        assert not grad_x[1].isfinite().any() and not grad_weight[2].isfinite().any()
        if recipe == "delayed":
            sync(model)
    assert worst_db(want, results_of(step, x, grad)) > 50
    if recipe == "delayed":
        sync(model)
    with torch.no_grad():
        model.weight[1, 2] = math.inf
    output, grad_x, _ = results_of(step, x, grad)
    assert not output[:, 1].isfinite().any() and not grad_x[:, 2].isfinite().any()


def test_attention_shows_an_infinite_input():
    model, x = convert(nn.MultiheadAttention(16, 2), "static"), torch.randn(4, 16)
    for need_weights in (False, True):
        for inputs in ((with_one(x, math.inf), x, x), (x, with_one(x, math.inf), x), (x, x, with_one(x, math.inf))):
            assert not model(*inputs, need_weights=need_weights)[0].isfinite().all()


def test_only_finite_values_saturate():
    values = torch.tensor([3e38, -3e38, math.inf])
    cast = float8.Float8Tensor.to_float8(values, torch.tensor(4.0), torch.float8_e4m3fn).to_original_precision()
    assert cast[:2].tolist() == [112, -112] and cast[2].isnan()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_first_step_that_overflows_is_not_the_last_one_measured(compiled):
    model, x, grad, want = warmed()
    model.reset_scales()
    step = firesteel.compile(model, fullgraph=True) if compiled else model
    results_of(step, x, with_one(grad, math.inf))
    for _ in range(2):
        sync(model)
        assert worst_db(want, results_of(step, x, grad)) > 50
    assert not model._unmeasured_roles


@pytest.mark.parametrize("name", ["fp8_scale_grad_output", "fp8_amax_history_input"])
@pytest.mark.parametrize("bad", [0, math.inf, math.nan])
def test_an_unusable_scale_in_a_checkpoint_is_measured_again(name, bad):
    model, x, grad, want = warmed()
    state = copy.deepcopy(model.state_dict())
    state[name].fill_(bad)
    with pytest.warns(RuntimeWarning, match="measured again"):
        model.load_state_dict(state)
    for _ in range(2):
        assert worst_db(want, results_of(model, x, grad)) > 50
        sync(model)


def test_a_checkpoint_in_half_trains_as_before():
    model, x, grad, want = warmed()
    with pytest.warns(RuntimeWarning, match="fp8_scale_grad_output"):
        model.load_state_dict({name: value.half() for name, value in model.state_dict().items()})
    assert worst_db(want, results_of(model, x, grad)) > 30


def test_an_unusable_static_scale_returns_to_the_configured_one():
    model = warmed("static")[0]
    with pytest.warns(RuntimeWarning, match="fp8_static_scale_input.*configured"):
        model.load_state_dict(model.state_dict() | {"fp8_static_scale_input": torch.tensor([math.inf])})
    assert model.fp8_static_scale_input.item() == 64


def test_buffers_that_were_cast_one_by_one_are_mended():
    model, x, grad, want = warmed()
    for buffer in model.buffers():
        buffer.data = buffer.data.half()
    assert worst_db(want, results_of(model, x, grad)) > 50
    with pytest.warns(RuntimeWarning, match="measured again"):
        sync(model)
    assert all(buffer.dtype == torch.float32 and buffer.isfinite().all() for buffer in model.buffers())
    assert worst_db(want, results_of(model, x, grad)) > 30
