import pytest
import torch
import torch.nn.functional as F
from passes.pass_helpers import assert_same, aten, operators, optimised, trace

import firesteel
from firesteel.operators import lookup
from firesteel.passes import driver, simplify
from firesteel.passes.verify import verify


def _with_gradients(function):
    def both(*inputs):
        inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
        result = function(*inputs)
        leaves = [t for t in inputs if t.requires_grad]
        gradients = torch.autograd.grad(result, leaves, result.detach().cos(), allow_unused=True)
        return result.detach(), *[gradient for gradient in gradients if gradient is not None]

    return both


def _left_whole(gm):
    calls = [node.target for node in gm.graph.nodes if hasattr(node.target, "overloadpacket")]
    return {str(op) for op in calls if not lookup(op).is_primitive and not lookup(op).query}


def _compiled_whole(function, *inputs):
    """What is left whole of the graph that our own recorder makes, which unlike `make_fx` knows eager's strides."""
    graphs = []

    def backend(gm, examples):
        verify(gm.graph, after="simplify")
        graphs.append(gm)
        return gm

    assert_same(firesteel.compile(function, fullgraph=True, backend=backend)(*inputs), function(*inputs), inputs, 1e-4)
    (gm,) = graphs
    return _left_whole(gm)


def _inputs(batch, length, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(batch, 6, length), torch.randn(6), torch.randn(6)
    return x.to(dtype), weight.to(dtype), bias.to(dtype), torch.randint(6, (batch, length))


def _batch_norm(training):
    def function(x, w, b, t):
        statistics = b.detach().cos(), w.detach().exp()
        result, *_, mean, variance = aten._native_batch_norm_legit_functional(x, w, b, *statistics, training, 0.1, 1e-5)
        return result + (mean + variance).detach()[:, None]

    return function


LAYERS = {
    "softmax": lambda x, w, b, t: x.softmax(1) * x.transpose(1, 2).log_softmax(-1).transpose(1, 2),
    "layer_norm": lambda x, w, b, t: F.layer_norm(x.transpose(1, 2), (6,), w, b),
    "group_norm": lambda x, w, b, t: F.group_norm(x, 2, w, b),
    "batch_norm": _batch_norm(True),
    "frozen_batch_norm": _batch_norm(False),
    "cross_entropy": lambda x, w, b, t: F.cross_entropy(x[..., 0], t[:, 0], w.detach().abs(), ignore_index=2),
    "cross_entropy_2d": lambda x, w, b, t: F.cross_entropy(x, t, ignore_index=2, reduction="none"),
    "embedding": lambda x, w, b, t: F.embedding(t, x[0], padding_idx=1),
    "moments": lambda x, w, b, t: x.var(1) + x.std((0, 2)).sum() + x.logsumexp(1) + x.norm(dim=1),
    "distances": lambda x, w, b, t: F.mse_loss(x, x.flip(0) * 2) + x.norm(3, dim=1) + F.normalize(x).sum(1),
    "activations": lambda x, w, b, t: (
        F.mish(x) + F.softplus(x) + F.elu(x) + F.hardswish(x) + F.leaky_relu(F.relu6(x) - 1)
    ),
    "moves": lambda x, w, b, t: torch.stack([x[..., 1:].roll(1, 1), x[..., :-1]])[1],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_end_in_primitives(name):
    assert not _compiled_whole(_with_gradients(LAYERS[name]), *_inputs(3, 5))


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "batch_norm", "cross_entropy", "embedding"])
def test_symbolic_sizes_are_decomposed_without_guards(name):
    gm = trace(_with_gradients(LAYERS[name]), *_inputs(3, 5), symbolic=True)
    shapes = next(iter(gm.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = list(shapes.guards)
    result = simplify(gm)
    assert shapes.guards == guards and not _left_whole(result)
    torch.testing.assert_close(result(*_inputs(4, 7)), gm(*_inputs(4, 7)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [F.relu6, F.hardswish, F.elu, lambda x: F.smooth_l1_loss(x, x.flip(0) * 2)])
def test_gradients_at_nan_and_infinity(function):
    x = torch.tensor([torch.nan, 1, torch.inf, -1, -torch.inf, 0, 3, -3]).repeat(16)
    assert not _compiled_whole(_with_gradients(function), x)


def test_softmax_of_a_selection_that_may_be_empty():
    compiled = firesteel.compile(lambda x: x[x > 0].softmax(0), fullgraph=True)
    assert compiled(torch.tensor([1.0, -1.0, 1.0])).tolist() == [0.5, 0.5]
    assert compiled(-torch.ones(3)).tolist() == []


def test_an_operator_that_would_need_a_guard_is_left_whole_in_silence(capfd):
    compiled = firesteel.compile(lambda x: F.glu(x.t(), 0), fullgraph=True, dynamic=True)
    for x in (torch.randn(3, 2), torch.randn(4, 6)):
        torch.testing.assert_close(compiled(x), F.glu(x.t(), 0))
    assert not capfd.readouterr().err


def test_narrow_floats_round_once():
    x, w, b, _ = _inputs(3, 50, torch.bfloat16)
    function = LAYERS["layer_norm"]
    (got,) = optimised(function, x, w, b, x, tolerance=2e-2)(x, w, b, x)
    assert torch.equal(got, function(x.float(), w.float(), b.float(), x).bfloat16())


def test_variance_of_a_large_mean():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0)) + 1e6
    torch.testing.assert_close(simplify(trace(torch.var, x))(x)[0], x.double().var().float())


def test_results_keep_eagers_strides():
    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert not _compiled_whole(lambda x: (x.softmax(1), x.roll(1, 0), F.mish(x), aten.alias_copy(x), x.roll(0, 0)), x)


def test_lists_of_tensors_are_taken_one_by_one():
    def function(a, b):
        scaled = torch._foreach_addcdiv([a, b], [a, b], torch._foreach_add([a, b], 9), [0.5, 2.0])
        return *torch._foreach_lerp(scaled, [a, b], 0.1), *torch._foreach_norm([a, b])

    assert not _left_whole(optimised(function, torch.randn(3), torch.randn(2, 2)))


def test_what_eager_rejects_is_left_to_reject():
    gm = simplify(trace(lambda x, t: F.nll_loss(x, t), torch.randn(2, 3), torch.tensor([0, 1])))
    for target in ([0, 3], [-1, 0]):
        with pytest.raises((RuntimeError, IndexError)):
            gm(torch.randn(2, 3), torch.tensor(target))
    assert "_softmax" in operators(simplify(trace(lambda n: aten._softmax(n, 0, False), torch.arange(3))))


def test_dropout_draws_booleans():
    gm = simplify(trace(lambda x: aten.bernoulli.p(x, 0.25), torch.empty(4000)))
    (draw,) = gm.graph.find_nodes(op="call_function", target=aten.bernoulli.p)
    assert draw.meta["val"].dtype == torch.bool
    torch.manual_seed(0)
    assert gm(torch.empty(4000))[0].mean().item() == pytest.approx(0.25, abs=0.03)


def test_equal_calls_are_expanded_once(monkeypatch):
    recorded, record = [], driver.record
    monkeypatch.setattr(driver, "record", lambda *args: recorded.append(args) or record(*args))
    optimised(lambda x: x.softmax(0).softmax(0).softmax(0).softmax(1), torch.randn(2, 3))
    assert len(recorded) == 2
