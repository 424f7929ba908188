"""An entry of an old list or dict whose key differs between calls, such as a step number or a file name.

The guards compute the key and read the entry, so that neither the key nor the rest of the container is fixed. The same
goes for an attribute whose name varies, and for the end of a list that each call makes longer.
"""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture import computed, values
from firesteel.core.class_guards import class_entry
from firesteel.core.expressions import Operation, call
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_READS = ("__getitem__", "get", "__contains__")


def access(tracer: Tracer, method: Any, container: Any, key: Any, *rest: Any) -> Any:
    """The result of a method on one entry, or MISSING if no key varies, or if it has to be fixed after all."""
    heap, guards, name = tracer.heap, tracer.guards, method.__name__
    is_write, is_list = name == "__setitem__" and len(rest) == 1, isinstance(container, list)
    if not (is_write or (name in _READS and len(rest) <= (name == "get"))):
        return MISSING
    if (changes := heap.unread_changes(container)) is None:
        return MISSING
    keys = [key, *(each.args[0] if each.function.__name__ == "__setitem__" else None for each in changes)]
    keys = keys[:1] if is_write and not is_list else keys
    if not any(type(each) in values.VARYING for each in keys):
        return MISSING
    if not all(_is_key(tracer, each, is_list) for each in keys) or (is_list and name == "__contains__"):
        return MISSING
    origin, present, wanted = guards.origin(container), values.present(key), computed.expression(tracer, key)
    if is_list:
        if not -list.__len__(container) <= present < list.__len__(container):
            return MISSING
        length = guards.load(call(list.__len__, origin.read))
        inside = Operation("and", Operation("<=", call(operator.neg, length), wanted), Operation("<", wanted, length))
        guards.require(inside, getattr(key, "path", "an index"), f"an index of {origin.path}", wanted)
    if is_write:
        return heap.change(method, container, key, *rest)
    for change in reversed(changes):
        if _is_same_entry(tracer, container, key, change.args[0]):
            heap.writes_seen += 1
            return name == "__contains__" or change.args[1]
    if is_list:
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


def _is_key(tracer: Tracer, key: object, is_index: bool) -> bool:
    """Whether the guards can compute a key, and compare it with another without running the user's code."""
    if type(key) not in (int, str) and (type(key) not in values.VARYING or computed.expression(tracer, key) is None):
        return False
    return not is_index or tracer.type_of(key) is int


def _is_same_entry(tracer: Tracer, container: Any, one: object, other: object) -> bool:
    first, second = (computed.expression(tracer, key) for key in (one, other))
    if first == second:
        return True
    origin = tracer.guards.origin(container)
    if isinstance(container, list):  # an index may count from either end
        test = call(_is_same_index, first, second, call(list.__len__, origin.read))
        present, other_present = values.present((one, other))
        same = _is_same_index(present, other_present, list.__len__(container))
    else:
        test, same = call(_is_same_key, first, second), _is_same_key(*values.present((one, other)))
    tracer.guards.require_same(test, same, f"whether two keys of {origin.path} are the same")
    return same


def _is_same_index(one: int, other: int, length: int) -> bool:
    return (one - other) % length == 0


def _is_same_key(one: object, other: object) -> bool:
    return one in {other}


def appended(tracer: Tracer, items: Any) -> list[object] | None:
    """What the trace has added to an old list that it has not read whole, if it has changed it in no other way."""
    changes = tracer.heap.unread_changes(items)
    if changes is None or not all(each.function is list.append for each in changes):
        return None
    tracer.heap.writes_seen += bool(changes)
    return [each.args[0] for each in changes]


def attribute(tracer: Tracer, function: Any, owner: Any, name: values.Text, *default: object) -> Any:
    """`getattr` or `hasattr` by a name that the owner's class does not have, or MISSING if it has to be fixed."""
    cls, wanted = tracer.type_of(owner), computed.expression(tracer, name)
    is_ordinary = id(owner) in tracer.guards.origins and not values.is_tensor(owner) and not tracer.class_writes
    if wanted is None or not is_ordinary or len(default) > (function is getattr):
        return MISSING
    if tracer.class_attribute(cls, "__getattribute__") is not object.__getattribute__:
        return MISSING
    entries, present = tracer.dict_of(owner), values.present(name)
    if entries is None or class_entry(cls, present, None, MISSING) is not MISSING:
        return MISSING
    tracer.guards.require_same(call(class_entry, cls, wanted, None, MISSING), MISSING, f"a name in {cls.__name__}")
    hook = tracer.class_attribute(cls, "__getattr__")
    if hook is not MISSING and type(hook) is not types.FunctionType:
        return MISSING
    found = (owner, entries, None if hook is MISSING else hook, name)
    return Call(_has_attribute, found) if function is hasattr else Call(_get_attribute, (*found, *default))


def _get_attribute(owner: object, entries: dict[str, object], hook: Any, name: str, *default: object) -> object:
    if name in entries:
        return entries[name]
    if hook is None:
        return default[0] if default else getattr(owner, "".join(list(name)))  # a fixed name, for the error
    try:
        return hook(owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


def _has_attribute(owner: object, entries: dict[str, object], hook: Any, name: str) -> bool:
    absent = object()
    return _get_attribute(owner, entries, hook, name, absent) is not absent
