"""The state that a loaded segment's guards read, kept so that its forward can be traced after that state has changed.

Only a trace can give a backward pass that was not stored, and by then the call's effects have been made and its
arguments may be gone. So each value that was read is kept as a function that gives it again. This keeps no ordinary
tensor alive, and of other objects only those that could not be made again.
"""

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from firesteel.core.layout import span
from firesteel.core.starts import Entry, Past, Paused, Start
from firesteel.torch_private import capture as private

_Thaw = Callable[[], Any]
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SMALL = 64
_SETTINGS: tuple[tuple[Callable[[], object], Callable[[Any], object]], ...] = (
    (torch.is_grad_enabled, private.set_grad_enabled),
    (private.autocast_state, private.set_autocast_state),
    (private.torch_function_state, private.set_torch_function_state),
    (private.attention_state, private.set_attention_state),
    (torch.get_default_dtype, torch.set_default_dtype),
)


class Recollection:
    """`read` are the values that the guards read, and `pinned` those that the segment holds anyway."""

    def __init__(self, start: Start, read: Iterable[object], pinned: Iterable[object]) -> None:
        held = [start.args, start.kwargs] if isinstance(start, Entry) else [*start.values]
        self._function, self._shapes = start.function if isinstance(start, Entry) else None, start.shapes
        self._pinned = {id(value): value for value in pinned}
        self._read = {*map(id, read), *map(id, held)}
        self._kept: dict[int, _Thaw] = {}
        self._made: dict[int, Any] = {}
        self._past = Past({}, {})
        self._settings = [get() for get, _ in _SETTINGS]
        self._modes = private.function_modes()
        with private.without_torch_function():
            self._held = [*map(self._keep, held)]
            self._roots = [*filter(None, map(self._state, self._pinned.values()))]

    @contextlib.contextmanager
    def recalled(self) -> Iterator[tuple[Start, Past]]:
        """The start, and what has changed since. Within the block, PyTorch's modes are as they were too."""
        settings, modes = [get() for get, _ in _SETTINGS], private.function_modes()
        try:
            with private.without_torch_function(), torch.enable_grad():
                held = [thaw() for thaw in self._held]
                for rewind in self._roots:
                    rewind()
            _apply(self._settings, self._modes)
            yield Entry(self._function, *held) if self._function is not None else Paused(self._shapes, held), self._past
        finally:
            _apply(settings, modes)
            self._made, self._past = {}, Past({}, {})

    def _keep(self, value: object) -> _Thaw:
        key = id(value)
        if type(value) in _SCALARS or key in self._pinned:
            return lambda: value
        if key not in self._read and not _is_small_part(value):  # Only the Python of a backward could read it.
            return _weakly(value)
        if key not in self._kept:
            parts: list[Any] = []  # They may lead back to this value.
            self._kept[key] = functools.partial(self._thaw, key, parts)
            parts += self._recipe(value)
        return self._kept[key]

    def _thaw(self, key: int, parts: list[Any]) -> object:
        if key not in self._made:
            make, *fill = parts
            self._made.setdefault(key, make())
            for each in filter(None, fill):
                each(self._made[key])
        return self._made[key]

    def _recipe(self, value: Any) -> list[Any]:
        """A function that gives the object, and others that give it the state that it has now."""
        cls, alive = type(value), _weakly(value)
        base = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        if issubclass(cls, tuple) and not hasattr(cls, "n_sequence_fields"):
            items = [*map(self._keep, tuple.__iter__(value))]
            build = torch.Size if cls is torch.Size else functools.partial(tuple.__new__, cls)
            return [lambda: build([thaw() for thaw in items])]
        if cls is types.MethodType:
            function, owner = self._keep(value.__func__), self._keep(value.__self__)
            return [lambda: types.MethodType(function(), owner())]
        if cls is types.CellType:
            return [types.CellType, self._cell(value)]
        if cls is torch.Tensor or cls is torch.nn.Parameter:
            make = _tensor(value)
        elif cls is types.FunctionType:
            make = self._closure(value)
        elif base is not None and cls is not collections.defaultdict and cls is not collections.deque:
            make = functools.partial(base.__new__, cls)
        elif base is not None:
            make = (cls(value.default_factory) if base is dict else cls(maxlen=value.maxlen)).copy
        elif cls.__new__ is object.__new__ and not (hasattr(cls, "__del__") or hasattr(cls, "__slots__")):
            make = lambda: object.__new__(cls) if (found := alive()) is None else found  # noqa: E731
        else:
            make = lambda: value  # noqa: E731
        return [make, base and functools.partial(_fill, base, self._contents(value, base)), self._attributes(value)]

    def _state(self, value: Any) -> _Thaw | None:
        """For an object that stays: a function that notes in the past what the object holds now."""
        if type(value) is types.CellType:
            rewind = self._cell(value)
        elif base := next((base for base in _CONTAINERS if issubclass(type(value), base)), None):
            rewind = self._overlay(value, base)
        else:
            rewind = self._attributes(value)
        return rewind and functools.partial(rewind, value)

    def _cell(self, cell: types.CellType) -> Callable[[object], None] | None:
        try:
            contents = self._keep(cell.cell_contents)
        except ValueError:
            return None
        return lambda found: self._past.cells.update({id(found): contents()})

    def _closure(self, function: types.FunctionType) -> _Thaw:
        code, scope, keywords = function.__code__, function.__globals__, self._keep(function.__kwdefaults__)
        defaults, cells = self._keep(function.__defaults__), [*map(self._keep, function.__closure__ or ())]

        def make() -> types.FunctionType:
            made = types.FunctionType(code, scope, None, defaults(), tuple(thaw() for thaw in cells))
            made.__kwdefaults__ = keywords()
            return made

        return make

    def _attributes(self, value: object) -> Callable[[object], None] | None:
        own = _own_dict(value)
        if own is None or id(own) not in self._read or id(own) in self._pinned:
            return None
        rewind = self._overlay(own, dict)
        return lambda found: rewind(_own_dict(found))

    def _overlay(self, container: object, base: Any) -> Callable[[Any], None]:
        """Of a mapping only the keys and what was read are kept, since the namespace of a module can be large."""
        if not issubclass(base, dict) or any(type(name) is not str for name in base.keys(container)):
            contents = self._contents(container, base)
            return lambda found: self._past.containers.update({id(found): _fill(base, contents, base())})
        names, read, pinned, pairs = [*base.keys(container)], self._read, self._pinned, [*base.items(container)]
        plain = {name: item for name, item in pairs if type(item) in _SCALARS or id(item) in pinned}
        deep = [(name, self._keep(item)) for name, item in pairs if id(item) in read and name not in plain]

        def rewind(found: Any) -> None:
            known = plain | {name: thaw() for name, thaw in deep}
            self._past.containers[id(found)] = base((name, known.get(name, base.get(found, name))) for name in names)

        return rewind

    def _contents(self, container: Any, base: Any) -> _Thaw:
        if not issubclass(base, dict):
            items = [*map(self._keep, base.__iter__(container))]
            return lambda: [thaw() for thaw in items]
        thaws = [(self._keep(name), self._keep(item)) for name, item in [*base.items(container)]]
        return lambda: [(name(), item()) for name, item in thaws]


def _fill(base: Any, contents: _Thaw, container: Any) -> Any:
    for item in contents():
        if issubclass(base, dict):
            base.__setitem__(container, *item)
        else:
            (base.add if base is set else base.append)(container, item)
    return container


def _own_dict(value: object) -> dict[str, object] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if type(found) is dict else None


def _is_small_part(value: Any) -> bool:
    if type(value) in (tuple, list, dict, set):
        return len(value) <= _SMALL
    return type(value) in (torch.Tensor, types.CellType, types.MethodType)


def _weakly(value: object) -> _Thaw:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _description(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ()
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return layout, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf


def _tensor(tensor: torch.Tensor) -> _Thaw:
    """A trace sees all of a tensor but its data, so one like it will do."""
    cls, described, alive = type(tensor), _description(tensor), weakref.ref(tensor)
    if not described:
        return lambda: tensor
    marks = {name: mark for name, mark in vars(tensor).items() if type(mark) in (set, frozenset)}

    def make() -> torch.Tensor:
        if (found := alive()) is not None and _description(found) == described:
            return found
        (sizes, strides, offset), dtype, device, requires_grad, is_leaf = described
        memory = torch.empty(offset + span(sizes, strides), dtype=dtype, device=device, requires_grad=not is_leaf)
        made = memory.as_strided(sizes, strides, offset)
        if is_leaf:
            made = made.detach().requires_grad_(requires_grad)
        made = made if cls is torch.Tensor else torch.nn.Parameter(made, requires_grad)
        vars(made).update(marks)
        return made

    return make


def _apply(settings: list[object], modes: list[object]) -> None:
    for _ in private.function_modes():
        private.pop_function_mode()
    for (get, put), state in zip(_SETTINGS, settings):
        if get() != state:
            put(state)
    for mode in modes:
        private.push_function_mode(mode)
