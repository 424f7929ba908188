import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from passes.pass_helpers import aten, joint, operators, partitioned, split, trace
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.passes import MissingValue
from firesteel.passes.min_cut import SINK, SOURCE, Network


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_cut_is_minimal_and_nearest_to_the_sink():
    draw = random.Random(0)
    for _ in range(150):
        inner = range(6)
        edges = [(a, b, draw.randint(1, 5)) for a in (SOURCE, *inner) for b in (*inner, SINK) if draw.random() < 0.4]
        network = Network()
        for edge in edges:
            network.connect(*edge)
        sides = [{SINK, *some} for size in range(7) for some in itertools.combinations(inner, size)]
        weights = [sum(room for a, b, room in edges if a not in side and b in side) for side in sides]
        assert network.sink_side() == sides[weights.index(min(weights))]


def test_a_long_chain_needs_no_recursion():
    network = Network()
    for tail, head in itertools.pairwise([SOURCE, *range(20000), SINK]):
        network.connect(tail, head, 1 if tail == 9999 else math.inf)
    assert len(network.sink_side()) == 10001


def test_a_pointwise_chain_saves_one_tensor():
    parts, saved = partitioned(lambda x: (x.sin().cos().tanh().exp().sum(),), torch.randn(5, 7))
    assert len(saved) == 1 and operators(parts.backward)["sin"] >= 1


def test_without_rewriting_eagers_values_are_saved():
    parts, saved = partitioned(lambda x: (x.sin().cos().softmax(0).sum(),), torch.randn(5, 7), rewrite=False)
    assert len(saved) == 3 and "_softmax" in operators(parts.forward)


def test_products_and_reductions_are_not_recomputed():
    def function(x, w):
        return (F.layer_norm(F.gelu(x @ w), (64,)).sin().mean(1),)

    parts, saved = partitioned(function, torch.randn(32, 2), torch.randn(2, 64))
    assert operators(parts.backward)["mm"] == 2
    assert sum(t.shape == (32, 64) for t in saved) == 1


@pytest.mark.parametrize(("rows", "kept"), [(16, 2), (1024, 1)])
def test_a_large_activation_is_recomputed_for_the_product_that_reads_it(rows, kept):
    def function(x, up, down):
        return (F.gelu(x @ up) @ down,)

    _, saved = partitioned(function, torch.randn(rows, 2), torch.randn(2, 256), torch.randn(256, 2) / 256)
    assert sum(t.shape == (rows, 256) for t in saved) == kept


def test_float8_costs_one_byte():
    def function(x, w):
        return ((x * 3).to(torch.float8_e4m3fn).float() * w,)

    _, saved = partitioned(function, torch.randn(64), torch.randn(()))
    assert [t.dtype for t in saved if t.numel() == 64] == [torch.float8_e4m3fn]


def test_a_dropout_mask_is_saved_as_booleans_and_never_redrawn():
    gm, outputs = joint(lambda x: (x * aten.bernoulli.p(x.detach(), 0.5) / 0.5,), torch.randn(99))
    parts = split(gm, 1, outputs)
    result, mask = parts.forward(torch.ones(99))
    assert mask.dtype == torch.bool and torch.equal(parts.backward(mask, torch.ones(99))[0], result)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ((x + y).sin(),),
        lambda x, y: ((x * 1).sin() + y.clone().cos(),),
        lambda x, y: (x + y, (x + y).sin()),
        lambda x, y: (x.exp().clone(), y * 2),
        lambda x, y: (x.exp().sum() * 1 + y.sum(), x.exp()),
    ],
)
def test_what_eager_does_not_save_may_be_overwritten_before_backward(function):
    partitioned(function, torch.randn(4, 3), torch.randn(4, 3))


@pytest.mark.parametrize("make", [lambda t: t, lambda t: t[:, ::2], lambda t: t[:1].expand(4, 6)])
def test_the_old_contents_of_a_written_input_are_saved(make):
    def function(x, state, grad):
        result, gradient = x * state, grad * state
        return result, gradient

    state = torch.randn(4, 6)
    view = make(state)
    gm = trace(function, view.clone(), view, view.clone())
    inputs = gm.graph.find_nodes(op="placeholder")
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(aten.copy_.default, (inputs[1], inputs[0])).meta["val"] = inputs[1].meta["val"]
    parts = split(gm, 2, 1)
    (write,) = parts.forward.graph.find_nodes(op="call_function", target=aten.copy_.default)
    parts.forward.graph.erase_node(write)
    want = view.clone()
    _, saved = parts.forward(want, view)
    state.zero_()
    assert saved.stride() == view.stride()
    assert torch.equal(parts.backward(saved, torch.ones_like(want))[0], want)


def test_writes_and_asserts_of_the_backward_stay_in_it():
    def function(x, grad, peak):
        result = x.sin()
        aten._assert_async.msg((x < 9).all(), "small")
        gradient = grad * x.cos()
        peak.copy_(x.amax())
        return result, gradient

    gm = trace(function, torch.ones(3), torch.ones(3), torch.ones(()))
    for node in list(gm.graph.nodes)[4:]:
        node.meta["backward"] = True
    parts, peak = split(gm, 1, 1), torch.zeros(())
    assert operators(parts.forward) == {"sin": 1}
    parts.backward(*parts.forward(torch.full((3,), 2.0))[1:], torch.ones(3), peak)
    assert peak == 2 and operators(parts.backward)["_assert_async"] == 1


def _checkpoint_each_product(gm):
    region = 0
    for node in gm.graph.nodes:
        if node.op == "call_function" and not node.meta.get("backward"):
            node.meta["recompute"] = 1 + region // 2
            region += node.target is aten.tanh.default


def test_checkpointed_regions_are_recomputed_from_their_own_inputs():
    def function(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return (x.sum(),)

    parts, saved = partitioned(function, torch.randn(16, 4), torch.randn(4, 4), prepare=_checkpoint_each_product)
    assert sum(t.shape == (16, 4) for t in saved) <= 4
    assert operators(parts.backward)["mm"] > 12


def test_symbolic_sizes_reach_the_backward():
    def function(x, w):
        return (F.layer_norm(x.flatten(0, 1).sin(), (4,), w).mean(0) * x.shape[1],)

    other = torch.randn(2, 7, 4), torch.randn(4)
    partitioned(function, torch.randn(3, 5, 4), torch.randn(4), symbolic=True, also=[other])


def test_another_backward_uses_the_same_saved_values():
    def function(x, w):
        hidden = (x @ w).tanh()
        return hidden.sum(0).sin(), (hidden * x).exp()

    x, w = torch.randn(3, 3), torch.randn(3, 3)
    parts = split(joint(function, x, w)[0], 2, 2)
    saved = parts.forward(x, w)[2:]
    for used in (0, 1):
        backward, extra = parts.backward_for(joint(function, x, w, used=[used])[0])
        leaves = [t.clone().requires_grad_() for t in (x, w)]
        root = function(*leaves)[used]
        assert not extra and operators(backward)["mm"] == 2
        torch.testing.assert_close(backward(*saved, root.detach()), torch.autograd.grad(root, leaves, root.detach()))


def test_another_backward_recomputes_what_was_not_saved_but_never_redraws():
    def function(x, y):
        return x.sin(), (y + 1).sin(), (y + torch.rand(3)).sin()

    x, y = torch.randn(3), torch.randn(3)
    parts = split(joint(function, x, y, used=[0])[0], 2, 3)
    backward, extra = parts.backward_for(joint(function, x, y, used=[1])[0])
    assert extra == [1]
    torch.testing.assert_close(backward(*parts.forward(x, y)[3:], y, torch.ones(3))[1], (y + 1).cos())
    with pytest.raises(MissingValue, match="rand"):
        parts.backward_for(joint(function, x, y, used=[2])[0])


def test_checkpointing_saves_only_what_enters_each_block_and_its_dropout_mask():
    def function(x, w):
        for _ in range(3):
            x = checkpoint(lambda h: F.dropout(F.gelu(h @ w) @ w.t()), x, use_reentrant=False)
        return x

    x, w = torch.randn(16, 4, requires_grad=True), torch.randn(4, 32, requires_grad=True)
    forwards = []
    compiled = firesteel.compile(function, fullgraph=True, backend=lambda gm, _: forwards.append(gm) or gm)
    torch.manual_seed(1)
    (got,) = torch.autograd.grad(compiled(x, w).sum(), w)
    torch.manual_seed(1)
    torch.testing.assert_close(got, torch.autograd.grad(function(x, w).sum(), w)[0], rtol=1e-4, atol=1e-3)
    saved = [node.meta["val"] for node in forwards[0].graph.output_node().args[0][1:]]
    assert sorted(t.dtype.itemsize for t in saved if t.shape[0] == 16) == [1, 1, 1, 4, 4, 4]
    assert all(t.shape != (16, 32) for t in saved)
