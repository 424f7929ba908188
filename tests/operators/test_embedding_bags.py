"""The gradient of an embedding bag's table is compiled, for sums and means."""

import pytest
import torch
import torch.nn.functional as F

import firesteel

CASES = {
    "sum": {"mode": "sum"},
    "weighted, with padding": {"mode": "sum", "padding_idx": 2},
    "mean, with padding and the last offset": {"mode": "mean", "padding_idx": 2, "include_last_offset": True},
    "maximum": {"mode": "max"},
    "scaled by frequency": {"mode": "sum", "scale_grad_by_freq": True},
}


def gradients(function, count, name):
    """There are empty bags at the start, in the middle and at the end, and a bag of nothing but padding."""
    torch.manual_seed(count)
    table, weights = torch.randn(7, 11, requires_grad=True), torch.randn(count, requires_grad=True)
    indices, offsets = torch.randint(7, (count,), dtype=torch.int32), [0, 0, 1, 4, 4, count - 2, count]
    indices[0] = 2
    offsets = torch.tensor(offsets + [count] * ("last offset" in name), dtype=torch.int32)
    result = function(indices, table, offsets, weights if "weighted" in name else None)
    result.backward(torch.randn(result.shape))
    return result, table.grad, weights.grad


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    def bags(indices, table, offsets, weights):
        return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **CASES[name])

    compiled = firesteel.compile(bags, fullgraph=True, dynamic=name == "sum")
    for count in (13, 30) if name == "sum" else (13,):
        torch.testing.assert_close(gradients(compiled, count, name), gradients(bags, count, name))
    stats = firesteel.stats(compiled)
    assert stats.compilations == 1
    assert ("aten._embedding_bag_backward.default" in stats.library_ops) == (name in ("maximum", "scaled by frequency"))
