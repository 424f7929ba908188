import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import firesteel
from firesteel import interpreter
from firesteel.api import functions as api


def documented(x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    """Scale."""
    return x.sin() * gain


@pytest.mark.parametrize("backend", ["native", "inductor", "eager", "aot_eager"])
def test_back_ends(backend):
    f, x = firesteel.compile(documented, backend=backend, fullgraph=True), torch.randn(5, requires_grad=True)
    f(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().cos())
    stats = firesteel.stats(f)
    assert stats.compilations == 1 and not stats.graph_breaks
    assert (stats.kernels, stats.library_ops) == (2, []) if backend in ("native", "inductor") else stats.kernels == 0


def test_a_callable_back_end_gets_graphs_and_examples():
    seen = []

    def backend(graph, examples):
        seen.append(graph(*examples))
        return graph

    x = torch.randn(5)
    torch.testing.assert_close(firesteel.compile(documented, backend=backend)(x), documented(x))
    assert [outputs[0].shape for outputs in seen] == [(5,)]


def test_decorator_forms_and_methods():
    class Model:
        gain = 3

        @firesteel.compile
        def bare(self, x):
            return x * self.gain

        @firesteel.compile(fullgraph=True)
        def configured(self, x):
            return self.bare(x) + 1

    assert Model().configured(torch.ones(())) == 4
    assert firesteel.stats(Model().configured).compilations == 1
    assert firesteel.compile(documented, disable=True) is documented


def test_a_function_keeps_its_face():
    f = firesteel.compile(documented)
    assert (f.__name__, f.__doc__, inspect.signature(f)) == ("documented", "Scale.", inspect.signature(documented))


def test_a_module_shares_its_state_and_keeps_its_habits():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0))
    compiled, x = firesteel.compile(model, backend="eager", fullgraph=True), torch.randn(2, 3)
    assert isinstance(compiled, nn.Sequential) and compiled[0] is model[0]
    assert list(nn.ModuleDict({"a": compiled}).state_dict()) == ["a.0.weight", "a.0.bias"]
    assert not compiled(x).any()
    assert compiled.eval() is compiled and not model.training
    compiled.load_state_dict(nn.Sequential(nn.Linear(3, 3)).state_dict())
    compiled.to(torch.float64)
    x = x.double()
    for form in (compiled, compiled.forward, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        torch.testing.assert_close(form(x), model(x))
        assert firesteel.stats(form).compilations
    assert copy.deepcopy(compiled)[0].weight is not model[0].weight


def test_reset_forgets_segments():
    f = firesteel.compile(documented, backend="eager")
    f(torch.ones(1))
    firesteel.reset()
    assert firesteel.stats(f).compilations == 0
    f(torch.ones(1))
    assert firesteel.stats(f).compilations == 1


@pytest.mark.parametrize(
    ("arguments", "error", "listed"),
    [
        ({"backend": "fast"}, ValueError, "'aot_eager'"),
        ({"mode": "fast"}, ValueError, "'reduce-overhead'"),
        ({"options": {"fast": 1}}, ValueError, "'recompile_limit'"),
        ({"dynamic": "yes"}, TypeError, "None, True or False"),
        ({"fn_or_module": 3}, TypeError, "a function, a module"),
    ],
)
def test_bad_arguments_list_what_is_accepted(arguments, error, listed):
    with pytest.raises(error, match=listed):
        firesteel.compile(**arguments)


def test_explain():
    def fn(x):
        x = x.sin()
        return x * 2 if x.sum() > 0 else x

    found = firesteel.explain(fn)(torch.ones(3))
    assert len(found.graphs) == 2 and len(found.breaks) == 1 and found.guards and found.kernels
    assert str(found).startswith("2 graphs, 1 break, ") and "aten.sin" in str(found)
    assert found.guards[-1] in found.detail() and found.guards[-1] not in str(found)


def test_the_summary_of_a_large_model_is_short():
    found = firesteel.explain(torch.nn.Sequential(*[torch.nn.Softmax(0) for _ in range(40)]))(torch.ones(3))
    assert len(str(found).splitlines()) < 20 < len(found.detail().splitlines())


def test_an_unknown_python_runs_uncompiled_with_one_warning(monkeypatch):
    monkeypatch.setattr(interpreter, "SUPPORTED", False)
    api._warn_of_version.cache_clear()
    with pytest.warns(RuntimeWarning, match="run uncompiled") as warned:
        assert firesteel.compile(documented) is documented
        firesteel.compile(documented)
        assert firesteel.stats(firesteel.compile(nn.Linear(2, 2))).compilations == 0
        assert firesteel.explain(torch.sin)(torch.ones(2)).graphs == []
    assert len(warned) == 1
    with pytest.raises(RuntimeError, match="needs CPython 3.11 to"):
        firesteel.export(nn.Linear(2, 2), (torch.ones(2),))


def test_a_fault_of_the_compiler_falls_back_with_one_warning(fallback):
    def broken(graph, examples):
        raise ZeroDivisionError("planted")

    calls = []

    def fn(x):
        calls.append(1)
        return x.add_(1)

    f, x = firesteel.compile(fn, backend=broken), torch.zeros(())
    with pytest.warns(RuntimeWarning, match="planted") as warned:
        f(x), f(x)
    assert x == 2 and calls == [1, 1] and len(warned) == 1
    with pytest.raises(RuntimeError, match="failed to compile .*planted"):
        firesteel.compile(fn, backend=broken, fullgraph=True)(x)
    assert x == 2
