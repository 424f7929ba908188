"""What other threads, and forked children, see of a compilation and of a segment's writes."""

import gc
import os
import signal
import sys
import threading
import types

import pytest
import torch
from api.api_support import assert_native, smooth
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import firesteel


class Slotted:
    __slots__ = ("busy",)


def states_seen(read, function, *args):
    """What `read` gives before every line of a call, as another thread might find it."""
    seen = set()

    def trace(frame, event, argument):
        seen.add(read())
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(None)
    return seen


@pytest.mark.parametrize("make", [types.SimpleNamespace, Slotted, lambda: type("Flags", (), {})])
def test_a_flag_that_is_set_and_put_back_is_never_seen(make):
    shared, log, in_cell = make(), [], False
    shared.busy = False

    def fn(x):
        nonlocal in_cell
        shared.busy = in_cell = True
        log.append(shared.busy)
        x = smooth(x)
        shared.busy = in_cell = False
        return x

    compiled = firesteel.compile(fn)
    compiled(torch.ones(2))
    assert states_seen(lambda: (shared.busy, in_cell), compiled, torch.ones(2)) == {(False, False)}
    assert log == [True, True]
    assert_native(compiled)


def test_keys_that_are_written_twice_keep_their_order():
    def fn(x, table):
        table["a"], table["b"] = 1, 2
        table["a"], table["c"] = 3, 4
        del table["b"]
        table["b"] = 5
        return smooth(x)

    compiled, got, want = firesteel.compile(fn), {}, {}
    compiled(torch.ones(2), got), fn(torch.ones(2), want)
    assert list(got.items()) == list(want.items())
    assert_native(compiled)


def paused_compilation(function=smooth):
    """Starts a thread that stops inside its back end. Returns a function that lets it finish."""
    entered, go = threading.Event(), threading.Event()

    def backend(graph, example_inputs):
        entered.set()
        go.wait()
        return graph

    thread = threading.Thread(target=firesteel.compile(function, backend=backend), args=(torch.ones(1, 2, 2, 2),))
    thread.start()
    assert entered.wait(120)
    return lambda: (go.set(), thread.join())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("collecting", [True, False])
def test_a_child_forked_during_a_compilation_has_the_users_collector_and_compiles(collecting):
    (gc.enable if collecting else gc.disable)()
    finish = paused_compilation()
    try:
        if (child := os.fork()) == 0:
            try:
                signal.alarm(120)
                compiled, x = firesteel.compile(lambda x: x.cos() * 3), torch.ones(3)
                assert_close(compiled(x), x.cos() * 3)
                assert_native(compiled)
                os._exit(0 if gc.isenabled() == collecting else 2)
            finally:
                os._exit(1)
    finally:
        finish()
        left = gc.isenabled()
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0 and left == collecting


def test_a_compilation_does_not_undo_another_threads_choice_of_attention_kernels():
    with sdpa_kernel(SDPBackend.MATH):
        finish = paused_compilation(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    finish()
    assert torch.backends.cuda.flash_sdp_enabled()
