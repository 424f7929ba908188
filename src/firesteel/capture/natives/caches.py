"""`functools.lru_cache`, `cached_property` and `singledispatch`."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.breaks import Break, title
from firesteel.capture.natives.messages import later
from firesteel.capture.natives.stdlib import query
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


class LocalCache:
    """An `lru_cache` that is made during a trace, in plain Python so that its entries can be followed."""

    def __init__(self, function: Any, maxsize: int | None, typed: bool, info: Any) -> None:
        self._function, self._maxsize, self._typed, self._info = function, maxsize, typed, info
        self.cache_clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = (args, tuple(kwargs.items()))
        if self._typed or (len(args) == 1 and not kwargs and type(args[0]) in (int, str)):
            key += tuple(map(type, (*args, *kwargs.values())))  # type: ignore[assignment]
        if key in self._entries:
            self._hits += 1
            result = self._entries.pop(key)
        else:
            self._misses += 1
            result = self._function(*args, **kwargs)
        self._entries[key] = result
        if self._maxsize is not None and len(self._entries) > self._maxsize:
            del self._entries[next(iter(self._entries))]
        return result

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def cache_clear(self) -> None:
        self._entries: dict[Any, Any] = {}
        self._hits = self._misses = 0

    def cache_info(self) -> Any:
        return self._info(self._hits, self._misses, self._maxsize, len(self._entries))


@python("functools", "cached_property.__get__")
def _cached_property(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Python 3.11 takes a lock here, which a backward cannot hold. Later versions do without."""
    if tracer.locks is not None or args[1] is None or tracer.dict_of(args[1]) is None:
        return MISSING
    return Call(_computed_once, args[:2])


def _computed_once(descriptor: Any, instance: Any) -> Any:
    entries = vars(instance)
    if descriptor.attrname not in entries:
        entries[descriptor.attrname] = descriptor.func(instance)
    return entries[descriptor.attrname]


@native("functools._lru_cache_wrapper.__get__")
def _bind_cached(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return args[0] if args[1] is None else tracer.made(types.MethodType(*args[:2]))


@native("functools._lru_cache_wrapper.__call__")
def _cached_call(tracer: Tracer, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """The cache decides whether the function runs at all, so the call is made for real: later, if the function only
    logs, and among the guards if it only computes."""
    if wrapper is functools._lru_cache_wrapper:
        return Call(LocalCache, args)
    texts = tuple(map(tracer.heap.expression, (*args, *kwargs.items())))
    if tracer.heap.read_field(wrapper, texts, lambda: _only_logs(tracer, wrapper, args, kwargs)):
        return later(tracer, wrapper, args, kwargs)
    return query(tracer, wrapper, args, kwargs)


def _only_logs(tracer: Tracer, wrapper: Any, args: Args, kwargs: Kwargs) -> bool:
    effects = tracer.heap.effects
    before, writes_seen, result = len(effects), tracer.heap.writes_seen, MISSING
    try:
        result = tracer.run(tracer.read_attribute(wrapper, "__wrapped__"), args, kwargs)
    except (Break, Exception):
        pass
    made, effects[before:] = effects[before:], []
    if any(effect.writes for effect in made):
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} writes outside state")
    if not made and tracer.heap.writes_seen != writes_seen:
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} reads what this call has written")
    if made and result is not None:
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} both logs and returns a value")
    return bool(made)


@python("functools", "singledispatch.<locals>.dispatch")
def _dispatch(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not tracer.heap.is_old(function):
        return MISSING
    if kwargs or len(args) != 1 or tracer.heap.is_old(args[0]):
        return query(tracer, function, args, kwargs)
    return tracer.real(function, *args)
