"""Attention with dropout is fused on a CPU, and still gives eager's values, gradients and random stream."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import firesteel


def outcome(function, length, mask, key_heads=4, twice=False):
    torch.manual_seed(length)
    inputs = [torch.randn(2, length, heads, 12, requires_grad=True) for heads in (4, key_heads, key_heads)]
    result = function(*inputs, mask and mask(length))
    grads = torch.autograd.grad(result, inputs, torch.randn(result.shape), create_graph=twice)
    if twice:
        grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)
    return result, result.stride(), grads, torch.get_rng_state()


def attention(**options):
    def attend(query, key, value, mask):
        heads = [each.transpose(1, 2) for each in (query, key, value)]
        return F.scaled_dot_product_attention(*heads, mask, 0.25, **options)

    return attend


def check(function, lengths=(19,), mask=None, fused=True, options=None, **how):
    compiled = firesteel.compile(function, fullgraph=True, **options or {})
    for length in lengths:
        got, expected = (outcome(each, length, mask, **how) for each in (compiled, function))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert firesteel.stats(compiled).compilations == 1
    if fused:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            outcome(compiled, length, mask, **how)
        assert max(saved) < 2 * 4 * length * length * torch.float32.itemsize, "the matrix of weights was saved"
        assert firesteel.stats(compiled).library_ops == []


def padding(length):
    """The first of the batch sees no key at all."""
    return torch.arange(length) < torch.tensor([0, length - 3]).view(2, 1, 1, 1)


def test_a_padding_mask_with_symbolic_sizes():
    check(attention(), (19, 37), padding, options={"dynamic": True})


def test_causal_grouped_queries():
    check(attention(is_causal=True, enable_gqa=True, scale=0.4), key_heads=2)


def test_an_added_mask_for_each_head():
    check(attention(), mask=lambda length: torch.randn(4, 1, length))


def test_inside_a_checkpoint():
    check(lambda *inputs: checkpoint(attention(), *inputs, use_reentrant=False).sin(), fused=False)


def test_second_derivatives():
    check(attention(), mask=padding, fused=False, options={"backend": "aot_eager"}, twice=True)


def test_writes_that_eager_allows_afterwards():
    def attend(query, key, value, mask):
        query = query * 2
        result = attention()(query, key, value, mask)
        query.zero_(), mask.zero_()
        return result.add_(1)

    check(attend, mask=lambda length: torch.randn(length, length), fused=False, options={"backend": "aot_eager"})


def test_a_mask_with_a_gradient_is_left_to_pytorchs_steps():
    check(
        lambda query, *rest: attention()(query, *rest[:2], query[0, :, 0, :5]),
        (5,),
        options={"backend": "eager"},
        fused=False,
    )


def test_a_mask_together_with_is_causal_is_refused_as_in_eager():
    for function in (attention(is_causal=True), firesteel.compile(attention(is_causal=True), backend="eager")):
        with pytest.raises(RuntimeError, match="attn_mask should not be set"):
            outcome(function, 5, padding)
