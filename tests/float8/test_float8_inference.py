import copy
import gc
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from float8.float8_helpers import config_of, convert, mlp, train_step
from torch import nn

import firesteel
from firesteel.float8 import convert_to_float8_inference, pages
from firesteel.float8.float8_utils import compute_error
from firesteel.float8.weights import Float8Weight
from firesteel.runtime.dispatch import live_dispatchers

E4M3 = torch.float8_e4m3fn
SMALL = dict(vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, bos_token_id=0, eos_token_id=1)


def language_model(family):
    extra = {
        "gpt2": {},
        "llama": dict(intermediate_size=48, num_key_value_heads=1, tie_word_embeddings=True),
        "mixtral": dict(intermediate_size=48, num_key_value_heads=1, num_local_experts=4),
    }[family]
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SMALL, **extra)
    ).eval()


def stored_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, Float8Weight)]


def dequantized_twin(plain, converted):
    with torch.no_grad():
        for target, source in zip(plain.parameters(), converted.parameters(), strict=True):
            target.copy_(source)
    return plain


@pytest.mark.parametrize("recipe", [None, "tensorwise", "blockwise", "mxfp8"])
@torch.no_grad()
def test_a_converted_model_computes_with_its_rounded_weights(recipe):
    plain, x = mlp(150), torch.randn(2, 3, 150)  # No block divides this size.
    model = convert_to_float8_inference(copy.deepcopy(plain), config=recipe and config_of(recipe))
    assert stored_names(model) == ["0.weight", "2.weight"]
    assert 24 < compute_error(plain(x), model(x)) < 45
    torch.testing.assert_close(model(x), dequantized_twin(plain, model)(x))
    compiled = firesteel.compile(model, fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))
    assert firesteel.stats(compiled).compilations == 1


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
@torch.no_grad()
def test_language_models_convert_save_and_load(family, tmp_path):
    plain, ids = language_model(family), torch.randint(96, (2, 5))
    model = convert_to_float8_inference(copy.deepcopy(plain))
    wide = [name for name, each in model.named_parameters() if each.dim() > 1 and name not in stored_names(model)]
    assert wide == ["model.layers.0.mlp.gate.weight"] * (family == "mixtral")
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family != "mixtral")
    want = model(ids).logits
    torch.testing.assert_close(want, dequantized_twin(plain, model)(ids).logits)
    torch.testing.assert_close(firesteel.compile(model, fullgraph=True)(ids).logits, want)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    other = convert_to_float8_inference(language_model(family))
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(other(ids).logits, want)


def test_copies_and_casts_keep_one_byte_weights():
    model, x = convert_to_float8_inference(mlp()), torch.randn(3, 16)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert stored_names(other) == stored_names(model) and torch.equal(other(x), model(x))
    half = copy.deepcopy(model).to(torch.bfloat16)
    assert stored_names(half) == stored_names(model) and compute_error(model(x), half(x.bfloat16()).float()) > 35
    with torch.inference_mode():
        assert torch.equal(model(x), other(x))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_configuration_groups_the_scales(recipe):
    theirs, plain = pytest.importorskip("torchao.float8").Float8LinearConfig.from_recipe_name(recipe), mlp()
    got, want = (convert_to_float8_inference(copy.deepcopy(plain), config=each) for each in (theirs, config_of(recipe)))
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
@torch.no_grad()
def test_weights_in_one_mapping_save_load_and_outlive_each_other(family, tmp_path, monkeypatch):
    plain, ids = language_model(family), torch.randint(96, (2, 5))
    want = convert_to_float8_inference(copy.deepcopy(plain))(ids).logits
    monkeypatch.setattr(pages, "_SMALLEST", 0)
    model, other = convert_to_float8_inference(plain), convert_to_float8_inference(language_model(family))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    for each in (model, other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(ids).logits, want)
    head, values = other.lm_head.weight, other.lm_head.weight.dequantize()
    del other
    gc.collect()
    assert torch.equal(head.dequantize(), values)


def test_a_float8_trained_model_converts():
    model, x = convert(mlp(), "delayed"), torch.randn(8, 16)
    train_step(model, torch.optim.SGD(model.parameters(), lr=0.1), x)
    plain = mlp()
    plain.load_state_dict(firesteel.float8.plain_state_dict(model))
    convert_to_float8_inference(model)
    assert type(model[0]) is nn.Linear and torch.equal(model(x), convert_to_float8_inference(plain)(x))


@pytest.mark.parametrize("bad", [float("nan"), float("-inf")])
def test_a_weight_that_is_not_finite_is_named_and_nothing_changes(bad):
    model = mlp()
    model[2].weight.data[1, 1] = bad
    with pytest.raises(ValueError, match="2.weight holds an infinity or a NaN"):
        convert_to_float8_inference(model)
    assert not stored_names(model) and list(model.state_dict()) == list(mlp().state_dict())


def test_layers_are_skipped_by_the_filter_or_with_a_reason():
    model = nn.Sequential(*mlp(), nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)))
    with pytest.warns(UserWarning, match="3.weight: it is computed"):
        convert_to_float8_inference(model, module_filter_fn=lambda layer, name: name != "0")
    assert stored_names(model) == ["2.weight"]


def test_format_1_still_loads():
    state = safetensors.torch.load_file(Path(__file__).with_name("inference_format1.safetensors"))
    model = convert_to_float8_inference(nn.Linear(4, 2))
    model.load_state_dict(state)
    want = torch.tensor([[1.0, -2.0, 0.5, 3.5], [0.0, 14.0, -7.0, 1.0]]).t() + torch.tensor([1.0, -1.0])
    torch.testing.assert_close(model(torch.eye(4)), want)
    with pytest.raises(RuntimeError, match="format 2.*upgrade firesteel"):
        model.load_state_dict({**state, "float8_inference_format": torch.tensor(2)})


@pytest.mark.parametrize(
    ("key", "shape", "block"),
    [
        ("weight_scale", (), (200, 300)),
        ("weight_scale", (200,), (1, 300)),
        ("weight_scale", (200, 1), (1, 300)),
        ("weight_scale_inv", (2, 3), (128, 128)),
    ],
)
def test_public_layouts_load_and_a_compiled_model_follows(key, shape, block):
    model, x = convert_to_float8_inference(nn.Linear(300, 200, bias=False)), torch.randn(2, 300)
    compiled = firesteel.compile(model, fullgraph=True)
    compiled(x)
    data, scale = torch.randn(200, 300).to(E4M3), torch.rand(shape) + 0.5
    model.load_state_dict({"weight": data, key: scale, "input_scale": torch.ones(())})
    spread = torch.kron(scale.reshape(-(-200 // block[0]), -1), torch.ones(block))[:200, :300]
    for run in (model, compiled):
        torch.testing.assert_close(run(x), x @ (data.float() * spread).t(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({}, "needs one of 2.weight_scale"),
        ({"2.weight_scale": torch.ones(7, 5)}, "do not fit"),
        ({"2.weight_scale": torch.tensor(float("inf"))}, "the scale of 2.weight holds"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(scales, message):
    model, x = convert_to_float8_inference(mlp()), torch.randn(3, 16)
    want, state = model(x), convert_to_float8_inference(mlp()).state_dict()
    del state["2.weight_scale"]
    with pytest.raises((RuntimeError, ValueError), match=message):
        model.load_state_dict({**state, **scales})
    assert torch.equal(model(x), want)


@torch.no_grad()
def test_a_head_keeps_a_second_byte_where_its_inputs_are_large():
    plain = nn.Sequential(nn.Embedding(16384, 32), nn.LayerNorm(32), nn.Linear(32, 16384, bias=False))
    plain[1].weight[[3, 20]] = 100
    model, x = convert_to_float8_inference(copy.deepcopy(plain)), plain[1](torch.randn(4, 32))
    assert {3, 20} < set(model[2].weight_residual_columns.tolist())
    want, rounded = model[2](x), x @ model[2].weight.dequantize().t()
    assert compute_error(plain[2](x), want) > 20 + compute_error(plain[2](x), rounded)
    torch.testing.assert_close(firesteel.compile(model[2], fullgraph=True)(x), want)

    own = model.state_dict()
    public = {key: value for key, value in own.items() if "residual" not in key}
    other = convert_to_float8_inference(
        nn.Sequential(nn.Embedding(16384, 32), nn.LayerNorm(32), copy.deepcopy(plain[2]))
    )
    for state, result in ((own, want), (public, rounded), (plain.state_dict(), want)):
        other.load_state_dict(state)
        torch.testing.assert_close(other[2](x), result, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("grow_in_place", [False, True])
def test_a_decoding_step_is_one_native_call_with_no_wide_weight(grow_in_place):
    sizes = dict(SMALL, hidden_size=128, intermediate_size=4096, num_hidden_layers=2, num_key_value_heads=1)
    model = convert_to_float8_inference(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval())
    prompt, options = torch.randint(2, 96, (1, 3)), dict(min_new_tokens=6, max_new_tokens=6, do_sample=False)
    want = model.generate(prompt, **options)
    firesteel.reset()
    model.forward = firesteel.compile(model.forward, fullgraph=True, options={"grow_in_place": grow_in_place})
    assert torch.equal(model.generate(prompt, **options), want)
    assert not firesteel.stats(model.forward).library_ops
    (dispatcher,) = (each for each in live_dispatchers() if each.segments)
    source = dispatcher.segments[-1].graphs[0][2].run.source
    assert source.count("runs[") == 1 and "private(" not in source and ("grown(" in source) == grow_in_place
