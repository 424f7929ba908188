"""What `compile` returns: a function, or a module that shares all its state with the original."""

from __future__ import annotations

import abc
import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from firesteel.api.options import Options
from firesteel.capture.natives.table import python
from firesteel.capture.natives.torch_state import inline_compiled
from firesteel.capture.replay import RealInterpreter
from firesteel.core.guards import Miss
from firesteel.pipeline import Pipeline
from firesteel.runtime.dispatch import Dispatcher
from firesteel.runtime.segment import SIGNALS

_DISPATCHER, _OPTIONS = "_firesteel_dispatcher", "_firesteel_options"
_DISPATCHING = ("firesteel.api", "firesteel.interpreter", "firesteel.runtime.dispatch", "firesteel.capture.replay")


def compile_function(function: Callable[..., object], options: Options) -> CompiledFunction:
    dispatcher = Dispatcher(function, Pipeline(options), RealInterpreter(), options.fullgraph, options.recompile_limit)

    def compiled(*args: object, **kwargs: object) -> Any:
        for segment in dispatcher.entry.segments:
            result = segment.run(args, kwargs)
            if type(result) not in SIGNALS:
                return result
            if type(result) is not Miss:
                break
        else:
            result = None
        try:
            return dispatcher.call(args, kwargs, result)
        except Exception as error:
            error.__traceback__ = _without_dispatch(error.__traceback__)
            raise

    wrapper = CompiledFunction(compiled)
    if inspect.isroutine(function):
        functools.update_wrapper(wrapper, function)
    else:
        name = getattr(function, "__name__", type(function).__name__)
        vars(wrapper).update(__wrapped__=function, __doc__=type(function).__doc__, __name__=name, __qualname__=name)
    vars(wrapper).update({_DISPATCHER: dispatcher, _OPTIONS: options})
    return wrapper


python(__name__, "compile_function.<locals>.compiled")(inline_compiled)


class CompiledFunction(functools.partial):
    """Unlike a closure, it can be pickled and copied along with the object whose method it compiles."""

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name, found = vars(self).get("__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (compile_function, _recipe(self))

    def __deepcopy__(self, memo: dict[int, object]) -> CompiledFunction:
        original, options = _recipe(self)
        function = copy.deepcopy(original, memo)
        return self if function is original else compile_function(function, options)

    def __repr__(self) -> str:
        return f"<compiled function {vars(self).get('__qualname__')}>"


def dispatcher_of(compiled: object) -> Dispatcher:
    if isinstance(compiled, CompiledModule):
        compiled = compiled._firesteel_call
    found = getattr(compiled, _DISPATCHER, None)
    if not isinstance(found, Dispatcher):
        raise TypeError(f"expected a result of firesteel.compile, and got a {type(compiled).__name__}")
    return found


def _recipe(compiled: Callable[..., object]) -> tuple[Any, Options]:
    """The arguments that it was compiled with."""
    return dispatcher_of(compiled).function, vars(compiled)[_OPTIONS]


def original_of(value: Any) -> Any:
    """What a result of `compile` was made from. Other values are returned as they are."""
    if isinstance(value, CompiledModule):
        return dispatcher_of(value).function
    if inspect.ismethod(value):
        return types.MethodType(original_of(value.__func__), value.__self__)
    return original_of(dispatcher_of(value).function) if isinstance(value, CompiledFunction) else value


def _without_dispatch(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """A traceback less the frames through which firesteel reached the user's code."""
    kept: list[types.TracebackType] = []
    while traceback is not None:
        if not kept or not str(traceback.tb_frame.f_globals.get("__name__")).startswith(_DISPATCHING):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry, following in zip(kept, [*kept[1:], None]):
        entry.tb_next = following
    return kept[0] if kept else None


class CompiledModule:
    """Mixed into a subclass of the original's class. Its instance has the original's own `__dict__`, so parameters,
    hooks, flags and attributes are the same objects under the same names."""

    __slots__ = ()
    _firesteel_call: CompiledFunction
    _firesteel_forward: CompiledFunction

    def __init_subclass__(cls, **options: object) -> None:
        """Keep the original's class from learning of this subclass, as a registry of models would."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._firesteel_call(*args, **kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        module, options = _recipe(self._firesteel_call)
        forward, known = module.forward, getattr(self, "_firesteel_forward", None)
        if known is None or dispatcher_of(known).function != forward:
            known = compile_function(forward, options)
            object.__setattr__(self, "_firesteel_forward", known)
        return known

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        vars(self)["forward"] = function

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return compile_module, _recipe(self._firesteel_call)

    def __copy__(self) -> nn.Module:
        module, options = _recipe(self._firesteel_call)
        return compile_module(copy.copy(module), options)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:
        module, options = _recipe(self._firesteel_call)
        return compile_module(copy.deepcopy(module, memo), options)


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def compile_module(module: nn.Module, options: Options) -> nn.Module:
    if isinstance(module, CompiledModule):
        module = original_of(module)
    base = type(module)
    cls = _classes.get(id(base))
    if cls is None:
        namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        namespace["__slots__"] = ("_firesteel_call", "_firesteel_forward")
        metaclass = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
        cls = _classes[id(base)] = metaclass.__new__(type(base), base.__name__, (CompiledModule, base), namespace)
    compiled: Any = object.__new__(cls)
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, "_firesteel_call", compile_function(module, options))
    return compiled
