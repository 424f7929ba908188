import gc
import os
import random
import subprocess
import sys

import pytest
import torch

import firesteel
from firesteel.core import system
from firesteel.core.gaps import Gaps
from firesteel.runtime import leftovers, limits, pool
from firesteel.runtime.arena import Arena

COUNT = 1 << 14


def take(memory, count=COUNT):
    return memory.empty((count,), (1,), torch.float32, 4 * count)


def descriptors():
    return len(os.listdir("/dev/fd"))


def test_shared_results_close_their_descriptors():
    memory = pool.Pool()
    take(memory).share_memory_()
    before = descriptors()
    for extra in range(1, 20):
        take(memory, COUNT + extra).share_memory_()
    assert descriptors() <= before
    held = [take(pool.POOL) for _ in range(20)]
    assert all(tensor.share_memory_().is_shared() for tensor in held)
    del held
    gc.collect()
    assert descriptors() <= before


@pytest.mark.parametrize("megabytes", [32, 1024])
def test_a_request_looks_at_few_blocks_however_many_are_held(megabytes, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_POOL_MB", str(megabytes))
    memory, looks, holders = pool.Pool(), [], pool.storage_holders
    monkeypatch.setattr(pool, "storage_holders", lambda storage: looks.append(None) or holders(storage))
    held = [take(memory) for _ in range(1000)]
    assert len(looks) <= 6 * len(held) and len({tensor.data_ptr() for tensor in held}) == len(held)


def resident_kilobytes(library):
    total, counts = 0, False
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            counts = counts if first.endswith(":") else rest[-1] == str(library.resolve())
            total += int(rest[0]) if counts and first == "Rss:" else 0
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to take a library's pages back")
@pytest.mark.parametrize("keeper", [pool.Pool, Arena])
def test_large_tensors_displace_the_code_of_llvm_which_still_works(keeper):
    x = torch.randn(5)
    for length in (3, 4) if keeper is Arena else (2, 5):  # Each is a new kernel.
        compiled = firesteel.compile(lambda x: x * 0.8125 + 41.5, fullgraph=True, dynamic=False)
        torch.testing.assert_close(compiled(x[:length]), x[:length] * 0.8125 + 41.5)
        before = resident_kilobytes(leftovers.llvm_library())
        take(keeper())
        assert resident_kilobytes(leftovers.llvm_library()) >= before
        take(keeper(), 4 << 20)
        assert resident_kilobytes(leftovers.llvm_library()) < before / 2


def test_gaps_give_the_lowest_place_that_fits():
    gaps, held, choose = Gaps(10_000), [], random.Random(0)
    for _ in range(2000):
        if len(held) > 30 or held and choose.random() < 0.4:
            gaps.release(*held.pop(choose.randrange(len(held))))
            continue
        length = choose.randrange(1, 200)
        held.append((next(start for start, end in gaps.spans if end - start >= length), length))
        assert gaps.take(length) == held[-1][0]
    for piece in held:
        gaps.release(*piece)
    assert gaps.spans == [(0, 10_000)]


def test_idle_memory_is_given_back_before_an_allocation_fails(monkeypatch):
    results, arena, real = pool.Pool(), Arena(), limits.empty_on_host
    take(results), take(arena)

    def scarce(*layout):
        return real((1 << 60,), (1,), torch.uint8) if results.nbytes or arena.nbytes else real(*layout)

    assert results.nbytes and arena.nbytes
    monkeypatch.setattr(limits, "empty_on_host", scarce)
    assert take(results, 2 * COUNT).shape == (2 * COUNT,) and results.nbytes == 8 * COUNT
    with pytest.raises(RuntimeError, match="allocate memory"):
        take(results, 1 << 58)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_limit_on_address_space_leaves_room_for_eager():
    script = """
import resource, torch
from firesteel.runtime.arena import ARENA
from firesteel.runtime.pool import POOL
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1200 << 20), resource.RLIM_INFINITY))
for megabytes in (1, 100, 101, 102, 103, 500, 501, 502):
    for memory in (POOL, ARENA):
        memory.empty((megabytes << 20,), (1,), torch.uint8, megabytes << 20)
    torch.empty(550 << 20, dtype=torch.uint8)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "group, root, kind, files",
    [
        ("0::/", "/", "cgroup2", {"memory.max": 64 << 20}),
        ("0::/a/b", "/", "cgroup2", {"a/b/memory.max": "max", "a/memory.max": 64 << 20, "c/memory.max": 1}),
        ("0::/a", "/", "cgroup2", {"a/memory.max": 128 << 20, "a/memory.high": 64 << 20}),
        ("4:memory:/a/b", "/", "cgroup", {"a/b/memory.limit_in_bytes": 64 << 20, "memory.limit_in_bytes": 2**63}),
        ("4:cpu,memory:/docker/1/a", "/docker/1", "cgroup", {"a/memory.limit_in_bytes": 64 << 20}),
    ],
)
def test_the_default_bound_is_the_containers(group, root, kind, files, tmp_path, monkeypatch):
    monkeypatch.delenv("FIRESTEEL_POOL_MB", raising=False)
    monkeypatch.setattr(system, "_PROCESS", tmp_path)
    assert system.memory_limit() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    (tmp_path / "cgroup").write_text(f"9:pids:/elsewhere\n{group}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/groups rw shared:9 - {kind} cgroup rw\n")
    for name, value in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{value}\n")
    assert system.memory_limit() == 64 << 20 and pool.Pool().capacity(0) == 16 << 20
