"""Twins of `itertools`. Each checks its arguments at once, as the original does, and then returns a generator."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from ..registry import twin_of
from .generator import ITERATOR_CLASSES
from .iterators import iterators_of
from .primitives import ABSENT, EXHAUSTED, advance, native


def _seen_as(cls: type) -> Any:
    def register(generator_function: Callable[..., object]) -> object:
        ITERATOR_CLASSES[generator_function.__code__] = cls
        return generator_function

    return register


@_seen_as(itertools.chain)
def _chained(iterables: Any) -> Any:
    for iterable in iterables:
        for item in iterable:  # noqa: UP028  (`yield from` would pass on `close`)
            yield item


@twin_of(itertools.chain)
def chain(*iterables: object) -> Any:
    return _chained(iterables)


@twin_of(vars(itertools.chain)["from_iterable"])
def chain_from_iterable(cls: type, iterables: Iterable[object], /) -> object:
    return _chained(iter(iterables))


@_seen_as(itertools.count)
@twin_of(itertools.count)
def count(start: object = 0, step: Any = 1) -> Any:
    while True:
        yield start
        start = start + step


@_seen_as(itertools.repeat)
@twin_of(itertools.repeat)
def repeat(object: object, times: SupportsIndex | None = None) -> Any:
    while times is None:
        yield object
    for _ in range(times):
        yield object


@_seen_as(itertools.cycle)
def _cycled(iterator: Iterator[object]) -> Any:
    seen = []
    for item in iterator:
        seen.append(item)
        yield item
    while seen:
        for item in seen:  # noqa: UP028
            yield item


@twin_of(itertools.cycle)
def cycle(iterable: Iterable[object], /) -> Any:
    return _cycled(iter(iterable))


@_seen_as(itertools.islice)
def _sliced(iterator: object, wanted: int, stop: int | None, step: int) -> Any:
    position = 0
    while stop is None or position < max(stop, wanted):
        item = advance(iterator)
        if item is EXHAUSTED:
            return
        if position == wanted:
            wanted = wanted + step if stop is None else min(wanted + step, stop)
            yield item
        position += 1


@twin_of(itertools.islice)
def islice(iterable: Iterable[object], /, *bounds: Any) -> Any:
    for bound in bounds:
        if bound is not None and not (hasattr(bound, "__index__") and bound >= 0):
            native(itertools.islice, (), *bounds)
    if not 1 <= len(bounds) <= 3 or bounds[2:] == (0,):
        native(itertools.islice, (), *bounds)
    start, stop, step = (None, bounds[0], None) if len(bounds) == 1 else (bounds + (None,))[:3]
    return _sliced(iter(iterable), start or 0, stop, step or 1)


def _picked(pools: tuple[Any, ...], choices: Any) -> object:
    """For each tuple of positions from a native iterator, the items at those positions in the pools."""
    for positions in choices:
        items: tuple[object, ...] = ()
        for position in positions:
            items += (pools[len(items)][position],)
        yield items


@twin_of(itertools.product)
def product(*iterables: Iterable[object], repeat: SupportsIndex = 1) -> object:
    pools = tuple(map(tuple, iterables))
    return _picked(pools * repeat, native(itertools.product, *map(range, map(len, pools)), repeat=repeat))


@twin_of(itertools.combinations, itertools.combinations)
@twin_of(itertools.combinations_with_replacement, itertools.combinations_with_replacement)
def combinations(kind: object, /, iterable: Any, r: Any) -> object:
    pool = tuple(iterable)
    choices = native(kind, range(len(pool)), r)
    return _picked((pool,) * (len(pool) if r is None else r), choices)


@twin_of(itertools.permutations)
def permutations(iterable: object, r: object = None) -> object:
    return combinations(itertools.permutations, iterable, r)


@_seen_as(itertools.accumulate)
def _accumulated(iterator: Iterator[object], function: Callable[..., object], total: object) -> Any:
    if total is not ABSENT:
        yield total
    for item in iterator:
        total = item if total is ABSENT else function(total, item)
        yield total


@twin_of(itertools.accumulate)
def accumulate(iterable: Iterable[object], func: object = None, *, initial: object = None) -> Any:
    return _accumulated(iter(iterable), operator.add if func is None else func, ABSENT if initial is None else initial)


@_seen_as(itertools.starmap)
def _starmapped(function: Callable[..., object], iterator: Any) -> Any:
    for args in iterator:
        yield function(*args)


@_seen_as(itertools.takewhile)
def _taken(predicate: Callable[..., object], iterator: Iterator[object]) -> Any:
    for item in iterator:
        if not predicate(item):
            return
        yield item


@_seen_as(itertools.dropwhile)
def _dropped(predicate: Callable[..., object], iterator: Iterator[object]) -> Any:
    dropping = True
    for item in iterator:
        dropping = dropping and bool(predicate(item))
        if not dropping:
            yield item


@_seen_as(itertools.filterfalse)
def _rejected(predicate: Callable[..., object], iterator: Iterator[object]) -> Any:
    for item in iterator:
        if not (item if predicate is None else predicate(item)):
            yield item


@twin_of(itertools.starmap, _starmapped)
@twin_of(itertools.takewhile, _taken)
@twin_of(itertools.dropwhile, _dropped)
@twin_of(itertools.filterfalse, _rejected)
def with_function(generate: Callable[..., object], function: object, iterable: Iterable[object], /) -> object:
    return generate(function, iter(iterable))


@_seen_as(itertools.compress)
def _selected(pairs: Any) -> Any:
    for item, selector in pairs:
        if selector:
            yield item


@twin_of(itertools.compress)
def compress(data: Iterable[object], selectors: Iterable[object]) -> Any:
    return _selected(zip(data, selectors))


@_seen_as(itertools.zip_longest)
def _padded(iterators: list[Any], filler: object) -> Any:
    active = len(iterators)
    while active:
        items: tuple[object, ...] = ()
        for iterator in iterators:
            item = EXHAUSTED if iterator is None else advance(iterator)
            if item is EXHAUSTED and iterator is not None:
                iterators[len(items)] = None
                active -= 1
                if not active:
                    return
            items += (filler if item is EXHAUSTED else item,)
        yield items


@twin_of(itertools.zip_longest)
def zip_longest(*iterables: object, fillvalue: object = None) -> Any:
    return _padded(list(iterators_of(iterables)), fillvalue)


@_seen_as(itertools.pairwise)
def _paired(iterator: Iterator[object]) -> Any:
    previous = ABSENT
    for item in iterator:
        if previous is not ABSENT:
            yield previous, item
        previous = item


@twin_of(itertools.pairwise)
def pairwise(iterable: Iterable[object], /) -> Any:
    return _paired(iter(iterable))


class _Grouping:
    """What the groups of one `groupby` share: the item that has been read but not handed out, and its key."""

    def __init__(self, iterator: Iterator[object], key_of: Callable[..., object] | None) -> None:
        self.iterator, self.key_of = iterator, key_of
        self.item = self.key = ABSENT
        self.group = 0

    def read(self) -> bool:
        item = advance(self.iterator)
        if item is not EXHAUSTED:
            self.key = item if self.key_of is None else self.key_of(item)
            self.item = item
        return item is not EXHAUSTED

    def is_at(self, key: object) -> bool:
        return key is self.key or bool(key == self.key)


def _group(state: _Grouping, number: int, key: object) -> Iterator[object]:
    while state.group == number and (state.item is not ABSENT or state.read()) and state.is_at(key):
        item, state.item = state.item, ABSENT
        yield item


@_seen_as(itertools.groupby)
def _groups(state: _Grouping) -> Any:
    key = ABSENT
    while True:
        state.group += 1
        while state.item is ABSENT or (key is not ABSENT and state.is_at(key)):
            if not state.read():
                return
        key = state.key
        yield key, _group(state, state.group, key)


@twin_of(itertools.groupby)
def groupby(iterable: Iterable[object], key: Callable[..., object] | None = None) -> Any:
    return _groups(_Grouping(iter(iterable), key))


def _replayed(iterator: object, link: list[Any]) -> object:
    """One reader of a shared linked list, which the reader that is furthest ahead extends."""
    while True:
        if not link:
            item = advance(iterator)
            if item is EXHAUSTED:
                return
            link += (item, [])
        item, link = link
        yield item


@twin_of(itertools.tee)
def tee(iterable: Iterable[object], n: Any = 2, /) -> tuple[object, ...]:
    if n < 0:
        raise ValueError("n must be >= 0")
    iterator, start = iter(iterable), []  # type: ignore[var-annotated]
    readers: tuple[object, ...] = ()
    while len(readers) < n:
        readers += (_replayed(iterator, start),)
    return readers


def _batches(iterator: Iterator[object], size: int, strict: bool) -> object:
    while batch := tuple(itertools.islice(iterator, size)):
        if strict and len(batch) < size:
            raise ValueError("batched(): incomplete batch")
        yield batch


def batched(iterable: Iterable[object], n: Any, *, strict: object = False) -> object:
    if n < 1:
        raise ValueError("n must be at least one")
    return _batches(iter(iterable), n, bool(strict))


def batched_without_strict(iterable: Iterable[object], n: Any) -> object:
    return batched(iterable, n)


if sys.version_info >= (3, 12):
    twin_of(itertools.batched)(batched if sys.version_info >= (3, 13) else batched_without_strict)
