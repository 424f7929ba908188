"""`backend="debug"` finds a fault that was planted, and its script repeats it."""

import pathlib
import runpy

import pytest
import torch

import firesteel
from firesteel import operators
from firesteel.core import registry
from firesteel.operators.decomposing import find_decomposition

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error:firesteel")


def forget_entries():
    registry.lookup.cache_clear()
    find_decomposition.cache_clear()


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """`plant(name, **facts)` changes an operator's entry, and `plant(name)` puts it back."""
    monkeypatch.chdir(tmp_path)
    declared = dict(registry.DECLARED)

    def change(name, **facts):
        monkeypatch.setitem(registry.DECLARED, name, declared.get(name, {}) | facts)
        forget_entries()

    yield change
    monkeypatch.undo()
    forget_entries()


def model(x, weight):
    hidden = torch.nn.functional.hardtanh(x @ weight + 1)
    return (hidden * 3).sin().softmax(-1)[:, 0]


def step(function):
    torch.manual_seed(0)
    weight = torch.randn(8, 5, requires_grad=True)
    result = function(torch.randn(4, 8), weight)
    return result, torch.autograd.grad(result.sum(), weight)


def lowered_as(other):
    return {"lowering": operators.lookup(other).lowering}


@pytest.mark.parametrize(
    ("name", "facts", "stage"),
    [
        ("aten.sin.default", lowered_as(aten.cos.default), "generated code"),
        ("aten.cos.default", lowered_as(aten.sin.default), "generated code"),  # only the backward has one
        ("aten.hardtanh.default", {"decomposition": lambda x, low=-1, high=1: x.clamp(low, 2)}, "a decomposition"),
    ],
    ids=["lowering", "backward", "decomposition"],
)
def test_it_names_the_operator_and_writes_a_script(name, facts, stage, plant):
    plant(name, **facts)
    with pytest.warns(RuntimeWarning, match=f": {name} differs from eager, in {stage}"):
        torch.testing.assert_close(step(firesteel.compile(model, backend="debug", fullgraph=True)), step(model))
    [script] = pathlib.Path().glob("firesteel-repro-*/repro.py")
    assert script.read_text().count("torch.ops.") == 1
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(script))
    plant(name)
    runpy.run_path(str(script))


def test_right_code_gives_no_report_and_draws_and_writes_once(plant):
    def program(x):
        x.add_(torch.rand_like(x))
        return x.tanh().sum(0)

    compiled, seen = firesteel.compile(program, backend="debug", fullgraph=True), []
    for function in (program, compiled):
        torch.manual_seed(0)
        inputs = [torch.ones(rows, 3) for rows in (2, 5)]
        seen.append(([function(x) for x in inputs], inputs, torch.rand(1)))
    torch.testing.assert_close(*seen)
    assert firesteel.stats(compiled).compilations == 2 and not list(pathlib.Path().iterdir())
