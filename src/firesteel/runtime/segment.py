"""A loaded segment: one function that checks guards, runs a graph, commits effects and rebuilds live values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel.capture.guards import Check, Miss, show
from firesteel.core.starts import Paused


@dataclass(slots=True)
class Failed:
    """The graph raised, and so has written nothing."""

    error: Exception


SIGNALS = frozenset({Miss, Paused, Failed})


@dataclass(eq=False)
class Segment:
    """`run` returns the call's result, or one of the `SIGNALS`."""

    run: Callable[..., Any]
    text: str
    checks: list[Check]
    program: Any
    trivial: bool

    def explain(self, miss: Miss) -> str:
        check = self.checks[miss.index]
        return f"{check.subject} was {check.expected}, and is now {show(miss.found)}"
