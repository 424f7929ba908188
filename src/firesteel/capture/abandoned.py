"""Generators that the program drops while they are in a `try` or `with`, and that Python would close at once."""

import gc
import types
from collections.abc import Callable
from typing import Any

from firesteel.capture.breaks import Break
from firesteel.capture.heap import Heap
from firesteel.interpreter import Frame, Generator, has_cleanup

_IMMUTABLE_HOLDERS = (tuple, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)


def is_abandoned(generator: Generator, frames: list[Frame], heap: Heap, resumed: bool) -> bool:
    """Whether a new generator has cleaning up to do, and neither the frames nor any effect can reach it."""
    if heap.is_old(generator):
        if resumed and (type(generator) is not Generator or has_cleanup(generator)):
            raise Break("outside-iterator", "a generator from before a break is dropped", silent=True)
        return False
    if not has_cleanup(generator):
        return False
    pending: list[Any] = [value for frame in frames for value in frame.values()]
    pending += [part for effect in heap.effects for part in (*effect.call.args, *effect.call.kwargs.values())]
    seen = set()
    while pending:
        value = pending.pop()
        if value is generator:
            return False
        if id(value) not in seen and (not heap.is_old(value) or issubclass(type(value), _IMMUTABLE_HOLDERS)):
            seen.add(id(value))
            pending += [*gc.get_referents(value), heap.dicts.get(id(value))]
    return True


def require_none_left(heap: Heap, is_rebuilt: Callable[[Any], bool]) -> None:
    """One that was dropped unnoticed has to be a real generator."""
    for made in heap.made.values():
        if type(made.value) is Generator and not is_rebuilt(made.value) and has_cleanup(made.value):
            reason = f"the generator {made.value.__qualname__} is dropped inside a try or with block, and not closed"
            raise Break("escaping-object", reason, step=made.step)
