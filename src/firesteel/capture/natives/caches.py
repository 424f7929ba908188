"""`functools.lru_cache`, `cached_property` and `singledispatch`."""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import computed, values
from firesteel.capture.breaks import Break, Raised, Retrace, title
from firesteel.capture.cached_calls import Arguments, CacheEntries, cached_result
from firesteel.capture.natives.messages import later
from firesteel.capture.natives.numbers import pure
from firesteel.capture.natives.stdlib import query
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.core import faults
from firesteel.core.expressions import Expression, call
from firesteel.core.premises import remade_by
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private.controls import CONSTANT_MARK

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


_LOGS = object()  # in place of the result of a function that only logs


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
    given = (args, tuple(kwargs.items()))
    if id(wrapper) in tracer.guards.history.opaque_caches or computed.expression(tracer, given) is None:
        given = _fixed(tracer, given)
    if (reads := computed.expression(tracer, given)) is None:
        raise _refusal(wrapper, "is given a value of this call")
    found = tracer.heap.read_field(wrapper, reads.key, lambda: _look_up(tracer, wrapper, given, reads))
    return later(tracer, wrapper, given[0], dict(given[1])) if found is _LOGS else found


def _fixed(tracer: Tracer, value: Any) -> Any:
    if type(value) in (tuple, torch.Size) and _varies(value):
        return type(value)([_fixed(tracer, item) for item in value])
    return tracer.concrete(value)


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if type(value) in (tuple, torch.Size) else type(value) in values.VARYING


def _refusal(wrapper: Any, reason: str) -> Break:
    return Break("native-call", f"the cached function {title(wrapper.__wrapped__)} {reason}")


def _look_up(tracer: Tracer, wrapper: Any, given: Arguments, reads: Expression) -> Any:
    """The result of a call, which the guards fetch with the arguments that `reads` computes, or else `_LOGS`."""
    guards, name, present = tracer.guards, title(wrapper.__wrapped__), values.present(given)
    function, entries = tracer.read_attribute(wrapper, "__wrapped__"), remade_by(CacheEntries, wrapper)
    is_constant = type(function) is types.FunctionType and vars(function).get(CONSTANT_MARK)
    is_cached, expected = tracer.real(entries.has, present), MISSING
    if is_cached and not (is_constant or _varies(given)):
        guards.require_same(call(entries.has, reads), True, f"whether {name} has cached this call")
    elif not is_constant:  # Its author has not promised that it may run at any time.
        try:
            expected = _try_out(tracer, wrapper, function, given)
        except Break as found:
            if isinstance(found, Retrace) or not is_cached or tracer.locks is None:
                raise
            guards.history.opaque_caches.add(id(wrapper))
            raise Retrace("native-call", found.reason) from None
        if expected is _LOGS or (tracer.exporting and _varies(given) and expected is not MISSING):
            return expected
    read = guards.load(call(cached_result, tracer.heap.expression(wrapper), reads))
    try:
        result = tracer.real(wrapper, *present[0], **dict(present[1]))
    except Raised:
        guards.require_same(read, MISSING, f"the result of {name}")
        raise
    path = guards.unused_path(f"{name}({'...' if _varies(given) else ', '.join(map(tracer.heap.path, given[0]))})")
    _expect(tracer, expected, path)
    return guards.adopt(result, read, path)


def _expect(tracer: Tracer, value: Any, path: str, depth: int = 4) -> None:
    """Have the parts of a real result vary where they did when the function was tried out."""
    guards, cls = tracer.guards, type(value)
    if cls in values.VARYING:
        guards.expected[path] = value, computed.expression(tracer, value)
    elif tracer.tensors.is_fake(value) and not tracer.tensors.is_wrapper(value):
        guards.expected_dims[path] = frozenset(dim for dim, size in enumerate(value.shape) if type(size) is not int)
    elif depth and (cls in (tuple, torch.Size) or (cls in (list, dict) and not tracer.heap.is_old(value))):
        for key, item in value.items() if cls is dict else enumerate(value):
            _expect(tracer, item, f"{path}[{tracer.heap.path(key)}]", depth - 1)


def _try_out(tracer: Tracer, wrapper: Any, function: Any, given: Arguments) -> Any:
    """Trace a cached function to learn that it only computes, or only logs. MISSING if it raises."""
    effects, recorder = tracer.heap.effects, tracer.recorder
    before, writes_seen, result = len(effects), tracer.heap.writes_seen, MISSING
    nodes, tensor_effects = recorder.node_count, len(recorder.tape.block.effects)
    outer, tracer.guards.runs_once = tracer.guards.runs_once, not _varies(given)
    try:
        result = tracer.run(function, given[0], dict(given[1]))
    except Exception as error:  # the function's own, which the real call raises again
        faults.reraise_interruption(error)
    except Retrace:
        raise
    except Break as found:
        raise _refusal(wrapper, f"has no result for these arguments yet, and in it {found.reason}") from None
    finally:
        tracer.guards.runs_once = outer
    made, effects[before:] = effects[before:], []
    if any(effect.writes for effect in made):
        raise _refusal(wrapper, "writes outside state")
    if len(recorder.tape.block.effects) != tensor_effects:
        raise _refusal(wrapper, "calls an operator that has effects")
    if recorder.node_count != nodes and recorder.dispatcher.memory.journal:
        raise _refusal(wrapper, "uses tensors in a call that also writes to tensors")
    if not made and tracer.heap.writes_seen != writes_seen:
        raise _refusal(wrapper, "reads what this call has written")
    if made and result is not None:
        raise _refusal(wrapper, "both logs and returns a value")
    return _LOGS if made else result


@python("importlib.util", "find_spec")
@python("importlib.metadata", "version packages_distributions")
@python("shutil", "which")
@python("genericpath", "exists isfile isdir")
@python("platform", "system machine python_version python_implementation")
@native("posix.cpu_count")
def _about_the_machine(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """These are slow, so the guards do not repeat them for a function that eager will not run again."""
    if tracer.guards.runs_once:
        return pure(tracer, function, args, kwargs)
    return query(tracer, function, args, kwargs)


@python("functools", "singledispatch.<locals>.dispatch")
def _dispatch(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not tracer.heap.is_old(function):
        return MISSING
    if kwargs or len(args) != 1 or tracer.heap.is_old(args[0]):
        return query(tracer, function, args, kwargs)
    return tracer.real(function, *args)
