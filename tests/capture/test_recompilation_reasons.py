"""The reason for a recompilation is the user's own expression, with its old and its new value."""

import pytest
import torch
from torch import nn

import firesteel


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Dropout(0.0)])
        self.options = {"a.0#1": True}
        self.register_buffer("gain", torch.ones(1))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.gain if self.options["a.0#1"] else x


def reason(compiled, *args):
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError) as raised:
        compiled(*args)
    assert f"({__file__}:" in str(raised.value)
    return str(raised.value).partition("needs compiling: ")[2].rpartition(" (")[0]


@pytest.mark.parametrize(
    "change, want",
    [
        (lambda model: torch.ones(5, 4), "x.shape was (3, 4), and is now (5, 4)"),
        (lambda model: torch.ones(4, 3).t(), "x.stride() was (4, 1), and is now (1, 3)"),
        (lambda model: torch.ones(3, 4).double(), "x.dtype was torch.float32, and is now torch.float64"),
        (lambda model: torch.ones(3, 4).requires_grad_(), "x.requires_grad was False, and is now True"),
        (lambda model: model.requires_grad_(False), "self.layers[0].weight.requires_grad was True, and is now False"),
        (lambda model: model.eval(), "self.layers[1].training was True, and is now False"),
        (lambda model: setattr(model, "gain", torch.ones(4)), "self.gain.shape was (1,), and is now (4,)"),
        (lambda model: model.options.update({"a.0#1": False}), "self.options['a.0#1'] was True, and is now False"),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_reasons(change, want, in_place):
    model, x = Model(), torch.ones(3, 4)
    if in_place:
        with firesteel.patch_torch():
            model.compile(backend="eager", isolate_recompiles=True)
    compiled = model if in_place else firesteel.compile(model, backend="eager")
    compiled(x)
    changed = change(model)
    assert reason(compiled, changed if torch.is_tensor(changed) else x) == want


def test_a_condition_on_symbolic_sizes():
    compiled = firesteel.compile(lambda x, n: x + 1 if len(x) > n else x - 1, backend="eager", dynamic=True)
    compiled(torch.ones(6), 4)
    assert reason(compiled, torch.ones(1), 0).startswith("x.size(0) was 6, with x.size(0) >= ")
    found = reason(compiled, torch.ones(5), 7)
    assert found == "(x.size(0), n) was (6, 4), with x.size(0) > n, and is now (5, 7)"
