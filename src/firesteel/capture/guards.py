"""Reads of outside state, written down as the straight-line Python that repeats and checks them."""

import collections
import reprlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import title
from firesteel.capture.classes import ClassGuard, defines, lookup, module_of
from firesteel.capture.history import History
from firesteel.capture.source import Source
from firesteel.capture.values import Number, identical
from firesteel.core.guards import Miss
from firesteel.interpreter import MISSING
from firesteel.torch_private import capture as private

_IMMUTABLE_TYPE = 1 << 8
_flags = type.__dict__["__flags__"].__get__
_LONGEST_VARYING_TUPLE = 8


@dataclass(slots=True)
class Origin:
    """How the guards reach an object that existed before the call: by `name` in code, and by `path` for people."""

    name: str
    path: str
    value: Any
    pinned: bool = False


Line = tuple[str, int] | None


@dataclass(slots=True)
class Check:
    """A guard, for people. `line` is the user's line that made the read, unless it is an argument's."""

    subject: str
    expected: str
    line: Line

    def __str__(self) -> str:
        return f"{self.subject} is {self.expected}"


def show(value: Any) -> str:
    """A value for a message, without running the user's code."""
    if type(value) is ClassGuard:
        return f"another {value.changed}"
    if value is MISSING:
        return "absent"
    if value is ...:
        return "otherwise"
    if values.is_constant(value) or module_of(type(value)) == "torch" and not values.is_tensor(value):
        return reprlib.repr(value) if not isinstance(value, type) else title(value)
    if isinstance(value, type) or type(value) in (types.FunctionType, types.BuiltinFunctionType):
        return title(value)
    if values.is_tensor(value):
        with private.without_torch_function():
            return (
                "a nested tensor"
                if value.is_nested
                else f"a {value.dtype} tensor of size {list(value.shape)}{_particulars(value)}"
            )
    return f"code of {value.co_qualname}" if type(value) is types.CodeType else f"a {title(type(value))}"


def _particulars(tensor: Any) -> str:
    notes = [f"on {tensor.device}"] * (not tensor.is_cpu) + ["that requires grad"] * tensor.requires_grad
    if tensor.layout is torch.strided and not tensor.is_contiguous():
        notes.insert(0, f"and strides {list(tensor.stride())}")
    return "".join(f" {note}" for note in notes)


def attempt(function: Callable[..., Any], error: Any, *args: Any) -> Any:
    """A read that signals absence by `error`."""
    try:
        return function(*args)
    except error:
        return MISSING


class Guards:
    """`is_placeholder` tells which tensors and symbols belong to the trace itself, not to the outside."""

    def __init__(self, history: History, is_placeholder: Callable[[Any], bool]) -> None:
        self.source = Source(MISSING=MISSING, Miss=Miss, identical=identical, attempt=attempt, lookup=lookup)
        self.history = history
        self.lines: list[str] = []
        self.checks: list[Check] = []
        self.where: Callable[[], Line] = lambda: None
        self.origins: dict[int, Origin] = {}
        self.is_placeholder = is_placeholder
        self._required: set[str] = set()
        self._loads: dict[str, str] = {}
        self._paths: collections.Counter[str] = collections.Counter()
        self._classes: dict[int, ClassGuard] = {}
        self._class_reads: dict[tuple[int, str, type | None], Any] = {}
        self._keys: dict[int, Origin] = {}
        self._written: dict[int, Origin] = {}

    def load(self, expression: str) -> str:
        """A variable that holds the expression's value."""
        if expression.isidentifier():
            return expression
        name = self._loads.get(expression)
        if name is None:
            name = self._loads[expression] = self.source.variable()
            self.lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str, subject: str, expected: str, found: str = "Ellipsis", line: Line = None) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self.lines.append(f"if not ({condition}): return Miss({len(self.checks)}, {found})")
            self.checks.append(Check(subject, expected, line or self.where()))

    def retract(self, subject: str) -> None:
        """Drop the newest guard on a subject."""
        index = max(index for index, check in enumerate(self.checks) if check.subject == subject)
        self.lines = [line for line in self.lines if f"): return Miss({index}, " not in line]

    def require_same(self, expression: str, value: Any, path: str) -> None:
        name = self.source.constant(value) if value is None or type(value) is bool else self.source.name(value)
        if expression != name:
            self.require(f"{expression} is {name}", path, show(value), expression)

    def require_equal(self, expression: str, value: Any, path: str) -> None:
        name, constant = self.load(expression), self.source.constant(value)
        cls = type(value)
        if cls is int or cls is str or (cls is float and value == value and value != 0):
            condition = f"type({name}) is {cls.__name__} and {name} == {constant}"
        else:
            constant = self.source.name(value)
            condition = f"{name} is {constant} or identical({name}, {constant})"
        self.require(condition, path, show(value), name)

    def adopt(self, value: Any, expression: str, path: str, *, exact: bool = False) -> Any:
        """Guard a value that `expression` reads, and return what the program sees in its place.

        Immutable values are guarded here and now. Of a mutable object only the type is, until its contents are read.
        `exact` rules out placeholders for numbers.
        """
        cls = type(value)
        if cls is Number:  # a forward's varying number, as its backward will find it
            value, cls = value.hint, type(value.hint)
        if cls in values.SINGLETONS or self.is_placeholder(value):
            self.require_same(expression, value, path)
        elif (cls is int or cls is float) and not exact:
            return self._number(value, expression, self._unique(path))
        elif cls is str and not exact and path.isidentifier() and self.history.number_varies(path, value):
            # An argument or local such as a file name is often only logged or passed on.
            self._require_type(name := self.load(expression), str, path)
            return values.Text(str, (Number(value, name, path),), {})
        elif cls in values.SCALARS:
            self.require_equal(expression, value, path)
        elif issubclass(cls, tuple) or cls is frozenset or cls is slice:
            return self._aggregate(value, self.load(expression), path, exact)
        elif values.has_fixed_identity(value):
            self.require_same(expression, value, path)
            self.pin(value, path)
        elif values.is_value_type(cls):
            self.require_equal(expression, value, path)
            self.origins.setdefault(id(value), Origin(self.load(expression), path, value))
        elif known := self.origins.get(id(value)):
            if expression != known.name:
                self.require(f"{expression} is {known.name}", path, f"the same object as {known.path}", expression)
        else:
            name = self.load(expression)
            self._require_type(name, cls, path)
            self.register(value, name, path)
            if cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
                self.require_equal(f"{name}.__qualname__", value.__qualname__, path)
        return value

    def register(self, value: Any, name: str, path: str) -> Origin:
        origin = self.origins[id(value)] = Origin(name, self._unique(path), value)
        return origin

    def pin(self, value: Any, path: str = "") -> Origin:
        """Rely on the identity of an object."""
        origin = self.origins.get(id(value))
        if origin is None:
            origin = self.register(value, self.source.name(value), path or title(value))
        elif not origin.pinned:
            self.require_same(origin.name, value, origin.path)
        origin.pinned = True
        return origin

    def origin(self, value: Any) -> Origin:
        """An object that no recorded read has reached is held by the code itself, and so is always the same one."""
        return self.origins.get(id(value)) or self.pin(value)

    def class_attribute(self, cls: type, name: str, after: type | None) -> Any:
        key = (id(cls), name, after)
        if key not in self._class_reads:
            self._class_reads[key] = self._read_class(cls, name, after)
        return self._class_reads[key]

    def class_defines(self, cls: type, name: str) -> bool:
        present = defines(cls, name)
        if not _flags(cls) & _IMMUTABLE_TYPE:
            self.class_guard(cls).defined[name] = present
        return present

    def class_guard(self, cls: type) -> ClassGuard:
        guard = self._classes.get(id(cls))
        if guard is None:
            guard = self._classes[id(cls)] = ClassGuard(cls)
            name = self.source.name(guard)
            tag = self.source.name(guard.tag)
            self.require(f"{tag}.value == {name}.checked or {name}.recheck()", title(cls), "unchanged", name)
        return guard

    def used_as_key(self, value: Any) -> None:
        """The trace depends on this object being no other key."""
        self._keys[id(value)] = self.origin(value)

    def written(self, value: Any) -> None:
        """The trace depends on no other read reaching this object."""
        self._written[id(value)] = self.origin(value)

    def finish(self) -> None:
        """Add the guards that keep distinct objects distinct, where that matters."""
        kinds = {type(origin.value) for origin in self._written.values()}
        group = dict(self._keys)
        group.update((key, origin) for key, origin in self.origins.items() if type(origin.value) in kinds)
        if len(group) > 1 and not all(origin.pinned for origin in group.values()):
            names = ", ".join(origin.name for origin in group.values())
            self.require(f"len(set(map(id, ({names})))) == {len(group)}", "objects written or used as keys", "distinct")

    def _read_class(self, cls: type, name: str, after: type | None) -> Any:
        found = lookup(cls, name, after)
        if _flags(cls) & _IMMUTABLE_TYPE:
            return found
        kind = type(found)
        path = f"{cls.__name__}.{name}"
        if kind in values.SINGLETONS or kind is str or lookup(kind, "__get__") is not MISSING or callable(found):
            self.class_guard(cls).found[name, after] = found
            if kind not in values.SCALARS:
                self.pin(found, path)
            return found
        arguments = ", ".join(map(self.source.constant, (cls, name, after)))
        return self.adopt(found, self.load(f"lookup({arguments})"), path)

    def _unique(self, path: str) -> str:
        self._paths[path] += 1
        count = self._paths[path]
        return path if count == 1 else f"{path}#{count}"

    def _require_type(self, name: str, cls: type, path: str) -> None:
        self.require(f"type({name}) is {self.source.name(cls)}", path, f"a {title(cls)}", name)

    def _number(self, value: int | float, expression: str, path: str) -> Any:
        if not self.history.number_varies(path, value):
            self.require_equal(expression, value, path)
            return value
        name = self.load(expression)
        self._require_type(name, type(value), path)
        return Number(value, name, path)

    def _aggregate(self, value: Any, name: str, path: str, exact: bool) -> Any:
        cls = type(value)
        if cls is slice:
            self._require_type(name, cls, path)
            parts = ("start", "stop", "step")
            return slice(*(self.adopt(getattr(value, part), f"{name}.{part}", f"{path}.{part}") for part in parts))
        items = tuple(value if cls is frozenset else tuple.__iter__(value))
        exact = exact or not (cls is tuple or hasattr(cls, "_make"))  # other kinds of tuple cannot hold placeholders
        may_vary = not exact and len(items) <= _LONGEST_VARYING_TUPLE and any(type(x) in (int, float) for x in items)
        if values.is_constant(value) and not may_vary:
            self.require_equal(name, value, path)
        else:
            self._require_type(name, cls, path)
            plain = name
            if cls is not tuple:
                plain = self.load(f"tuple({name})" if cls is frozenset else f"tuple(tuple.__iter__({name}))")
            self.require(f"len({plain}) == {len(items)}", f"len({path})", str(len(items)), f"len({plain})")
            seen = [self.adopt(x, f"{plain}[{i}]", f"{path}[{i}]", exact=exact) for i, x in enumerate(items)]
            if any(new is not old for new, old in zip(seen, items)):
                value = values.retuple(cls, seen)
        if id(value) not in self.origins:
            self.register(value, name, path)
        return value
