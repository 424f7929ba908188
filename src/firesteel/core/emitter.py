"""Generated Python. An `Emitter` writes a `PythonFunction`, which is plain data, and `define` makes it callable."""

import itertools
import linecache
import math
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

_LONGEST_LITERAL = 200
_REMEMBERED = 8
_serial = itertools.count()
_recent: dict[str, types.CodeType] = {}


@dataclass(frozen=True, slots=True)
class PythonFunction:
    """`text` is one `def` of `name`, and `constants` are its globals."""

    name: str
    text: str
    constants: Mapping[str, object]

    def __str__(self) -> str:
        return self.text


def bytecode_of(text: str, known: types.CodeType | None = None) -> types.CodeType:
    """Compiling the text of a model takes long. So the last few are remembered, as are those that a file gives."""
    code = known or _recent.pop(text, None) or compile(text, "<firesteel>", "exec")
    _recent[text] = code
    for old in [*_recent][:-_REMEMBERED]:
        _recent.pop(old, None)
    return code


def _in_file(code: types.CodeType, file: str) -> types.CodeType:
    constants = [_in_file(each, file) if type(each) is types.CodeType else each for each in code.co_consts]
    return code.replace(co_filename=file, co_consts=tuple(constants))


def define(function: PythonFunction, **extra: object) -> Callable[..., Any]:
    """Compile a function, with `extra` as further globals. Tracebacks show its lines for as long as it lives."""
    file = f"<firesteel {function.name} {next(_serial)}>"
    scope: dict[str, Any] = {**function.constants, **extra}
    exec(_in_file(bytecode_of(function.text), file), scope)
    defined: Callable[..., Any] = scope.pop(function.name)
    linecache.cache[file] = len(function.text), None, function.text.splitlines(keepends=True), file
    weakref.finalize(defined, linecache.cache.pop, file, None)
    return defined


class Emitter:
    """Hands out the names that generated functions use. Those of emitters with different prefixes never clash.

    The user's values reach the text only as `repr` of an exact builtin scalar. All else is a named constant.
    """

    def __init__(self, prefix: str = "k", /, **helpers: object) -> None:
        self.constants: dict[str, object] = dict(helpers)
        self._prefix = prefix
        self._names = {id(value): name for name, value in helpers.items()}
        self._counter = itertools.count()

    def variable(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._counter)}"

    def constant(self, value: object) -> str:
        """An expression that equals `value`: a literal where there is one."""
        return literal(value) or self.name(value)

    def name(self, value: object) -> str:
        """A global that is this very object."""
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = self.variable(self._prefix) + _hint(value)
            self.constants[name] = value
        return name

    def function(self, name: str, parameters: Iterable[str], body: Iterable[str]) -> PythonFunction:
        text = f"def {name}({', '.join(parameters)}):\n" + "".join(f"{line}\n" for line in indented(body))
        return PythonFunction(name, text, dict(self.constants))


def literal(value: object) -> str | None:
    """Python for a short builtin scalar or a tuple of them, and None for anything else."""
    if value is None or type(value) is bool or (type(value) is str and len(value) < _LONGEST_LITERAL):
        return repr(value)
    if (type(value) is int and value.bit_length() < 64) or (type(value) is float and math.isfinite(value)):
        return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)
    if type(value) is tuple and len(value) < _LONGEST_LITERAL and all(parts := [*map(literal, value)]):
        return tuple_text(map(str, parts))
    return None


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def tuple_text(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _hint(value: Any) -> str:
    """What a constant is, for whoever reads the code. It runs none of the user's."""
    cls = type(value)
    if cls is types.FunctionType or cls is types.BuiltinFunctionType or cls is types.MethodDescriptorType:
        word = value.__name__
    elif cls is torch.dtype or cls is torch.layout:
        word = str(value).removeprefix("torch.")
    else:
        word = type.__dict__["__name__"].__get__(value if issubclass(cls, type) else cls)
    return "_" + word.strip("_") if type(word) is str and word.isascii() and word.isidentifier() else ""
