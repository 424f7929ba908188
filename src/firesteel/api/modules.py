"""What `compile` returns for a module: an instance of a subclass, which shares all its state with the original."""

from __future__ import annotations

import abc
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from firesteel.api.compiled import CompiledFunction, compile_function, dispatchers_of, is_switched_off, recipe_of
from firesteel.api.options import Options
from firesteel.api.submodules import Submodules
from firesteel.runtime.dispatch import Dispatcher

_SLOTS = ("_firesteel_call", "_firesteel_forward", "_firesteel_submodules")
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Slots:
    """As a common base, it gives subclasses one memory layout, without which `__class__` cannot be assigned."""

    __slots__ = _SLOTS


class _Forward:
    """On an instance, the original's `forward`, compiled. On the class, the function, whose signature trainers read."""

    def __get__(self, compiled: CompiledModule | None, owner: type[CompiledModule]) -> Callable[..., Any]:
        if compiled is None:
            return super(CompiledModule, owner).forward  # type: ignore[misc]
        module, options = recipe_of(compiled._firesteel_call)
        forward, known = module.forward, compiled._firesteel_forward
        if known is None or recipe_of(known)[0] != forward:
            known = compile_function(forward, options)
            object.__setattr__(compiled, "_firesteel_forward", known)
        return known

    def __set__(self, compiled: CompiledModule, function: Callable[..., Any]) -> None:
        vars(compiled)["forward"] = function


class CompiledModule:
    """Mixed into a subclass of the original's class. Its instance has the original's own `__dict__`, so parameters,
    hooks, flags and attributes are the same objects under the same names."""

    __slots__ = ()
    _firesteel_call: CompiledFunction
    _firesteel_forward: CompiledFunction | None
    _firesteel_submodules: Submodules
    forward = _Forward()

    def __init_subclass__(cls, **options: object) -> None:
        """Keep the original's class from learning of this subclass, as a registry of models would."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """`type(compiled)(...)` makes another module of the class, which is then compiled with the default options."""
        return compile_module(object.__new__(_base_of(cls)), Options.checked())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._firesteel_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Also finds what the original's class has gained since, and the methods that a wrapper passes on."""
        if name in _SLOTS:
            raise AttributeError(name)
        if name == "_orig_mod":  # Scripts written for `torch.compile` unwrap a module by this name.
            return _original(self)
        found = getattr(_original(self), name)
        if type(found) is types.MethodType and _may_call_submodules(name):
            return types.MethodType(_forwarded(found.__func__, self._firesteel_submodules), found.__self__)
        return found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's, so that slices and copies are made by that class. A parametrization assigns to it."""
        return type(_original(self))

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, _subclass(cls))
        _original(self).__class__ = cls

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return compile_module, recipe_of(self._firesteel_call)

    def __copy__(self) -> nn.Module:
        module, options = recipe_of(self._firesteel_call)
        return compile_module(copy.copy(module), options)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:
        module, options = recipe_of(self._firesteel_call)
        return compile_module(copy.deepcopy(module, memo), options)


def compile_module(module: nn.Module, options: Options) -> nn.Module:
    module = original_of(module)
    if is_switched_off():
        return module
    compiled: Any = object.__new__(_subclass(type(module)))
    submodules = Submodules(module, functools.partial(compile_function, options=options))
    object.__setattr__(compiled, "__dict__", vars(module))
    for slot, value in zip(_SLOTS, (compile_function(module, options), None, submodules)):
        object.__setattr__(compiled, slot, value)
    return compiled


def original_of(value: Any) -> Any:
    """What a result of `compile` was made from. Other values are returned as they are."""
    if isinstance(value, CompiledModule):
        return _original(value)
    if inspect.ismethod(value):
        return types.MethodType(original_of(value.__func__), value.__self__)
    return original_of(recipe_of(value)[0]) if isinstance(value, CompiledFunction) else value


def dispatchers_within(compiled: object) -> list[Dispatcher]:
    """Those of a result of `compile`. A module has one for its call, its `forward` and each submodule that has run."""
    if not isinstance(compiled, CompiledModule):
        return dispatchers_of(compiled)
    calls = compiled._firesteel_call, compiled._firesteel_forward, *compiled._firesteel_submodules.compiled.values()
    return [dispatcher for call in calls if call is not None for dispatcher in dispatchers_of(call)]


def _original(compiled: CompiledModule) -> Any:
    return recipe_of(compiled._firesteel_call)[0]


def _base_of(cls: type) -> type[nn.Module]:
    return cls.__bases__[1]


def _subclass(base: type) -> type:
    cls = _classes.get(id(base))
    if cls is None:
        namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        members = {name: member for owner in reversed(base.__mro__) for name, member in vars(owner).items()}
        for name, member in members.items():
            if type(member) is types.FunctionType and _may_call_submodules(name):
                namespace[name] = _method(name, member)
        has_slots = base.__basicsize__ != nn.Module.__basicsize__  # Python allows only one base with slots.
        bases = (CompiledModule, base) if has_slots else (CompiledModule, base, _Slots)
        namespace["__slots__"] = _SLOTS if has_slots else ()
        metaclass = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
        cls = _classes[id(base)] = metaclass.__new__(type(base), base.__name__, bases, namespace)
    return cls


def _may_call_submodules(name: str) -> bool:
    return not name.startswith("_") and not hasattr(nn.Module, name)


def _method(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def method(self: CompiledModule, /, *args: object, **kwargs: object) -> object:
        bound = getattr(super(CompiledModule, self), name)
        if torch.compiler.is_compiling():
            return bound(*args, **kwargs)
        return self._firesteel_submodules.run(bound, args, kwargs)

    return method


def _forwarded(function: Callable[..., object], submodules: Submodules) -> Callable[..., object]:
    @functools.wraps(function)
    def method(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else submodules.run(function, args, kwargs)

    return method
