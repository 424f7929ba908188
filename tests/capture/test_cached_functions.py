"""`lru_cache` stays in the graph where its arguments vary, and the program still gets the cache's own results."""

import contextvars
import functools
import importlib.metadata
import importlib.util
import types
import zlib

import pytest
import torch
from capture.capture_support import agrees
from torch.utils.checkpoint import checkpoint

import firesteel


@agrees(compilations=2)
def test_a_cached_plan_follows_the_sizes(compile):
    @functools.lru_cache(4)
    def plan(shape, heads):
        return [shape[0] * heads, shape[1] // heads], {"last": shape[1]}

    def fn(x):
        sizes, extra = plan(x.shape, heads=2)
        return x.reshape(sizes) * extra["last"], sizes is plan(x.shape, heads=2)[0]

    f = compile(fn)
    return [f(torch.randn(batch, 6)) for batch in (2, 3, 4, 5, 6, 7, 8, 3, 2)]


@agrees(compilations=2)
def test_a_cached_mask_follows_the_length(compile):
    mask = functools.cache(lambda length: torch.ones(length, length).tril())
    f = compile(lambda x: mask(len(x)) @ x)
    results = [f(torch.randn(length, 2)) for length in range(3, 12)]
    mask(5).zero_()
    return results, f(torch.randn(5, 2)), mask.cache_info().currsize


def test_a_size_that_the_function_rejects_raises_in_its_turn():
    log = []

    @functools.cache
    def half(size):
        if size % 2:
            raise RuntimeError("odd")
        return size // 2

    f = firesteel.compile(lambda x: log.append(len(x)) or x.view(2, half(len(x))), backend="eager")
    assert [f(torch.ones(size)).shape[1] for size in (4, 6, 8)] == [2, 3, 4]
    with pytest.raises(RuntimeError, match="odd"):
        f(torch.ones(7))
    assert log == [4, 6, 8, 7] and firesteel.stats(f).compilations == 2


@agrees(compilations=3)
def test_known_results_of_a_function_that_cannot_be_traced(compile):
    code = functools.cache(lambda name: zlib.crc32(name.encode()) % 7)
    code("a"), code("b"), code("c")
    f = compile(lambda x, name: x * code(name))
    return [f(torch.ones(2), name) for name in "abcab"]


@agrees(compilations=1)
def test_a_helper_that_asks_what_is_installed(compile):
    @functools.cache
    def is_available(name):
        return importlib.util.find_spec(name) is not None and importlib.metadata.version(name)[0].isdigit()

    f = compile(lambda x: x + is_available("pytest") + 2 * is_available("no_such_package"))
    return f(torch.ones(2)), f(torch.ones(2))


@agrees(compilations=1)
def test_a_checkpoint_may_set_what_it_puts_back(compile):
    state, variable = types.SimpleNamespace(current=None), contextvars.ContextVar("variable")

    def block(x):
        state.current, token = {"scale": 2}, variable.set(3)
        y = (x * state.current["scale"] * variable.get()).sin()
        variable.reset(token)
        state.current = None
        return y + 1

    x = torch.randn(3, requires_grad=True)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        compile(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum().backward()
    return x.grad, state.current, variable.get(None)
