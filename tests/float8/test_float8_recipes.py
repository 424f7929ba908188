import copy
import dataclasses
import math

import pytest
import torch
from float8.float8_helpers import RECIPES, TORCHAO_RECIPES, config_of, convert, mlp, results_of, worst_db
from torch import nn
from torch.utils.checkpoint import checkpoint

from firesteel import float8
from firesteel.float8 import products
from firesteel.float8.casts import Cast, quantize, scale_for

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("recipe", TORCHAO_RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matches_torchao(recipe, dtype):
    from torchao import float8 as peer

    linear, x, grad = nn.Linear(96, 48).to(dtype), torch.randn(2, 32, 96).to(dtype), torch.randn(2, 32, 48)
    config = dataclasses.replace(peer.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    want = results_of(peer.convert_to_float8_training(copy.deepcopy(linear), config=config), x, grad)
    assert worst_db(want, results_of(convert(linear, recipe), x, grad)) > 50


@every_recipe
@pytest.mark.parametrize("shape", [(256, 256, 256), (37, 150, 133)])
def test_is_close_to_float32_but_rounds(recipe, shape):
    tokens, inputs, outputs = shape
    linear, x, grad = nn.Linear(inputs, outputs), torch.randn(tokens, inputs), torch.randn(tokens, outputs)
    want, got = results_of(linear, x, grad), results_of(convert(linear, recipe), x, grad)
    assert 23 < worst_db(want, got) and worst_db(want[:1], got[:1]) < 35
    assert torch.equal(want[3], got[3])  # The bias sums the unquantised gradient.


def rounded_in_blocks(matrix, rows, columns, scale_of):
    result = torch.empty_like(matrix)
    for i in range(0, matrix.shape[0], rows):
        for j in range(0, matrix.shape[1], columns):
            block = matrix[i : i + rows, j : j + columns]
            scale = scale_of(block.abs().max().item())
            result[i : i + rows, j : j + columns] = (block * scale).clamp(-448, 448).to(E4M3).float() / scale
    return result


@pytest.mark.parametrize(
    "recipe, rounding, weight_rows, columns, scale_of",
    [
        ("blockwise", "rceil", 128, 128, lambda amax: 448 / amax),
        ("mxfp8", "rceil", 1, 32, lambda amax: 2.0 ** -math.ceil(math.log2(amax / 448))),
        ("mxfp8", "floor", 1, 32, lambda amax: 2.0 ** -(math.floor(math.log2(amax)) - 8)),
    ],
)
def test_block_recipes_follow_their_definition(recipe, rounding, weight_rows, columns, scale_of):
    linear = nn.Linear(140, 130, bias=False)
    x, grad, weight = torch.randn(135, 140) * torch.logspace(-2, 2, 140), torch.randn(135, 130), linear.weight.detach()

    def product(a, b, b_rows):
        return rounded_in_blocks(a, 1, columns, scale_of) @ rounded_in_blocks(b, b_rows, columns, scale_of).t()

    want = [product(x, weight, weight_rows), product(grad, weight.t(), weight_rows), product(grad.t(), x.t(), 1)]
    layer = float8.Float8Linear.from_float(linear, dataclasses.replace(config_of(recipe), mx_rounding=rounding))
    assert worst_db(want, results_of(layer, x, grad)) > 100


@every_recipe
@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (16,), (1, 16), (3, 16)])
def test_empty_odd_and_zero_inputs(recipe, shape):
    model = mlp()
    x = torch.zeros(shape)
    want, got = results_of(model, x, x), results_of(convert(model, recipe), x, x)
    torch.testing.assert_close(got[1:], want[1:], rtol=0, atol=0)
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=0.1)


@every_recipe
def test_nan_reaches_the_output(recipe):
    x = torch.randn(4, 16)
    x[1, 2] = math.nan
    assert convert(nn.Linear(16, 8), recipe)(x)[1].isnan().all()


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, "autocast"])
def test_other_precisions(recipe, dtype):
    linear, x, grad = nn.Linear(64, 64), torch.randn(64, 64), torch.randn(64, 64)
    layer = convert(copy.deepcopy(linear), recipe)
    if dtype != "autocast":
        linear, layer, x = linear.to(dtype), layer.to(dtype), x.to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast"):
        assert worst_db(results_of(linear, x, grad), results_of(layer, x, grad)) > 23
    assert all(buffer.dtype == torch.float32 for buffer in layer.buffers())


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    model = convert(mlp(), recipe)
    twin, x = copy.deepcopy(model), torch.randn(8, 16, requires_grad=True)
    model(x).square().sum().backward()
    checkpoint(twin, x, use_reentrant=reentrant).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters()))
    assert all(torch.equal(a, b) for a, b in zip(model.buffers(), twin.buffers()))


@every_recipe
def test_frozen_operands_and_in_place_outputs(recipe):
    layer, x, grad = convert(nn.Linear(16, 8, bias=False), recipe), torch.randn(2, 4, 16), torch.randn(2, 4, 8)
    _, grad_x, grad_weight = results_of(layer, x, grad)
    assert torch.equal(torch.autograd.grad(layer(x).add_(1), layer.weight, grad)[0], grad_weight)
    layer.requires_grad_(False)
    assert torch.equal(torch.autograd.grad(layer(x.requires_grad_()), x, grad)[0], grad_x)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "rowwise_with_gw_hp"])
def test_keeps_float8_activations_for_backward(recipe):
    layer, x, saved = convert(nn.Linear(128, 32), recipe), torch.randn(256, 128), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        layer(x)
    assert x.nbytes / 4 <= sum(saved) < x.nbytes * 0.3


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float8_e4m3fnuz])
def test_widening_is_exact_for_every_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    for data in (codes, codes[~codes.float().isnan()], codes.view(16, 16)[:7].t()):
        torch.testing.assert_close(products.widen(data), data.float(), rtol=0, atol=0, equal_nan=True)


def test_power_of_2_scales_round_down_and_keep_nan():
    scales = scale_for(torch.tensor([448 / 1023.99994, 448 / 1024, math.nan]), E4M3, "power_of_2")
    assert scales[:2].tolist() == [512, 1024] and scales[2].isnan()


def test_block_operator_is_well_formed():
    a, b = (quantize(torch.randn(rows, 70), Cast(E4M3, (1, 32), "rceil")) for rows in (3, 5))
    arguments = (a.data, b.data.t(), a.factor, b.factor.t(), 32, torch.float32)
    torch.library.opcheck(torch.ops.firesteel.block_scaled_mm.default, arguments, test_utils="test_faketensor")
    with pytest.raises(RuntimeError, match="expected scales of shapes"):
        torch.ops.firesteel.block_scaled_mm(*arguments[:4], 128, torch.float32)


Config, CastConfig, Scaling = float8.Float8LinearConfig, float8.CastConfig, float8.ScalingType


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: Config.from_recipe_name("fast"), "choose from tensorwise"),
        (lambda: Config(cast_config_input=CastConfig(Scaling.DISABLED)), "both be disabled"),
        (lambda: Config(cast_config_input_for_grad_weight=CastConfig(target_dtype=E5M2)), "same target_dtype"),
        (lambda: Config(cast_config_input_for_grad_weight=CastConfig(Scaling.DELAYED)), "must be the same"),
        (lambda: Config(cast_config_input=CastConfig(scaling_granularity="mx")), "scaled alike"),
        (lambda: dataclasses.replace(config_of("rowwise"), enable_fsdp_float8_all_gather=True), "one scale"),
        (lambda: CastConfig(Scaling.STATIC), "give static_scale"),
        (lambda: CastConfig(Scaling.STATIC, static_scale=0), "positive"),
        (lambda: CastConfig(Scaling.DELAYED, "axiswise"), "must be dynamic"),
        (lambda: CastConfig(target_dtype=torch.int8), "float8 dtype"),
        (lambda: float8.DelayedScalingConfig(history_len=0), "at least 1"),
        (lambda: float8.DelayedScalingConfig(scale_fn_name="mean"), "most_recent"),
    ],
)
def test_bad_configurations_say_why(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_bad_calls_say_why():
    layer, x = convert(nn.Linear(4, 4), "tensorwise"), torch.randn(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"takes 4 features, but its input has shape \(2, 5\)"):
        layer(torch.randn(2, 5))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
