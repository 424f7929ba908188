"""Numbers and strings: computed now if they are constant, in the guards if they vary, in the graph if symbolic."""

from __future__ import annotations

import enum
import math
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import computed, values
from firesteel.capture.arrays.border import is_array
from firesteel.capture.natives.messages import snapshot
from firesteel.capture.natives.portability import python_conversions
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.capture.values import SYMBOLS, VARYING, Number, Text
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
_OPERATORS: dict[str, Any] = {
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in (*_BINARY, *"eq ne lt le gt ge".split())},
    **{"__neg__": operator.neg, "__pos__": operator.pos, "__abs__": abs, "__round__": round},
    **{"__floor__": math.floor, "__ceil__": math.ceil, "__trunc__": math.trunc},
    **{"__int__": int, "__index__": int, "__float__": float},
}
_REFLECTED = {f"__r{name}__": f"__{name}__" for name in (*_BINARY, "divmod")}
_FORMATTERS = frozenset({"__format__", "__repr__", "__str__"})
_COMPARISONS = frozenset({"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"})
_TEXT_BUILDERS = _FORMATTERS | {"__add__", "__mod__", "format", "join", "ljust", "rjust", "center", "zfill"}


def _is_number(value: Any) -> bool:
    return type(value) in SYMBOLS or issubclass(type(value.hint if type(value) is Number else value), int | float)


def _varies(tracer: Tracer, value: Any) -> bool:
    """Whether the text of a value is only known when the segment runs."""
    cls = type(value)
    if cls is dict:
        return any(_varies(tracer, item) for item in tracer.heap.contents(value).values())
    if cls is list or issubclass(cls, tuple):
        return any(_varies(tracer, item) for item in tracer.heap.contents(value))
    return cls in VARYING or values.is_tensor(value)


def compute(tracer: Tracer, function: Any, args: Args) -> Any:
    """`function(*args)` on numbers, some of which are placeholders."""
    if any(type(arg) in SYMBOLS for arg in args):
        tracer.note_source()
        return tracer.real(tracer.recorder.arithmetic, function, *map(tracer.tensors.fake, args))
    return computed.evaluate(tracer, function, args)


@native("int.*", "float.*", "bool.*", "complex.*")
def _number_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    if not any(type(arg) in VARYING for arg in args):
        if type(function) is types.WrapperDescriptorType:
            return tracer.real(function, *args)
        return _construct(tracer, function, args, kwargs) if name == "__new__" else pure(tracer, function, args, kwargs)
    if name in _FORMATTERS:
        return Text(function, args, kwargs)
    if kwargs or not all(map(_is_number, args)):
        if type(function) is types.WrapperDescriptorType and len(args) == 2:
            return NotImplemented
        return pure(tracer, function, args, kwargs)
    if not any(type(arg) in SYMBOLS for arg in args):
        return computed.evaluate(tracer, function, args)
    if name == "__bool__":
        is_bool = type(args[0]) is torch.SymBool
        return tracer.truth(args[0] if is_bool else compute(tracer, operator.ne, (args[0], 0)))
    if name in _REFLECTED:
        name, args = _REFLECTED[name], args[::-1]
    if name == "__divmod__":
        return compute(tracer, operator.floordiv, args), compute(tracer, operator.mod, args)
    if name in _OPERATORS:
        return compute(tracer, _OPERATORS[name], args)
    return tracer.real(getattr(type(tracer.concrete(args[0])), name), *tracer.plain(args))


def _construct(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """An instance of a subclass of a number or string."""
    result = pure(tracer, function, args, kwargs)
    return result if type(result) in values.SCALARS else tracer.heap.make(result, Call(function, args, kwargs))


@native("math.*", "cmath.*", "builtins.round", "_operator.index", "int.__call__", "float.__call__")
def _numeric_function(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is math.prod and len(args) == 1 and not kwargs:
        return Call(_product, args)
    if len(args) == 1 and (values.is_tensor(args[0]) or is_array(args[0])) and function is not round:
        special = {int: "__int__", operator.index: "__index__"}.get(function, "__float__")
        return Call(_through_special, (function, special, args[0]))
    if len(args) == 1 and not kwargs and type(args[0]) is Number:
        return computed.evaluate(tracer, function, args)
    if args and not kwargs and all(map(_is_number, args)) and any(type(arg) in VARYING for arg in args):
        return compute(tracer, int if function is operator.index else function, args)
    return pure(tracer, function, args, kwargs)


def _through_special(function: Any, special: str, tensor: torch.Tensor) -> Any:
    return function(getattr(tensor, special)())


def _product(numbers: Any) -> Any:
    total = 1
    for number in numbers:
        total = total * number
    return total


@python("torch", "sym_max sym_min sym_not sym_ite")
def _symbolic_function(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return compute(tracer, function, args) if not kwargs and any(type(arg) in SYMBOLS for arg in args) else MISSING


@native("builtins.min", "builtins.max")
def _extreme(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) != 2 or kwargs or not any(type(arg) in VARYING for arg in args):
        return pure(tracer, function, args, kwargs)
    if any(type(arg) in SYMBOLS for arg in args):
        function = torch.sym_min if function is min else torch.sym_max
    return compute(tracer, function, args)


@native("str.*", "bytes.*")
def _string_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    if name == "__new__":
        return _construct(tracer, function, args, kwargs)
    if name == "join" and len(args) == 2 and type(args[1]) is list:
        args = (args[0], tuple(tracer.heap.contents(args[1])))  # which the guards can compute
    if name in _TEXT_BUILDERS and tracer.type_of(args[0]) is str and _varies(tracer, (*args, *kwargs.values())):
        return Text(function, snapshot(tracer, args), snapshot(tracer, tracer.heap.make(dict(kwargs))))
    if name in _COMPARISONS and len(args) == 2 and not issubclass(tracer.type_of(args[1]), str | bytes):
        return tracer.real(function, "" if type(args[0]) is Text else args[0], args[1])  # the text makes no difference
    if name not in ("__hash__", "__iter__") and not kwargs and any(type(arg) is Text for arg in args):
        if all(type(arg) in values.SCALARS or type(arg) in VARYING or values.is_constant(arg) for arg in args):
            return computed.evaluate(tracer, function, args)
    if name in _COMPARISONS or name == "__rmod__":
        return tracer.real(function, *map(tracer.concrete, args))
    if name == "__mod__" and len(args) == 2 and issubclass(type(args[1]), tuple):
        args = (args[0], tuple(tuple.__iter__(args[1])))  # A named tuple too gives one item to each place.
    if name in ("__mod__", "format"):
        return tracer.real(function, *_readable(tracer, args), **_readable(tracer, tracer.heap.make(dict(kwargs))))
    return pure(tracer, function, args, kwargs)


class _Shown:
    """Stands for an object inside `%` or `str.format`, and has the interpreter work out what they ask of it."""

    def __init__(self, tracer: Tracer, value: Any) -> None:
        self._ask = lambda function, *args: tracer.run(function, (value, *args))
        self._tracer = tracer

    def __repr__(self) -> str:
        return self._tracer.concrete(self._ask(repr))

    def __str__(self) -> str:
        return self._tracer.concrete(self._ask(str))

    def __format__(self, spec: str) -> str:
        return self._tracer.concrete(self._ask(format, spec))

    def __int__(self) -> int:
        return self._tracer.concrete(self._ask(int))

    def __index__(self) -> int:
        return self._tracer.concrete(self._ask(operator.index))

    def __float__(self) -> float:
        return self._tracer.concrete(self._ask(float))

    def __getitem__(self, key: Any) -> Any:
        return _readable(self._tracer, self._ask(operator.getitem, key))

    def __getattr__(self, name: str) -> Any:
        return _readable(self._tracer, self._ask(getattr, name))


def _readable(tracer: Tracer, value: Any) -> Any:
    cls = type(value)
    if cls is tuple or cls is list:
        return cls(_readable(tracer, item) for item in tracer.heap.contents(value))
    if cls is dict:
        return {key: _readable(tracer, item) for key, item in tracer.heap.contents(value).items()}
    if cls in values.SCALARS or cls in VARYING or issubclass(cls, str | bytes):
        return tracer.plain(value)
    is_fixed = not issubclass(cls, type | types.ModuleType | enum.Enum) and not python_conversions(tracer, cls)
    if is_fixed and issubclass(cls, (tuple, *values.VALUE_TYPES, *values.IDENTITY_TYPES)):
        return tracer.plain(value)
    return _Shown(tracer, value)


@native(
    *members("builtins", "chr ord bin hex oct pow divmod format ascii"),
    *("range.*", "slice.indices", "NoneType.*", "ellipsis.*", "complex.__call__", "str.__call__", "bytes.__call__"),
)
def pure(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function of its arguments' values alone."""
    args = tracer.plain(args, function)
    kwargs = {name: tracer.plain(value, function) for name, value in kwargs.items()}
    return tracer.heap.fresh(tracer.real(function, *args, **kwargs), Call(function, args, kwargs))
