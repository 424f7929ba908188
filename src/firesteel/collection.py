"""Keeping Python's cycle collector out of a compilation."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()  # one for each compilation that has turned the collector off


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A compilation makes many objects and little garbage, and one full collection can take as long as a stage.

    The switch is process-wide. Only a thread that finds it on touches it, so it ends as the user had it.
    """
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    """The threads that would have turned the collector on again do not exist here."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
