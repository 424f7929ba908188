"""The program's view of memory during a trace: new objects are changed for real, old ones only in an overlay."""

import collections
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from firesteel.capture import values
from firesteel.capture.guards import Guards, show
from firesteel.core.expressions import Expression, call, expression_of, tuple_of
from firesteel.core.guards import Origin
from firesteel.core.starts import Past
from firesteel.interpreter import MISSING, Call


@dataclass(slots=True)
class Made:
    """An object made during the trace, by the instruction `step`.

    `recipe` makes it again, for a native object that cannot be taken apart. An iterator has given `taken` items.
    """

    value: Any
    step: int
    recipe: Call | None = None
    taken: int = 0


@dataclass(slots=True)
class Effect:
    """A call that the instruction `step` asks for, to be made once the graph has run.

    The program holds `result` in place of what it returns.
    """

    call: Call
    writes: bool
    step: int
    result: Any = None
    stack: tuple[tuple[types.CodeType, int, dict[str, Any]], ...] = ()  # for a callee that looks at its callers


class Opaque:
    """Stands for an object that only real execution can make. Keeping it or looking into it breaks the graph."""

    def __init__(self, what: str) -> None:
        self.what = what


@dataclass(slots=True)
class _Overlay:
    """What is known of one old container. Until it is read whole, it is guarded and written one key at a time."""

    origin: Origin
    read: dict[Any, Any] = field(default_factory=dict)
    written: dict[Any, Any] = field(default_factory=dict)
    changes: list[Call] = field(default_factory=list)
    copy: Any = None
    has_varying_key: bool = False  # among its changes, so that any entry may have been written


def own_dict(instance: Any) -> Any:
    try:
        return object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None


class Heap:
    """`earlier` is the heap of a forward whose effects will have been committed by the time this trace's code runs."""

    def __init__(
        self, guards: Guards, step: Callable[[], int], concrete: Callable[[Any], Any], earlier: "Heap | None" = None
    ) -> None:
        self.guards = guards
        self.made: dict[int, Made] = {}
        self.effects: list[Effect] = []
        self.dicts: dict[int, Any] = {}
        self.viewed: dict[int, tuple[Any, Any]] = {}  # for each view of an old dict: the method, and the dict
        self.writes_seen = 0  # how many reads may have seen a write that the guards cannot see
        self._written_fields: set[tuple[int, Hashable]] = set()
        self._step, self._concrete = step, concrete
        self._earlier = earlier
        self.past = Past({}, {})  # which the trace sees in place of the present
        self.addresses: set[int] = set()  # what `id` has given the program, of old objects
        self._overlays: dict[int, _Overlay] = {}
        self._originals: dict[int, Any] = {}
        self._fields: dict[tuple[int, Hashable], Any] = {}

    def make(self, value: Any, recipe: Call | None = None) -> Any:
        self.made[id(value)] = Made(value, self._step(), recipe)
        return value

    def make_opaque(self, what: str) -> Opaque:
        return self.make(Opaque(what))

    def is_old(self, value: Any) -> bool:
        return id(value) not in self.made

    def fresh(self, value: Any, recipe: Call | None = None) -> Any:
        """Note the new objects in the result of a native call: those that the trace has not met before."""
        cls = type(value)
        if cls in values.SCALARS or cls in values.VARYING or id(value) in self.made:
            return value
        if id(value) in self._originals:
            return self._originals[id(value)]
        if id(value) in self.guards.origins or values.is_tensor(value) or values.has_fixed_identity(value):
            return value
        if cls is dict or cls is list or issubclass(cls, tuple):
            for item in value.values() if cls is dict else value if cls is list else tuple.__iter__(value):
                self.fresh(item)
        if cls is not tuple and not issubclass(cls, slice | frozenset) and not values.is_value_type(cls):
            self.make(value, None if values.container_base(cls) or issubclass(cls, tuple) else recipe)
        return value

    def expression(self, value: Any) -> Expression | None:
        """How the guards can name a value, or None if it is made during the call."""
        cls = type(value)
        if cls in values.SCALARS:
            return expression_of(value)
        if cls is values.Number:
            return value.read
        if id(value) in self.made or cls in values.VARYING or self.guards.is_placeholder(value):
            return None
        if cls is tuple and id(value) not in self.guards.origins:
            items = [self.expression(item) for item in value]
            return tuple_of(items) if all(items) else None
        return self.guards.origin(value).read

    def path(self, value: Any) -> str:
        known = None if values.is_constant(value) else self.guards.origins.get(id(value))
        return known.path if known else show(value)

    def effect(self, function: Any, *args: Any, result: Any = None) -> None:
        self.effects.append(Effect(Call(function, args), writes=True, step=self._step(), result=result))

    # Attributes

    def dict_of(self, instance: Any) -> Any:
        """An instance's `__dict__`, or None."""
        key = id(instance)
        if key in self.dicts:
            return self.dicts[key]
        found = own_dict(instance)
        if found is not None:
            if key in self.made:
                self.make(found, Call(own_dict, (instance,)))
            else:
                origin = self.guards.origin(instance)
                ordinary = type(type(instance).__getattribute__) is types.WrapperDescriptorType
                read = origin.read.attribute("__dict__") if ordinary else call(own_dict, origin.read)
                if id(found) in self.guards.origins:
                    self.guards.adopt(found, read, f"vars({origin.path})")
                else:
                    self.guards.register(found, self.guards.load(read), f"vars({origin.path})")
            self.dicts[key] = found
        return found

    def read_field(self, owner: Any, key: Hashable, read: Callable[[], Any]) -> Any:
        """State of an old object that is not in a dict, such as a slot or a cell. `read` reads and guards it."""
        place = (id(owner), key)
        if place not in self._fields:
            self._fields[place] = read()
        self.writes_seen += place in self._written_fields
        return self._fields[place]

    def write_field(self, owner: Any, key: Hashable, value: Any, commit: Call) -> None:
        if self.is_old(owner):
            self.guards.written(owner)
        self._fields[id(owner), key] = value
        self._written_fields.add((id(owner), key))
        self.effects.append(Effect(commit, writes=True, step=self._step()))

    def pending_field(self, owner: Any, key: Hashable, default: Any) -> Any:
        """What the forward will have left in a field."""
        default = self.past.cells.get(id(owner), default)
        return self._earlier._fields.get((id(owner), key), default) if self._earlier else default

    # Containers

    def get_item(self, mapping: Any, key: Any) -> Any:
        """The entry of a dict for a key that `expression` can name, or MISSING."""
        if id(mapping) in self.made:
            return dict.get(mapping, key, MISSING)
        overlay = self._overlays.get(id(mapping)) or self._overlay(mapping)
        if overlay.has_varying_key:
            self.contents(mapping)
        if overlay.copy is not None:
            self.writes_seen += bool(overlay.changes)
            return dict.get(overlay.copy, key, MISSING)
        if key in overlay.written:
            self.writes_seen += 1
            return overlay.written[key]
        if key not in overlay.read:
            if (read := self._entry(overlay.origin, key)) is None:  # a key made during the call cannot be in there yet
                return MISSING
            found = dict.get(self._actual(mapping), key, MISSING)
            overlay.read[key] = self.guards.adopt(found, read, self.item_path(overlay.origin, key))
        return overlay.read[key]

    def _entry(self, mapping: Origin, key: object) -> Expression | None:
        if (known := self.expression(key)) is None:
            return None
        if type(mapping.value) is dict:
            return mapping.read.method("get", known, MISSING)
        return call(dict.get, mapping.read, known, MISSING)

    def forget_absence(self, mapping: Any, key: Any) -> None:
        """Stop depending on an entry being absent, where it is a cache that the trace itself is about to fill."""
        overlay = self._overlay(mapping)
        if overlay.read.get(key) is MISSING and (read := self._entry(overlay.origin, key)):
            del overlay.read[key]
            self.guards.retract(read.is_(MISSING))

    def written_item(self, mapping: Any, key: Any) -> Any:
        """What the trace has stored under a key of an old dict, or MISSING. This adds no guard."""
        overlay = self._overlays.get(id(mapping))
        return overlay.written.get(key, MISSING) if overlay else MISSING

    def set_item(self, mapping: Any, key: Any, value: Any, base: Any = dict) -> None:
        """Set an entry of a dict, or with MISSING delete one that exists."""
        if value is MISSING:
            self.change(base.__delitem__, mapping, key)
        else:
            self.change(base.__setitem__, mapping, key, value)
        if self.is_old(mapping):
            self._overlay(mapping).written[key] = value

    def change(self, method: Any, container: Any, *args: Any) -> Any:
        """Call a method that mutates a container. Its result is None unless the container was read whole first."""
        if id(container) in self.made:
            return method(container, *args)
        overlay = self._overlay(container)
        result = None if overlay.copy is None else method(overlay.copy, *args)
        overlay.changes.append(Call(method, args))
        overlay.has_varying_key |= _sets_varying_key(overlay.changes[-1])
        self.guards.written(container)
        self.effect(method, container, *args)
        return result

    def is_unread(self, container: Any) -> bool:
        """Whether an old container has yet to be read whole."""
        return self._overlay(container).copy is None

    def is_untouched(self, container: Any) -> bool:
        """Whether a container is old, and has been neither written nor read whole."""
        if id(container) in self.made:
            return False
        overlay = self._overlay(container)
        return overlay.copy is None and not overlay.changes and self._actual(container) is container

    def unread_changes(self, container: Any) -> list[Call] | None:
        """The trace's writes to an old container, or None unless the guards can still read it entry by entry."""
        if id(container) in self.made or self._actual(container) is not container or not self.is_unread(container):
            return None
        return self._overlay(container).changes

    def replacements(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, the old value and the new of each entry that the trace has both read and written."""
        for overlay in self._overlays.values():
            origin = overlay.origin
            for key in overlay.written.keys() & overlay.read.keys():
                yield self.item_path(origin, key), overlay.read[key], overlay.written[key]
            if type(overlay.copy) is list and overlay.changes and len(overlay.copy) == list.__len__(origin.value):
                for index, (old, new) in enumerate(zip(list.__iter__(origin.value), overlay.copy)):
                    yield f"{origin.path}[{index}]", old, new

    def view(self, method: Any, mapping: Any) -> Any:
        """The keys, values or items of an old dict, which is not read before the view is."""
        view = self.make(method(mapping), Call(method, (mapping,)))
        self.viewed[id(view)] = method, mapping
        return view

    def contents(self, container: Any) -> Any:
        """An object that native code may read in place of a container."""
        if id(container) in self.viewed:
            method, mapping = self.viewed[id(container)]
            return self.make(method(self.contents(mapping)), Call(method, (mapping,)))
        if id(container) in self.made or id(container) in self._originals:
            return container
        base = values.container_base(type(container))
        if base is None:
            return container
        overlay = self._overlay(container)
        if overlay.copy is None:
            copy = self._read_whole(overlay, base)
            for change in overlay.changes:
                _apply(change, copy, self._concrete)
            overlay.copy = copy
            self._originals[id(copy)] = container
        if overlay.changes:
            self.writes_seen += 1
        elif base is set and self._actual(container) is container:
            return container  # a copy of a set may be in another order
        return overlay.copy

    def _overlay(self, container: Any) -> _Overlay:
        overlay = self._overlays.get(id(container))
        if overlay is None:
            overlay = self._overlays[id(container)] = _Overlay(self.guards.origin(container))
        return overlay

    def _actual(self, container: Any) -> Any:
        """A container as the guards will find it."""
        pending = self._earlier._overlays.get(id(container)) if self._earlier else None
        if pending is None or not pending.changes:
            return self.past.containers.get(id(container), container)
        base = values.container_base(type(container))
        copy = _empty_like(container, base)
        (base.update if issubclass(base, dict | set) else base.extend)(copy, _entries(container, base))
        for change in pending.changes:
            _apply(change, copy, values.present)
        return copy

    def _read_whole(self, overlay: _Overlay, base: Any) -> Any:
        guards, origin = self.guards, overlay.origin
        actual = self._actual(origin.value)
        copy = _empty_like(origin.value, base)
        iterator = call(base.__iter__, origin.read)
        if base is collections.deque:
            guards.require_equal(origin.read.attribute("maxlen"), copy.maxlen, f"{origin.path}.maxlen")
        if base is list or base is collections.deque:
            items = list(base.__iter__(actual))
            read = origin.read if type(actual) is list else guards.load(call(list, iterator))
            guards.require_length(read, len(items), f"len({origin.path})")
            copy.extend([guards.adopt(x, read.item(i), f"{origin.path}[{i}]") for i, x in enumerate(items)])
            return copy
        keys = tuple(base.__iter__(actual))
        read = call(tuple, origin.read if type(origin.value) is base else iterator)
        if all(type(key) is str for key in keys):
            guards.require(read.equals(keys), f"the keys of {origin.path}", show(keys), read)
        else:
            guards.adopt(keys, read, f"keys({origin.path})", exact=True)
            for key in keys:
                if id(key) in guards.origins and not isinstance(key, tuple):
                    guards.used_as_key(key)
        if base is set:
            return set.copy(actual)
        for key in keys:
            if key not in overlay.read:
                known = self.expression(key)
                read = origin.read.item(known) if type(origin.value) is base else call(dict.get, origin.read, known)
                found = dict.__getitem__(actual, key)
                overlay.read[key] = guards.adopt(found, read, self.item_path(origin, key))
            copy[key] = overlay.read[key]
        return copy

    def item_path(self, origin: Origin, key: Any) -> str:
        if type(key) is str and origin.path.startswith("vars(") and origin.path.endswith(")"):
            return f"{origin.path[5:-1]}.{key}"
        if type(key) is str and origin.path.endswith(("._modules", "._parameters")):
            return f"{origin.path.rpartition('.')[0]}.{key}"
        return f"{origin.path}[{self.path(key)}]"


def _sets_varying_key(change: Call) -> bool:
    return change.function.__name__ == "__setitem__" and type(change.args[0]) in values.VARYING


def _apply(change: Call, container: Any, fix: Callable[[Any], Any]) -> None:
    args = (fix(change.args[0]), *change.args[1:]) if _sets_varying_key(change) else change.args
    change.function(container, *args)


def _empty_like(container: Any, base: Any) -> Any:
    if base is collections.deque:
        return base(maxlen=base.maxlen.__get__(container))
    return base(vars(base)["default_factory"].__get__(container)) if base is collections.defaultdict else base()


def _entries(container: Any, base: Any) -> list[Any]:
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))
