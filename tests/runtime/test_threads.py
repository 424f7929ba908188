import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from devices.cpu.cpu_support import HOST, run, sequence

from firesteel.core import system
from firesteel.core.code import NativeLaunch
from firesteel.devices.cpu import jit
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.values import I32, I64, PTR
from firesteel.runtime import threads


@pytest.fixture(autouse=True)
def _restore_threads(monkeypatch):
    monkeypatch.setattr(threads.allowed(), "value", threads.SETTINGS["MOST"])  # whatever this container's quota is
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def pause(builder):
    name, time = ("Sleep", 1) if system.IS_WINDOWS else ("usleep", 100)
    builder.call(name, I32, builder.const(I32, time))


def threads_used(expected):
    """The threads of a loop whose iterations wait until `expected` of them have begun."""
    module = Module(HOST)
    with module.routine("main") as builder:
        marks, begun, wanted = builder.slot(0, PTR), builder.slot(1, PTR), builder.slot(2)
        with builder.parallel(60) as (begin, end), builder.loop(begin, end) as index:
            builder.atomic("add", begun, builder.value(1))
            with builder.loop(0, 50_000), builder.when(builder.atomic("add", begun, builder.value(0)) < wanted):
                pause(builder)
            builder.store(builder.call("PyThread_get_thread_native_id", I32).to(I64), marks, index)
    marks = torch.zeros(60, dtype=torch.int64)
    run(module, marks, torch.tensor(0), expected)
    return set(marks.tolist())


def check_a_run_of_loops():
    """Each loop adds one to the reverse of the last one's result, so a piece that is lost or late shows."""
    module = Module(HOST)
    with module.routine("main") as builder:
        source, result, count = builder.slot(0, PTR), builder.slot(1, PTR), builder.slot(2)
        with builder.parallel(count, builder.slot(3)) as (begin, end), builder.loop(begin, end) as index:
            builder.store(builder.load(I64, source, count - 1 - index) + 1, result, index)
    routine = jit.compile_routine(module, "main")
    both = sequence([NativeLaunch(routine, [(side, 0), (1 - side, 0), (2, 0), (3, 0)]) for side in (0, 1)] * 100)
    for count, grain in [(0, 1), (1, 1), (2, 1), (7, 3), (1001, 1), (20_000, 999)]:
        first, second = torch.arange(count + 1), torch.zeros(count + 1, dtype=torch.int64)
        assert both(first, second, count, grain) == 0
        assert first.tolist() == [*range(200, count + 200), count]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_loops_follow_set_num_threads(count):
    torch.set_num_threads(count)
    assert len(threads_used(count)) == count
    check_a_run_of_loops()


@pytest.mark.parametrize("stuck", [0, 2])
def test_others_take_the_work_of_a_thread_that_is_stuck(stuck):
    module = Module(HOST)
    with module.routine("main") as builder:
        done, seen, which = builder.slot(0, PTR), builder.slot(1, PTR), builder.slot(2)
        with builder.parallel(4) as (begin, end), builder.loop(begin, end) as index:
            with builder.when(index.eq(which)):
                with builder.loop(0, 50_000), builder.when(builder.atomic("add", done, builder.value(0)) < 3):
                    pause(builder)
                builder.store(builder.load(I64, done), seen)
            builder.atomic("add", done, builder.value(1))
    torch.set_num_threads(2)
    run(module, torch.tensor(0), seen := torch.tensor(0), stuck)
    assert seen == 3


def test_loops_nest_and_may_be_longer_than_32_bits():
    module = Module(HOST)
    with module.routine("main") as builder:
        total = builder.slot(0, PTR)
        with builder.parallel(5) as (begin, end), builder.loop(begin, end):
            with builder.parallel(builder.slot(1)) as (first, stop):
                builder.atomic("add", total, stop - first)
        with builder.parallel(builder.slot(1), 2**20) as (first, stop):
            builder.atomic("add", total, stop - first)
    torch.set_num_threads(3)
    run(module, total := torch.tensor(0), 2**35 + 3)
    assert total == 6 * (2**35 + 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_runs_loops_alone():
    torch.set_num_threads(2)
    assert len(threads_used(2)) == 2
    child = os.fork()
    if child == 0:
        try:
            os._exit(len(threads_used(1)) != 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("chosen, expected", [("", 2), ("3", 3)])
def test_a_team_keeps_to_a_containers_quota_unless_the_user_chose_its_size(chosen, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(system, "cpu_quota", lambda: 2)
    threads.allowed().value = threads.allowed.__wrapped__().value
    torch.set_num_threads(3)
    assert len(threads_used(expected)) == expected


def check_own_threads():
    def running():
        return used & set(map(int, os.listdir("/proc/self/task") if sys.platform == "linux" else ()))

    def caller():
        torch.set_num_threads(3)
        borrowed = threads_used(3)
        check_a_run_of_loops()
        used.update(own := threads_used(3))
        shared.append(len(borrowed & own))

    shared, used = [], set()
    callers = [threading.Thread(target=caller) for _ in range(2)]
    for each in callers:
        each.start()
    for each in callers:
        each.join()
    assert shared == [1, 1], "only the caller is in both teams"
    deadline = time.monotonic() + 10
    while running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not running()
    caller()  # The process must be able to end while these threads wait.


def test_after_a_stall_a_caller_has_threads_of_its_own_which_end_with_it():
    program = """
from firesteel.runtime import threads
threads.SETTINGS.update(STALL=0, PENALTY=10**9)
threads.allowed().value = 3
from runtime.test_threads import check_own_threads
check_own_threads()
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment, timeout=120)
