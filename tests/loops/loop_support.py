"""Compiles functions with the native back end alone, from graphs that `make_fx` traces."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel.api.native import compile_native
from firesteel.loops.schedule import NativeStep

TOLERANCES = {torch.float32: (1e-5, 2e-5), torch.float64: (1e-12, 1e-12)}


def as_tuple(result):
    return tuple(result) if isinstance(result, list | tuple) else (result,)


def trace(function, *inputs, symbolic=False):
    mode = "symbolic" if symbolic else "fake"
    return make_fx(lambda *args: as_tuple(function(*args)), tracing_mode=mode, _allow_non_fake_inputs=True)(*inputs)


def kernels_of(function, *inputs, symbolic=False):
    steps = compile_native.schedule(trace(function, *inputs, symbolic=symbolic)).steps
    return [step.code for step in steps if isinstance(step, NativeStep)]


def copies(inputs):
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
        if torch.is_tensor(x) and 0 not in x.stride()
        else x
        for x in inputs
    ]


def assert_same(got, want, exact=False):
    assert len(got) == len(want)
    for mine, theirs in zip(got, want):
        if not torch.is_tensor(theirs):
            assert mine == theirs
            continue
        assert mine.dtype == theirs.dtype
        assert all(
            size == 1 or a == b or not mine.numel() for size, a, b in zip(mine.shape, mine.stride(), theirs.stride())
        )
        if mine.dtype.itemsize == 1:
            mine, theirs = mine.float(), theirs.float()
        rtol, atol = (0, 0) if exact else TOLERANCES.get(theirs.dtype, (None, None))
        torch.testing.assert_close(mine, theirs, rtol=rtol, atol=atol, equal_nan=True)
        if exact and theirs.is_floating_point():
            assert torch.equal(mine.signbit() & ~mine.isnan(), theirs.signbit() & ~theirs.isnan())


def compare(compiled, function, inputs, exact=False):
    mine, theirs = copies(inputs), copies(inputs)
    assert_same(compiled.run(*mine), as_tuple(function(*theirs)), exact)
    assert_same(mine, theirs, exact)


def check(function, *inputs, kernels=None, library=(), exact=False, also=()):
    """Compares with eager. With other inputs in `also`, sizes are symbolic."""
    compiled = compile_native(trace(function, *copies(inputs), symbolic=bool(also)))
    assert compiled.library_ops == set(library)
    assert kernels is None or len(compiled.kernels) == kernels
    for each in (inputs, *also):
        compare(compiled, function, each, exact)
    return compiled
