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


def attend(x, layer):
    query, key = (part.contiguous().unflatten(-1, (2, 2)).transpose(1, 2) for part in layer(x).chunk(2, -1))
    return F.scaled_dot_product_attention(query, key, key, scale=0.3).transpose(1, 2).flatten(-2)


PROGRAMS = {
    "attention": attend,
    "padded": lambda x, layer: layer(x).to_padded_tensor(-1.0)[..., : x.shape[-1]],
    "sequences": lambda x, layer: torch.stack([rows.sum(0) for rows in layer(x).unbind()]),
    "across": lambda x, layer: (
        layer(x) * (x.detach().softmax(1) * layer.weight[:3, None]).mean(-1, keepdim=True).detach()
    ),
    "block": block,
    "extremes": lambda x, layer: layer(x).amax(1) * layer(x).amin(1, keepdim=True)[:, 0] + x.detach().sum(),
    "heads": lambda x, layer: layer(x + torch.ones_like(x)).view(x.shape[0], -1, 2, 4).softmax(-1) * layer.bias[:4],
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
def test_the_extremes_of_an_empty_sequence(compile):
    return compile(lambda x: (x.amax(1), x.amin(1), x.mean()))(batch_of(2, 0, 3).detach())


@agrees(backend="eager")
def test_a_jagged_tensor_is_made_of_a_list(compile):
    f = compile(lambda parts: torch.nested.as_nested_tensor(parts, layout=torch.jagged).cos())
    return f([torch.randn(2, 3), torch.randn(4, 3)]).to_padded_tensor(0)


@agrees(backend="eager", breaks=["unsupported-tensor"])
def test_an_unknown_function_is_a_break(compile):
    return compile(lambda x: (x * 2)[1] + 1)(batch_of(2, 3))
