"""Locks, thread-local objects and context variables."""

from __future__ import annotations

import _thread
import contextvars
from typing import TYPE_CHECKING, Any

from firesteel.capture import helpers
from firesteel.capture.breaks import Break, Raised, title
from firesteel.capture.locks import Hold
from firesteel.capture.natives.table import Args, Kwargs, members, native
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_NO_VALUE = contextvars.Token.MISSING


@native(*members("_thread", "allocate_lock lock.__call__ RLock.__call__ _local.__call__"))
@native("_contextvars.ContextVar.__call__")
def _make(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.heap.make(tracer.real(function, *args, **kwargs), Call(function, args, kwargs))


def _hold(tracer: Tracer, lock: Any) -> Hold:
    if tracer.locks is None:
        raise Break("native-call", "a lock is used")
    if id(lock) not in tracer.locks:
        tracer.locks[id(lock)] = Hold(tracer.guards.origin(lock).read if tracer.heap.is_old(lock) else None)
    return tracer.locks[id(lock)]


@native(*[name for kind in ("lock", "RLock") for name in members(f"_thread.{kind}", "acquire __enter__")])
def _acquire(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> bool:
    hold = _hold(tracer, args[0])
    if len(args) > 1 or kwargs or (hold.depth and not isinstance(args[0], _thread.RLock)):
        raise Break("native-call", "the program depends on whether a lock is free")
    if not hold.depth:
        hold.step = tracer.step()
    hold.depth += 1
    return True


@native(*[name for kind in ("lock", "RLock") for name in members(f"_thread.{kind}", "release __exit__")])
def _release(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> None:
    hold = _hold(tracer, args[0])
    if not hold.depth:
        raise Break("native-call", "a lock that was taken outside the graph is released", silent=tracer.resumed)
    hold.depth -= 1


@native("_thread.lock.locked")
def _is_locked(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> bool:
    if tracer.heap.is_old(args[0]) and id(args[0]) not in (tracer.locks or ()):
        raise Break("native-call", "the program depends on whether a lock is free")
    return _hold(tracer, args[0]).depth > 0


@native(*members("_thread._local", "__getattribute__ __setattr__ __delattr__"))
def _thread_local(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Ordinary attribute access, on the dict of whichever thread runs the segment."""
    local, name, heap = args[0], tracer.concrete(args[1]), tracer.heap
    if not heap.is_old(local):
        raise Break("native-call", "a thread-local object is made and used in one call", step=heap.made[id(local)].step)
    state = tracer.observe(helpers.thread_state, local, path=f"vars({heap.path(local)})")
    entry = tracer.class_attribute(type(local), name)
    if name == "__dict__" and len(args) == 2:
        return state
    is_data_descriptor = entry is not MISSING and tracer.class_attribute(type(entry), "__set__") is not MISSING
    if is_data_descriptor and function.__name__ != "__getattribute__":
        return Call(getattr(type(entry), "__set__" if args[2:] else "__delete__"), (entry, local, *args[2:]))
    if function.__name__ == "__setattr__":
        return heap.set_item(state, name, args[2])
    found = MISSING if is_data_descriptor else heap.get_item(state, name)
    if found is not MISSING:
        return heap.set_item(state, name, MISSING) if function.__name__ == "__delattr__" else found
    if entry is MISSING or function.__name__ == "__delattr__":
        owner = title(type(local)) if type(local) is _thread._local else type(local).__name__
        raise Raised(heap.make(AttributeError(f"'{owner}' object has no attribute '{name}'")))
    getter = tracer.class_attribute(type(entry), "__get__")
    return entry if getter is MISSING else Call(getter, (entry, local, type(local)))


class Token:
    """Stands for the token of a `ContextVar.set` that is still to be made."""

    MISSING = _NO_VALUE

    def __init__(self, var: Any, old_value: Any) -> None:
        self.var, self.old_value, self.used = var, old_value, False


def _current(tracer: Tracer, variable: Any) -> Any:
    heap, guards = tracer.heap, tracer.guards
    if not heap.is_old(variable):
        return heap.read_field(variable, "value", lambda: MISSING)

    def read() -> Any:
        origin = guards.origin(variable)
        found = heap.pending_field(variable, "value", variable.get(MISSING))
        return guards.adopt(found, guards.load(origin.read.method("get", MISSING)), f"{origin.path}.get()")

    return heap.read_field(variable, "value", read)


@native("_contextvars.ContextVar.get")
def _get_variable(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    variable, *fallback = args
    value = _current(tracer, variable)
    if value is MISSING:
        value = (
            fallback[0]
            if fallback
            else (tracer.observe if tracer.heap.is_old(variable) else tracer.real)(helpers.default_of, variable)
        )
    if value is MISSING:
        raise Raised(tracer.heap.make(LookupError(variable)))
    return value


@native("_contextvars.ContextVar.set")
def _set_variable(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    variable, value = args
    previous = _current(tracer, variable)
    token = tracer.heap.make(Token(variable, _NO_VALUE if previous is MISSING else previous))
    tracer.heap.write_field(variable, "value", value, Call(function, args))
    tracer.heap.effects[-1].result = token
    return token


@native("_contextvars.ContextVar.reset")
def _reset_variable(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> None:
    variable, token = args
    if type(token) is not Token or token.used or not tracer.same(token.var, variable):
        raise Break(
            "native-call", "a context variable is reset by a token from outside the graph", silent=tracer.resumed
        )
    token.used = True
    previous = MISSING if token.old_value is _NO_VALUE else token.old_value
    tracer.heap.write_field(variable, "value", previous, Call(function, args))
