import copy
import gc
import pkgutil
import sys
import warnings

import pytest
import torch
from api.api_support import assert_native, smooth
from torch import nn
from torch.testing import assert_close

import firesteel

STAGES = {
    "interpreter": "firesteel.interpreter.machine:new_frame",
    "capture": "firesteel.capture.heap:Heap.change",
    "recording": "firesteel.tracing.recording:Recorder.add_tensor",
    "rebuilding": "firesteel.capture.rebuild:Rebuilder.commit",
    "autodiff": "firesteel.tracing.autodiff.backward_trace:BackwardTrace.run",
    "passes": "firesteel.passes.driver:Rewriter.sweep",
    "partitioning": "firesteel.passes.partitioning:choose",
    "loops": "firesteel.loops.scheduler:schedule_graph",
    "runtime": "firesteel.runtime.loader:load_graph",
    "machine code": "firesteel.devices.cpu.backend:CpuDevice.generate",
}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.log = nn.Linear(4, 4), nn.BatchNorm1d(4), []

    def forward(self, x):
        self.log.append(len(x))
        with torch.no_grad():
            scale = x.abs().max()
        return self.norm(self.linear(x / scale)).tanh()


def observe(function, model, x):
    out = function(x)
    out.sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return out, gradients, model.state_dict(), model.log, torch.get_rng_state(), torch.is_grad_enabled()


def inject(monkeypatch, stage, error):
    """Make a stage raise, and return a list that grows each time it does."""
    owner, _, name = STAGES[stage].replace(":", ".").rpartition(".")
    hits = []

    def fail(*args, **kwargs):
        hits.append(stage)
        raise error

    monkeypatch.setattr(pkgutil.resolve_name(owner), name, fail)
    return hits


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_gives_the_eager_result_and_one_warning(stage, monkeypatch, fallback):
    model, x = Stateful(), torch.randn(3, 4)
    reference, compiled = copy.deepcopy(model), firesteel.compile(model)
    inject(monkeypatch, stage, ZeroDivisionError("injected"))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(observe(compiled, model, x), observe(reference, reference, x))
    assert len(seen) == 1 and "injected" in str(seen[0].message)


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_is_a_clear_error_under_fullgraph(stage, monkeypatch, fallback):
    model = Stateful()
    inject(monkeypatch, stage, ZeroDivisionError("injected"))
    with pytest.raises(RuntimeError, match="firesteel failed to compile .*Stateful.*injected"):
        firesteel.compile(model, fullgraph=True)(torch.randn(3, 4))
    assert model.log == [] and model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("stage", ["loops", "machine code"])
def test_a_fault_while_compiling_the_backward_gives_eager_gradients(stage, monkeypatch, fallback):
    compiled, x = firesteel.compile(smooth), torch.randn(5, requires_grad=True)
    first, second = compiled(x), compiled(x)
    want = torch.autograd.grad(smooth(x).sum(), x)
    inject(monkeypatch, stage, ZeroDivisionError("injected"))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for out in (first, second):
            assert_close(torch.autograd.grad(out.sum(), x), want)
    assert len(seen) == 1 and "injected" in str(seen[0].message)


@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_compilation_can_be_repeated(stage, monkeypatch):
    model, x = Stateful(), torch.randn(3, 4)
    reference, compiled = copy.deepcopy(model), firesteel.compile(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject(patch, stage, KeyboardInterrupt())
        compiled(x)
    assert gc.isenabled()
    assert_close(observe(compiled, model, x), observe(reference, reference, x), atol=1e-4, rtol=1e-4)
    assert_native(compiled)


def interrupted_at(call_number, function, *args):
    """Whether `function` was still running at its n-th Python call, where a signal handler would have run."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"
        if calls == call_number and event == "call":
            raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return calls >= call_number  # an interrupt inside a finaliser is dropped


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_in_a_step_leaves_the_function_usable():
    compiled = firesteel.compile(lambda x: smooth(x @ x).softmax(0), fullgraph=True)
    x = torch.randn(192, 192, requires_grad=True)

    def step(function):
        out = function(x / 10)
        return out, torch.autograd.grad(out.square().sum(), x)

    want, position = step(compiled.__wrapped__), 1
    step(compiled)
    while interrupted_at(position, step, compiled):
        assert torch.is_grad_enabled()
        assert_close(step(compiled), want)
        position += 1
    assert position > 5 and firesteel.stats(compiled).compilations == 1


@pytest.mark.parametrize("escapes", [True, False])
def test_running_out_of_memory_raises(escapes):
    def huge(x, size):
        spread = (x.expand(size, size, 4) + 1).cumsum(0)
        return spread if escapes else spread.sort(1).values.sum()

    compiled, x = firesteel.compile(huge), torch.ones(4)
    with pytest.raises((RuntimeError, MemoryError), match="allocate"):
        compiled(x, 1 << 24)
    assert firesteel.stats(compiled).compilations == 1
    assert_close(compiled(x, 2), huge(x, 2))
