"""Nothing is taken to be pure unless it is known to be: custom operators, cached functions, and sizes from data."""

import functools
import inspect
import zlib

import numpy
import pytest
import torch
from capture.capture_support import agrees, compare
from torch import nn
from torch._subclasses import fake_impls
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.operators import lookup
from firesteel.torch_private.fakes import is_composite

calls = []


@torch.library.custom_op("purity_test::noise", mutates_args=())
def noise(x: torch.Tensor, label: str) -> torch.Tensor:
    calls.append(label)
    return x + torch.randn_like(x)


noise.register_fake(lambda x, label: torch.empty_like(x))
noise.register_autograd(lambda ctx, grad: (grad, None))

PROGRAMS = {
    "repeated": lambda x: noise(x, "a") - noise(x, "a"),
    "unused": lambda x: (noise(x, "a"), noise(x.sin(), "b"), x + 1)[2],
    "constant": lambda x: x + noise(torch.ones(3), "a") + noise(torch.ones(3), "a"),
    "used in reverse": lambda x: (lambda a, b: b.sin() * a.cos())(noise(x, "a"), noise(x, "b")),
    "in a branch": lambda x: (
        torch.cond(x.sum() < 99, lambda t: (noise(t, "a"), noise(t, "a") + 1)[1], torch.sin, (x.detach(),))
        if torch.compiler.is_compiling()
        else (noise(x.detach(), "a"), noise(x.detach(), "a") + 1)[1]
    ),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_call_of_a_custom_operator_runs_once_and_in_its_turn(name, grad):
    def scenario(compile):
        calls.clear()
        f, x = compile(PROGRAMS[name]), torch.randn(3, requires_grad=True)
        with torch.set_grad_enabled(grad):
            results = [f(x), f(x)]
        if results[1].requires_grad:
            results[1].sum().backward()
        return results, x.grad, list(calls), torch.rand(1)

    compare(scenario, backend="native")


@agrees(backend="native")
def test_a_checkpoint_has_the_gradient_of_what_its_custom_operator_drew(compile):
    x = torch.randn(3, requires_grad=True)
    compile(lambda x: checkpoint(lambda t: noise(t, "a").sin(), x, use_reentrant=False))(x).sum().backward()
    return x.grad


@agrees(breaks=["native-call"])
def test_a_cached_function_that_cannot_be_traced_runs_in_its_turn(compile):
    settings, log = {"gain": 1.0}, []

    @functools.lru_cache
    def gain(name):
        log.append(zlib.crc32(name.encode()))
        return settings[name]

    def fn(x):
        log.append("start")
        settings["gain"] = 3.0
        return x * gain("gain")

    f = compile(fn)
    return f(torch.ones(2)), f(torch.ones(2)), log


@agrees(breaks=["native-call"])
def test_a_cached_function_draws_once_and_in_its_turn(compile):
    table = functools.cache(lambda n: torch.randn(n))
    f = compile(lambda x: x + torch.rand(2) * table(2))
    return f(torch.ones(2)), f(torch.ones(2)), torch.rand(1)


@agrees(breaks=["native-call"])
def test_a_cached_function_sees_an_earlier_write_to_a_tensor(compile):
    state = torch.ones(2)
    doubled = functools.cache(lambda: state * 2)
    f = compile(lambda x: state.add_(x) + doubled())
    return f(torch.ones(2)), f(torch.ones(2))


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 4])
@pytest.mark.parametrize("args, kwargs", [(("a",), {}), ((1.5,), {}), ((), {}), ((1,), {"b": 2, "a": 3})])
def test_a_cached_result_is_no_break_until_the_cache_is_cleared(args, kwargs, maxsize, typed):
    log = []

    @functools.lru_cache(maxsize, typed)
    def lookup(*args, **kwargs):
        log.append(zlib.crc32(b""))
        return {"scale": 2}

    def fn(x):
        log.append("start")
        return x * lookup(*args, **kwargs)["scale"]

    lookup(*args, **kwargs)
    f = firesteel.compile(fn, backend="eager")
    assert f(torch.ones(1)) == 2 and not firesteel.stats(f).graph_breaks and firesteel.stats(f).compilations == 1
    lookup.cache_clear()
    assert f(torch.ones(1)) == 2 and log == [0, "start", "start", 0]


@agrees(breaks=["native-call"])
def test_a_ufunc_made_of_python_runs_on_each_call(compile):
    log = []
    record = numpy.frompyfunc(lambda n: log.append(n) or len(log), 1, 1)
    f = compile(lambda x: x * record(1))
    return f(torch.ones(2)), f(torch.ones(2)), log


@agrees()
def test_a_packed_sequence_follows_the_lengths_of_each_call(compile):
    def fn(x, lengths):
        return x.sum() / nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True).data.shape[0]

    f, x = compile(fn), torch.randn(3, 5, 2)
    return [f(x, torch.tensor(lengths)) for lengths in ([5, 3, 2], [5, 5, 4], [2, 1, 1])]


def test_no_operator_that_pytorch_knows_to_depend_on_data_is_run_on_blanks():
    markers = ("DynamicOutputShapeException", "DataDependentOutputException")
    rules = fake_impls.op_implementations_dict
    dependent = [op for op, rule in rules.items() if any(word in inspect.getsource(rule) for word in markers)]
    assert torch.ops.aten.nonzero.default in dependent
    unmarked = [op for op in dependent if not (lookup(op).data_dependent or is_composite(op) or op.is_view)]
    assert [op for op in unmarked if lookup(op).inference != "impossible"] == []
