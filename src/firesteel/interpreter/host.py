"""The hooks through which the interpreter reaches everything outside its own frames.

The interpreter never reads or changes an object, and never asks for its type, except through its `Host`. This base
class does each thing for real. Capture overrides it to add guards, to keep writes in an overlay, and to let
placeholders stand for tensors and numbers.
"""

import types
from dataclasses import dataclass, field
from typing import Any


class _Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


MISSING: Any = _Marker("MISSING")


class Suspend(BaseException):
    """Raised by a hook to abandon the run. No handler of the interpreted program sees it."""


class Deferred:
    """A local that the host has not looked at yet. Loading it calls `Host.force`."""

    __slots__ = ()


@dataclass(slots=True)
class Call:
    """A hook's answer that means: make this call in my place, and take its result for mine."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class Host:
    inlines = True
    """Whether calls are followed. If not, the machine pushes no frame and makes every call natively."""

    executes = False
    """Whether a host with its own `call_native` still does everything for real."""

    @staticmethod
    def is_interruption(error: BaseException) -> bool:
        """Whether an exception came from outside, as a signal handler's does.

        A program that runs for real gets it at its current instruction. Any other run ends with it.
        """
        return isinstance(error, KeyboardInterrupt | MemoryError)

    def type_of(self, value: object) -> type:
        """The type that the program sees. It is `int` for a placeholder of an int."""
        return type(value)

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """The raw entry for `name` along the MRO of `cls` (past `after`, for `super`), or MISSING."""
        mro = _mro(cls) or cls.__mro__  # a few native types are made ready on first use
        for base in mro if after is None else mro[mro.index(after) + 1 :]:
            found = _class_dict(base).get(name, MISSING)
            if found is not MISSING:
                return found
        return MISSING

    def read_attribute(self, instance: object, name: str) -> Any:
        """The entry in the own `__dict__` of an instance (never a class), or MISSING, also if it has no dict."""
        try:
            return dict.get(object.__getattribute__(instance, "__dict__"), name, MISSING)
        except AttributeError:
            return MISSING

    def write_attribute(self, instance: object, name: str, value: object) -> None:
        """Set an entry in the own `__dict__` of an instance that has one. MISSING deletes an entry that exists."""
        self.write_name(object.__getattribute__(instance, "__dict__"), name, value)

    def read_name(self, namespace: dict[str, object], name: str) -> Any:
        """The entry in a dict of globals or builtins, or MISSING."""
        return dict.get(namespace, name, MISSING)

    def write_name(self, namespace: dict[str, object], name: str, value: object) -> None:
        """Set a global. MISSING deletes one that exists."""
        if value is MISSING:
            dict.__delitem__(namespace, name)
        else:
            dict.__setitem__(namespace, name, value)

    def read_cell(self, cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    def write_cell(self, cell: types.CellType, value: object) -> None:
        if value is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = value

    def read_field(self, value: object, name: str) -> Any:
        """A field of a native object that the interpreter takes apart itself.

        These are a function's `__code__`, `__globals__`, `__builtins__`, `__defaults__`, `__kwdefaults__` and
        `__closure__`; a bound method's `__func__` and `__self__`; a property's `fget`; a partial's `func`; and the
        like. A tuple that comes from any hook may be indexed directly. A dict or list may not.
        """
        return getattr(value, name)

    def intercept(self, function: types.FunctionType, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Asked before a Python function is entered: MISSING to interpret it, else its result or a `Call`."""
        return MISSING

    def callee(self, function: object) -> object:
        """What a host that does not inline calls, where the program calls `function`."""
        return function

    def call_native(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Call a callable that has no bytecode and no twin. The answer is its result or a `Call`.

        Methods arrive unbound, with the receiver first: `d.get(k)` as `dict.get`, `a[i]` as `list.__getitem__`,
        `x + y` as `int.__add__`, `if x` as `int.__bool__`, a slot or C attribute as the descriptor type's own
        `__get__`, `__set__` or `__delete__` with the descriptor first. So a twin reads a list or dict only here.
        """
        return function(*args, **kwargs)

    def made(self, value: object) -> Any:
        """Told of each mutable object that the interpreter itself makes (list, dict, set, cell, function, ...)."""
        return value

    def same(self, left: object, right: object) -> bool:
        """`left is right`."""
        return left is right

    def force(self, deferred: Deferred) -> Any:
        """The value of a deferred local."""
        raise TypeError("only the host that deferred a value can load it")

    def back_edge(self) -> None:
        """Told before a loop jumps back."""

    def items(self, mapping: dict[object, object]) -> tuple[tuple[Any, Any], ...]:
        """The pairs of an exact dict, for `**mapping`."""
        keys = self.call_native(tuple, (mapping,), {})
        return tuple([(key, self.call_native(dict.__getitem__, (mapping, key), {})) for key in keys])

    def is_abandoned(self, generator: object, frames: list[Any]) -> bool:
        """Asked as the frames drop a generator, by a host that keeps it alive: whether to close it now."""
        return False

    def raising(self, error: BaseException) -> None:
        """Told before the interpreter writes, directly, the traceback, context or cause of an exception."""


def select(condition: object, if_true: object, if_false: object) -> object:
    """None. A host may intercept this, and answer with a value that stands for the choice without a branch."""
    return None


class NativeCalls(Host):
    """Finishes the frames that a machine already has, and makes every call natively."""

    inlines = False

    def items(self, mapping: dict[object, object]) -> tuple[tuple[Any, Any], ...]:
        return tuple(mapping.items())


_mro = type.__dict__["__mro__"].__get__
_class_dict = type.__dict__["__dict__"].__get__
