"""A compiled module passes for the original, and what its methods call runs compiled."""

import copy
import inspect
import threading

import pytest
import torch
from api.api_support import small_model
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import firesteel

compile = firesteel.compile(backend="eager", fullgraph=True)


class Probe(nn.Module):
    def forward(self, x):
        return x.sin(), torch.compiler.is_compiling()


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"encoder": Probe(), "decoder": Probe()})

    def forward(self, x, labels=None):
        return self.parts["decoder"](x)

    def generate(self, x):
        encoded, encoder_is_compiled = self.parts["encoder"](x)
        return *self(encoded), encoder_is_compiled

    def during(self, action):
        return action(self)


class Adapter(nn.Module):
    """Passes on what it lacks."""

    def __init__(self):
        super().__init__()
        self.inner = Translator()

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)


@pytest.mark.parametrize("kind", [Translator, Adapter])
def test_a_method_runs_its_submodules_compiled(kind):
    model, x = kind(), torch.randn(3)
    compiled, before = compile(model), [dict(vars(module)) for module in model.modules()]
    for _ in range(2):
        assert_close(compiled.generate(x), (x.sin().sin(), True, True))
    assert firesteel.stats(compiled).compilations == 2
    assert model.generate(x)[1:] == (False, False)
    assert [vars(module) for module in model.modules()] == before


def test_a_call_is_compiled_once_for_inside_and_outside_a_method():
    compiled, x = compile(Translator()), torch.randn(3)
    compiled(x), compiled.during(lambda model: model(x))
    assert firesteel.stats(compiled).compilations == 1


def test_a_method_that_compiled_code_calls_joins_its_graph():
    for model in (compile(Translator()), compile(Adapter())):
        outer = compile(lambda model, x: model.generate(x))
        assert outer(model, torch.ones(2))[1:] == (True, True)
        assert (firesteel.stats(outer).compilations, firesteel.stats(model).compilations) == (1, 0)


def test_another_thread_is_not_compiled_for_by_a_method():
    model, seen = Translator(), []
    thread = threading.Thread(target=lambda: seen.append(model(torch.ones(2))[1]))
    assert compile(model).during(lambda self: (thread.start(), thread.join(), self.parts.encoder(torch.ones(2))))[2][1]
    assert seen == [False]


def test_what_is_disabled_within_a_method_stays_uncompiled():
    model = Translator()
    model.forward = firesteel.disable(model.forward)
    assert firesteel.compile(model, backend="eager").generate(torch.ones(2))[1:] == (False, True)


def test_a_method_that_raises_or_copies_leaves_the_modules_right():
    model, x = Translator(), torch.randn(2, 8)
    model.head = nn.Linear(8, 8)
    compiled, twin = compile(model), nn.Linear(8, 8)
    with pytest.raises(ZeroDivisionError):
        compiled.during(lambda self: 1 / 0)
    assert all("_compiled_call_impl" not in vars(module) for module in model.modules())
    compiled.during(lambda self: vars(twin).update(vars(self.head), _parameters=twin._parameters))
    assert_close(twin(x), x @ twin.weight.T + twin.bias)


def test_the_class_shows_the_signatures_of_its_methods():
    cls = type(compile(Translator()))
    assert list(inspect.signature(cls.forward).parameters) == ["self", "x", "labels"]
    assert inspect.signature(cls.generate) == inspect.signature(Translator.generate)


def test_it_unwraps_as_pytorchs_does():
    model = small_model()
    assert compile(model)._orig_mod is model and not hasattr(model, "_orig_mod")


def test_slices_and_new_instances():
    compiled, x = compile(small_model()), torch.randn(2, 8)
    for head in (compiled[:2], type(compiled)(*list(compiled)[:2])):
        assert isinstance(head, nn.Sequential) and len(head) == 2 and head[0] is compiled[0]
        assert_close(head(x), compiled[0](x).tanh())


@pytest.mark.parametrize("through_compiled", [True, False])
def test_a_parametrization_is_added_and_removed(through_compiled):
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    twin, compiled = weight_norm(copy.deepcopy(layer)), compile(layer)
    target = weight_norm(compiled if through_compiled else layer)
    for each in (compiled, twin):
        each.parametrizations.weight.original0.data.mul_(2)
    assert_close((compiled(x), layer(x), compiled.weight), (twin(x), twin(x), twin.weight))
    parametrize.remove_parametrizations(target, "weight")
    assert type(layer) is nn.Linear and compiled.__class__ is nn.Linear
    assert_close(compiled(x), twin(x))
    assert firesteel.stats(compiled).compilations == 2


def test_a_module_with_slots_of_its_own():
    class Slotted(Probe):
        __slots__ = ("unused",)

    assert compile(Slotted())(torch.ones(2))[1]
