"""What twins cannot say in Python. Each function has a resolver; its body serves when it is called natively."""

import sys
import types
from typing import Any

from ..host import MISSING, Host, _Marker

ABSENT: Any = _Marker("ABSENT")
"""A twin's "no value". MISSING cannot serve, as it marks an unbound local."""

EXHAUSTED: Any = _Marker("EXHAUSTED")

CLASS_METHODS_CHAIN = sys.version_info < (3, 13)

DISGUISES: dict[int, type] = {}
"""The builtin class that the program sees in place of a twin class, by the latter's id."""

IMMUTABLE_TYPE = 1 << 8
_HOST = Host()
_type_fields = vars(type)


def apply(function: Any, args: tuple[object, ...], names: tuple[str, ...]) -> Any:
    """Make a call whose last arguments are keywords."""
    split = len(args) - len(names)
    return function(*args[:split], **dict(zip(names, args[split:])))


def native(function: Any, /, *args: object, **kwargs: object) -> Any:
    """Call a builtin itself, not its twin."""
    return function(*args, **kwargs)


def advance(iterator: Any) -> Any:
    return next(iterator, EXHAUSTED)


def field(owner: object, name: str) -> Any:
    """`Host.read_field`. An empty cell's content is ABSENT."""
    if type(owner) is types.CellType and _HOST.read_cell(owner) is MISSING:
        return ABSENT
    return getattr(owner, name)


def class_of(value: object) -> Any:
    """The type, undisguised."""
    return type(value)


def is_a(value: object, cls: type) -> bool:
    """`isinstance` as C code asks it: with no `__instancecheck__` and no `__class__`."""
    return type.__subclasscheck__(cls, type(value))


def class_entry(cls: type, name: str) -> Any:
    entry = _HOST.class_attribute(cls, name)
    return ABSENT if entry is MISSING else entry


def bind_entry(entry: object, instance: object) -> Any:
    getter = class_entry(type(entry), "__get__")
    return entry if getter is ABSENT else getter(entry, instance, type(instance))


def class_name(cls: type) -> str:
    """The name that CPython's messages use."""
    name = _type_fields["__name__"].__get__(cls)
    if _type_fields["__flags__"].__get__(cls) & IMMUTABLE_TYPE and cls.__module__ != "builtins":
        return f"{cls.__module__}.{name}"
    return name


def type_name(value: object) -> str:
    return class_name(DISGUISES.get(id(type(value)), type(value)))


def is_plain(value: Any) -> bool:
    """Whether a value is made of real, immutable primitives alone, so that it can be used without the host."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_plain, value))
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    return kind is range or (type(kind) is type and kind in PRIMITIVES)


PRIMITIVES = frozenset({int, float, bool, complex, str, bytes, type(None), type(...)})


def plain_order(keys: tuple[Any, ...]) -> tuple[int, ...]:
    """The stable order of plain keys."""
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def reentered(value: object) -> bool:
    """Whether an outer frame of the calling twin has `value` as its first argument."""
    return False


class Super:
    """`super(cls, instance)` for a placeholder, which the real `super` would reject."""

    def __init__(self, cls: type, instance: object, start: type) -> None:
        fields = object.__getattribute__(self, "__dict__")
        fields.update(__thisclass__=cls, __self__=instance, __self_class__=start)

    def __getattribute__(self, name: str) -> object:
        fields = object.__getattribute__(self, "__dict__")
        if name in fields or name in ("__dict__", "__class__"):
            return object.__getattribute__(self, name)
        return getattr(super(fields["__thisclass__"], fields["__self__"]), name)
