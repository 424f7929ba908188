"""Work is dropped for the positions that nothing reads."""

import pytest
import torch
import torch.nn.functional as F
from passes.pass_helpers import optimised

import firesteel

aten = torch.ops.aten


def layer(x, weight, mask, causal=False):
    query, key, value = ((x @ own).view(3, 9, 2, 4).transpose(1, 2) for own in weight[:3])
    attended = F.scaled_dot_product_attention(query, key, value, None if causal else mask, is_causal=causal)
    x = x + attended.transpose(1, 2).reshape(3, 9, 8) @ weight[3]
    return F.layer_norm(x + F.gelu(F.linear(x, weight[4], weight[5, 0])), (8,))


def inputs():
    return torch.randn(3, 9, 8), torch.randn(6, 8, 8) / 3, torch.randn(3, 1, 9, 9)


def gemm_rows(graph):
    gemms = (node for node in graph.graph.nodes if node.target in (aten.mm.default, aten.addmm.default))
    return sorted(node.meta["val"].shape[0] for node in gemms)


READERS = {
    "first token": (lambda *a: layer(*a)[:, 0].tanh(), [3, 3, 3, 27, 27]),
    "last token": (lambda *a: layer(*a)[:, -1:] * 2, [3, 3, 3, 27, 27]),
    "causal": (lambda *a: layer(*a, causal=True)[:, 4].tanh(), [3, 3, 27, 27, 27]),
    "one feature": (lambda *a: layer(*a)[..., 0].tanh(), [27] * 5),
    "two tokens": (lambda *a: layer(*a)[:, :2].tanh(), [27] * 5),
    "returned view": (lambda *a: layer(*a)[:, 0], [27] * 5),
    "read whole too": (lambda *a: (y := layer(*a))[:, 0] + y.sum(1), [27] * 5),
    "mixed over tokens": (lambda *a: ((y := layer(*a)) - y.sum(1, keepdim=True))[:, 0].tanh(), [27] * 5),
    "both factors": (lambda x, w, mask: ((y := mask[0, 0] @ mask[1, 0]) @ y)[2].tanh(), [9, 9]),
}


@pytest.mark.parametrize("reader", READERS)
def test_only_the_rows_that_are_read_are_computed(reader):
    function, rows = READERS[reader]
    assert gemm_rows(optimised(function, *inputs())) == rows


def test_a_backward_that_leaves_out_the_narrowed_output():
    def both(factor, *given):
        first = layer(*given)[:, 0].tanh()
        return first, first.detach().sum(0) * factor

    given = torch.randn(8, requires_grad=True), *(each.requires_grad_(each.dim() == 3) for each in inputs())
    compiled = firesteel.compile(both, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(*given)[1].sum(), given[0]) for each in (compiled, both)))


def test_compiled_values_and_gradients():
    function, given = READERS["first token"][0], inputs()
    compiled = firesteel.compile(function, fullgraph=True)
    torch.testing.assert_close(compiled(*given), function(*given))
    weight = given[1].requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(each(*given).sum(), weight) for each in (compiled, function)))
