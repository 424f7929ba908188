"""Printing, logging and warning: effects that are made after the graph, with their values as they were."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.arrays.border import is_array, tensor_on
from firesteel.capture.breaks import Break
from firesteel.capture.heap import Effect, own_dict
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.capture.values import Snapshot
from firesteel.interpreter import Call
from firesteel.torch_private import capture as private

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_LEVELS = "debug info warning warn error critical fatal log"
_CALLERS_KEPT = 4  # enough for the usual values of `stacklevel`


def snapshot(tracer: Tracer, value: Any, depth: int = 0) -> Any:
    """A value as it is now, safe from the writes that the trace goes on to make."""
    cls, heap = type(value), tracer.heap
    if values.is_tensor(value):
        fake = tracer.tensors.fake(value)
        return Snapshot(value, private.version(fake), tracer.tensors.call(torch.clone, (fake,), {}))
    if is_array(value) and (not heap.is_old(value) or tensor_on(value) is not None):
        return tracer.run(lambda array: array.copy(), (value,))
    if cls in values.SCALARS or cls in values.VARYING or depth > 8:
        return value
    if issubclass(cls, tuple) and cls is not torch.Size:
        return values.retuple(cls, [snapshot(tracer, item, depth + 1) for item in tuple.__iter__(value)])
    if cls is list:
        return heap.make([snapshot(tracer, item, depth + 1) for item in heap.contents(value)])
    if cls is dict:
        return heap.make({key: snapshot(tracer, item, depth + 1) for key, item in heap.contents(value).items()})
    if heap.is_old(value):
        return value  # its writes are committed in order
    if cls in values.CONTAINERS:
        return heap.make(value.copy())
    if cls.__new__ is object.__new__ and own_dict(value) is not None and not hasattr(cls, "__slots__"):
        copy = heap.make(object.__new__(cls))
        own_dict(copy).update({name: snapshot(tracer, item, depth + 1) for name, item in own_dict(value).items()})
        return copy
    return value


def later(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Make a call once the graph has run, as if from the frames that are making it now."""
    frames = [frame for frame in tracer.frames() if not frame.is_twin][-_CALLERS_KEPT:]
    stack = tuple((frame.code, frame.line, frame.globals) for frame in frames)
    call = Call(function, snapshot(tracer, args), {name: snapshot(tracer, arg) for name, arg in kwargs.items()})
    tracer.heap.effects.append(Effect(call, writes=False, step=tracer.step(), stack=stack))


@native("builtins.print")
def _print(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("file") is not None and not tracer.heap.is_old(kwargs["file"]):
        raise Break("native-call", "print writes to a file that is made in this call")
    if kwargs.get("file") is None and not tracer.heap.is_old(tracer.heap.written_item(vars(sys), "stdout")):
        raise Break("native-call", "print writes to a file that is made in this call")
    return later(tracer, function, args, kwargs)


@python("logging", " ".join(f"{owner}{level}" for owner in ("", "Logger.") for level in _LEVELS.split()))
@python("logging", "exception Logger.exception")
def _log(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.__name__ == "exception" or kwargs.get("exc_info") or kwargs.get("stack_info"):
        raise Break("native-call", "a log record holds the real stack or the exception being handled")
    return later(tracer, function, args, kwargs)


@python("logging", "Logger.isEnabledFor Logger.getEffectiveLevel getLogger getLevelName")
def _log_query(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.observe(function, *args)


@native("_warnings.warn", "_warnings.warn_explicit")
def _warn(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A warning can wait for the graph, unless the program could notice it: in a record, or as an exception."""
    heap = tracer.heap
    if not heap.is_old(heap.written_item(vars(warnings), "_showwarnmsg_impl")):
        raise Break("native-call", "a warning is recorded by the program itself")
    if any(frame.pc in frame.program.handlers for frame in tracer.frames() if not frame.is_twin):
        given = args[1] if len(args) > 1 else kwargs.get("category")
        category = type(args[0]) if args and isinstance(args[0], Warning) else given or UserWarning
        filters = tracer.read_name(vars(warnings), "filters")
        if heap.is_untouched(filters) and heap.is_old(category):
            raises = tracer.observe(_may_raise, filters, category)
        else:
            raises = _may_raise(heap.contents(filters), category)
        if raises:
            raise Break("native-call", "a warning is turned into an exception, which the program may catch")
    return later(tracer, function, args, kwargs)


def _may_raise(filters: list[Any], category: Any) -> bool:
    for action, message, base, module, line in filters:
        if isinstance(category, type) and issubclass(category, base):
            if action == "error" or not (message or module or line):
                return action == "error"
    return False


@native("_warnings._filters_mutated", "_warnings._filters_mutated_lock_held")
def _filters_changed(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> None:
    tracer.heap.effect(vars(warnings)["_filters_mutated"])  # From Python 3.14, this takes the lock.


@native("_warnings._acquire_lock", "_warnings._release_lock")
def _lock_filters(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Each write to the filters is one step under the GIL."""


@python("logging", "Logger.setLevel disable")
def _set_level(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise Break("native-call", "a logging level is changed, and the guards would go on reading the old one")
