import copy
import inspect
import io
import pickle

import pytest
import torch
from api.api_support import smooth
from torch import nn
from torch.testing import assert_close

import firesteel

compile = firesteel.compile(backend="eager", fullgraph=True)


class Scaled(nn.Module):
    """Has a docstring."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.scale = nn.Linear(3, 3), nn.BatchNorm1d(3), 2

    def forward(self, x, shift=0):
        return self.norm(self.linear(x)) * self.scale + shift

    @compile
    def encode(self, x):
        return self.linear(x) * self.scale

    @classmethod
    @compile
    def named(cls, x):
        return cls.__name__, x + 1


@compile
def documented(x: torch.Tensor, *, power: int = 2) -> torch.Tensor:
    """Raises to a power."""
    return x**power


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, saved_and_loaded])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    compiled, x = compile(Scaled().eval()), torch.randn(4, 3)
    want = compiled(x)
    copied = duplicate(nn.Sequential(compiled))[0]
    nn.init.zeros_(compiled.linear.weight)
    assert_close(copied(x), want)
    assert not torch.allclose(compiled(x), want)
    assert firesteel.stats(copied).compilations == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_module_with_a_compiled_forward_is_copied(duplicate):
    model, x = Scaled().eval(), torch.randn(4, 3)
    model.forward = compile(model.forward)
    want, copied = model(x), duplicate(model)
    nn.init.zeros_(model.linear.weight)
    assert_close(copied(x), want)
    assert firesteel.stats(copied.forward).compilations == 1


def test_a_shallow_copy_has_its_own_attributes():
    compiled = compile(Scaled())
    copied = copy.copy(compiled)
    copied.scale = 5
    assert compiled.scale == 2 and copied.linear is compiled.linear


def test_a_module_follows_what_is_done_to_it():
    model = Scaled()
    compiled, reference, other = compile(model), copy.deepcopy(model), Scaled().double().state_dict()
    changes = [
        lambda module: module.train(),
        lambda module: module.eval(),
        lambda module: module.to(torch.float64),
        lambda module: module.load_state_dict(other),
        lambda module: module.load_state_dict(copy.deepcopy(other), assign=True),
        lambda module: setattr(module, "scale", 3),
        lambda module: module.requires_grad_(False),
    ]
    for change in changes:
        change(compiled), change(reference)
        x = torch.randn(4, 3, dtype=reference.linear.weight.dtype)
        got, want = compiled(x), reference(x)
        assert_close((got, compiled.state_dict()), (want, reference.state_dict()))
        assert got.requires_grad == want.requires_grad and model.training == reference.training
    assert compiled.to("cpu") is compiled and compiled.train() is compiled
    assert isinstance(compiled, Scaled) and compiled.linear is model.linear and repr(compiled) == repr(model)
    assert compiled.__doc__ == Scaled.__doc__ and inspect.signature(compiled.forward) == inspect.signature(
        model.forward
    )
    with pytest.raises(AttributeError, match="'Scaled' object has no attribute 'absent'"):
        compiled.absent  # noqa: B018


def test_a_function_keeps_its_name_docstring_and_signature():
    assert (documented.__name__, documented.__doc__) == ("documented", "Raises to a power.")
    assert str(inspect.signature(documented)) == "(x: torch.Tensor, *, power: int = 2) -> torch.Tensor"
    assert pickled(documented) is documented and copy.deepcopy(documented) is documented


def test_a_function_that_was_compiled_under_another_name_is_pickled():
    copied, x = pickled(compile(smooth)), torch.ones(2)
    assert_close(copied(x), smooth(x))
    assert firesteel.stats(copied).compilations == 1


def test_a_function_works_as_a_method():
    first, second, x = Scaled(), Scaled(), torch.randn(4, 3)
    for model in (first, second):
        assert_close(model.encode(x), model.linear(x) * 2)
    assert firesteel.stats(first.encode).compilations == 1
    assert str(inspect.signature(first.encode)) == "(x)"
    assert first.named(x)[0] == "Scaled"
