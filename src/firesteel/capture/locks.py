"""Locks that the program takes. A segment holds them all, from before it reads until after it has written."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from firesteel.capture.breaks import Break
from firesteel.core.expressions import Expression


@dataclass(slots=True)
class Hold:
    """The program has a lock `depth` times over, since the instruction `step`. Guards find an old lock by `read`."""

    read: Expression | None
    depth: int = 0
    step: int = 0


@contextlib.contextmanager
def holding(*locks: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for key in sorted(set(map(id, locks))):  # one order for all segments, so that they cannot deadlock each other
            stack.enter_context(next(lock for lock in locks if id(lock) == key))
        yield


def released(holds: dict[int, Hold]) -> list[Expression]:
    """How guards find the locks that the program took. It must have released them all."""
    for hold in holds.values():
        if hold.depth:
            raise Break("native-call", "a lock is still held where the graph ends", step=hold.step, silent=True)
    return [hold.read for hold in holds.values() if hold.read]
