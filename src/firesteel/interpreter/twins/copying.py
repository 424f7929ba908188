"""Twins of the default `__reduce_ex__` and `__getstate__`, on which `copy` is built."""

import copyreg
import functools
import types
import typing
from typing import Any

from ..registry import twin_of
from .primitives import ABSENT, IMMUTABLE_TYPE, class_entry, class_of, field, is_a, native, type_name
from .protocols import special

_TRANSPARENT = (object, list, dict, tuple, str, int, float, bytes)


def is_transparent(cls: type) -> bool:
    """Whether the native part of a class keeps no state that a copy would miss."""
    for base in cls.__mro__:
        is_native = base.__flags__ & IMMUTABLE_TYPE or type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if is_native and base is not typing.Generic and base not in _TRANSPARENT:
            return False
    return True


def slot_names(cls: type) -> tuple[str, ...]:
    members = (entry for base in cls.__mro__ if "__slots__" in vars(base) for entry in vars(base).values())
    return tuple(entry.__name__ for entry in members if type(entry) is types.MemberDescriptorType)


@twin_of(object.__getstate__)  # type: ignore[attr-defined]
def get_state(instance: object, /) -> object:
    state = (getattr(instance, "__dict__", None) or None) if field(class_of(instance), "__dictoffset__") else None
    slots = {}
    for name in slot_names(class_of(instance)):
        value = getattr(instance, name, ABSENT)
        if value is not ABSENT:
            slots[name] = value
    return (state, slots) if slots else state


@twin_of(object.__reduce_ex__)
def reduce(instance: Any, protocol: Any, /) -> object:
    cls = class_of(instance)
    if class_entry(cls, "__reduce__") is not object.__reduce__:
        return instance.__reduce__()
    if protocol < 2 or not is_transparent(cls) or class_entry(cls, "__getnewargs_ex__") is not ABSENT:
        return native(object.__reduce_ex__, instance, protocol)
    arguments = special(instance, "__getnewargs__")
    arguments = () if arguments is ABSENT else arguments()
    if not is_a(arguments, tuple):
        raise TypeError(f"__getnewargs__ should return a tuple, not '{type_name(arguments)}'")
    items = iter(instance) if is_a(instance, list) else None
    pairs = iter(instance.items()) if is_a(instance, dict) else None
    return copyreg.__newobj__, (cls, *arguments), instance.__getstate__(), items, pairs  # type: ignore[attr-defined]


@twin_of(types.SimpleNamespace.__reduce__)
def reduce_namespace(namespace: object, /) -> object:
    return class_of(namespace), (), vars(namespace)


@twin_of(functools.partial.__reduce__)
def reduce_partial(partial: Any, /) -> object:
    return class_of(partial), (partial.func,), (partial.func, partial.args, partial.keywords, vars(partial) or None)
