"""Twins of the standard library's native helpers that call back."""

import _collections
import bisect
import functools
import heapq
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

from ..registry import twin_of
from .primitives import ABSENT, class_of, field

_PLACEHOLDER = getattr(functools, "Placeholder", ABSENT)  # from Python 3.14


@twin_of(functools.partial.__call__)
def call_partial(partial: object, /, *args: object, **kwargs: object) -> object:
    leading = field(partial, "args")
    if _PLACEHOLDER is not ABSENT:
        leading, args = _fill_placeholders(leading, args)
    return field(partial, "func")(*leading + args, **{**field(partial, "keywords"), **kwargs})


def _fill_placeholders(held: tuple[object, ...], args: tuple[object, ...]) -> tuple[tuple[object, ...], ...]:
    """The partial's arguments with the call's in the open places, and the rest of the call's."""
    filled: tuple[object, ...] = ()
    count = 0
    for item in held:
        if item is _PLACEHOLDER:
            item, count = args[count] if count < len(args) else None, count + 1
        filled += (item,)
    if count > len(args):
        raise TypeError(f"missing positional arguments in 'partial' call; expected at least {count}, got {len(args)}")
    return filled, args[count:]


@twin_of(staticmethod.__call__)
def call_static(method: object, /, *args: object, **kwargs: object) -> object:
    return field(method, "__func__")(*args, **kwargs)


@twin_of(types.FunctionType.__call__)
@twin_of(types.MethodType.__call__)
@twin_of(operator.call)
def call(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    return function(*args, **kwargs)


@twin_of(operator.not_)
def negate(value: object, /) -> bool:
    return not value


@twin_of(functools.reduce)
def reduce(function: Callable[..., object], iterable: Iterable[object], total: object = ABSENT, /) -> object:
    for item in iterable:
        total = item if total is ABSENT else function(total, item)
    if total is ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


if sys.version_info >= (3, 14):

    @twin_of(functools.reduce)
    def reduce_from(function: Callable[..., object], iterable: Iterable[object], /, initial: object = ABSENT) -> object:
        return reduce(function, iterable, initial)

    @twin_of(functools.partial.__get__)
    def bind_partial(partial: Any, instance: object, cls: object = None, /) -> object:
        return partial if instance is None else types.MethodType(partial, instance)


@twin_of(operator.itemgetter.__call__)
def get_items(getter: object, container: Any, /) -> object:
    items: tuple[object, ...] = ()
    for key in operator.itemgetter.__reduce__(getter)[1]:
        items += (container[key],)
    return items[0] if len(items) == 1 else items


@twin_of(operator.attrgetter.__call__)
def get_attributes(getter: object, owner: object, /) -> object:
    items: tuple[object, ...] = ()
    for path in operator.attrgetter.__reduce__(getter)[1]:
        items += (reduce(getattr, path.split("."), owner),)
    return items[0] if len(items) == 1 else items


@twin_of(operator.methodcaller.__call__)
def call_method(caller: object, owner: object, /) -> object:
    make, args = class_of(caller).__reduce__(caller)
    if make is operator.methodcaller:
        return getattr(owner, args[0])(*args[1:])
    return getattr(owner, make.args[0])(*args, **make.keywords)


@twin_of(_collections._count_elements)
def count_elements(counts: Any, iterable: Iterable[object], /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


class Ranked:
    """What the key function from `functools.cmp_to_key` returns."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, compare: Callable[..., Any], obj: object) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: Any) -> object:
        return self.compare(self.obj, other.obj) < 0

    def __le__(self, other: Any) -> object:
        return self.compare(self.obj, other.obj) <= 0

    def __gt__(self, other: Any) -> object:
        return self.compare(self.obj, other.obj) > 0

    def __ge__(self, other: Any) -> object:
        return self.compare(self.obj, other.obj) >= 0

    def __eq__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) == 0


@twin_of(functools.cmp_to_key)
def key_from_comparison(mycmp: Callable[..., object]) -> object:
    return functools.partial(Ranked, mycmp)


@twin_of(bisect.bisect_left, False)
@twin_of(bisect.bisect_right, True)
def bisection(
    to_right: bool, /, a: Any, x: object, lo: Any = 0, hi: SupportsIndex | None = None, *, key: Any = None
) -> int:
    if lo < 0:
        raise ValueError("lo must be non-negative")
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        rank = a[middle] if key is None else key(a[middle])
        if x < rank if to_right else not rank < x:
            hi = middle
        else:
            lo = middle + 1
    return lo


@twin_of(bisect.insort_left, False)
@twin_of(bisect.insort_right, True)
def insert_sorted(
    to_right: bool, /, a: Any, x: object, lo: object = 0, hi: Any = None, *, key: Callable[..., object] | None = None
) -> None:
    a.insert(bisection(to_right, a, x if key is None else key(x), lo, hi, key=key), x)


def _rise(heap: list[Any], position: int, top: int) -> None:
    while position > top and heap[position] < heap[(parent := (position - 1) // 2)]:
        heap[position], heap[parent] = heap[parent], heap[position]
        position = parent


def _sink(heap: list[Any], top: int) -> None:
    """Move an item down to a leaf and then back up, which gives the layout that `heapq` gives."""
    position = top
    while (child := 2 * position + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[position], heap[child] = heap[child], heap[position]
        position = child
    _rise(heap, position, top)


@twin_of(heapq.heappush)
def heap_push(heap: list[object], item: object, /) -> None:
    list.append(heap, item)
    _rise(heap, len(heap) - 1, 0)


@twin_of(heapq.heapreplace)
def heap_replace(heap: list[object], item: object, /) -> object:
    if not heap:
        raise IndexError("index out of range")
    smallest, heap[0] = heap[0], item
    _sink(heap, 0)
    return smallest


@twin_of(heapq.heappop)
def heap_pop(heap: list[object], /) -> object:
    if not heap:
        raise IndexError("index out of range")
    last = list.pop(heap)
    return heap_replace(heap, last) if heap else last


@twin_of(heapq.heappushpop)
def heap_push_pop(heap: list[Any], item: object, /) -> object:
    return heap_replace(heap, item) if heap and heap[0] < item else item


@twin_of(heapq.heapify)
def heapify(heap: list[object], /) -> None:
    for position in reversed(range(len(heap) // 2)):
        _sink(heap, position)
