"""Locks that the program takes. A segment holds them all, from before it reads until after it has written."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel.capture.breaks import Break
from firesteel.capture.guards import Guards


@dataclass(slots=True)
class Hold:
    """The program has a lock `depth` times over, since the instruction `step`. Guards call an old lock `name`."""

    name: str
    depth: int = 0
    step: int = 0


@contextlib.contextmanager
def holding(*locks: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for key in sorted(set(map(id, locks))):  # one order for all segments, so that they cannot deadlock each other
            stack.enter_context(next(lock for lock in locks if id(lock) == key))
        yield


def released(holds: dict[int, Hold]) -> list[str]:
    """What guards call the locks that the program took. It must have released them all."""
    for hold in holds.values():
        if hold.depth:
            raise Break("native-call", "a lock is still held where the graph ends", step=hold.step, silent=True)
    return [hold.name for hold in holds.values() if hold.name]


def under_locks(names: Sequence[str], guards: Guards, body: list[str]) -> list[str]:
    """A segment's lines. The guards run once to learn that the program takes the locks, and again beneath them."""
    if not names:
        return body
    return [*guards.lines, f"with {guards.source.name(holding)}({', '.join(names)}):", *(f"    {x}" for x in body)]
