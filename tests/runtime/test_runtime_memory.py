import threading
import time
import weakref

import pytest
import torch
from loops.loop_support import check, kernels_of, trace

from firesteel.api.native import compile_native
from firesteel.core.gaps import Gaps
from firesteel.runtime.arena import Arena
from firesteel.runtime.pool import Pool

COUNT = 1 << 16


def take(memory, count=COUNT):
    return memory.empty((count,), (1,), torch.float32, 4 * count)


@pytest.mark.parametrize("memory", [Pool, Arena])
@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[5:], torch.Tensor.untyped_storage, torch.Tensor.numpy])
def test_memory_is_lent_again_only_when_nothing_holds_it(memory, hold):
    memory = memory()
    first = take(memory)
    address, held = first.data_ptr(), hold(first)
    del first
    second = take(memory)
    assert second.data_ptr() != address and held is not None
    address = second.data_ptr()
    del second
    assert take(memory).data_ptr() == address


@pytest.mark.parametrize(
    "change", [lambda t: t.resize_(2 * COUNT), lambda t: t.untyped_storage().resize_(0), torch.Tensor.share_memory_]
)
def test_a_result_is_an_ordinary_tensor(change):
    pool = Pool()
    first = take(pool)
    assert first._version == 0 and first._base is None
    change(first)
    del first
    second = take(pool)
    assert second.untyped_storage().nbytes() == 4 * COUNT and not second.is_shared()


@pytest.mark.parametrize("memory", [Pool, Arena])
def test_changing_sizes_do_not_pile_up(memory):
    memory = memory()
    for step in range(200):
        take(memory, COUNT + 1000 * step)
    assert memory.nbytes < 12 << 20
    kept = take(memory).fill_(3)
    memory.clear()
    assert memory.nbytes < 5 * COUNT and kept.eq(3).all()


def test_the_arena_borrows_an_idle_result_before_it_grows():
    pool = Pool()
    arena, result = Arena(pool), take(pool)
    address, first = result.data_ptr(), take(arena)
    assert first.data_ptr() != address
    del result
    size, second = arena.nbytes, take(arena)
    assert second.data_ptr() == address and arena.nbytes == size
    assert take(pool).data_ptr() != address


def test_gaps_merge():
    gaps = Gaps(100)
    assert [gaps.take(length) for length in (10, 20, 30, 50)] == [0, 10, 30, None]
    for start, length in ((0, 10), (30, 30), (10, 20)):
        gaps.release(start, length)
    assert gaps.spans == [(0, 100)]


def test_results_of_earlier_calls_stay_as_they_were():
    x = torch.randn(COUNT)
    compiled = compile_native(trace(lambda x: (x - x.mean()) * 2, x))
    results = [compiled.run(x + step * x)[0][::2] for step in range(4)]
    for step, result in enumerate(results):
        torch.testing.assert_close(result, ((x - x.mean()) * 2 * (step + 1))[::2])


def test_calls_from_several_threads():
    def program(x):
        return (x @ x).softmax(0).sum(1) + (x.t() * x).sum(0)

    inputs = [torch.randn(40, 40) for _ in range(4)]
    compiled, results = compile_native(trace(program, inputs[0])), {}

    def work(k):
        results[k] = [compiled.run(inputs[k])[0] for _ in range(50)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k, x in enumerate(inputs):
        assert all(torch.equal(result, compiled.run(x)[0]) for result in results[k])


def test_outputs_alias_as_in_eager():
    def program(x):
        y = x + 1
        return x, x[1:].t(), y, y[0], y, y.clone(), (x * 2).view(-1), x.expand(2, 4, 3)

    x = torch.randn(5, 3)[1:]
    same, view, y, row, again, clone, flat, expanded = check(program, x).run(x)
    assert same is x and again is y and flat._base is None
    assert view.data_ptr() == x[1:].data_ptr() and expanded.data_ptr() == x.data_ptr()
    row.zero_()
    assert not y[0].any() and y._version == 1 and clone[0].all()


def test_a_constant_is_never_handed_out():
    constant = torch.arange(3.0)
    compiled = compile_native(trace(lambda x: (x + constant, constant), torch.ones(3)))
    compiled.run(torch.ones(3))[1].zero_()
    assert compiled.run(torch.ones(3))[0].tolist() == [1, 2, 3]


def test_a_result_overwrites_a_dead_operand(monkeypatch):
    monkeypatch.setattr(
        "firesteel.loops.scheduler.fuse_into_routines", list
    )  # so that each product has a loop after it

    def program(a, b):
        raised = (a @ b).exp()
        return raised / raised.sum(1, keepdim=True), (b @ a).t() + 1, (a @ a).flip(1) * 2

    inputs = torch.randn(96, 96) / 8, torch.randn(96, 96)
    check(program, *inputs)
    assert [len(kernel.buffers) for kernel in kernels_of(program, *inputs)[1::2]] == [1, 1, 2]


def test_consumed_inputs_are_freed_before_the_end():
    alive = []

    @torch.library.custom_op("firesteel_tests::count_alive", mutates_args=())
    def count_alive(x: torch.Tensor) -> torch.Tensor:
        alive.append(watch() is not None)
        return x.clone()

    count_alive.register_fake(torch.empty_like)
    compiled = compile_native(trace(lambda x: count_alive(x.sum(0)) * 2, torch.ones(8, 3)))
    inputs = [torch.ones(8, 3)]
    watch = weakref.ref(inputs[0])
    assert compiled.consume(inputs)[0].tolist() == [16] * 3 and alive == [False]


def test_sizes_that_take_turns_are_all_kept():
    pool = Pool()
    storages = [{take(pool, count << 20).untyped_storage()._cdata for count in (3, 4)} for _ in range(3)]
    assert storages[0] == storages[1] == storages[2] and pool.nbytes == 28 << 20


@pytest.mark.parametrize("memory", [Pool, Arena])
def test_memory_that_stays_idle_is_released(memory, monkeypatch):
    memory, now = memory(), time.monotonic()
    take(memory, 1 << 20)
    for minutes in (1, 2, 3):
        monkeypatch.setattr(time, "monotonic", lambda minutes=minutes: now + 60 * minutes)
        take(memory)
    assert memory.nbytes < 5 * COUNT


@pytest.mark.parametrize("memory", [Pool, Arena])
@pytest.mark.parametrize("megabytes", [0, 2])
def test_the_bound_can_be_set(memory, megabytes, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_POOL_MB", str(megabytes))
    memory = memory()
    held = [take(memory).fill_(step) for step in range(10)]
    assert [tensor[-1].item() for tensor in held] == list(range(10))
    assert megabytes << 18 <= memory.nbytes <= megabytes << 19


def test_a_bad_bound_is_reported(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_POOL_MB", "lots")
    with pytest.warns(RuntimeWarning, match="FIRESTEEL_POOL_MB='lots'"):
        assert take(Pool()).shape == (COUNT,)
