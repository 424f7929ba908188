"""Twins of the builtins that iterate or call back."""

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import gt, index, lt
from typing import Any, SupportsIndex

from ..host import select
from ..registry import twin_of
from .primitives import (
    ABSENT,
    DISGUISES,
    EXHAUSTED,
    advance,
    class_entry,
    class_of,
    is_a,
    is_plain,
    native,
    plain_order,
    type_name,
)
from .protocols import special


class IteratorTwin:
    """Base of the lazy twins. The program sees each subclass as the builtin that it names."""

    def __init_subclass__(cls, stands_for: type) -> None:
        DISGUISES[id(cls)] = stands_for

    def __iter__(self) -> object:
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return disguise_of(self)


def disguise_of(iterator: IteratorTwin) -> type:
    return DISGUISES[id(type(iterator))]


def iterators_of(iterables: tuple[Any, ...]) -> tuple[Iterator[object], ...]:
    iterators: tuple[Iterator[object], ...] = ()
    while len(iterators) < len(iterables):
        iterators += (iter(iterables[len(iterators)]),)
    return iterators


class Map(IteratorTwin, stands_for=map):
    def __init__(self, function: Callable[..., object], iterators: tuple[Iterator[object], ...]) -> None:
        self.function = function
        self.iterators = iterators

    def __next__(self) -> object:
        iterators = self.iterators
        if len(iterators) == 1:
            return self.function(next(iterators[0]))
        args: tuple[object, ...] = ()
        for iterator in iterators:
            args += (next(iterator),)
        return self.function(*args)

    def __reduce_ex__(self, protocol: object) -> Any:
        return map, (self.function, *self.iterators)


class StrictMap(Map, stands_for=map):
    def __next__(self) -> object:
        return self.function(*_one_of_each(self.iterators, True, "map"))

    def __reduce_ex__(self, protocol: object) -> Any:
        return map, (self.function, *self.iterators), True


class Zip(IteratorTwin, stands_for=zip):
    def __init__(self, iterators: tuple[Iterator[object], ...], strict: bool) -> None:
        self.iterators = iterators
        self.strict = strict

    def __next__(self) -> object:
        return _one_of_each(self.iterators, self.strict, "zip")

    def __reduce_ex__(self, protocol: object) -> Any:
        return (zip, self.iterators, True) if self.strict else (zip, self.iterators)


def _one_of_each(iterators: tuple[object, ...], strict: bool, caller: str) -> tuple[object, ...]:
    items: tuple[object, ...] = ()
    for iterator in iterators:
        item = advance(iterator)
        if item is EXHAUSTED:
            if strict:
                _check_lengths(iterators, len(items), caller)
            raise StopIteration
        items += (item,)
    if not items:
        raise StopIteration
    return items


def _check_lengths(iterators: tuple[object, ...], position: int, caller: str) -> None:
    word = "shorter"
    if position == 0:
        word, position = "longer", 1
        while position < len(iterators) and advance(iterators[position]) is EXHAUSTED:
            position += 1
    if position < len(iterators):
        earlier = "argument 1" if position == 1 else f"arguments 1-{position}"
        raise ValueError(f"{caller}() argument {position + 1} is {word} than {earlier}")


class Enumerate(IteratorTwin, stands_for=enumerate):
    def __init__(self, iterator: Iterator[object], count: int) -> None:
        self.iterator = iterator
        self.count = count

    def __next__(self) -> object:
        item = next(self.iterator)
        count = self.count
        self.count = count + 1
        return count, item

    def __reduce_ex__(self, protocol: object) -> Any:
        return enumerate, (self.iterator, self.count)


class Filter(IteratorTwin, stands_for=filter):
    def __init__(self, predicate: Callable[..., object] | None, iterator: Iterator[object]) -> None:
        self.predicate = predicate
        self.iterator = iterator

    def __next__(self) -> object:
        while True:
            item = next(self.iterator)
            if item if self.predicate is None else self.predicate(item):
                return item

    def __reduce_ex__(self, protocol: object) -> Any:
        return filter, (self.predicate, self.iterator)


class Indexing(IteratorTwin, stands_for=type(iter(type("Sequence", (), {"__getitem__": abs})()))):
    """Iterates over an object that has only `__getitem__`."""

    def __init__(self, sequence: Any, position: int = 0, step: int = 1) -> None:
        self.sequence = sequence
        self.position = position
        self.step = step

    def __next__(self) -> object:
        position = self.position
        if position >= 0:
            try:
                item = self.sequence[position]
                self.position = position + self.step
                return item
            except (IndexError, StopIteration):
                self.position = -1
        raise StopIteration


class Reversed(Indexing, stands_for=reversed):
    def __length_hint__(self) -> int:
        return self.position + 1


def call_until(function: Callable[..., object], sentinel: object) -> object:
    while True:
        item = function()
        if sentinel is item or sentinel == item:
            return
        yield item


def make_map(function: Callable[..., object], iterable: object, /, *others: object) -> Map:
    return Map(function, iterators_of((iterable,) + others))


def make_any_map(function: Callable[..., object], iterable: object, /, *others: object, strict: object = False) -> Map:
    return (StrictMap if strict else Map)(function, iterators_of((iterable,) + others))


twin_of(map)(make_any_map if sys.version_info >= (3, 14) else make_map)


@twin_of(zip)
def make_zip(*iterables: object, strict: object = False) -> Zip:
    return Zip(iterators_of(iterables), bool(strict))


@twin_of(enumerate)
def make_enumerate(iterable: Iterable[object], start: SupportsIndex = 0) -> Enumerate:
    start = index(start)
    return Enumerate(iter(iterable), start)


@twin_of(filter)
def make_filter(predicate: Callable[..., object] | None, iterable: Iterable[object], /) -> Filter:
    return Filter(predicate, iter(iterable))


@twin_of(reversed)
def make_reversed(sequence: Any, /) -> object:
    method = special(sequence, "__reversed__")
    if method is None or (method is ABSENT and class_entry(class_of(sequence), "__getitem__") is ABSENT):
        raise TypeError(f"'{type_name(sequence)}' object is not reversible")
    return Reversed(sequence, len(sequence) - 1, -1) if method is ABSENT else method()


def make_range(*bounds: SupportsIndex) -> range:
    return native(range, *map(index, bounds))


@twin_of(any)
def any_true(iterable: Iterable[object], /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@twin_of(all)
def all_true(iterable: Iterable[object], /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


@twin_of(sum)
def add_up(iterable: Any, /, start: object = 0) -> object:
    iterator = iter(iterable)
    if is_a(start, str) or is_a(start, bytes) or is_a(start, bytearray):
        return native(sum, (), start)
    if is_plain(start):
        # The builtin adds floats with more precision than `+` does, so it gets the leading run of plain numbers.
        numbers: list[object] = []
        for item in iterator:
            if not is_plain(item):
                start = native(sum, tuple(numbers), start) + item
                break
            numbers.append(item)
        else:
            return native(sum, tuple(numbers), start)
    for item in iterator:
        start = start + item
    return start


@twin_of(max, max, gt)
@twin_of(min, min, lt)
def extreme(
    builtin: object,
    beats: Any,
    first: Any,
    /,
    *others: Any,
    key: Callable[..., object] | None = None,
    default: Any = ABSENT,
) -> object:
    if others:
        if default is not ABSENT:
            return native(builtin, 0, 0, default=None)
        if key is None and len(others) == 1 and class_of(first) is int and class_of(others[0]) is int:
            return native(builtin, first, others[0])  # so that a host need not decide between two placeholders
        first = (first,) + others
    if key is None and default is ABSENT and is_plain(first):
        return native(builtin, first)
    if key is None and len(others) == 1 and class_of(first[0]) is class_of(first[1]) in (int, float):
        return native(builtin, *first)  # the host may compare placeholders without a branch
    best = best_rank = ABSENT
    for item in first:
        rank = item if key is None else key(item)
        wins = best is ABSENT or beats(rank, best_rank)
        if key is None and class_of(wins) is not bool and (chosen := select(wins, item, best)) is not None:
            best = best_rank = chosen
        elif wins:
            best, best_rank = item, rank
    if best is not ABSENT:
        return best
    return native(builtin, ()) if default is ABSENT else default


@twin_of(builtins.sorted)
def sorted_copy(iterable: Iterable[object], /, *, key: object = None, reverse: object = False) -> list[object]:
    items = list(iterable)
    sort(items, key=key, reverse=reverse)
    return items


@twin_of(list.sort)
def sort(target: list[object], /, *, key: Any = None, reverse: object = False) -> None:
    step = -1 if reverse else 1
    items = tuple(list.copy(target))
    keys = (items if key is None else tuple(map(key, items)))[::step]
    items = items[::step]
    ordered = []
    for position in (plain_order(keys) if is_plain(keys) else _stable_order(keys))[::step]:
        ordered.append(items[position])
    if list.__len__(target) != len(items):
        raise ValueError("list modified during sort")
    list.__setitem__(target, slice(None), ordered)


def _stable_order(keys: tuple[Any, ...]) -> tuple[int, ...]:
    """Binary insertion after the first run, which is how CPython sorts a short list."""
    if len(keys) < 2:
        return tuple(range(len(keys)))
    descends, run = bool(keys[1] < keys[0]), 2
    while run < len(keys) and bool(keys[run] < keys[run - 1]) is descends:
        run += 1
    order = tuple(range(run))[:: -1 if descends else 1]
    for position in range(run, len(keys)):
        low, high = 0, position
        while low < high:
            middle = (low + high) // 2
            if keys[position] < keys[order[middle]]:
                high = middle
            else:
                low = middle + 1
        order = order[:low] + (position,) + order[low:]
    return order
