"""`options={"freeze": True}`."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel.runtime import frozen


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(24, 32), nn.Linear(24, 32, bias=False), nn.Linear(24, 32)
        self.out, self.norm = nn.Linear(32, 70), nn.BatchNorm1d(70)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        heads = [layer(x).view(1, -1, 2, 16).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        return self.norm(self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(-1, 32)))


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def preparations(monkeypatch):
    """Weak references to the constants of each run of a `prepare`."""
    made, entry = [], frozen._Entry

    def noted(state, constants, *rest):
        made.append([weakref.ref(each) for each in constants])
        return entry(state, constants, *rest)

    monkeypatch.setattr(frozen, "_Entry", noted)
    return made


def freeze(model, **options):
    return firesteel.compile(model, fullgraph=True, options={"freeze": True}, **options)


def agree(compiled, model, *inputs):
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)
    assert firesteel.stats(compiled).compilations and not firesteel.stats(compiled).library_ops


def test_layers_are_merged_and_batch_norm_is_folded(preparations):
    model = Attention().eval()
    compiled = freeze(model)
    for _ in range(2):
        agree(compiled, model, torch.randn(21, 24))
    assert firesteel.stats(compiled).kernels == 3
    assert len(preparations) == 1


def test_sizes_may_vary(preparations):
    model = Attention().eval()
    compiled = freeze(model, dynamic=True)
    for rows in (21, 2, 5, 131):
        agree(compiled, model, torch.randn(rows, 24))
    assert len(preparations) == 1


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(5, 17), (1301, 203)])
def test_packed_weights_serve_any_number_of_rows(depth, columns, transposed, preparations):
    weight = nn.Parameter((torch.randn(columns, depth).t() if transposed else torch.randn(depth, columns)) / depth)

    def twice(x):
        return (x @ weight).relu() + x.flip(0) @ weight

    compiled = firesteel.compile(twice, fullgraph=True, dynamic=True, options={"freeze": True, "check_bounds": True})
    for rows in (23, 2, 109, 199, 1103):
        agree(compiled, twice, torch.randn(rows, depth))
    assert [len(constants) for constants in preparations] == [1]


def test_batch_norm_is_folded_into_a_convolution():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16))
    x = torch.randn(2, 3, 7, 7).contiguous(memory_format=torch.channels_last)
    model(x)
    compiled = freeze(model.eval())
    agree(compiled, model, x)
    without_norms = freeze(model[::2])
    without_norms(x)
    assert firesteel.stats(compiled).kernels == firesteel.stats(without_norms).kernels


def _step(model, **options):
    with torch.enable_grad():
        model(torch.randn(3, 24)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1, **options).step()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(Attention().state_dict()),
    "optimizer": _step,
    "fused_optimizer": lambda model: _step(model, fused=True),
    "running_statistics": lambda model: (model.train()(torch.randn(9, 24)), model.eval()),
    "one_element": lambda model: model.value.weight[3, 5].add_(1),
    "new_parameter": lambda model: setattr(model.key, "weight", nn.Parameter(torch.randn(32, 24))),
    "new_data": lambda model: setattr(model.key.weight, "data", torch.randn(32, 24)),
    "to_and_back": lambda model: model.half().float(),
    "buffer": lambda model: model.norm.running_mean.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_seen(change):
    model, x = Attention().eval(), torch.randn(21, 24)
    compiled = freeze(model)
    agree(compiled, model, x)
    CHANGES[change](model)
    agree(compiled, model, x)


def test_modules_that_share_code_keep_their_own_constants_while_they_live(preparations):
    models, x = [Attention().eval() for _ in range(2)], torch.randn(21, 24)
    weights = [dict(model.named_parameters()) for model in models]
    compiled = freeze(lambda weights, x: F.linear(x, weights["query.weight"] * 2))
    for position in (0, 1, 0, 1):
        agree(compiled, lambda own, x: F.linear(x, own["query.weight"] * 2), weights[position], x)
    assert len(preparations) == 2
    del models[1], weights[1]
    gc.collect()
    assert [all(each() is None for each in constants) for constants in preparations] == [False, True]


def test_a_result_that_is_constant_is_new_in_each_call():
    model = nn.Linear(4, 4)
    compiled = freeze(lambda: ((model.weight.exp() + 1).t(), model.bias))
    compiled()[0].zero_()
    agree(compiled, lambda: ((model.weight.exp() + 1).t(), model.bias))


def test_a_buffer_that_the_graph_writes_is_not_frozen():
    model, twin = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    compiled = freeze(model)
    for _ in range(3):
        agree(compiled, twin, torch.randn(5, 4))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_gradients_still_reach_the_weights():
    model, x = nn.Linear(4, 20), torch.randn(3, 4)
    with torch.enable_grad():
        freeze(model)(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(20, 4))


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model = Attention().eval()
        agree(freeze(model), model, torch.randn(21, 24))
