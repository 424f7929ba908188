"""The standard library's native functions, beyond numbers and containers."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

from firesteel.capture.breaks import Break, title
from firesteel.capture.natives.messages import later
from firesteel.capture.natives.numbers import pure
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

native("re.Pattern.*", "re.Match.*", "sys.intern", "_string.*", "unicodedata.*", "_struct.calcsize")(pure)
python("re", "_compile")(pure)


@native("_thread.get_ident", "posix.getpid", *members("sys", "getrecursionlimit getfilesystemencoding"))
def query(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function that reads outside state and changes nothing."""
    if kwargs:
        return tracer.observe(_with_keywords, function, args, tuple(kwargs.items()))
    return tracer.observe(function, *args)


def _with_keywords(function: Any, args: Args, keywords: tuple[tuple[str, Any], ...]) -> Any:
    return function(*args, **dict(keywords))


python("os", "getenv _Environ.__getitem__")(query)


@native("builtins.__import__")
@python("importlib", "import_module")
def _import(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A module is imported at trace time, once, as it would be by the first call."""
    args = tuple(map(tracer.concrete, args))
    module = tracer.real(function, *args, **kwargs)
    name = getattr(module, "__name__", "")
    if sys.modules.get(name) is module:
        tracer.heap.get_item(sys.modules, name)
    return module


@native("functools._lru_cache_wrapper.__call__")
def _cached_call(tracer: Tracer, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """The cache decides whether the function runs at all, so the call is made for real: later, if the function only
    logs, and among the guards if it only computes."""
    effects = tracer.heap.effects
    before, result = len(effects), MISSING
    try:
        result = tracer.run(tracer.read_attribute(wrapper, "__wrapped__"), args, kwargs)
    except (Break, Exception):
        pass
    made, effects[before:] = effects[before:], []
    if any(effect.writes for effect in made):
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} writes outside state")
    if made and result is None:
        return later(tracer, wrapper, args, kwargs)
    if made:
        raise Break("native-call", f"the cached function {title(wrapper.__wrapped__)} both logs and returns a value")
    return query(tracer, wrapper, args, kwargs)


@native("weakref.ReferenceType.__call__")
def _weak_reference(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is not weakref.ref:
        return tracer.observe(function) if tracer.heap.is_old(function) else function()
    if len(args) > 1 and args[1] is not None:
        raise Break("native-call", "a weak reference is given a callback")
    reference = tracer.real(function, *args)
    return reference if id(reference) in tracer.guards.origins else tracer.heap.make(reference, Call(function, args))
