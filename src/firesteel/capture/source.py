"""Generated Python: its names, its constants and its compilation."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from firesteel.capture.classes import module_of


class Source:
    """The namespace of one generated function.

    The user's values reach the text only as `repr` of an exact builtin scalar. All else is a named constant.
    """

    def __init__(self, **helpers: Any) -> None:
        self.namespace: dict[str, Any] = dict(helpers)
        self._names = {id(value): name for name, value in helpers.items()}
        self._counter = itertools.count()

    def variable(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._counter)}"

    def constant(self, value: Any) -> str:
        cls = type(value)
        if value is None or cls is bool or (cls is str and len(value) < 200):
            return repr(value)
        if (cls is int and value.bit_length() < 64) or (cls is float and math.isfinite(value)):
            return repr(value) if value > 0 else f"({value!r})"
        return self.name(value)

    def name(self, value: Any) -> str:
        """A global of the generated function that is this very object."""
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = self.variable("k") + _suffix(value)
            self.namespace[name] = value
        return name

    def define(self, parameters: Iterable[str], body: Iterable[str]) -> tuple[Callable[..., Any], str]:
        """The function with this body, and its text."""
        text = f"def segment({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
        exec(compile(text, FILENAME, "exec"), self.namespace)
        return self.namespace.pop("segment"), text


FILENAME = "<firesteel segment>"


def tuple_text(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items).rstrip() + ")"


def _suffix(value: Any) -> str:
    """A hint of what a constant is, for whoever reads the code."""
    cls = type(value)
    word = type.__dict__["__name__"].__get__(value if issubclass(cls, type) else cls)
    if module_of(cls) == "builtins" and callable(value) and type(getattr(value, "__name__", None)) is str:
        word = value.__name__
    return "_" + word.strip("_") if word.isascii() and word.isidentifier() else ""
