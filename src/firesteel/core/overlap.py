"""Lets work on other threads, such as LLVM's, go on while the compiler's Python does what does not need its results."""

import contextlib
import contextvars
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

Entered = TypeVar("Entered")

_unfinished = contextvars.ContextVar[ExitStack | None]("unfinished", default=None)


@contextlib.contextmanager
def overlapping() -> Iterator[None]:
    """Work that is `left_running` within this block is finished by its end."""
    with ExitStack() as unfinished:
        token = _unfinished.set(unfinished)
        try:
            yield
        finally:
            _unfinished.reset(token)


def left_running(work: AbstractContextManager[Entered]) -> AbstractContextManager[Entered]:
    """`work` waits for its threads on exit. Under `overlapping`, that exit is put off."""
    unfinished = _unfinished.get()
    return work if unfinished is None else contextlib.nullcontext(unfinished.enter_context(work))


def catch_up() -> None:
    """Finishes now what was left running."""
    if (unfinished := _unfinished.get()) is not None:
        unfinished.close()
