"""Guards that have become a watch on memory still notice every change."""

import gc
import weakref

import pytest
import torch
from torch import nn

import firesteel
from firesteel.runtime import steady, tiering, watch


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4).requires_grad_(False) for _ in range(2)])
        self.register_buffer("shift", torch.ones(4))
        self.gain, self.signs = 2.5, [1, -1]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return (x + self.shift) * self.gain * self.signs[1] * (2 if self.training else 3)


def apply(model, x):
    return model(x)


@pytest.fixture(params=["tags", "look-ups"])
def left(request, monkeypatch):
    """For each watch that is made, the share of the steps that remains."""
    monkeypatch.setattr(tiering, "MANY_STEPS", 0)
    monkeypatch.setattr(tiering, "STEPS_OF_A_LARGE_MODEL", 0)
    monkeypatch.setattr(tiering, "WARM_CALLS", 2)
    monkeypatch.setattr(watch, "_TAGS_WORK", watch._TAGS_WORK and request.param == "tags")
    shares, shortened = [], steady.SteadyGuards.shortened

    def record(self, arguments):
        if shorter := shortened(self, arguments):
            shares.append(shorter.leading / self._function.leading)
        return shorter

    monkeypatch.setattr(steady.SteadyGuards, "shortened", record)
    return shares


def at_the_same_address(model):
    del model.gain
    model.gain = float("7.5")


CHANGES = {
    "number": at_the_same_address,
    "list item": lambda model: model.signs.__setitem__(1, 5),
    "mode": lambda model: model.eval(),
    "hook": lambda model: model.layers[1].register_forward_hook(lambda layer, x, y: y * 2),
    "own forward": lambda model: setattr(model.layers[0], "forward", torch.sin),
    "class": lambda model: setattr(model.layers[0], "__class__", nn.Identity),
    "new layer": lambda model: model.layers.append(nn.Tanh()),
    "new parameter": lambda model: setattr(model.layers[0], "bias", nn.Parameter(torch.ones(4), False)),
    "strides": lambda model: model.layers[0].weight.t_(),
    "dtype": lambda model: setattr(model.shift, "data", model.shift.double()),
    "size": lambda model: model.shift.resize_(1),
    "gradient": lambda model: model.shift.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(left, change):
    model, x = Model(), torch.randn(2, 4)
    compiled = firesteel.compile(apply, backend="eager", fullgraph=True)
    for _ in range(8):
        compiled(model, x)
    assert len(left) == 1  # The watch holds.
    CHANGES[change](model)
    for _ in range(4):
        got, want = compiled(model, x), model(x)
        torch.testing.assert_close(got, want)
        assert got.requires_grad == want.requires_grad


def test_most_steps_go_and_an_unrelated_change_costs_no_new_watch(left):
    compiled, x = firesteel.compile(model := Model(), backend="eager"), torch.randn(2, 4)
    for step in range(8):
        model.unread = [step]
        torch.testing.assert_close(compiled(x), model(x))
    assert len(left) == 1 and left[0] < (0.35 if watch._TAGS_WORK else 0.8)


def test_what_keeps_changing_is_left_out_of_the_watch(left):
    compiled, x = firesteel.compile(model := Model(), backend="eager"), torch.randn(2, 4)
    old = []
    for step in range(40):
        old.append(model.shift)
        model.shift = torch.full((4,), float(step))
        torch.testing.assert_close(compiled(x), model(x))
    assert len(left) <= 3 and firesteel.stats(compiled).compilations == 1


def test_a_watch_keeps_no_model_alive_and_takes_another(left):
    compiled, x = firesteel.compile(apply, backend="eager"), torch.randn(2, 4)
    for _ in range(9):
        model = Model()
        torch.testing.assert_close(compiled(model, x), model(x))
        weight = weakref.ref(model.layers[0].weight)
        del model
        gc.collect(1)
        assert weight() is None
