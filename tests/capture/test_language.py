import functools
import threading
import warnings

import numpy as np
import pytest
import torch
from capture.capture_support import agrees, compare
from interpreter.programs import PROGRAMS

import firesteel


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_compiles_whole(program):
    def scenario(compile):
        compiled = compile(program)
        return [compiled(torch.randn(3)) for _ in range(2)]

    compare(scenario, compilations=1)


@agrees(compilations=1)
def test_numpy_as_a_calculator(compile):
    return compile(lambda x: x / np.sqrt(x.shape[0]) + int(np.prod(x.shape)) + np.float32(2) * x)(torch.ones(4))


@agrees()
def test_a_set_is_iterated_in_its_own_order(compile):
    names = set(range(100))
    for number in names - {7, 8, 65}:
        names.remove(number)
    function = compile(lambda x: (x + 1, list(names), [name for name in names]))
    assert list(names) != list(names.copy())
    return function(torch.ones(1))


@agrees(breaks={"native-call"})
def test_a_cached_function_sees_what_the_call_has_written(compile):
    settings = {"scale": 1}
    scale = functools.cache(lambda: settings["scale"])

    def run(x):
        settings["scale"] = 5
        return x * scale()

    return compile(run)(torch.ones(1))


@agrees(breaks={"explicit-break"})
def test_a_list_shrinks_under_a_reversed_iterator_across_breaks(compile):
    def run(x):
        items, seen = [1, 2, 3, 4], []
        for item in reversed(items):
            items.pop()
            firesteel.graph_break()
            seen.append(x * item)
        return seen

    return compile(run)(torch.ones(1))


@agrees(breaks={"explicit-break"})
def test_a_lock_stays_held_across_a_break(compile):
    lock, seen = threading.Lock(), []

    def run(x):
        with lock:
            x = x + 1
            firesteel.graph_break()
            seen.append(1)
        return x * 2

    return compile(run)(torch.ones(1)), seen, lock.locked()


@agrees(breaks={"native-call"})
def test_a_warning_that_is_an_error_can_be_caught(compile):
    def run(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                warnings.warn("careful", stacklevel=1)
            except UserWarning:
                return x - 1
        return x

    return compile(run)(torch.ones(1))


def test_a_traceback_survives_a_break_during_unwinding():
    def inner(x):
        return x.absent

    @firesteel.compile(backend="eager")
    def outer(x):
        try:
            return inner(x + 1)
        finally:
            firesteel.graph_break()

    with pytest.raises(AttributeError) as caught:
        outer(torch.ones(1))
    assert [entry.name for entry in caught.traceback[-2:]] == ["outer", "inner"]
    assert firesteel.stats(outer).compilations
