import copy

import pytest
import torch
from float8.float8_helpers import RECIPES, convert, mlp, results_of, train_step, worst_db
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import float8
from firesteel.float8 import Float8Tensor
from firesteel.float8 import sync_float8_amax_and_scale_history as sync


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pair(model, recipe, **options):
    """The converted model, a twin of it, and the twin compiled."""
    twin = copy.deepcopy(model := convert(model, recipe))
    return model, twin, firesteel.compile(twin, fullgraph=True, **options)


def assert_products_are_ours(compiled, compilations):
    stats = firesteel.stats(compiled)
    assert stats.compilations == compilations and not stats.graph_breaks and stats.kernels
    assert not [name for name in stats.library_ops if "scaled_mm" in name]


def assert_same_state(model, twin):
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "native"])
def test_delayed_scaling_compiles_twice_and_agrees_with_eager(backend):
    model, twin, step = pair(nn.Sequential(*mlp(), nn.Sigmoid()), "delayed", backend=backend)
    effective = []
    for amax in (4, 100, 1, 1):
        x = torch.rand(9, 16)
        x[0, 0] = amax
        want, got = model(x), step(x)
        for output, owner in ((want, model), (got, twin)):
            output.square().mean().backward()
            sync(owner)
        assert worst_db([want, *(p.grad for p in model.parameters())], [got, *(p.grad for p in twin.parameters())]) > 50
        assert_same_state(model, twin)
        effective.append(448 / twin[0].fp8_scale_input.item())
    assert effective == pytest.approx([4, 100, 100, 100]) and firesteel.stats(step).compilations == 2
    if backend == "native":
        assert_products_are_ours(step, 2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_agrees_with_eager(recipe):
    tokens, inputs, outputs = 67, 150, 133
    model, _, step = pair(nn.Linear(inputs, outputs), recipe)
    x, grad = torch.randn(2, tokens, inputs), torch.randn(2, tokens, outputs)
    assert worst_db(results_of(model, x, grad), results_of(step, x, grad)) > 100
    assert_products_are_ours(step, 1)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(recipe, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, _, step = pair(nn.Linear(32, 48, bias=False, dtype=dtype), recipe)
    x, grad = torch.randn(16, 32, dtype=dtype), torch.randn(16, 48)
    with torch.autocast("cpu", enabled=autocast):
        assert worst_db(results_of(model, x, grad), results_of(step, x, grad)) > 50
    assert_products_are_ours(step, 1)


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_batches_of_any_size(recipe):
    model, _, step = pair(nn.Linear(32, 16), recipe)
    for tokens in (5, 7, 9, 0):
        x, grad = torch.randn(tokens, 32), torch.randn(tokens, 16)
        torch.testing.assert_close(results_of(step, x, grad), results_of(model, x, grad))
    assert firesteel.stats(step).compilations == 3


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return checkpoint(self.layer, self.layer(x).relu(), use_reentrant=False)


def test_reuse_checkpointing_accumulation_and_evaluation():
    model, twin, step = pair(Reusing(), "delayed")
    for size in (1, 3, 2):
        batches = torch.randn(2, 8, 16) * size
        for call, owner in ((model, model), (step, twin)):
            for x in batches:
                call(x).square().sum().backward()
            with torch.no_grad():
                call(batches[0] * 100)
            sync(owner)
        assert_same_state(model, twin)
    assert worst_db([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()]) > 50


def test_only_a_running_maximum_may_be_written_under_checkpointing():
    def region(x, largest):
        torch.maximum(largest, largest + x.detach().amax(), out=largest)
        return x.sin()

    compiled = firesteel.compile(lambda *args: checkpoint(region, *args, use_reentrant=False), fullgraph=True)
    with pytest.raises(firesteel.GraphBreakError, match="repeated-side-effect"):
        compiled(torch.ones(2, requires_grad=True), torch.zeros(1))


def test_a_forgotten_sync_is_an_error():
    _, twin, step = pair(nn.Linear(16, 16), "delayed")
    optimizer, x = torch.optim.SGD(twin.parameters(), 0.1), torch.randn(4, 16)
    for synced in (True, True, False):
        train_step(step, optimizer, x, sync=synced)
    with pytest.raises(AssertionError, match="call sync_float8_amax_and_scale_history"):
        step(x)
    sync(twin)
    assert step(x).isfinite().all()
    assert_products_are_ours(step, 2)


def test_a_step_with_nan_does_not_poison_the_next():
    model, twin, step = pair(nn.Linear(16, 16), "delayed")
    for size in (1, torch.nan, torch.inf, 2):
        x = torch.randn(4, 16) * size
        for call in (model, step):
            call(x).square().sum().backward()
            sync(call)
        assert_same_state(model, twin)
    assert_products_are_ours(step, 2)


def test_a_whole_training_step_is_one_graph():
    model = convert(nn.Linear(16, 16), "delayed")
    twin, step = copy.deepcopy(model), firesteel.compile(train_step, fullgraph=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for x in torch.randn(4, 8, 16):
        torch.testing.assert_close(step(twin, optimizers[1], x), train_step(model, optimizers[0], x))
    assert_same_state(model, twin)
    assert_products_are_ours(step, 2)


def test_float8_tensors_pass_in_and_out():
    def scaled_again(tensor):
        return Float8Tensor.to_float8(tensor.t().to_original_precision() * 3, torch.tensor(8.0), torch.float8_e5m2)

    x = torch.randn(4, 6, requires_grad=True)
    tensor, compiled = (
        Float8Tensor.to_float8(x, torch.tensor(16.0), torch.float8_e4m3fn),
        firesteel.compile(scaled_again, fullgraph=True),
    )
    got, want = compiled(tensor), scaled_again(tensor)
    assert type(got) is Float8Tensor and torch.equal(got, want) and firesteel.stats(compiled).kernels
    got.to_original_precision().sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))


@pytest.mark.parametrize("family", ["encoder", "gpt2", "mixtral"])
def test_real_layers_compile_whole(family):
    import transformers

    if family == "encoder":
        model = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    elif family == "gpt2":
        config = transformers.GPT2Config(n_embd=32, n_head=2, resid_pdrop=0)
        model = transformers.models.gpt2.modeling_gpt2.GPT2MLP(64, config)
    else:
        config = transformers.MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=4)
        model = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.1)
    model, _, step = pair(model, "tensorwise")
    assert float8.conversion_report(model).converted
    x, grad = torch.randn(2, 8, 32), torch.randn(2, 8, 32)
    assert worst_db(results_of(model, x, grad), results_of(step, x, grad)) > 40
    assert_products_are_ours(step, 1)
