"""What the compiler tells whoever is making a report. With no listener, it costs one test of an empty list."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Stage:
    """One run of a stage of the compiler, by `time.perf_counter`. Stages nest. `result` is None if it raised."""

    name: str
    start: float
    end: float
    args: tuple[Any, ...]
    result: Any


@dataclass(frozen=True)
class Compiled:
    """A new segment, for the call or the paused frames in `start`."""

    title: str
    start: Any
    segment: Any


@dataclass(frozen=True)
class Recompiled:
    file: str
    line: int
    cause: str


@dataclass(frozen=True)
class NotStored:
    """A segment or a backward that another process will have to compile again."""

    title: str
    reason: str


@dataclass(frozen=True)
class Launched:
    """One run of a `graphs.KernelInfo`."""

    kernel: Any
    seconds: float


listeners: list[Callable[[Any], None]] = []


def emit(event: Any) -> None:
    for listener in listeners:
        listener(event)


def stage(name: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def reported(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if not listeners:
                return function(*args, **kwargs)
            start, result = time.perf_counter(), None
            try:
                result = function(*args, **kwargs)
                return result
            finally:
                emit(Stage(name, start, time.perf_counter(), args, result))

        return reported

    return decorate
