import concurrent.futures
import multiprocessing
import sys
import threading

import pytest
import torch
from api.api_support import assert_native, small_model, smooth, with_reference
from torch.testing import assert_close

import firesteel

THREADS = 8
compiled_smooth = firesteel.compile(smooth, fullgraph=True)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def start(index):
        barrier.wait()
        return work(index)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def test_threads_share_one_model_while_it_compiles(frequent_switches):
    model = small_model()
    compiled, reference = with_reference(model)
    inputs = [torch.randn(2 + 600 * index, 8, requires_grad=True) for index in range(THREADS)]

    def results(function, module, x):
        out = function(x)
        return out, torch.autograd.grad(out.sin().mean(), [x, *module.parameters()])

    got = in_threads(lambda index: [results(compiled, model, inputs[index]) for _ in range(4)])
    for x, repeats in zip(inputs, got):
        assert_close(repeats, [results(reference, reference, x)] * 4, atol=1e-4, rtol=1e-4)
    assert_native(compiled)


def test_threads_cross_breaks_in_their_own_modes(frequent_switches):
    def branching(x):
        y = x.exp()
        return y * 2 if y.sum() > 4 else y - 1

    compiled = firesteel.compile(branching, backend="eager")

    def work(index):
        with torch.set_grad_enabled(index % 2 == 0):
            for sign in (1.0, -1.0) * 10:
                x = torch.full((4,), sign, requires_grad=True)
                assert_close(compiled(x), branching(x))
                assert compiled(x).requires_grad == torch.is_grad_enabled() == (index % 2 == 0)

    in_threads(work)
    assert firesteel.stats(compiled).compilations == 6


def test_a_lock_in_compiled_code_loses_no_update(frequent_switches):
    lock, totals = threading.Lock(), {"calls": 0}

    @firesteel.compile(backend="eager", fullgraph=True, options={"recompile_limit": 50})
    def counted(x):
        with lock:
            totals["calls"] += 1
        return x + 1

    in_threads(lambda _: [counted(torch.ones(2)) for _ in range(200)])
    assert totals["calls"] == THREADS * 200


def test_tracing_is_invisible_to_other_threads():
    model, state, seen = small_model(), {"calls": 0}, []
    weight = model[0].weight

    def look():
        ordinary = type(torch.ones(1) + 1) is torch.Tensor and model[0].weight is weight
        seen.append((ordinary, state["calls"], model.training, torch.is_grad_enabled(), torch.compiler.is_compiling()))

    @torch.library.custom_op("production::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @pause.register_fake
    def _(x):  # runs in the middle of the trace
        onlooker = threading.Thread(target=look)
        onlooker.start()
        onlooker.join()
        return torch.empty_like(x)

    def step(x):
        state["calls"] += 1
        model.eval()
        with torch.no_grad():
            return pause(model(x))

    firesteel.compile(step, backend="eager", fullgraph=True)(torch.ones(2, 8))
    assert set(seen) == {(True, 0, True, True, False)}
    assert state["calls"] == 1 and not model.training


def test_the_number_of_threads_may_change_between_calls():
    compiled = firesteel.compile(lambda x: (smooth(x), x.sum(0), x.sum()), fullgraph=True)
    x, before = torch.rand(512, 512), torch.get_num_threads()
    try:
        for count in (1, 3, 2, 1):
            torch.set_num_threads(count)
            assert_close(compiled(x), (smooth(x), x.sum(0), x.sum()))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert_native(compiled)


class Smoothed(torch.utils.data.Dataset):
    """The first item reuses what the parent has compiled, if it forked. The second compiles in the worker."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        x = torch.linspace(0, 1, 1 << 18, dtype=(torch.float32, torch.float64)[index])
        right = torch.allclose(compiled_smooth(x), smooth(x), atol=1e-6)
        return right and firesteel.stats(compiled_smooth).compilations == index + 1


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_data_loader_workers(method):
    assert Smoothed()[0]
    loader = torch.utils.data.DataLoader(Smoothed(), None, num_workers=1, multiprocessing_context=method, timeout=300)
    assert list(loader) == [True, True]


def test_compiled_functions_call_each_other_and_themselves():
    inner = firesteel.compile(smooth, fullgraph=True)

    @firesteel.compile(fullgraph=True, backend="eager")
    def repeated(x, times):
        return x if times == 0 else repeated(inner(x), times - 1)

    @firesteel.compile(backend="eager")
    def halved(x):
        return x if x.sum() < 1 else halved(x / 2)

    @firesteel.compile(backend="eager")
    def through_native_code(x, times):
        return x if times == 0 else firesteel.disable(through_native_code)(x + 1, times - 1) * 2

    x = torch.ones(4)
    assert_close(repeated(x, 3), smooth(smooth(smooth(x))))
    assert_close(halved(x), x / 8)
    assert_close(through_native_code(x, 2), (x + 2) * 4)
    assert all(firesteel.stats(compiled).compilations for compiled in (repeated, halved, through_native_code))
