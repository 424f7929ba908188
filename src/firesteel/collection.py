"""Keeping Python's cycle collector out of a compilation."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A compilation makes many objects and little garbage, and one full collection can take as long as a stage."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
