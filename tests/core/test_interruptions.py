"""Exceptions that are not the compiler's reach the caller, whenever they come."""

import contextlib
import ctypes
import gc
import itertools
import signal
import sys
import threading
import warnings

import pytest
import torch
from api.api_support import assert_native, smooth
from torch.testing import assert_close

import firesteel
from firesteel.runtime import tiering

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")

hooks = []


@torch.library.custom_op("interruptions::hooked", mutates_args=())
def hooked(x: torch.Tensor) -> torch.Tensor:
    if hooks:
        hooks.pop(0)()
    return x.clone()


hooked.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def _no_hooks_left():
    yield
    hooks.clear()


class Deadline(Exception):
    pass


@contextlib.contextmanager
def alarm_raises(kind):
    def handler(*_):
        raise kind("alarm")

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


def ring():
    signal.raise_signal(signal.SIGUSR1)


def send():
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Deadline))
    for _ in itertools.count():
        pass


def fail():
    raise ValueError("refused")


def step(steps, x):
    steps.add_(1)
    return hooked(x * steps).sum()


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyError, Deadline, SystemExit, MemoryError])
def test_a_signal_during_the_graph_reaches_the_caller(kind):
    compiled, steps, x = firesteel.compile(step), torch.zeros(4), torch.ones(4)
    compiled(steps, x)
    hooks.append(ring)
    with alarm_raises(kind), pytest.raises(kind):
        compiled(steps, x)
    assert steps[0] == 1 and compiled(steps, x) == 8
    assert_native(compiled)
    assert firesteel.stats(compiled).uncompiled_calls == 0


def test_an_exception_sent_by_a_thread_is_not_taken_for_a_fault():
    def backend(graph, example_inputs):
        if hooks:
            hooks.pop()()
        return graph

    compiled, x = firesteel.compile(smooth, backend=backend), torch.randn(3)
    hooks.append(send)
    with pytest.raises(Deadline):
        compiled(x)
    assert_close(compiled(x), smooth(x))
    stats = firesteel.stats(compiled)
    assert (stats.compilations, stats.faults, stats.uncompiled_calls) == (1, 0, 0)


def rings_at(position, function, *args):
    """Call `function`, with a signal on entry to the n-th of our functions. Returns how many it entered."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        is_generator = frame.f_code.co_flags & 0x20  # one that is being finalised drops exceptions, as in eager
        if event == "call" and not is_generator and frame.f_globals.get("__name__", "").startswith("firesteel"):
            calls += frame.f_code.co_name != "__del__"
            if calls == position:
                ring()

    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return calls


def guarded_step(steps, x, log):
    try:
        with torch.no_grad():
            steps.add_(1)
        log.append(len(x))
        return torch.nn.functional.gelu(x * steps).sum()
    except Exception:
        return None


@pytest.mark.parametrize(("kind", "samples"), [(TimeoutError, 24), (RuntimeError, 13), (Deadline, 7)])
def test_a_signal_anywhere_in_a_compilation_reaches_the_caller(kind, samples):
    x = torch.randn(4, requires_grad=True)
    for _ in range(2):
        total = rings_at(0, firesteel.compile(guarded_step), torch.zeros(4), x, [])
    for position in range(5, total * 19 // 20, total // samples):
        compiled, steps, log = firesteel.compile(guarded_step), torch.zeros(4), []
        try:
            with alarm_raises(kind):
                calls = rings_at(position, compiled, steps, x, log)
        except kind as error:
            assert str(error) == "alarm"
        else:
            assert total // 2 < calls < position  # It ended sooner, having found its kernels still loaded.
            break
        assert gc.isenabled() and torch.is_grad_enabled() and steps[0] == 0 and log == []
        assert_close(compiled(steps, x, log), guarded_step(torch.zeros(4), x, []))
        assert_native(compiled)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("hot", [False, True])
def test_a_signal_anywhere_in_a_call_with_a_break_reaches_the_caller(hot, monkeypatch):
    def fn(steps, x):
        steps.add_(1)
        firesteel.graph_break()
        return smooth(x)

    def train():
        return torch.autograd.grad(compiled(steps, x).sum(), x)

    monkeypatch.setattr(tiering, "HOT_CALLS", 1 if hot else 10**9)
    monkeypatch.setattr("firesteel.runtime.pacing.WINDOW", 10**9)  # so that every call takes the same steps
    compiled, steps, x = firesteel.compile(fn), torch.zeros(4), torch.randn(4, requires_grad=True)
    want, _ = train(), train()
    for position in range(1, rings_at(0, train) + 1):
        steps.zero_()
        with alarm_raises(TimeoutError), pytest.raises(TimeoutError):
            rings_at(position, train)
        assert steps[0] <= 1 and torch.is_grad_enabled()
        assert_close(train(), want)
    stats = firesteel.stats(compiled)
    assert (stats.compilations, stats.faults, stats.uncompiled_calls) == (2, 0, 0)


def test_a_signal_as_a_context_ends_leaves_no_mode_behind():
    rang = []

    def ring_once(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "__exit__" and not rang:
            if frame.f_globals["__name__"] == "firesteel.torch_private.fakes":
                rang.append(True)
                signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, frame)

    compiled, x = firesteel.compile(smooth), torch.ones(2)
    with alarm_raises(KeyError), pytest.raises(KeyError, match="alarm"):
        sys.setprofile(ring_once)
        try:
            compiled(x)
        finally:
            sys.setprofile(None)
    assert_close(compiled(x), smooth(x))
    assert_native(compiled)


def test_a_signal_while_the_backward_compiles_reaches_the_caller():
    def backend(graph, example_inputs):
        if hooks:
            hooks.pop()()
        return graph

    compiled, x = firesteel.compile(smooth, backend=backend), torch.randn(3, requires_grad=True)
    out = compiled(x).sum()
    hooks.append(ring)
    with alarm_raises(TimeoutError), pytest.raises(TimeoutError):
        out.backward()
    assert_close(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(smooth(x).sum(), x))
    assert firesteel.stats(compiled).uncompiled_calls == 0


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
def test_a_signal_during_the_replay_unwinds_the_program(kind):
    def fn(x, index, log):
        with torch.no_grad():
            try:
                return x[index]
            except IndexError:
                if x.sum().item() > 0:
                    ring()
            finally:
                log.append("left")

    compiled, x, log = firesteel.compile(fn), torch.ones(3), []
    compiled(x, torch.tensor([0]), log)
    with alarm_raises(kind), pytest.raises(kind):
        compiled(x, torch.tensor([7]), log)
    assert torch.is_grad_enabled() and log == ["left", "left"]
    assert firesteel.stats(compiled).uncompiled_calls == 1


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
def test_the_program_may_raise_such_an_exception_itself(kind):
    def fn(x):
        x.add_(1)
        raise kind

    x = torch.zeros(())
    with pytest.raises(kind):
        firesteel.compile(fn)(x)
    assert x == 1


def test_a_custom_operator_that_raises_runs_once():
    compiled, steps, x = firesteel.compile(step), torch.zeros(4), torch.ones(4)
    compiled(steps, x)
    hooks.extend([fail, fail])
    with pytest.raises(ValueError, match="refused"):
        compiled(steps, x)
    assert len(hooks) == 1 and steps[0] == 2
    hooks.clear()
    assert compiled(steps, x) == 12
    assert_native(compiled)


def test_the_program_can_catch_what_a_custom_operator_raises():
    def fn(x):
        try:
            return hooked(x) + 1
        except ValueError:
            return x - 1

    compiled, x = firesteel.compile(fn), torch.ones(2)
    assert_close(compiled(x), x + 1)
    hooks.append(fail)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(compiled(x), x - 1)
    assert_native(compiled)


def test_custom_operators_never_run_twice_in_silence():
    compiled, x = firesteel.compile(lambda x: hooked(hooked(x) + 1) * 2), torch.ones(2)
    compiled(x)
    hooks.extend([lambda: None, fail])
    with pytest.warns(RuntimeWarning, match="hooked.* may run twice"), pytest.raises(ValueError, match="refused"):
        compiled(x)
    assert_close(compiled(x), x * 4)
    assert_native(compiled)


def test_a_signal_inside_pytorchs_own_python_waits_for_a_safe_place():
    """The C++ that looks up the rule of a dispatch mode ends the process if that raises."""
    rang = []

    def ring_once(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "find_torch_dispatch_rule" and not rang:
            rang.append(True)
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, frame)

    compiled, x = firesteel.compile(smooth), torch.ones(2)
    with alarm_raises(KeyError):
        handler = signal.getsignal(signal.SIGUSR1)
        sys.setprofile(ring_once)
        try:
            with pytest.raises(KeyError, match="alarm"):
                compiled(x)
        finally:
            sys.setprofile(None)
        assert signal.getsignal(signal.SIGUSR1) is handler
    assert_close(compiled(x), smooth(x))
    assert_native(compiled)
