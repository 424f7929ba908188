"""`patch_torch`, the arguments of `torch.compile`, and the controls in `torch.compiler`."""

import copy
import inspect
import pickle

import pytest
import torch
from api.api_support import small_model, smooth
from torch import nn
from torch.compiler import set_stance
from torch.testing import assert_close

import firesteel

compile = firesteel.compile(backend="eager")
x = torch.ones(4)


def probe(x):
    return x.sin(), torch.compiler.is_compiling()


def counts(compiled):
    stats = firesteel.stats(compiled)
    return stats.compilations, stats.uncompiled_calls


def test_the_patch_is_undone_by_a_call_or_by_leaving_it():
    theirs = torch.compile, nn.Module.compile, torch.compiler.reset
    undo = firesteel.patch_torch()
    with firesteel.patch_torch():
        compiled = torch.compile(backend="eager")(probe)
    assert torch.compile is not theirs[0] and inspect.signature(torch.compile) == inspect.signature(theirs[0])
    undo(), undo()
    assert (torch.compile, nn.Module.compile, torch.compiler.reset) == theirs
    assert compiled(x)[1] and counts(compiled) == (1, 0)


def test_every_argument_of_torch_compile_is_accepted():
    theirs = list(inspect.signature(torch.compile).parameters.values())[1:]
    assert firesteel.compile(probe, **{parameter.name: parameter.default for parameter in theirs})(x)[1]


def test_name_and_recompile_limit():
    compiled = firesteel.compile(probe, backend="eager", name="the probe", recompile_limit=1)
    with pytest.warns(RuntimeWarning, match="the probe has been compiled 1 times"):
        assert [compiled(each)[1] for each in (x, x.double())] == [True, False]


def test_lite_mode_leaves_every_operator_to_pytorch():
    compiled = firesteel.compile(smooth, mode="lite")
    assert torch.equal(compiled(x), smooth(x)) and counts(compiled) == (1, 0) and not firesteel.stats(compiled).kernels


def test_the_patch_ignores_inductors_options_with_one_notice():
    with firesteel.patch_torch(), pytest.warns(UserWarning, match="ignores these options: epilogue_fusion$") as warned:
        for _ in range(2):
            assert torch.compile(probe, backend="eager", options={"epilogue_fusion": True, "recompile_limit": 2})(x)[1]
    assert len(warned) == 1 and warned[0].filename == __file__


def test_under_the_patch_a_function_keeps_its_code_unless_isolated():
    with firesteel.patch_torch():
        torch.compile(probe, backend="eager")(x)
        assert counts(torch.compile(probe, backend="eager", isolate_recompiles=True)) == (0, 0)
        assert counts(torch.compile(probe, backend="eager")) == (1, 0)
        torch.compiler.reset()
        assert counts(torch.compile(probe, backend="eager")) == (0, 0)


def test_blocks_that_are_compiled_in_place_share_their_code():
    model, rows = nn.Sequential(*(small_model() for _ in range(3))), torch.randn(2, 8, requires_grad=True) + 1
    want = model(rows)
    with firesteel.patch_torch():
        for block in model:
            block.compile(backend="eager", fullgraph=True)
    assert_close(model(rows), want)
    assert counts(model[2]) == (1, 0)
    assert_close(copy.deepcopy(model)(rows), want)


def test_pytorchs_own_use_of_its_compiler_is_not_patched():
    with firesteel.patch_torch():
        before = firesteel.stats().compilations
        assert_close(torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), x.sin())
        assert firesteel.stats().compilations == before


@pytest.mark.parametrize("variable", ["FIRESTEEL_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_the_off_switches(variable, monkeypatch):
    model = small_model()
    stored = pickle.dumps(compile(model))
    monkeypatch.setenv(variable, "1")
    assert compile(probe) is probe and compile(model) is model and type(pickle.loads(stored)) is nn.Sequential
    assert counts(model) == (0, 0)


def test_force_eager():
    compiled = compile(probe)
    compiled(x)
    with set_stance("force_eager"):
        assert not compiled(x)[1]
    assert compiled(x)[1] and counts(compiled) == (1, 1)


def test_eager_on_recompile():
    compiled = compile(probe)
    compiled(x)
    with set_stance("eager_on_recompile"):
        assert [compiled(each)[1] for each in (x, x.double())] == [True, False]
    assert compiled(x.double())[1] and counts(compiled) == (2, 1)


def test_fail_on_recompile_gives_the_cause():
    compiled = compile(probe)
    compiled(x)
    with set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="probe needs compiling: .*float64"):
        assert compiled(x)[1]
        compiled(x.double())
    assert compiled(x.double())[1]


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_a_first_eager_call_tells_which_sizes_vary(stance):
    compiled = compile(probe)
    with set_stance(stance):
        assert [compiled(torch.ones(size))[1] for size in (2, 3, 4, 5)] == [False, True, True, True]
    assert counts(compiled) == (1, 1)


def test_a_forced_back_end():
    graphs, compiled = [], compile(smooth)
    compiled(x)
    with set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        assert_close([compiled(x), compiled(x)], [smooth(x)] * 2)
    compiled(x)
    assert len(graphs) == 1 and counts(compiled) == (2, 0)
