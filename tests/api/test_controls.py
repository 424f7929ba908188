"""`patch_torch`, the arguments of `torch.compile`, and the controls in `torch.compiler`."""

import copy
import inspect
import math
import pickle
import time
import types
import warnings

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
    theirs = list(inspect.signature(torch.compile).parameters.values())
    assert firesteel.compile(**{parameter.name: parameter.default for parameter in theirs} | {"model": probe})(x)[1]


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


@pytest.mark.parametrize("arguments", [{"backend": "cudagraphs"}, {"mode": "max-autotune"}, {"options": {"freeze": 1}}])
def test_blocks_do_not_share_code_that_holds_their_weights(arguments):
    model, rows = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False), torch.randn(2, 4)
    want = model[0](rows)
    with firesteel.patch_torch():
        for block in model:
            block.compile(**arguments)
    assert_close(model[0](rows), want)
    assert [firesteel.stats(block).compilations for block in model] == [1, 0]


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


def test_allow_in_graph_runs_what_cannot_be_interpreted():
    @torch.compiler.allow_in_graph
    def scaled(x, *, shift):
        return {"y": x.sin() * min(time.time(), 5.0) + shift}

    compiled, leaf = firesteel.compile(lambda x: scaled(x + 1, shift=2)["y"], fullgraph=True), torch.randn(4)
    result = compiled(leaf.requires_grad_())
    assert_close(result, (leaf + 1).sin() * 5 + 2)
    assert_close(torch.autograd.grad(result.sum(), leaf)[0], (leaf + 1).cos() * 5)


def test_an_allowed_function_that_can_be_interpreted_stays_guarded():
    gain = [2]
    scaled = torch.compiler.allow_in_graph(lambda x: x * gain[0])
    compiled = compile(lambda x: scaled(x))
    compiled(x)
    gain[0] = 3
    assert_close(compiled(x), x * 3)


def test_an_allowed_function_that_needs_real_tensors_is_a_break():
    weight = torch.ones(4, requires_grad=True)
    branching = torch.compiler.allow_in_graph(lambda x: x + 1 if x.sum() > 0 else x)
    closing = torch.compiler.allow_in_graph(lambda x: x * weight * min(time.time(), 5.0))
    compiled = compile(lambda x: closing(branching(x)))
    for each in (x, -x):
        weight.data.add_(1)
        got, want = compiled(each), closing(branching(each))
        assert_close((got, torch.autograd.grad(got.sum(), weight)), (want, torch.autograd.grad(want.sum(), weight)))
    assert firesteel.stats(compiled).graph_breaks


def test_assume_constant_result():
    calls = []

    class Clock:
        @torch.compiler.assume_constant_result
        def read(self, scale):
            calls.append(time.time())
            return scale * 2.0, torch.full((4,), 3.0)

    def fn(x, clock):
        gain, shift = clock.read(2)
        return x * gain + shift

    compiled, clock = firesteel.compile(fn, backend="eager", fullgraph=True), Clock()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close([compiled(x, clock) for _ in range(3)], [x * 7] * 3)
    assert len(calls) == 1


def test_a_function_with_a_constant_result_can_itself_be_compiled():
    compiled = compile(torch.compiler.assume_constant_result(lambda x: x.sin()))
    assert_close([compiled(x), compiled(x * 2)], [x.sin(), (x * 2).sin()])


def test_a_constant_result_depends_on_the_arguments():
    @torch.compiler.assume_constant_result
    def gain(config, bias):
        return math.hypot(*config.sides) + bias

    compiled = firesteel.compile(lambda x, *args: x * gain(*args), backend="eager", fullgraph=True)
    small, large = types.SimpleNamespace(sides=[3, 4]), types.SimpleNamespace(sides=[6, 8])
    assert [compiled(x, *args)[0] for args in [(small, 0), (large, 0), (large, 1), (large, 2)]] == [5, 10, 11, 12]
