"""Runs programs as a new process would: every module, class and function of theirs is made anew."""

import sys
import textwrap
import types

import pytest
import torch

import firesteel


@pytest.fixture(autouse=True)
def store(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STORE", "1")
    yield
    sys.modules.pop("program", None)


def program(text, file="program.py", **values):
    module = sys.modules["program"] = types.ModuleType("program")
    vars(module).update(torch=torch, firesteel=firesteel, **values)
    exec(compile(textwrap.dedent(text), file, "exec"), vars(module))
    return module


def run(text, file="program.py", **options):
    """The program defines `f`, and may define `step(f)`. Returns the statistics, having compared it with eager."""
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        module = program(text, file)
        function = firesteel.compile(module.f, **options) if compiled else module.f
        results.append(getattr(module, "step", lambda f: f(torch.linspace(-1, 1, 4)))(function))
    torch.testing.assert_close(results[1], results[0])
    stats = firesteel.stats(function)
    assert stats.compilations and not stats.uncompiled_calls
    return stats


def assert_stored(text, **options):
    run(text, **options)
    assert run(text, **options).traces == 0


def assert_follows(text, old, new, **options):
    """The edit is seen, and then both forms are stored."""
    assert old in text
    run(text, **options)
    assert run(text.replace(old, new), **options).traces
    assert [run(each, **options).traces for each in (text, text.replace(old, new))] == [0, 0]
