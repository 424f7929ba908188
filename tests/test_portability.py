"""One use of each thing that firesteel asks of an operating system. It is the first file to run on a new one."""

import copy
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel import float8
from firesteel.core import cache, system
from firesteel.runtime import tiering


def compiled_whole(function, *args):
    compiled = firesteel.compile(function, fullgraph=True)
    result = compiled(*args)
    assert firesteel.stats(compiled).kernels and not firesteel.stats(compiled).uncompiled_calls
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_the_c_library(dtype):
    def functions(x, y):
        unary = "acos acosh asinh atan cos cosh erfc exp2 expm1 lgamma log10 log1p sinh tan tanh".split()
        binary = torch.atan2, torch.fmod, torch.hypot, torch.nextafter, torch.pow, torch.remainder
        return [getattr(x, name)() for name in unary], [function(x, y) for function in binary]

    x, y = 2 * torch.rand(2, 37, dtype=dtype) + 0.1
    torch.testing.assert_close(compiled_whole(functions, x, y), functions(x, y), equal_nan=True)


def test_routines_with_working_memory_in_a_thread_that_then_ends():
    def step(x, weight):
        y = F.conv2d(x, weight, padding=1).flatten(2).mT.unsqueeze(1).contiguous()
        return F.scaled_dot_product_attention(y, y, y).square().mean()

    x, weight = torch.randn(4, 8, 16, 16), (0.1 * torch.randn(16, 8, 3, 3)).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: torch.autograd.grad(compiled_whole(step, x, weight), weight)).result()
    torch.testing.assert_close(found, torch.autograd.grad(step(x, weight), weight))


def test_float8_training_follows_eager():
    config = float8.Float8LinearConfig.from_recipe_name("tensorwise")
    model = float8.convert_to_float8_training(nn.Sequential(nn.Linear(64, 64)), config=config)
    eager, x = copy.deepcopy(model), torch.randn(32, 64)
    compiled_whole(model, x).sum().backward()
    eager(x).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


def test_guards_in_machine_code_see_a_change(monkeypatch):
    monkeypatch.setattr(tiering, "HOT_CALLS", 2)
    monkeypatch.setattr(tiering, "MANY_STEPS", 1)
    model, x = nn.Sequential(nn.LeakyReLU(0.1)), torch.randn(8)
    compiled = firesteel.compile(model, fullgraph=True)
    for slope in (0.1,) * 5 + (0.2,) * 5:
        model[0].negative_slope = slope
        torch.testing.assert_close(compiled(x), model(x))
    assert firesteel.stats(compiled).compilations == 2


def test_a_segment_is_stored_and_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "caché"))
    monkeypatch.delenv("FIRESTEEL_STORE")
    x, traces = torch.randn(8), []
    for _ in range(2):
        compiled = firesteel.compile(double, fullgraph=True)
        torch.testing.assert_close(compiled(x), double(x))
        traces.append(firesteel.stats(compiled).traces)
    assert traces == [1, 0]
    assert cache.put(key := cache.key("lines"), b"\r\n\x1a\n") and cache.get(key) == b"\r\n\x1a\n"
    assert cache.clear().entries and not cache.info().entries


def double(x):
    return x[1:5] * 2


def test_a_package_is_saved_and_loaded(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(4, 8)
    firesteel.package(firesteel.export(model, (x,)), tmp_path / "model.pkg")
    torch.testing.assert_close(firesteel.load(tmp_path / "model.pkg")(x), model(x))


def test_discarded_pages_can_be_used_again_and_leave_their_neighbours_alone():
    assert system.memory_limit() >= 64 << 20 and system.usable_cpus() >= 1
    page = mmap.PAGESIZE
    mapping = system.map_memory(3 * page)
    mapping[:] = b"x" * 3 * page
    system.discard_pages(mapping, page, page)
    mapping[page : 2 * page] = b"y" * page
    assert mapping[:] == b"x" * page + b"y" * page + b"x" * page
