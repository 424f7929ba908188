"""Twins of the methods of builtin containers that iterate over an argument, compare items or call back."""

import math
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ..registry import twin_of
from .primitives import ABSENT, class_entry, class_of, is_a, is_plain, native
from .protocols import is_iterable, special

READY = (tuple, list, set, frozenset, dict, range, str, bytes)
"""The exact types that a native function may iterate over, as that runs no Python."""

ITERABLE_ARGUMENTS: list[tuple[Any, slice]] = [
    *[(function, slice(0, 1)) for function in (list, tuple, set, frozenset, deque, math.fsum)],
    *[(function, slice(1, 2)) for function in (tuple.__new__, frozenset.__new__, vars(dict)["fromkeys"])],
    *[(cls.__init__, slice(1, 2)) for cls in (list, set, deque)],  # type: ignore[misc]
    *[(function, slice(1, 2)) for function in (str.join, bytes.join, deque.extend, deque.extendleft)],
    (vars(OrderedDict)["fromkeys"], slice(1, 2)),
    *[
        (getattr(cls, name), slice(1, None))
        for name in "union intersection difference symmetric_difference issubset issuperset isdisjoint".split()
        for cls in (set, frozenset)
    ],
    *[(getattr(set, name), slice(1, None)) for name in dir(set) if name.endswith("update")],
]
"""Native functions, and which of their arguments they iterate over."""


def listed(iterable: Any) -> list[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return items


def call_with_lists(function: object, first: int, stop: int, /, *args: object, **kwargs: object) -> object:
    for position in range(first, stop):
        if is_iterable(args[position]) and not is_ready(args[position]):
            args = args[:position] + (listed(args[position]),) + args[position + 1 :]
    return native(function, *args, **kwargs)


def is_ready(value: object) -> bool:
    return type(value) in READY


@twin_of(list.extend)
def extend(target: list[object], iterable: Any, /) -> None:
    if is_ready(iterable) or iterable is target:
        return native(list.extend, target, iterable)
    for item in iterable:
        list.append(target, item)


@twin_of(list.__iadd__)
def extend_in_place(target: list[object], iterable: object, /) -> list[object]:
    extend(target, iterable)
    return target


def assign_slice(target: list[object], where: slice, iterable: object) -> None:
    call_with_lists(list.__setitem__, 2, 3, target, where, iterable)


def _fill(store: Callable[..., object], target: object, source: Any, extra: dict[str, object]) -> None:
    if source is ABSENT:
        pass
    elif is_a(source, dict) and class_entry(class_of(source), "__iter__") is dict.__iter__:
        for key, value in listed(dict.items(source)):
            store(target, key, value)
    elif hasattr(source, "keys"):
        for key in listed(source.keys()):
            store(target, key, source[key])
    else:
        position = 0
        for pair in source:
            if not is_iterable(pair):
                raise TypeError(f"cannot convert dictionary update sequence element #{position} to a sequence")
            pair = tuple(pair)
            if len(pair) != 2:
                raise ValueError(
                    f"dictionary update sequence element #{position} has length {len(pair)}; 2 is required"
                )
            store(target, pair[0], pair[1])
            position += 1
    for key in extra:
        store(target, key, extra[key])


@twin_of(dict.update)
@twin_of(dict.__init__)
def update(target: object, source: object = ABSENT, /, **extra: object) -> None:
    if class_of(source) is dict:
        native(dict.update, target, source)
        source = ABSENT
    _fill(dict.__setitem__, target, source, extra)


@twin_of(dict.__ior__)
def update_in_place(target: object, source: object, /) -> object:
    update(target, source)
    return target


@twin_of(dict)
def make_dict(source: object = ABSENT, /, **extra: object) -> dict[Any, Any]:
    if source is ABSENT:
        return extra
    result: dict[object, object] = {}
    update(result, source, **extra)
    return result


@twin_of(OrderedDict.update)
@twin_of(OrderedDict.__init__)
def update_ordered(target: object, source: object = ABSENT, /, **extra: object) -> None:
    _fill(operator.setitem, target, source, extra)


@twin_of(OrderedDict)
def make_ordered(source: object = ABSENT, /, **extra: object) -> object:
    result = native(OrderedDict)
    _fill(OrderedDict.__setitem__, result, source, extra)
    return result


@twin_of(OrderedDict.copy)
def copy_ordered(mapping: dict[object, object], /) -> object:
    result = class_of(mapping)()
    for key in items_of(OrderedDict, mapping):
        result[key] = mapping[key]
    return result


@twin_of(OrderedDict.setdefault)
def set_default(mapping: dict[object, object], /, key: object, default: object = None) -> object:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@twin_of(defaultdict)
def make_defaultdict(factory: object = None, source: object = ABSENT, /, **extra: object) -> object:
    result = native(defaultdict, factory)
    _fill(dict.__setitem__, result, source, extra)
    return result


def item_or_missing(mapping: dict[object, object], key: object) -> object:
    """`dict.__getitem__` for a class that has `__missing__`."""
    value = dict.get(mapping, key, ABSENT)
    return special(mapping, "__missing__")(key) if value is ABSENT else value


@twin_of(defaultdict.__missing__)
def make_missing(mapping: Any, key: object, /) -> object:
    factory = mapping.default_factory
    if factory is None:
        raise KeyError(key)
    value = mapping[key] = factory()
    return value


def items_of(base: Any, sequence: Any) -> tuple[object, ...]:
    """The items as the native class `base` holds them, whatever a subclass overrides."""
    return tuple(sequence if class_of(sequence) is base else base.__iter__(sequence))


def _compare(base: type, compare: Callable[..., object], left: object, right: object, /) -> object:
    if not is_a(right, base):
        return NotImplemented
    left, right = items_of(base, left), items_of(base, right)
    if is_plain((left, right)):
        return compare(left, right)
    is_equality = compare is operator.eq or compare is operator.ne
    position = 0
    if base is tuple or not is_equality or len(left) == len(right):
        while position < len(left) and position < len(right):
            first, second = left[position], right[position]
            if not (first is second or first == second):
                return compare is operator.ne if is_equality else compare(first, second)
            position += 1
    return compare(len(left), len(right))


def _find(base: object, sequence: object, wanted: object, start: Any = None, stop: Any = None) -> int:
    items = items_of(base, sequence)
    for position in range(len(items))[start:stop]:
        if items[position] is wanted or items[position] == wanted:
            return position
    return -1


def _contains(base: object, sequence: object, wanted: object, /) -> bool:
    items = items_of(base, sequence)
    return wanted in items if is_plain((items, wanted)) else _find(tuple, items, wanted) >= 0


def _index(base: Any, sequence: object, wanted: object, start: object = 0, stop: object = None, /) -> int:
    position = _find(base, sequence, wanted, start, stop)
    if position < 0:
        raise ValueError("tuple.index(x): x not in tuple" if base is tuple else f"{wanted!r} is not in {base.__name__}")
    return position


def _count(base: object, sequence: object, wanted: object, /) -> int:
    total = 0
    for item in items_of(base, sequence):
        if item is wanted or item == wanted:
            total += 1
    return total


@twin_of(list.remove, list)
@twin_of(deque.remove, deque)
def remove(base: Any, sequence: object, wanted: object, /) -> None:
    position = _find(base, sequence, wanted)
    if position < 0:
        raise ValueError("list.remove(x): x not in list" if base is list else f"{wanted!r} is not in deque")
    base.__delitem__(sequence, position)


for _base in (list, tuple, deque):
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        twin_of(getattr(_base, f"__{_name}__"), _base, getattr(operator, _name))(_compare)
    twin_of(_base.__contains__, _base)(_contains)
    twin_of(_base.index, _base)(_index)
    twin_of(_base.count, _base)(_count)


@twin_of(dict.__eq__, False, True)
@twin_of(dict.__ne__, False, False)
@twin_of(OrderedDict.__eq__, True, True)
@twin_of(OrderedDict.__ne__, True, False)
def compare_dicts(ordered: bool, when_equal: bool, left: Any, right: Any, /) -> object:
    if not is_a(right, dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return not when_equal
    for key, value in listed(dict.items(left)):
        other = dict.get(right, key, ABSENT)
        if other is ABSENT or not (value is other or value == other):
            return not when_equal
    if ordered and is_a(right, OrderedDict):
        return (items_of(OrderedDict, left) == items_of(OrderedDict, right)) is when_equal
    return when_equal


@twin_of(types.SimpleNamespace.__eq__, operator.eq)
@twin_of(types.SimpleNamespace.__ne__, operator.ne)
def compare_namespaces(compare: Callable[..., object], left: object, right: object, /) -> object:
    return compare(vars(left), vars(right)) if is_a(right, types.SimpleNamespace) else NotImplemented
