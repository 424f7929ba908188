"""Jagged nested tensors that enter a graph, are made in it, and leave it."""

import pytest
import torch
import torch.nn.functional as F
from capture.capture_support import agrees, compare
from torch import nn


def batch_of(*lengths):
    return torch.nested.nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged, requires_grad=True)


def block(x, layer):
    gate, value = layer(F.layer_norm(x, (x.size(-1),))).chunk(2, -1)
    return x + F.dropout(F.silu(gate) * value, 0.5) * layer.bias[:4]


PROGRAMS = {
    "block": block,
    "softmax": lambda x, layer: (1 - x @ layer.weight.t()).softmax(-1).unflatten(2, (2, 4)).mean(-1, keepdim=True),
    "pooling": lambda x, layer: x.detach().mean(1, keepdim=True) + x.detach().sum(dim=1) * layer(x).values().mean(),
    "made inside": lambda x, layer: torch.nested.nested_tensor_from_jagged(layer(x.values()), x.offsets()).tanh(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_jagged_batch_trains_with_any_lengths(name):
    def scenario(compile):
        layer, seen = nn.Linear(4, 8), []
        f = compile(PROGRAMS[name])
        for lengths in ((2, 5, 3), (4, 1, 2), (6, 2, 5)):
            out = f(x := batch_of(*lengths), layer)
            if out.is_nested:
                seen += [out.shape[1] == x.shape[1], out.to_padded_tensor(0).detach()]
            (out.values() if out.is_nested else out).square().sum().backward()
            seen += [out.is_nested or out, x.grad.values(), layer.weight.grad.clone()]
        return seen

    compare(scenario, backend="eager", compilations=2)


@agrees(backend="eager")
def test_a_jagged_tensor_is_made_of_a_list(compile):
    f = compile(lambda parts: torch.nested.as_nested_tensor(parts, layout=torch.jagged).cos())
    return f([torch.randn(2, 3), torch.randn(4, 3)]).to_padded_tensor(0)


@agrees(backend="eager", breaks=["unsupported-tensor"])
def test_a_function_across_the_ragged_dimension_is_a_break(compile):
    return compile(lambda x: (x * 2).softmax(1).values() + 1)(batch_of(2, 3))
