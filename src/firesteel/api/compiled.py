"""What `compile` returns for a function."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from firesteel.api.options import Options
from firesteel.api.submodules import running
from firesteel.capture.replay import RealInterpreter
from firesteel.core.guards import Miss
from firesteel.runtime.dispatch import Dispatcher
from firesteel.runtime.pacing import may_choose
from firesteel.runtime.segment import SIGNALS
from firesteel.store.compiler import StoringCompiler
from firesteel.torch_private.controls import stance as current_stance

_DISPATCHER, _OPTIONS, _FORCED = "_firesteel_dispatcher", "_firesteel_options", "_firesteel_forced"
_DISPATCHING = ("firesteel.api", "firesteel.interpreter", "firesteel.runtime.dispatch", "firesteel.capture.replay")


def compile_function(function: Callable[..., object], options: Options) -> Any:
    if is_switched_off():
        return function
    dispatcher = _dispatcher(function, options)
    forced: dict[object, Dispatcher] = {}

    def compiled(*args: object, **kwargs: object) -> Any:
        chosen, stance = dispatcher, "default"
        if (found := current_stance()) is not None:
            stance = found.stance
            if found.backend is not None:
                if found.backend not in forced:
                    forced[found.backend] = _dispatcher(function, options.with_backend(found.backend))
                chosen = forced[found.backend]
        if (pace := chosen.pace) is not None and (stance != "default" or not may_choose()):
            pace = None
        for segment in chosen.entry.segments if pace is None and stance != "force_eager" else ():
            result = segment.run(args, kwargs)
            if type(result) not in SIGNALS:
                return result
            if type(result) is not Miss:
                break
        else:
            result = None
        method = running.submodules
        try:
            running.submodules = None
            if stance == "force_eager":
                chosen.tally.count_uncompiled()
                return function(*args, **kwargs)
            return chosen.call(args, kwargs, result, stance) if pace is None else chosen.paced_call(pace, args, kwargs)
        except Exception as error:
            error.__traceback__ = _without_dispatch(error.__traceback__)
            raise
        finally:
            running.submodules = method

    wrapper = CompiledFunction(compiled)
    if inspect.isroutine(function):
        functools.update_wrapper(wrapper, function)
    else:
        name = getattr(function, "__name__", type(function).__name__)
        vars(wrapper).update(__wrapped__=function, __doc__=type(function).__doc__, __name__=name, __qualname__=name)
    vars(wrapper).update({_DISPATCHER: dispatcher, _OPTIONS: options, _FORCED: forced})
    return wrapper


def _dispatcher(function: Callable[..., object], options: Options) -> Dispatcher:
    # Other back ends are chosen to see graphs, and fused random numbers are not those that eager would draw.
    may_decline = options.backend_name == "native" and not options.fused_random
    settings = options.fullgraph, options.recompile_limit, options.name, may_decline
    return Dispatcher(function, StoringCompiler(function, options), RealInterpreter(), *settings)


class CompiledFunction(functools.partial):
    """Unlike a closure, it can be pickled and copied along with the object whose method it compiles."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return vars(self)["__qualname__"] if is_found_by_name(self) else (compile_function, recipe_of(self))

    def __deepcopy__(self, memo: dict[int, object]) -> CompiledFunction:
        original, options = recipe_of(self)
        function = copy.deepcopy(original, memo)
        return self if function is original else compile_function(function, options)

    def __repr__(self) -> str:
        return f"<compiled function {vars(self)[_OPTIONS].name or vars(self).get('__qualname__')}>"


def is_found_by_name(function: Callable[..., object]) -> bool:
    """Whether its module holds it under its own name."""
    found = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is function


def is_switched_off() -> bool:
    return any(os.environ.get(name) == "1" for name in ("FIRESTEEL_DISABLE", "TORCH_COMPILE_DISABLE"))


def dispatchers_of(compiled: object) -> list[Dispatcher]:
    """A compiled function's own, and then one for each back end that a stance has forced on it."""
    found = getattr(compiled, _DISPATCHER, None)
    if not isinstance(found, Dispatcher):
        raise TypeError(f"expected a result of firesteel.compile, and got a {type(compiled).__name__}")
    return [found, *getattr(compiled, _FORCED).values()]


def recipe_of(compiled: Callable[..., object]) -> tuple[Any, Options]:
    """The arguments that it was compiled with."""
    return vars(compiled)[_DISPATCHER].function, vars(compiled)[_OPTIONS]


def _without_dispatch(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """A traceback less the frames through which firesteel reached the user's code."""
    kept: list[types.TracebackType] = []
    while traceback is not None:
        if not kept or not str(traceback.tb_frame.f_globals.get("__name__")).startswith(_DISPATCHING):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry, following in zip(kept, [*kept[1:], None]):
        entry.tb_next = following
    return kept[0] if kept else None
