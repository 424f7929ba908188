"""Float8 in a loop that someone else owns, and beside torchao."""

import copy
import types

import pytest
import torch
from torch import nn

import firesteel
from firesteel import float8
from firesteel.float8 import config, float8_utils


def mlp(recipe=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    if recipe is not None:
        float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    return model


@pytest.mark.parametrize("form", ["plain", "closure", "wrapped"])
def test_sync_on_step_equals_a_sync_by_hand(form):
    hooked, by_hand = mlp("delayed"), mlp("delayed")
    optimizer, other = (torch.optim.SGD(model.parameters(), lr=0.01) for model in (hooked, by_hand))
    handle = float8.sync_on_step(hooked, types.SimpleNamespace(optimizer=optimizer) if form == "wrapped" else optimizer)
    for x in torch.randn(3, 16, 32):
        by_hand(x).square().mean().backward()
        float8.sync_float8_amax_and_scale_history(by_hand)
        other.step()
        if form == "closure":
            optimizer.step(lambda x=x: hooked(x).square().mean().backward())
        else:
            hooked(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(hooked.state_dict(), by_hand.state_dict(), rtol=0, atol=0)
    handle.remove()
    hooked(x).sum().backward()
    optimizer.step()
    assert hooked[0].fp8_amax_input > 0


@pytest.mark.filterwarnings("error")
def test_sync_on_step_is_quiet_without_delayed_scales_and_checks_its_arguments():
    optimizer = torch.optim.SGD((model := mlp("rowwise")).parameters())
    float8.sync_on_step(model, optimizer)
    optimizer.step()
    with pytest.raises(TypeError, match="model must be an nn.Module, not a SGD"):
        float8.sync_on_step(optimizer, model)
    with pytest.raises(TypeError, match="optimizer must be .* not a NoneType"):
        float8.sync_on_step(model, None)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_torchaos_configurations_are_ours(recipe):
    theirs = pytest.importorskip("torchao.float8")
    given, want = (library.Float8LinearConfig.from_recipe_name(recipe) for library in (theirs, float8))
    assert float8.convert_to_float8_training(mlp(), config=given)[0].config == want
    assert float8.Float8Linear(8, 8, config=given).config == want
    assert float8.Float8Linear.from_float(nn.Linear(8, 8), given).config == want
    assert float8.Float8LinearConfig(**vars(given)) == want
    assert float8.Float8LinearConfig.from_recipe_name(theirs.Float8LinearRecipeName(recipe)) == want


def test_torchaos_names_and_helpers():
    theirs, x = pytest.importorskip("torchao.float8"), torch.randn(4, 8)
    for names in (config, config.Float8TypeConfig(), config.type_config):
        assert (names.e4m3_dtype, names.e5m2_dtype) == (theirs.config.e4m3_dtype, theirs.config.e5m2_dtype)
    axiswise = {"scaling_granularity": theirs.ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    for name, args, kwargs in [
        ("amax_to_scale", (x.abs(), config.E4M3, True), {}),
        ("amax_to_scale", (x.abs(), config.E4M3, False), {}),
        ("amax_to_scale", (x.abs(), config.E5M2), {"round_scales_to_power_of_2": True}),
        ("tensor_to_scale", (x, config.E4M3), {**axiswise, "round_scales_to_power_of_2": True}),
    ]:
        got, want = (getattr(module, name)(*args, **kwargs) for module in (float8_utils, theirs.float8_utils))
        assert torch.equal(got, want)


@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"])
@torch.no_grad()
def test_torchao_quantises_a_converted_model(kind):
    quantization, x = pytest.importorskip("torchao.quantization"), torch.randn(16, 32)
    plain, model = mlp(), mlp("delayed")
    unquantised = copy.deepcopy(model)
    for each in (plain, model):
        quantization.quantize_(each, getattr(quantization, kind)())
    assert torch.equal(model(x), plain(x)) and not torch.equal(model(x), unquantised(x))
    torch.testing.assert_close(firesteel.compile(model, backend="eager", fullgraph=True)(x), plain(x))
