"""Entries of old lists and dicts under a key that differs between calls, as in `layers[i]` or `losses[step] = loss`.

The guards can compute such a key, so one segment serves all its values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firesteel.capture import values
from firesteel.capture.source import tuple_text
from firesteel.capture.values import Number, Text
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
        length = guards.load(f"list.__len__({origin.name})")
        guards.require(f"-{length} <= {key.name} < {length}", key.path, f"an index of {origin.path}", key.name)
    if is_write:
        return heap.change(method, container, key, *rest)
    text = f"{origin.name}, {_text(tracer, key)}"
    if isinstance(container, list):
        found, read = list.__getitem__(container, present), f"list.__getitem__({text})"
    else:
        found, read = dict.get(container, present, MISSING), f"dict.get({text}, MISSING)"
    if name == "__contains__":
        guards.require_same(f"({read} is not MISSING)", found is not MISSING, f"a varying key in {origin.path}")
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


def _text(tracer: Tracer, key: Any) -> str:
    source = tracer.guards.source
    if type(key) is Text:
        return f"{source.name(key.function)}(*{_text(tracer, key.args)})"
    if type(key) is tuple:
        return tuple_text(_text(tracer, part) for part in key)
    return key.name if type(key) is Number else source.constant(key)
