"""Twins of `repr`, `str`, `format`, and of the conversions to numbers."""

import math
import operator
import sys
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from ..registry import twin_of
from .containers import items_of, listed
from .primitives import ABSENT, class_entry, class_of, is_a, native, reentered, type_name
from .protocols import special

_ARGS = vars(BaseException)["args"]
_ORDERED_AS_DICT = sys.version_info >= (3, 12)


def _checked_text(text: Any, method: str) -> str:
    if not is_a(text, str):
        raise TypeError(f"{method} returned non-string (type {type_name(text)})")
    return text


def to_repr(value: object) -> str:
    return _checked_text(special(value, "__repr__")(), "__repr__")


def to_str(value: object) -> str:
    return _checked_text(special(value, "__str__")(), "__str__")


def to_format(value: object, spec: object) -> str:
    text = special(value, "__format__")(spec)
    if not is_a(text, str):
        raise TypeError(f"__format__ must return a str, not {type_name(text)}")
    return text


@twin_of(ascii)
def to_ascii(value: object, /) -> str:
    return str.encode(repr(value), "ascii", "backslashreplace").decode()


@twin_of(object.__str__)
def default_str(value: object, /) -> str:
    return special(value, "__repr__")()


@twin_of(object.__format__)
def default_format(value: object, spec: object, /) -> str:
    return str(value) if class_of(spec) is str and not spec else native(object.__format__, value, spec)


def _joined(items: tuple[object, ...]) -> str:
    texts = []
    for item in items:
        texts.append(repr(item))
    return ", ".join(texts)


@twin_of(list.__repr__)
def list_repr(value: object, /) -> str:
    return "[...]" if reentered(value) else f"[{_joined(items_of(list, value))}]"


@twin_of(tuple.__repr__)
def tuple_repr(value: object, /) -> str:
    items = items_of(tuple, value)
    return "(...)" if reentered(value) else f"({_joined(items)}{',' if len(items) == 1 else ''})"


@twin_of(dict.__repr__)
def dict_repr(value: Any, /) -> str:
    if reentered(value):
        return "{...}"
    texts = []
    for key, item in listed(dict.items(value)):
        texts.append(f"{key!r}: {item!r}")
    return f"{{{', '.join(texts)}}}"


@twin_of(set.__repr__, set)
@twin_of(frozenset.__repr__, frozenset)
def set_repr(base: object, value: Any, /) -> str:
    items = tuple(value)
    if not items:
        return f"{type_name(value)}()"
    return f"{{{_joined(items)}}}" if class_of(value) is set else f"{type_name(value)}({{{_joined(items)}}})"


@twin_of(deque.__repr__)
def deque_repr(value: Any, /) -> str:
    if reentered(value):
        return "[...]"
    limit = "" if value.maxlen is None else f", maxlen={value.maxlen}"
    return f"{class_of(value).__name__}([{_joined(tuple(value))}]{limit})"


@twin_of(OrderedDict.__repr__)
def ordered_repr(value: Any, /) -> str:
    if reentered(value):
        return "..."
    contents = repr(dict(value) if _ORDERED_AS_DICT else list(value.items())) if len(value) else ""
    return f"{class_of(value).__name__}({contents})"


@twin_of(defaultdict.__repr__)
def defaultdict_repr(value: Any, /) -> str:
    factory = "..." if reentered(value) else repr(value.default_factory)
    return f"{class_of(value).__name__}({factory}, {dict.__repr__(value)})"


@twin_of(types.SimpleNamespace.__repr__)
def namespace_repr(value: object, /) -> str:
    name = "namespace" if class_of(value) is types.SimpleNamespace else type_name(value)
    if reentered(value):
        return f"{name}(...)"
    texts = []
    for key, item in listed(vars(value).items()):
        texts.append(f"{key}={item!r}")
    return f"{name}({', '.join(texts)})"


@twin_of(BaseException.__repr__)
def exception_repr(error: object, /) -> str:
    args = _ARGS.__get__(error)
    return f"{class_of(error).__name__}({_joined(args)})"


@twin_of(BaseException.__str__, str)
@twin_of(KeyError.__str__, repr)
def exception_str(show: Any, error: object, /) -> str:
    args = _ARGS.__get__(error)
    return show(args[0]) if len(args) == 1 else str(args) if args else ""


@twin_of(bytes, bytes)
@twin_of(bytearray, bytearray)
def make_bytes(kind: object, source: object, /) -> object:
    is_iterator = class_entry(class_of(source), "__next__") is not ABSENT and special(source, "__bytes__") is ABSENT
    return native(kind, listed(source) if is_iterator else source)


def to_number(convert: object, name: str, value: object) -> object:
    """`int(value)` and the like, for a class that defines the special method `name` in Python."""
    result = special(value, name)()
    kind = float if convert is float else complex if convert is complex else int
    if not is_a(result, kind):
        if convert is hash:
            raise TypeError("__hash__ method should return an integer")
        owner = f"{type_name(value)}." if convert is float else ""
        raise TypeError(f"{owner}{name} returned non-{kind.__name__} (type {type_name(result)})")
    if convert is hash:
        return result if -(2**63) <= result < 2**63 and result != -1 else int.__hash__(result)
    return result if class_of(result) is kind else kind.__pos__(result)


CONVERSIONS = {
    int: "__int__",
    float: "__float__",
    complex: "__complex__",
    operator.index: "__index__",
    hash: "__hash__",
}
ROUNDINGS = {round: "__round__", math.floor: "__floor__", math.ceil: "__ceil__", math.trunc: "__trunc__"}
