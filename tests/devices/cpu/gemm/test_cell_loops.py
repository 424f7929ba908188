import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import firesteel

LAYERS = {
    "lstm": lambda width: nn.LSTM(5, width, 2, bidirectional=True, batch_first=True),
    "gru": lambda width: nn.GRU(5, width, 2, bidirectional=True),
    "tanh": lambda width: nn.RNN(5, width, bias=False),
    "relu": lambda width: nn.RNN(5, width, nonlinearity="relu", batch_first=True),
}


def inputs_for(layer, steps, batch):
    x = torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), 5, requires_grad=True)
    shape = layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size
    states = [torch.randn(shape, requires_grad=True) for _ in range(2)]
    return x, tuple(states) if isinstance(layer, nn.LSTM) else states[0]


def assert_trains_as_eager(compiled, layer, inputs, order=1):
    leaves, found = [*tree_leaves(inputs), *layer.parameters()], []
    for function in (compiled, layer):
        torch.manual_seed(0)
        results = outputs = tree_leaves(function(*inputs))
        for remaining in reversed(range(order)):
            loss = sum((each.cos() * (1 + number)).sum() for number, each in enumerate(results))
            results = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        found.append((outputs, results, [each.stride() for each in outputs]))
    torch.testing.assert_close(*found, rtol=2e-4, atol=2e-4)


def has_the_routine(compiled):
    return not any("rnn" in name or "firesteel" in name for name in firesteel.stats(compiled).library_ops)


@pytest.mark.parametrize("name", LAYERS)
def test_ragged_sizes_and_a_length_that_varies(name):
    layer = LAYERS[name](70 if name in ("lstm", "gru") else 19)
    compiled = firesteel.compile(layer, fullgraph=True)
    for steps, batch in [(7, 53), (4, 3), (11, 2)]:
        assert_trains_as_eager(compiled, layer, inputs_for(layer, steps, batch))
    assert firesteel.stats(compiled).compilations == 2 and has_the_routine(compiled)


def test_inference_one_step_and_checked_accesses():
    for layer in (LAYERS["lstm"](21), LAYERS["gru"](16)):
        compiled, inputs = (
            firesteel.compile(layer, fullgraph=True, options={"check_bounds": True}),
            inputs_for(layer, 1, 1),
        )
        with torch.no_grad():
            torch.testing.assert_close(compiled(*inputs), layer(*inputs))
        assert has_the_routine(compiled)
    assert_trains_as_eager(compiled, layer, inputs_for(layer, 3, 7))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_second_derivatives(name):
    layer = getattr(nn, name.upper())(5, 3, bidirectional=True)
    assert_trains_as_eager(firesteel.compile(layer, fullgraph=True), layer, inputs_for(layer, 3, 2), order=2)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_pytorch_can_run_the_graph(name):
    layer = LAYERS[name](3)
    assert_trains_as_eager(
        firesteel.compile(layer, fullgraph=True, backend="aot_eager"), layer, inputs_for(layer, 3, 2)
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_tangent_goes_through_the_layers_own_steps():
    layer, x = nn.GRU(5, 3), torch.randn(3, 2, 5)

    @torch.no_grad()
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x + 1))[0]).tangent

    torch.testing.assert_close(firesteel.compile(tangent, fullgraph=True)(x), tangent(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_other_layers_are_left_to_pytorch():
    x = torch.randn(3, 2, 5)
    for layer, given in [(nn.LSTM(5, 4, proj_size=2), x), (nn.GRU(5, 4).double(), x.double())]:
        torch.testing.assert_close(firesteel.compile(layer, fullgraph=True)(given), layer(given))
    with pytest.raises(RuntimeError):
        weights = [torch.randn(12, 5), torch.randn(12, 3)]
        firesteel.compile(torch.gru)(x, torch.zeros(1, 2, 4), weights, False, 1, 0.0, False, False, False)
