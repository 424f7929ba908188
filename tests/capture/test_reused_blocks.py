"""Under `reuse_blocks` one segment serves every layer that its guards let through, and no layer that differs."""

import copy
import types

import pytest
import torch
from capture.capture_support import assert_same
from torch import nn

import firesteel

ODD = 4  # the layer that differs


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.index, self.scale, self.activation, self.keeps = index, 0.5, torch.tanh, False

    def forward(self, x, cache):
        hidden = self.activation(self.up(self.norm(x).to(self.up.weight.dtype))).float()
        if self.keeps:
            cache.append((self.index, hidden))
        return x + self.scale * self.down(hidden * hidden.sigmoid())


class Stack(nn.Module):
    def __init__(self, depth=7):
        super().__init__()
        self.layers = nn.ModuleList(map(Block, range(depth)))

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x


def observed(run, model):
    model.zero_grad()
    result = run(torch.linspace(-1, 1, 48).view(2, 3, 8), cache := [])
    result.square().sum().backward()
    return result, cache, [parameter.grad for parameter in model.parameters()]


def reusing(model, **arguments):
    return firesteel.compile(model, fullgraph=True, options={"reuse_blocks": True}, **arguments)


def widen(layer):
    torch.manual_seed(1)
    layer.up, layer.down = nn.Linear(8, 24), nn.Linear(24, 8)


CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 2.0),
    "function": lambda layer: setattr(layer, "activation", torch.sin),
    "effect": lambda layer: setattr(layer, "keeps", True),
    "hook": lambda layer: layer.up.register_forward_hook(lambda module, args, result: result + 1),
    "method": lambda layer: setattr(layer, "forward", types.MethodType(lambda self, x, cache: x * self.index, layer)),
    "dtype": lambda layer: layer.up.double(),
    "shape": widen,
    "frozen": lambda layer: layer.down.weight.requires_grad_(False),
    "no bias": lambda layer: setattr(layer.down, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_comes_to_differ_gives_eagers_result(change):
    torch.manual_seed(0)
    model = Stack()
    eager, compiled = copy.deepcopy(model), reusing(model, backend="eager")
    assert_same(observed(compiled, model), observed(eager, eager))
    before = firesteel.stats(compiled).compilations
    for each in (model, eager):
        CHANGES[change](each.layers[ODD])
    assert_same(observed(compiled, model), observed(eager, eager))
    stats = firesteel.stats(compiled)
    assert stats.compilations > before and not stats.uncompiled_calls


def test_depth_adds_no_traces_and_each_layer_keeps_its_index():
    def traces(depth):
        torch.manual_seed(0)
        model = Stack(depth)
        for layer in model.layers:
            layer.keeps = True
        compiled = reusing(model, backend="eager")
        assert_same(observed(compiled, model), observed(model, model))
        return firesteel.stats(compiled).traces

    assert traces(5) == traces(20) > 1


@pytest.mark.parametrize(("depth", "options"), [(3, {"reuse_blocks": True}), (7, {})])
def test_a_short_stack_stays_whole_and_so_does_any_by_default(depth, options):
    compiled = firesteel.compile(model := Stack(depth), fullgraph=True, backend="eager", options=options)
    assert_same(observed(compiled, model), observed(model, model))
    assert firesteel.stats(compiled).compilations == 1


def test_llama_fills_its_cache_and_decodes():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=12)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()

    @torch.no_grad()
    def decode(run):
        first = run(torch.arange(5)[None])
        second = run(torch.tensor([[7]]), past_key_values=first.past_key_values)
        return first.logits, second.logits, [(layer.keys, layer.values) for layer in second.past_key_values.layers]

    assert_same(decode(compiled := reusing(model)), decode(model))
    stats = firesteel.stats(compiled)
    assert 2 < stats.compilations <= 10 and not stats.uncompiled_calls
