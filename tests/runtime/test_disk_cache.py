import dataclasses
import errno
import gc
import os
import signal
import subprocess
import sys
import warnings

import pytest

from firesteel.core import cache, system
from firesteel.devices.cpu import jit, targets
from firesteel.devices.cpu.builder import Module
from firesteel.runtime import machine_code

KEY, OTHER = cache.key("test", "one"), cache.key("test", "two")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FIRESTEEL_CACHE_MB", raising=False)
    return tmp_path / "cache"


def start(script):
    """A process that has the cache module without the rest of the package, so that it starts at once."""
    prelude = f"import runpy; globals().update(runpy.run_path({cache.__file__!r}))\n"
    return subprocess.Popen([sys.executable, "-W", "error", "-c", prelude + script])


def assert_one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            cache.put(OTHER, b"data")
            assert cache.get(OTHER) is None
    assert [text in str(warning.message) for warning in caught] == [True]


def test_bytes_come_back(folder):
    assert cache.get(KEY) is None
    cache.put(KEY, b"data")
    assert (cache.get(KEY), cache.get(OTHER)) == (b"data", None)
    assert cache.info() == cache.Info(folder, 1, 4096, 512 * 2**20)
    assert cache.key("ab", "c") != cache.key("a", "bc")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"!", lambda b: b"?" + b[1:]])
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cache.put(KEY, b"data")
    entry = folder / f"{KEY}.entry"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get(KEY) is None
    cache.put(KEY, b"data")
    assert cache.get(KEY) == b"data"


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.put(KEY, b"data")
    (folder / f"{KEY}.entry").rename(folder / f"{OTHER}.entry")
    assert cache.get(OTHER) is None


def test_nothing_is_read_that_another_user_could_have_written(folder, monkeypatch):
    cache.put(KEY, b"data")
    cache.put(OTHER, b"data")
    (folder / f"{KEY}.entry").chmod(0o666)
    assert cache.get(KEY) is None
    folder.chmod(0o777)
    assert_one_warning("another user can write")
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    monkeypatch.setattr(system, "_SUPERUSER", folder.stat().st_uid + 2)
    assert cache.get(OTHER) is None
    monkeypatch.setattr(system, "_SUPERUSER", folder.stat().st_uid)
    assert cache.get(OTHER) == b"data"


def test_an_impossible_folder_costs_one_warning(folder):
    folder.write_text("a file")
    assert_one_warning(str(folder))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_costs_one_warning_and_leaves_nothing(folder, monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert_one_warning(os.strerror(code))
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "0.1")
    cache.put(KEY, b"in use")
    cache.put(OTHER, b"forgotten")
    os.utime(folder / f"{OTHER}.entry", (0, 0))
    for number in range(100):
        cache.put(cache.key(str(number)), bytes(5000))
        os.utime(folder / f"{cache.key(str(number))}.entry", (number + 1, number + 1))
        assert cache.get(KEY) == b"in use"
        assert cache.info().size <= cache.limit()
    assert cache.get(OTHER) is None


def test_a_bound_of_zero_turns_the_cache_off(folder, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "0")
    cache.put(KEY, b"data")
    assert not folder.exists()


def test_a_bound_that_is_no_number_is_reported(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "lots")
    with pytest.warns(RuntimeWarning, match="FIRESTEEL_CACHE_MB='lots'"):
        assert cache.limit() == 512 * 2**20


def test_clear_removes_only_its_own_files(folder):
    cache.put(KEY, b"data")
    (folder / "notes.txt").write_text("mine")
    assert cache.clear().entries == 1
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_eight_processes_fill_one_cache():
    script = "for n in range(40):\n put(key(str(n)), bytes([n]) * 9999)\n assert get(key(str(n))) == bytes([n]) * 9999"
    assert [process.wait() for process in [start(script) for _ in range(8)]] == [0] * 8
    assert cache.info().entries == 40


def test_a_process_killed_while_writing_harms_nothing(folder):
    cache.put(KEY, b"old")
    process = start(f"os.replace = lambda *_, **__: os.kill(os.getpid(), 9)\nput({KEY!r}, b'new')")
    assert process.wait() == -signal.SIGKILL
    assert cache.get(KEY) == b"old"
    cache.clear()
    assert not list(folder.iterdir())


def test_machine_code_is_reused_only_if_it_is_sound_and_for_this_processor(folder, monkeypatch):
    compiled, generate = [], jit._object_code
    monkeypatch.setattr(jit, "_object_code", lambda job, parsed: compiled.append(job) or generate(job, parsed))

    def compilations(target):
        gc.collect()  # code that is still in memory is shared, without a look at the disk
        module = Module(target)
        with module.routine("only_in_this_test"):
            pass
        assert machine_code.address(jit.compile_routine(module, "only_in_this_test"))
        return len(compiled)

    host = targets.host()
    assert [compilations(host), compilations(host)] == [1, 1]
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert [compilations(host), compilations(host)] == [2, 2]
    assert compilations(dataclasses.replace(host, features=frozenset(sorted(host.features)[1:]))) == 3
    monkeypatch.setattr(jit.llvmlite, "__version__", "another")
    assert compilations(host) == 4
