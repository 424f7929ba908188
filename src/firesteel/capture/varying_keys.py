"""Entries of old lists and dicts under a key that differs between calls, as in `layers[i]` or `losses[step] = loss`.

The guards can compute such a key, so one segment serves all its values.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from firesteel.capture import computed, values
from firesteel.core.expressions import Operation, call
from firesteel.interpreter import MISSING

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_READS = ("__getitem__", "__contains__", "get")


def access(tracer: Tracer, method: Any, container: Any, key: Any, *rest: Any) -> Any:
    """The result of a method on one entry, or MISSING if the key has to be fixed after all."""
    heap, guards, name = tracer.heap, tracer.guards, method.__name__
    is_write = name == "__setitem__" and len(rest) == 1
    if not (is_write or (name in _READS and len(rest) <= (name == "get"))) or type(key) not in values.VARYING:
        return MISSING
    if not heap.is_old(container) or not (heap.is_unread(container) if is_write else heap.is_untouched(container)):
        return MISSING
    if (wanted := computed.expression(tracer, key)) is None:
        return MISSING
    origin, present = guards.origin(container), values.present(key)
    if isinstance(container, list):
        size = list.__len__(container)
        if type(present) is not int or name == "__contains__" or not heap.has_its_length(container):
            return MISSING
        if not -size <= present < size:
            return MISSING
        length = guards.load(call(list.__len__, origin.read))
        inside = Operation("and", Operation("<=", call(operator.neg, length), wanted), Operation("<", wanted, length))
        guards.require(inside, getattr(key, "path", "a size"), f"an index of {origin.path}", wanted)
    if is_write:
        return heap.change(method, container, key, *rest)
    if isinstance(container, list):
        found, read = list.__getitem__(container, present), call(list.__getitem__, origin.read, wanted)
    else:
        found, read = dict.get(container, present, MISSING), call(dict.get, origin.read, wanted, MISSING)
    if name == "__contains__":
        guards.require_same(Operation("is not", read, MISSING), found is not MISSING, f"a varying key in {origin.path}")
        return found is not MISSING
    if found is MISSING and name == "__getitem__":
        return MISSING
    found = heap.read_field(container, read.key, lambda: guards.adopt(found, read, f"{origin.path}[*]"))
    return found if found is not MISSING else rest[0] if rest else None
