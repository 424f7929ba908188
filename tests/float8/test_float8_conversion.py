import copy
import io
import pickle

import pytest
import torch
from float8.float8_helpers import RECIPES, config_of, convert, mlp, results_of, worst_db
from torch import nn

from firesteel import float8
from firesteel.float8 import Float8Linear, Float8Tensor, conversion, float8_linear_utils, float8_utils

E4M3 = torch.float8_e4m3fn
OFF = float8.CastConfig(float8.ScalingType.DISABLED)
NO_CASTS = float8.Float8LinearConfig(cast_config_input=OFF, cast_config_weight=OFF, cast_config_grad_output=OFF)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Tagged(nn.Linear):
    def tag(self):
        return "kept"


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def test_parameters_hooks_and_sharing_survive():
    shared, tied, calls = nn.Linear(4, 4), nn.Linear(4, 4), []
    tied.weight = shared.weight
    model = nn.Sequential(shared, tied, shared).eval()
    handle = shared.register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert(model, "tensorwise") is model and type(shared) is nn.Linear
    assert model[0] is model[2] and not model[0].training and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(torch.ones(4))
    handle.remove()
    model(torch.ones(4))
    assert calls == [Float8Linear] * 2


def test_subclasses_are_kept_or_left_alone(capsys):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(Tagged(4, 4), Doubling(4, 4), normed, nn.LazyLinear(4), nn.Linear(4, 4))
    float8.convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "4", verbose=True)
    assert [isinstance(layer, Float8Linear) for layer in model] == [True, False, False, False, False]
    assert pickle.loads(pickle.dumps(model[0])).tag() == copy.deepcopy(model[0]).tag() == "kept"
    lines = capsys.readouterr().out.splitlines()
    reasons = ["float8", "forward of its own", "computed", "not initialised", "filter", "1 in float8, 4 skipped"]
    assert all(reason in line for reason, line in zip(reasons, lines, strict=True))
    with pytest.raises(TypeError, match="Doubling does not use"):
        Float8Linear.from_float(model[1])


def test_converting_twice_or_failing_changes_nothing():
    model = convert(mlp(), "delayed")
    first = model[0]
    assert convert(model, "rowwise")[0] is first
    plain = mlp()
    with pytest.raises(ZeroDivisionError):
        float8.convert_to_float8_training(plain, module_filter_fn=lambda _, name: name == "0" or 1 / 0)
    with pytest.raises(TypeError, match="from_recipe_name"):
        float8.convert_to_float8_training(plain, config="delayed")
    assert type(plain[0]) is nn.Linear


def test_users_can_register_a_kind(monkeypatch):
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(32, 32))

        def forward(self, x):
            return x @ self.matrix

    class Float8Projection(float8.Float8Module):
        def __init__(self, layer, config):
            super().__init__(config)
            self.matrix = layer.matrix

        def forward(self, x):
            return self.float8_linear(x, self.matrix.t())

    monkeypatch.setattr(conversion, "_KINDS", dict(conversion._KINDS))
    float8.register_layer_kind(Projection, Float8Projection)
    model, x, grad = nn.Sequential(Projection()), torch.randn(32, 32), torch.randn(32, 32)
    assert 23 < worst_db(results_of(model, x, grad), results_of(convert(model, "delayed"), x, grad)) < 35
    float8.sync_float8_amax_and_scale_history(model)
    assert model[0].fp8_amax_history_input[0] == x.abs().max()


@pytest.mark.parametrize("recipe", RECIPES)
def test_conv1d_is_a_transposed_linear(recipe):
    from transformers.pytorch_utils import Conv1D

    conv, linear, x, grad = Conv1D(24, 40), nn.Linear(40, 24), torch.randn(2, 9, 40), torch.randn(2, 9, 24)
    linear.load_state_dict({"weight": conv.weight.t(), "bias": conv.bias})
    want, got = results_of(convert(linear, recipe), x, grad), results_of(convert(conv, recipe), x, grad)
    torch.testing.assert_close(got, [*want[:2], want[2].t(), want[3]])
    assert got[2].is_contiguous() and isinstance(convert(conv, recipe), Conv1D)


def test_recommended_filter():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        gpt2 = GPT2LMHeadModel(GPT2Config(n_layer=1))
        stack = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 512))
    report = float8.conversion_report(gpt2, module_filter_fn=float8.recommended_filter(gpt2, skip=["c_fc"]))
    assert len(report.converted) == 3
    assert report.skipped == {
        "transformer.h.0.mlp.c_fc": "its name contains 'c_fc'",
        "lm_head": "it is the output head",
    }
    assert float8.conversion_report(stack, module_filter_fn=float8.recommended_filter(stack)).converted == ["1"]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 6, "add_bias_kv": True, "add_zero_attn": True}],
)
def test_attention_means_what_it_did(options, batch, need_weights):
    attention = nn.MultiheadAttention(8, 2, **options)
    query, key = torch.randn(*batch, 3, 8), torch.randn(*batch, 5, attention.kdim)
    if batch and not attention.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    padding = (torch.arange(5) == 4).expand(*batch, 5)
    converted = float8.convert_to_float8_training(attention, config=NO_CASTS)
    assert converted.state_dict().keys() == attention.state_dict().keys()
    for mask in (None, torch.ones(3, 5).triu(1).bool(), torch.rand(2 * sum(batch or (1,)), 3, 5) * torch.arange(5) > 2):
        arguments = (query, key, key * 2, padding, need_weights, mask)
        torch.testing.assert_close(converted(*arguments), attention(*arguments))


def test_an_encoder_runs_every_projection_in_float8_even_in_evaluation():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), 1).eval()
    x = torch.randn(2, 8, 32)
    want = model(x)
    convert(model, "delayed")
    with torch.no_grad(), float8.diagnose(model) as diagnosis:
        got = model(x, src_key_padding_mask=torch.zeros(2, 8, dtype=torch.bool))
    assert len(diagnosis.layers) == 6 and all(diagnosis.layers.values()) and 23 < worst_db([want], [got]) < 60


def test_a_skipped_attention_keeps_its_unused_projection():
    model = nn.Sequential(nn.MultiheadAttention(8, 2))
    report = float8.conversion_report(model, module_filter_fn=lambda layer, _: isinstance(layer, nn.Linear))
    assert not report.converted and list(report.skipped) == ["0"]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"])
def test_stacked_experts(recipe):
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    config = MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=4, experts_implementation="eager")
    experts = MixtralExperts(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    x, grad = torch.randn(20, 32, requires_grad=True), torch.randn(20, 32)
    routing = torch.rand(20, 3).topk(2)  # The fourth expert gets no token.

    def results(layer):
        output = layer(x, routing.indices, routing.values)
        return [output, *torch.autograd.grad(output, [x, *layer.parameters()], grad)]

    want = results(experts)
    torch.testing.assert_close(results(float8.convert_to_float8_training(experts, config=NO_CASTS)), want)
    assert 18 < worst_db(want, results(convert(experts, recipe))) < 35  # Two layers' errors add up.


def test_float8_experimental_names():
    model = nn.Sequential(mlp(), mlp(), nn.Linear(16, 3))
    aligned = float8_linear_utils.filter_out_small_unaligned_layers(16)
    float8.swap_linear_with_float8_linear(
        model, float8.Float8DynamicLinear, skip_fqn_list=["0"], emulate=True, linear_layer_filter=aligned
    )
    assert [name for name, layer in model.named_modules() if type(layer) is float8.Float8DynamicLinear] == [
        "1.0",
        "1.2",
    ]
    assert not float8_linear_utils.get_float8_layers(model) and model[1][0].config.emulate
    layer = float8_linear_utils.get_float8_linear(float8_linear_utils.LinearType.DELAYED, model[2])
    assert layer.config == config_of("delayed") and layer.weight is not model[2].weight


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_automatic_filter_is_torchaos(recipe):
    from torchao.float8 import _auto_filter_for_recipe

    ours, theirs = float8._auto_filter_for_recipe(recipe, ["head"]), _auto_filter_for_recipe(recipe, ["head"])
    sizes = (1024, 2048, 4096, 4100, 8192)
    cases = [(nn.Linear(k, n, device="meta"), name) for k in sizes for n in sizes for name in ("a", "head")]
    assert [ours(*case) for case in cases] == [theirs(*case) for case in cases]


def float8_of(x):
    return Float8Tensor.to_float8(x, float8_utils.tensor_to_scale(x, E4M3), E4M3)


def test_a_float8_tensor_prints_saves_and_copies():
    x, amax, file = torch.randn(4, 6, dtype=torch.bfloat16), torch.zeros(1), io.BytesIO()
    tensor = Float8Tensor.to_float8(x, torch.tensor([16.0]), E4M3, amax)
    assert tensor.dtype == x.dtype and amax == x.abs().max() and "float8_e4m3fn" in repr(tensor)
    torch.save(tensor, file)
    file.seek(0)
    want = tensor.to_original_precision()
    copies = [torch.load(file), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)), tensor.clone()]
    for each in (*copies, tensor.t().reshape(6, 2, 2).flatten(1).t(), tensor.float().bfloat16()):
        assert type(each) is Float8Tensor and torch.equal(each.to_original_precision(), want)
    with pytest.raises(NotImplementedError, match="to_original_precision"):
        tensor + 1


def test_float8_tensors_multiply_and_pass_gradients():
    a, b, bias = torch.randn(5, 7, requires_grad=True), torch.randn(3, 7), torch.randn(3)
    for left in (float8_of(a), Float8Tensor.to_float8(a, 448 / a.abs().amax(1, keepdim=True), E4M3)):
        output = nn.functional.linear(left, float8_of(b), bias)
        want = nn.functional.linear(left.to_original_precision(), float8_of(b).to_original_precision(), bias)
        torch.testing.assert_close(output, want)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), a, retain_graph=True) for y in (output, want)))


def test_diagnosis_counts_clipped_and_flushed_values():
    model = nn.ModuleDict({"used": nn.Linear(4, 8), "idle": nn.Linear(4, 4)})
    convert(model, "static")
    with float8.diagnose(model) as diagnosis:
        model.used(torch.tensor([[1.0, 100.0, 1e-9, 0.0]])).backward(torch.randn(1, 8))
    losses = diagnosis.layers["used"]
    assert (losses["input"].clipped, losses["input"].flushed) == (0.25, 0.25) and losses["output"].db < 5
    assert losses["weight"].db > 25 and losses["grad_output"].values == 8 and losses["weight"].clipped == 0
    assert "25.00%" in repr(diagnosis) and "idle     never called" in repr(diagnosis)
    assert model.used._observer is None


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_dynamic_scales_clip_nothing(recipe):
    layer = convert(nn.Linear(150, 130), recipe)
    with float8.diagnose(layer) as diagnosis:
        layer(torch.randn(9, 150)).backward(torch.randn(9, 130))
    assert [(loss.clipped, loss.db > 24) for loss in diagnosis.layers[""].values()] == [(0, True)] * 4
