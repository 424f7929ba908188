"""Keeping Python's cycle collector out of a compilation."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

from firesteel.core import system

_pauses: set[object] = set()  # one for each compilation that has turned the collector off


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A compilation makes many objects and little garbage, and one full collection can take as long as a stage.

    The switch is process-wide. Only a thread that finds it on touches it, so it ends as the user had it.
    A trace's cycles hold the tensors of its call, so the youngest generation is collected at the end either way.
    """
    if not gc.isenabled():
        try:
            yield
        finally:
            gc.collect(0)
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)
        gc.collect(0)


def import_uncollected(name: str) -> ModuleType:
    """Imports a large module. Its objects last for good, so they join the oldest generation without a collection."""
    if name in sys.modules:
        return importlib.import_module(name)  # which waits for another thread's import of it
    with without_collection():
        gc.collect(1)  # The user's garbage must not move with them.
        module = importlib.import_module(name)
        _make_all_old()
    return module


def keep_for_long() -> None:
    """For a loaded segment. If its objects grew old the usual way, they would set off a full collection."""
    gc.collect(1)
    _make_all_old()


def _make_all_old() -> None:
    if not gc.get_freeze_count():  # What the user has frozen stays so.
        gc.freeze()
        gc.unfreeze()


def _resume_in_child() -> None:
    """The threads that would have turned the collector on again do not exist here."""
    if _pauses:
        _pauses.clear()
        gc.enable()


system.at_fork(after_in_child=_resume_in_child)
