"""Twins of `repr`, `str`, `format`, and of the conversions to numbers."""

import math
import operator
from typing import Any

from ..registry import twin_of
from .containers import items_of, listed
from .primitives import class_of, is_a, native, reentered, type_name
from .protocols import special


def _checked_text(text: Any, method: str) -> str:
    if not is_a(text, str):
        raise TypeError(f"{method} returned non-string (type {type_name(text)})")
    return text


def to_repr(value: Any) -> str:
    return _checked_text(special(value, "__repr__")(), "__repr__")


def to_str(value: Any) -> str:
    return _checked_text(special(value, "__str__")(), "__str__")


def to_format(value: Any, spec: Any) -> str:
    text = special(value, "__format__")(spec)
    if not is_a(text, str):
        raise TypeError(f"__format__ must return a str, not {type_name(text)}")
    return text


@twin_of(ascii)
def to_ascii(value: Any, /) -> str:
    return str.encode(repr(value), "ascii", "backslashreplace").decode()


@twin_of(object.__str__)
def default_str(value: Any, /) -> str:
    return special(value, "__repr__")()


@twin_of(object.__format__)
def default_format(value: Any, spec: Any, /) -> str:
    return str(value) if class_of(spec) is str and not spec else native(object.__format__, value, spec)


def _joined(items: tuple[Any, ...]) -> str:
    texts = []
    for item in items:
        texts.append(repr(item))
    return ", ".join(texts)


@twin_of(list.__repr__)
def list_repr(value: Any, /) -> str:
    return "[...]" if reentered(value) else f"[{_joined(items_of(list, value))}]"


@twin_of(tuple.__repr__)
def tuple_repr(value: Any, /) -> str:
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


def to_number(convert: Any, name: str, value: Any) -> Any:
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
