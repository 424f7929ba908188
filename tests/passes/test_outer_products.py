"""Sums over a batch of outer products never compute the products."""

import pytest
import torch
from passes.pass_helpers import operators, optimised

FORMS = {
    "sum": (lambda p, w: p.sum(0), 1),
    "mean": (lambda p, w: p.flatten(1).mean(0, keepdim=True), 1),
    "weights": (lambda p, w: (w[:, None, None] * p).sum(0), 1),
    "einsum": (lambda p, w: torch.einsum("i,i...->...", w, p), 1),
    "squares": (lambda p, w: p.square().sum((1, 2)), 0),
    "norms": (lambda p, w: p.flatten(1).norm(dim=1, keepdim=True), 0),
}
OTHERS = [
    lambda p, w: p.sum(1),
    lambda p, w: (p * w[:, None]).sum(0),
    lambda p, w: p.view(8, -1).sum(0),
    lambda p, w: p.square().sum(2),
    lambda p, w: p.flatten(1).norm(1, dim=1),
    lambda p, w: torch.stack([w, w]) @ p.flatten(1),
]


def simplified(form, left_scale=1.0):
    left, right, weights = torch.randn(16, 16, 1) * left_scale, torch.randn(16, 1, 24) / left_scale, torch.rand(16)
    return optimised(lambda a, b, w: form(a @ b, w), left, right, weights)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("scale", [1.0, 1e25])
def test_the_products_are_not_computed(name, scale):
    form, gemms = FORMS[name]
    graph = simplified(form, scale)
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert max(value.numel() for value in values if isinstance(value, torch.Tensor)) <= 16 * 24
    assert operators(graph)["mm"] == gemms


@pytest.mark.parametrize("form", OTHERS)
def test_other_sums_keep_their_values(form):
    values = [node.meta.get("val") for node in simplified(form).graph.nodes]
    assert max(value.numel() for value in values if isinstance(value, torch.Tensor)) == 16 * 16 * 24
