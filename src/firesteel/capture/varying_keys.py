"""Entries of old lists and dicts under a key that differs between calls, as in `layers[i]` or `losses[step] = loss`.

The guards can compute such a key, so one segment serves all its values.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from firesteel.capture import values
from firesteel.capture.values import Number, Text
from firesteel.core.expressions import Expression, Operation, call, expression_of, tuple_of
from firesteel.interpreter import MISSING

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_READS = ("__getitem__", "__contains__", "get")


def access(tracer: Tracer, method: Any, container: Any, key: Any, *rest: Any) -> Any:
    """The result of a method on one entry, or MISSING if the key has to be fixed after all."""
    heap, guards, name = tracer.heap, tracer.guards, method.__name__
    is_write = name == "__setitem__" and len(rest) == 1
    if not (is_write or (name in _READS and len(rest) <= (name == "get"))) or not _is_computable(key):
        return MISSING
    if not heap.is_old(container) or not (heap.is_unread(container) if is_write else heap.is_untouched(container)):
        return MISSING
    origin, present = guards.origin(container), values.present(key)
    if isinstance(container, list):
        size = list.__len__(container)
        if type(present) is not int or name == "__contains__" or not heap.is_untouched(container):
            return MISSING
        if not -size <= present < size:
            return MISSING
        length = guards.load(call(list.__len__, origin.read))
        inside = Operation(
            "and", Operation("<=", call(operator.neg, length), key.read), Operation("<", key.read, length)
        )
        guards.require(inside, key.path, f"an index of {origin.path}", key.read)
    if is_write:
        return heap.change(method, container, key, *rest)
    if isinstance(container, list):
        found, read = list.__getitem__(container, present), call(list.__getitem__, origin.read, _computed(key))
    else:
        found, read = dict.get(container, present, MISSING), call(dict.get, origin.read, _computed(key), MISSING)
    if name == "__contains__":
        guards.require_same(Operation("is not", read, MISSING), found is not MISSING, f"a varying key in {origin.path}")
        return found is not MISSING
    if found is MISSING and name == "__getitem__":
        return MISSING
    found = guards.adopt(found, read, f"{origin.path}[*]")
    return found if found is not MISSING else rest[0] if rest else None


def _is_computable(key: Any) -> bool:
    if type(key) is not Text:
        return type(key) is Number
    if key.kwargs or not values.has_fixed_identity(key.function):
        return False
    parts = [part for arg in key.args for part in (arg if type(arg) is tuple else (arg,))]
    return all(type(part) in values.SCALARS or _is_computable(part) for part in parts)


def _computed(key: object) -> Expression:
    if type(key) is Text:
        return call(key.function, *map(_computed, key.args))
    if type(key) is tuple:
        return tuple_of(map(_computed, key))
    return key.read if type(key) is Number else expression_of(key)
