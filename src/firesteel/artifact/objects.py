"""The objects that a segment refers to, as a table from which another process finds its own.

An entry is `[kind, facts, parts, name]`, where the first three are its `anatomy` and parts are positions in the table.
The reader comes by an object in one of three ways: it is *offered* one, as when a guard reads it; it looks one up by
name; or it builds one from its parts. Each is held against the entry, and two entries never get the same object. The
writer goes through the same motions, and so knows when the reader would be stuck.
"""

import dataclasses
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from firesteel.artifact import names
from firesteel.artifact.anatomy import BUILDERS, Anatomy, anatomy
from firesteel.artifact.digests import Unstorable
from firesteel.core.class_guards import ClassGuard, class_entry, defines, module_of
from firesteel.core.premises import RECIPE
from firesteel.torch_private import autograd
from firesteel.torch_private.registrations import OPERATOR_TYPES

Json = Any
_UNBOUND = object()
_VALUES = (int, float, complex, str, bytes, tuple, frozenset, types.MethodType, types.BuiltinFunctionType)
_ORDINARY_ERRORS = (AttributeError, LookupError, TypeError, ValueError, ImportError)
# Their anatomy tells them from all others. Any other object that has a name must be the one of that name.
_TOLD_BY_ANATOMY = frozenset({"function", "class", "dict", "module"})
_FOUND_THROUGH_OWNER = frozenset({"code", "staticmethod", "classmethod", "property", "field"})


class Mismatch(Exception):
    """A stored segment does not fit this process, or this call. The message says why."""


class ObjectWriter:
    """`outer` are the objects of another table, which the reader will have bound already."""

    def __init__(self, outer: Sequence[object] = ()) -> None:
        self.entries: list[Json] = []
        self.objects: list[object] = []
        self.files: dict[str, int] = {}  # the position of one code object from each
        self.reads_file_names = False
        self._outer = {id(value): position for position, value in enumerate(outer) if type(value) not in _VALUES}
        self._positions: dict[int, int] = {}
        self._pinned: set[int] = set()
        self._tags: dict[int, ClassGuard] = {}
        self._namer = names.Namer()

    def pin(self, values: Iterable[object]) -> None:
        """These are the program's, and no copy will do for them."""
        self._pinned.update(map(id, values))

    def expect(self, guard: ClassGuard) -> None:
        """Its tag is about to be asked for."""
        self._tags[id(guard.tag)] = guard

    def offered(self, value: object) -> int:
        """The position of an object that the reader will be offered."""
        if (position := self._positions.get(id(value))) is not None:
            return position
        if id(value) in self._outer:
            return self._add(value, ["outer", self._outer[id(value)], [], None])
        described = anatomy(value)
        return self._describe(value, described, self._name(value, described))

    def needed(self, value: object, may_copy: bool = False) -> int:
        """The position of one that the reader has to find. With `may_copy`, an equal list or dict will do."""
        if id(value) in self._positions or id(value) in self._outer:
            return self.offered(value)
        if type(value) is ClassGuard:
            return self._class_guard(value)
        if id(value) in self._tags:
            return self._add(value, ["tag", None, [self.needed(self._tags[id(value)])], None])
        if type(value) is types.CodeType and (holder := names.holder_of(value)) is not None:
            self.needed(holder)
            if id(value) in self._positions:
                return self.offered(value)
        if type(value) is type(autograd.FunctionNode) and value.__bases__ == (autograd.FunctionNode,):  # type: ignore[attr-defined]
            return self._add(value, ["made by call", None, [self.needed(_node_class)], None])
        if id(value) not in self._pinned and (copy := _recipe(value, may_copy)) and not self._namer.name(value, True):
            parts = [self.needed(part, may_copy) for part in copy.parts]
            return self._add(value, [copy.kind, copy.facts, parts, None])
        described = anatomy(value)
        if (name := self._name(value, described)) is None:
            if described.kind not in BUILDERS:
                raise Unstorable(f"it depends on {_title(described)}, which has no name that another process could use")
            for part in described.parts:
                self.needed(part, may_copy)
        return self._describe(value, described, name)

    def mark(self) -> int:
        return len(self.entries)

    def roll_back(self, mark: int) -> None:
        for value in self.objects[mark:]:
            del self._positions[id(value)]
        del self.entries[mark:], self.objects[mark:]
        self.files = {file: position for file, position in self.files.items() if position < mark}

    def _name(self, value: object, described: Anatomy) -> list[str] | None:
        if described.kind in BUILDERS or described.kind in _FOUND_THROUGH_OWNER:
            return None
        return self._namer.name(value, search=True)

    def _add(self, value: object, entry: Json) -> int:
        position = self._positions[id(value)] = len(self.entries)
        self.entries.append(entry)
        self.objects.append(value)
        return position

    def _describe(self, value: object, described: Anatomy, name: list[str] | None) -> int:
        parts: list[int] = []
        position = self._add(value, [described.kind, described.facts, parts, name])
        parts += map(self.offered, described.parts)
        if type(value) is types.CodeType:
            self.files.setdefault(value.co_filename, position)
            self.reads_file_names |= "co_filename" in value.co_names
        return position

    def _class_guard(self, guard: ClassGuard) -> int:
        parts = [self.needed(guard.cls), self.needed(guard.absent)]
        found = [
            [name, after and self.needed(after), self.offered(entry)] for (name, after), entry in guard.found.items()
        ]
        return self._add(guard, ["class guard", [found, guard.defined], parts, None])


def _recipe(value: Any, may_copy: bool) -> Anatomy | None:
    """How to make again an object that the compiler made, and whose identity means nothing."""
    cls = type(value)
    if issubclass(cls, (types.FunctionType, *OPERATOR_TYPES)) or module_of(cls).startswith("firesteel."):
        if (recipe := getattr(value, "__dict__", {}).get(RECIPE)) is not None:
            return Anatomy("made by call", None, recipe)
    if cls is functools.partial and not value.keywords:
        return Anatomy("made by call", None, (cls, value.func, *value.args))
    if may_copy and (cls is list or cls is dict):
        return Anatomy("made by call", None, (cls, tuple(value if cls is list else value.items())))
    if dataclasses.is_dataclass(cls) and (settings := vars(cls).get("__dataclass_params__")) and settings.frozen:
        state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if getattr(value, "__dict__", state).keys() == state.keys() and settings.eq:
            return Anatomy("made by call", None, (with_fields, cls, tuple(state.items())))
    return None


def _node_class() -> type:
    """The class of a `ctx`. PyTorch makes one for each Function, and a trace reads only what it inherits."""
    return type("Backward", (autograd.FunctionNode,), {})


def with_fields(cls: type, fields: Iterable[tuple[str, object]]) -> object:
    """An instance of a dataclass, made without running any of its code."""
    made: object = object.__new__(cls)
    for name, value in fields:
        object.__setattr__(made, name, value)
    return made


def _title(described: Anatomy) -> str:
    if described.kind == "instance":
        return f"a {described.parts[0].__qualname__}"  # type: ignore[attr-defined]
    if described.kind in ("staticmethod", "classmethod"):
        return _title(anatomy(described.parts[0]))
    return _entry_title(described.kind, described.facts)


def _entry_title(kind: str, facts: object) -> str:
    return f"the {kind} {facts.partition(' ')[0]}" if type(facts) is str else f"some {kind}"


class ObjectReader:
    def __init__(self, entries: Json, outer: Sequence[object] = ()) -> None:
        self._entries, self._outer = entries, outer
        self.objects: list[Any] = [_UNBOUND] * len(entries)
        self._taken = {id(value) for value in outer if type(value) not in _VALUES}

    def get(self, position: int) -> Any:
        if (found := self.objects[position]) is not _UNBOUND:
            return found
        kind, facts, parts, name = self._entries[position]
        if kind == "outer":
            found = self._outer[facts]
        elif kind == "class guard":
            found = self._class_guard(*map(self.get, parts), *facts)
        elif kind == "tag":
            found = self.get(parts[0]).tag
        elif kind == "made by call":
            function, *arguments = map(self.get, parts)
            found = function(*arguments)
        elif not name and kind not in BUILDERS:  # It is a part of an earlier entry, which nothing has asked for yet.
            owner = next((index for index in range(position) if position in self._entries[index][2]), None)
            if owner is not None:
                self.get(owner)
            if (found := self.objects[position]) is _UNBOUND:
                raise Mismatch(f"{_entry_title(kind, facts)} is not there")
        else:
            given = [] if name else [*map(self.get, parts)]
            try:
                found = names.find(name, may_import=True) if name else BUILDERS[kind](facts, *given)
            except _ORDINARY_ERRORS:
                found = names.NOT_FOUND
            if found is names.NOT_FOUND:
                raise Mismatch(f"{_entry_title(kind, facts)} is not there")
            self.offer(position, found)
        self.objects[position] = found
        return found

    def offer(self, position: int, value: object) -> None:
        """Binds an entry to an object, or raises `Mismatch`."""
        bound = self.objects[position]
        if bound is value:
            return
        kind, facts, parts, name = self._entries[position]
        if kind == "outer" and (bound := self.get(position)) is value:
            return
        if bound is not _UNBOUND and kind not in BUILDERS:
            raise Mismatch(f"another object stands in the place of {_entry_title(kind, facts)}")
        try:
            found = anatomy(value)
        except Unstorable as reason:
            raise Mismatch(f"in place of {_entry_title(kind, facts)}, {reason}") from None
        is_same = found.kind == kind and found.facts == facts and len(found.parts) == len(parts)
        if not is_same or (name and kind not in _TOLD_BY_ANATOMY and names.find(name, True) is not value):
            raise Mismatch(f"{_entry_title(kind, facts)} has changed")
        if kind not in BUILDERS:
            if id(value) in self._taken:
                raise Mismatch(f"{_entry_title(kind, facts)} is now the same object as another")
            self._taken.add(id(value))
        if bound is _UNBOUND:
            self.objects[position] = value
        for part, item in zip(parts, found.parts):
            self.offer(part, item)

    def _class_guard(self, cls: type, absent: object, found: Json, defined: dict[str, bool]) -> ClassGuard:
        guard = ClassGuard(cls, absent)
        for name, base, position in found:
            after = None if base is None else self.get(base)
            entry = guard.found[name, after] = class_entry(cls, name, after, absent)
            try:
                self.offer(position, entry)
            except Mismatch as mismatch:
                raise Mismatch(f"{cls.__qualname__}.{name}: {mismatch}") from None
        if any(defines(cls, name) != present for name, present in defined.items()):
            raise Mismatch(f"the class {cls.__qualname__} has other attributes")
        guard.defined.update(defined)
        return guard
