import copy
import dataclasses
import io
import json
import math
from pathlib import Path

import pytest
import torch
from float8.float8_helpers import RECIPES, config_of, convert, mlp, train_step
from torch import nn

from firesteel import float8
from firesteel.float8 import sync_float8_amax_and_scale_history as sync


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def delayed_layer(**settings):
    return float8.Float8Linear(4, 4, delayed_scaling_recipe=float8.DelayedScalingConfig(**settings))


def run(layer, amax):
    layer(torch.full((2, 4), float(amax))).sum().backward()


def effective_amaxes(layer, amaxes):
    seen = []
    for amax in amaxes:
        run(layer, amax)
        sync(layer)
        seen.append(448 / layer.fp8_scale_input.item())
    return seen


@pytest.mark.parametrize(
    "settings, want",
    [
        ({}, [4, 100, 100, 100]),
        ({"history_len": 2}, [4, 100, 100, 1]),
        ({"history_len": 1}, [4, 100, 1, 1]),
        ({"scale_fn_name": "most_recent"}, [4, 100, 1, 1]),
        ({"margin": 2}, [16, 400, 400, 400]),
    ],
)
def test_scales_follow_the_history(settings, want):
    assert effective_amaxes(delayed_layer(**settings), [4, 100, 1, 1]) == pytest.approx(want)


def test_buffers_start_as_documented():
    state = delayed_layer().state_dict()
    assert len(state) == 2 + 9
    assert [state[f"fp8_amax_{role}"].tolist() for role in ("input", "grad_output")] == [[0], [0]]
    assert state["fp8_scale_weight"].tolist() == [1] and state["fp8_amax_history_weight"].tolist() == [0] * 16


def test_first_step_is_dynamic_and_the_next_one_saturates():
    linear, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    layer = float8.Float8Linear.from_float(linear)
    sync(layer)  # Before any forward, it has nothing to go on.
    first = layer(x)
    assert torch.equal(first, convert(linear, "tensorwise")(x))
    first.sum().backward()
    sync(layer)
    torch.testing.assert_close(layer(x * 1e6), layer(x.sign() * x.abs().max()))


@pytest.mark.parametrize("bad", [math.inf, math.nan, 0])
def test_a_bad_step_leaves_the_scales_alone(bad):
    layer = delayed_layer()
    assert effective_amaxes(layer, [4, bad, 2]) == pytest.approx([4, 4, 4])
    assert effective_amaxes(delayed_layer(), [bad, 2]) == pytest.approx([448, 2])
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@pytest.mark.parametrize("warm", [False, True])
def test_accumulation_and_reuse_record_the_larger_amax(warm):
    layer = delayed_layer()
    if warm:
        effective_amaxes(layer, [1])
    run(layer, 9)
    (layer(torch.full((2, 4), 3.0)) * 2 + layer(torch.ones(2, 4)) * 5).sum().backward()
    sync(layer)
    assert (layer.fp8_amax_history_input[0], layer.fp8_amax_history_grad_output[0]) == (9, 5)


def test_evaluation_and_idle_layers_leave_histories_alone():
    layer = delayed_layer()
    effective_amaxes(layer, [4, 5])
    before = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        layer(torch.full((2, 4), 50.0))
    layer.eval()(torch.full((2, 4), 50.0))
    sync(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_forgotten_sync_is_an_error(good_steps):
    model = convert(mlp(), "delayed")
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 16)
    for _ in range(good_steps):
        train_step(model, optimizer, x)
    train_step(model, optimizer, x, sync=False)
    with pytest.raises(AssertionError, match="call sync_float8_amax_and_scale_history"):
        model(x)
    sync(model)
    assert model(x).isfinite().all()


def test_sync_with_nothing_to_do_warns():
    with pytest.warns(UserWarning, match="no layer with delayed scaling"):
        sync(convert(mlp(), "tensorwise"))


def test_layers_may_differ_in_their_rules():
    model = nn.Sequential(delayed_layer(history_len=2), delayed_layer(margin=1))
    run(model, 3)
    sync(model)
    assert model[0].fp8_amax_history_input.tolist() == [3, 3]
    assert model[1].fp8_scale_grad_output.item() == 57344 / 2


def test_a_model_built_on_meta_starts_afresh():
    with torch.device("meta"):
        layer = delayed_layer()
    layer.to_empty(device="cpu").reset_parameters()
    assert effective_amaxes(layer, [4, 1]) == pytest.approx([4, 4])


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("steps_before", [0, 1, 3])
@pytest.mark.parametrize("sync_first", [False, True])
def test_a_resumed_run_continues_bit_for_bit(steps_before, sync_first):
    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            if sync_first:
                sync(model)
            train_step(model, optimizer, x, sync=not sync_first)

    batches = [torch.randn(4, 16) * size for size in (5, 1, 9, 1, 2, 1)]
    model, resumed = convert(mlp(), "delayed"), convert(mlp(), "delayed")
    train(resumed, batches[:2])  # Loading must also replace what a layer has already seen.
    train(model, batches[:steps_before])
    resumed.load_state_dict(through_a_file(model.state_dict()))
    train(model, batches[steps_before:])
    train(resumed, batches[steps_before:])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_plain_checkpoints_load_both_ways(recipe):
    plain, model, x = mlp(), convert(mlp(), recipe), torch.randn(4, 16)
    train_step(model, torch.optim.SGD(model.parameters(), 0.1), x * 100, sync=recipe == "delayed")
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model(x), convert(copy.deepcopy(plain), recipe)(x))
    back = mlp()
    back.load_state_dict(float8.plain_state_dict(model))
    assert torch.equal(back(x), plain(x))


def test_gathered_weights_are_saved_as_ordinary_tensors():
    config = dataclasses.replace(config_of("tensorwise"), enable_fsdp_float8_all_gather=True)
    model, x = mlp(), torch.randn(4, 16)
    twin = convert(copy.deepcopy(model), "tensorwise")
    float8.convert_to_float8_training(model, config=config)
    for each in (model, twin):
        train_step(each, torch.optim.AdamW(each.parameters()), x, sync=False)
    assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["format_1", "float8_experimental"])
def test_stored_checkpoints_keep_loading(name):
    stored = json.loads((Path(__file__).parent / "checkpoints.json").read_text())[name]
    layer = float8.Float8Linear(2, 1, delayed_scaling_recipe=float8.DelayedScalingConfig(history_len=4))
    state = type(layer.state_dict())((key, torch.tensor(value)) for key, value in stored["state"].items())
    state._metadata = {"": stored["metadata"]}
    layer.load_state_dict(state)
    if name == "format_1":
        assert layer.state_dict()._metadata == state._metadata and layer.state_dict().keys() == state.keys()
    output = layer(torch.tensor([[16.0, 0.0]]))
    assert output.item() == pytest.approx(8 * 0.5 + 0.25)  # The stored scale clips the input to 8.
    sync(layer)
    assert layer.fp8_amax_history_input[:2].tolist() == [16, 8]


def test_bad_checkpoints_are_refused():
    layer = delayed_layer()
    state = layer.state_dict()
    del state["fp8_scale_input"]
    with pytest.raises(RuntimeError, match="Missing key.*fp8_scale_input"):
        layer.load_state_dict(state)
    state._metadata[""]["float8_format"] = 2
    with pytest.raises(RuntimeError, match="float8 format 2"):
        layer.load_state_dict(state)
