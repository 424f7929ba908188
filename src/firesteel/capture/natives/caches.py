"""`functools.lru_cache`, `cached_property` and `singledispatch`."""

from __future__ import annotations

import functools
import gc
import itertools
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.breaks import Break, title
from firesteel.capture.natives.messages import later
from firesteel.capture.natives.stdlib import query
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.core import faults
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
    """The cache decides whether the function runs at all, so the call is made for real.

    It is made among the guards if the cache has the result or the function only computes, and after the graph if the
    function only logs. Anything else has to run in its turn, which is a break.
    """
    if wrapper is functools._lru_cache_wrapper:
        return Call(LocalCache, args, kwargs)
    args, kwargs = tuple(map(tracer.concrete, args)), {name: tracer.concrete(arg) for name, arg in kwargs.items()}
    texts = tuple(map(tracer.heap.expression, (*args, *kwargs.items())))
    if None in texts:
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} is given a value of this call")
    if tracer.heap.read_field(wrapper, texts, lambda: _can_wait(tracer, wrapper, args, kwargs)):
        return later(tracer, wrapper, args, kwargs)
    return query(tracer, wrapper, args, kwargs)


class _Entries:
    """A look into the cache of an `lru_cache`, which only the garbage collector is shown."""

    def __init__(self, wrapper: Any) -> None:
        parts = gc.get_referents(wrapper)[::-1]  # The cached results come first, and may be of any type.
        self._cache = next(part for part in parts if type(part) is dict and part is not vars(wrapper))
        self._separator = next(part for part in parts if type(part) is object)
        self._typed = wrapper.cache_parameters()["typed"]

    def key(self, args: Args, kwargs: Kwargs) -> Any:
        if len(args) == 1 and type(args[0]) in (int, str) and not kwargs and not self._typed:
            return args[0]
        keywords = (self._separator, *itertools.chain(*kwargs.items())) if kwargs else ()
        return (*args, *keywords, *(map(type, (*args, *kwargs.values())) if self._typed else ()))

    def has(self, args: Args, keywords: tuple[tuple[str, Any], ...]) -> bool:
        return self.key(args, dict(keywords)) in self._cache


def _can_wait(tracer: Tracer, wrapper: Any, args: Args, kwargs: Kwargs) -> bool:
    """True if the call belongs after the graph, and False if among the guards."""
    is_cached, keywords = _Entries(wrapper).has, tuple(kwargs.items())
    if tracer.real(is_cached, args, keywords):
        tracer.observe(is_cached, args, keywords, path=f"whether {title(wrapper.__wrapped__)} has cached this call")
        return False

    def refusal(reason: str) -> Break:
        return Break("native-call", f"the cached function {title(wrapper.__wrapped__)} {reason}")

    effects, recorder = tracer.heap.effects, tracer.recorder
    before, writes_seen, result = len(effects), tracer.heap.writes_seen, MISSING
    nodes, tensor_effects = recorder.node_count, len(recorder.tape.block.effects)
    try:
        result = tracer.run(tracer.read_attribute(wrapper, "__wrapped__"), args, kwargs)
    except Exception as error:  # the function's own, which the real call raises again
        faults.reraise_interruption(error)
    except Break as found:
        raise refusal(f"has no result for these arguments yet, and in it {found.reason}") from None
    made, effects[before:] = effects[before:], []
    if any(effect.writes for effect in made):
        raise refusal("writes outside state")
    if len(recorder.tape.block.effects) != tensor_effects:
        raise refusal("calls an operator that has effects")
    if recorder.node_count != nodes and recorder.dispatcher.memory.journal:
        raise refusal("uses tensors in a call that also writes to tensors")
    if not made and tracer.heap.writes_seen != writes_seen:
        raise refusal("reads what this call has written")
    if made and result is not None:
        raise refusal("both logs and returns a value")
    return bool(made)


@python("functools", "singledispatch.<locals>.dispatch")
def _dispatch(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not tracer.heap.is_old(function):
        return MISSING
    if kwargs or len(args) != 1 or tracer.heap.is_old(args[0]):
        return query(tracer, function, args, kwargs)
    return tracer.real(function, *args)
