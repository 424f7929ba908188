import pytest
import torch
import torch.nn.functional as F
from passes.pass_helpers import aten, operators, optimised, trace, verify_each_change

from firesteel.passes import simplify
from firesteel.passes.verify import MalformedGraph, verify


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_neutral_operands_and_idle_copies_go():
    def function(x):
        y = (x * 1 / torch.ones(3)[None] - 0).clone().t().t().detach() ** 1
        return (y / (1.0 * torch.ones(2, 3))).sin()

    assert operators(optimised(function, torch.randn(2, 3))) == {"sin": 1}


def test_adding_zero_stays_for_floats_and_goes_for_integers():
    x = torch.tensor([-0.0, 1.0])
    gm = optimised(lambda x: (x + torch.zeros(2)).signbit(), x)
    assert gm(x)[0].tolist() == [False, False]
    assert operators(optimised(lambda n: (n + 0).neg(), torch.arange(3))) == {"neg": 1}


def test_no_ops_keep_dtype_shape_strides_and_ownership():
    def function(x, n):
        y = x.sin()
        return x * 1, x * torch.ones(4, 2, 3), n / 1, n * 1.0, x.t().contiguous(), y, y.clone(), y.detach(), x * 0

    optimised(function, torch.tensor([[1, torch.inf, -2], [0, torch.nan, 3]]), torch.arange(3))


def test_a_copy_of_a_part_does_not_keep_the_whole_alive():
    (result,) = optimised(lambda x: x.sin()[:2].clone(), torch.randn(100))(torch.randn(100))
    assert result.untyped_storage().nbytes() == 8


def test_a_copy_stays_under_as_strided():
    x = torch.arange(10.0)
    optimised(lambda x: x.clone().as_strided((2,), (1,), 1) * 2, x[:5], also=[(x[3:8],)])


def test_the_source_of_a_write_stays_apart_from_the_inputs():
    def swap(a, b):
        old_a, old_b = a.clone(), b.clone()
        a.copy_(old_b)
        b.copy_(old_a)
        return ()

    a, b = torch.zeros(2), torch.ones(2)
    simplify(trace(swap, a, b), verify_each_change)(a, b)
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])


def test_equal_calls_merge_unless_both_are_returned():
    assert operators(optimised(lambda x: x.sin() + x.sin(), torch.randn(3)))["sin"] == 1
    optimised(lambda x: (x.sin(), x.sin(), x.sin()[1:], *x.sort(), *x.sort()), torch.randn(3))
    assert operators(optimised(lambda x: x.sort()[0] + x.sort()[0], torch.randn(3)))["sort"] == 1


def test_constants_that_compare_equal_are_not_merged():
    def function(x, n):
        return torch.stack([x.copysign(0.0), x.copysign(-0.0)]), (n + 2**24 + 1) - (n + 2**24 + 1.0)

    optimised(function, torch.ones(3), torch.arange(3), tolerance=0)


def test_random_calls_and_asserts_are_neither_merged_nor_dropped():
    def function(x):
        torch.randn(2)
        aten._assert_async.msg((x > 0).all(), "positive")
        aten._assert_async.msg((x > 0).all(), "positive")
        return torch.rand(3) - torch.rand(3)

    gm = simplify(trace(function, torch.ones(3)), verify_each_change)
    assert [operators(gm)[name] for name in ("randn", "rand", "_assert_async")] == [1, 2, 2]
    with pytest.raises(RuntimeError, match="positive"):
        gm(-torch.ones(3))


def test_costly_constants_are_folded_and_never_handed_out():
    def function(x):
        steps = torch.arange(4).cumsum(0)
        return x + steps * 2, steps.flip(0), x * torch.arange(4)

    gm = optimised(function, torch.randn(4))
    assert "cumsum" not in operators(gm)
    gm(torch.randn(4))[1].zero_()
    assert gm(torch.randn(4))[1].tolist() == [6, 3, 1, 0]


def test_a_constant_that_raises_still_does():
    gm = simplify(trace(lambda x: x + (torch.ones(2).long() // torch.zeros(2).long()).sum(), torch.ones(2)))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        gm(torch.ones(2))


def test_a_tied_embeddings_gradient_is_scattered_onto_the_product():
    def function(a, b, rows, grad):
        return a @ b + aten.embedding_dense_backward(grad, rows, 5, -1, False)

    gm = optimised(function, torch.randn(5, 2), torch.randn(2, 3), torch.tensor([4, 1, 4]), torch.randn(3, 3))
    assert operators(gm) == {"mm": 1, "index_put": 1}


def test_subgraphs_are_optimised():
    def function(x):
        return torch.ops.higher_order.cond(x.sum() > 0, lambda x: (x.softmax(0),), lambda x: ((x * 1).sin(),), (x,))

    gm = optimised(function, torch.ones(3), also=[(-torch.ones(3),)])
    assert "_softmax" not in operators(gm.true_graph_0)
    assert operators(gm.false_graph_0) == {"sin": 1}


def test_the_verifier_names_the_stage():
    gm = trace(lambda x: x.sum(0), torch.ones(2, 3))
    (node,) = gm.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    node.args = (node.args[0], [1])
    with pytest.raises(MalformedGraph, match="after a_rule: .* is noted as"):
        verify(gm.graph, after="a_rule")


def _attend(mask_of, copies=1):
    def function(q, k, v):
        q, k, v = (t.requires_grad_() for t in (q.detach(), k.detach(), v.detach()))
        batch, heads, length, width = k.shape
        spread = (t[:, :, None].expand(batch, heads, copies, length, width).flatten(1, 2) for t in (k, v))
        result = F.scaled_dot_product_attention(q, *(spread if copies > 1 else (k, v)), attn_mask=mask_of(length))
        return result.detach(), *torch.autograd.grad(result, (q, k, v), result.detach().sin())

    return function


def _attention_inputs(length, copies=1, batch=3):
    return [torch.randn(batch, heads, length, 8) for heads in (2 * copies, 2, 2)]


def _attention_calls(gm):
    calls = [node for node in gm.graph.nodes if "flash_attention" in str(node.target)]
    assert len(calls) == 2
    return calls


def _positions(n):
    return torch.arange(n)[:, None], torch.arange(n)[None]


def _packed_causal(n):
    """As transformers makes it: causal within each run of consecutive positions."""
    positions = torch.arange(n)[None].expand(3, -1) + 0
    runs = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    batch, (i, j) = torch.arange(3)[:, None, None, None], (t[None, None] for t in _positions(n))
    return (
        i.new_ones((), dtype=torch.bool)
        & (positions[batch, j] <= positions[batch, i])
        & (runs[batch, i] == runs[batch, j])
    )


MASKS = {
    "comparison": (lambda n: torch.ge(*_positions(n)), True),
    "triangle": (lambda n: torch.ones(n, n, dtype=torch.bool).tril(), True),
    "additive": (lambda n: torch.full((n, n), -torch.inf).triu(1), True),
    "packed": (_packed_causal, True),
    "open": (lambda n: (torch.arange(n) >= 0).expand(n, n), False),
    "window": (lambda n: torch.ge(*_positions(n)) & (torch.sub(*_positions(n)) < 3), None),
    "one ahead": (lambda n: torch.ones(n, n, dtype=torch.bool).tril(1), None),
    "finite": (lambda n: torch.full((n, n), -3.0).triu(1), None),
    "upside down": (lambda n: torch.le(*_positions(n)), None),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_only_provably_causal_or_open_masks_are_folded(name, symbolic):
    mask_of, causal = MASKS[name]
    also = [_attention_inputs(7)] if symbolic else []
    for call in _attention_calls(optimised(_attend(mask_of), *_attention_inputs(5), symbolic=symbolic, also=also)):
        assert (call.kwargs.get("attn_mask") is None) == (causal is not None)
        assert causal is None or call.args[-1] is causal


@pytest.mark.parametrize("symbolic", [False, True])
def test_copied_heads_become_grouped_queries(symbolic):
    gm = optimised(_attend(lambda n: None, copies=3), *_attention_inputs(5, 3, batch=4), symbolic=symbolic)
    forward, backward = _attention_calls(gm)
    assert forward.args[1].op == forward.args[2].op == backward.args[2].op == backward.args[3].op == "placeholder"
    assert "sum" not in operators(gm)


def test_heads_tiled_in_the_other_order_are_not_grouped():
    def function(q, k, v):
        tiled = (t[:, None].expand(3, 2, 2, 5, 8).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(q, *tiled)

    assert operators(optimised(function, *_attention_inputs(5, 2)))["clone"] == 2
