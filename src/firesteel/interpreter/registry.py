"""The table of callables that the interpreter carries out itself.

A *resolver* is host-side code, `resolver(machine, *args)`. It answers with the result, with a `Call` to make in its
place, or with MISSING to let the callable run as it otherwise would. It cannot wait for a Python call to return: what
needs that is a *twin*, plain Python that runs as interpreted frames.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .host import Call

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True, frozen=True)
class Resolver:
    target: Any
    resolve: Callable[..., Any]
    counts: range
    takes_keywords: bool
    needs_frame: bool


RESOLVERS: dict[int, Resolver] = {}
TWINS: dict[int, tuple[Any, Any, tuple[Any, ...]]] = {}


def resolves(*targets: object, needs_frame: bool = False) -> Callable[[F], F]:
    """Register a resolver. Calls that do not fit its signature go native, and so raise Python's own message.

    One that `needs_frame` reads the calling frame, so it also serves under `NativeCalls`.
    """

    def register(resolve: F) -> F:
        code = resolve.__code__
        most = sys.maxsize if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        counts = range(code.co_argcount - 1 - len(resolve.__defaults__ or ()), most)
        for target in targets:
            keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
            RESOLVERS[id(target)] = Resolver(target, resolve, counts, keywords, needs_frame)
        return resolve

    return register


def twin_of(target: object, *leading: object) -> Callable[[F], F]:
    """Register a twin, which is called with `leading` before the arguments. Calls that do not fit it go native."""

    def register(twin: F) -> F:
        TWINS[id(target)] = (target, twin, leading)
        return twin

    return register


def flatten(call: Call) -> tuple[object, tuple[object, ...], tuple[str, ...]]:
    """A call as immutable data for a twin to hold: the arguments of `apply`."""
    return call.function, (*call.args, *call.kwargs.values()), tuple(call.kwargs)
