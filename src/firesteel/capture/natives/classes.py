"""Classes that are made during a trace. They are real, and the graph breaks where they were made if one outlives it."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs, members, native
from firesteel.core.class_guards import asked_by_abc
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


class _Quiet:
    """A first base that keeps `type.__new__` from running the other bases' `__init_subclass__` natively."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _QuietWithDict:
    """The same for bases whose instances have a dict, as a base can only be swapped for one of the same layout."""

    __init_subclass__ = vars(_Quiet)["__init_subclass__"]


@native("type.__call__")
def _call_type(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) != 3:
        return tracer.real(function, *args, **kwargs)
    return Call(_new_and_initialised, args, kwargs)


def _new_and_initialised(name: Any, bases: Any, namespace: Any, /, **keywords: Any) -> Any:
    cls = type.__new__(type, name, bases, namespace, **keywords)
    if type(cls) is not type:
        type(cls).__init__(cls, name, bases, namespace, **keywords)
    return cls


@native("type.__new__")
def _new_class(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make the class without its hooks, and have the interpreter run those."""
    if len(args) != 4 or not isinstance(args[2], tuple) or not isinstance(args[3], dict):
        return tracer.real(function, *args, **kwargs)
    if not all(isinstance(base, type) for base in args[2]):
        raise Break("native-call", "a base of a class is not a class")
    metaclass, name, bases, heap = args[0], tracer.concrete(args[1]), args[2], tracer.heap
    winner = metaclass
    for base in bases:
        if issubclass(type(base), winner):
            winner = type(base)
    if winner is not metaclass and tracer.class_attribute(winner, "__new__") is not type.__new__:
        return Call(winner.__new__, (winner, *args[1:]), kwargs)
    if tracer.class_attribute(winner, "mro") is not type.mro:
        raise Break("native-call", "a metaclass computes the method resolution order")
    entries = dict(dict.items(heap.contents(args[3])))
    if "__module__" not in entries and (caller := tracer.caller()) is not None:
        entries["__module__"] = caller.globals.get("__name__")
    if "__slots__" in entries:
        entries["__slots__"] = heap.fresh(tracer.plain(entries["__slots__"], function))
    for special in ("__classcell__", "__classdictcell__"):
        if special in entries and heap.is_old(entries[special]):
            raise Break("native-call", "a class is made from a body that ran outside the graph", silent=tracer.resumed)
    named = {
        key: entry
        for key, entry in entries.items()
        if tracer.class_attribute(tracer.type_of(entry), "__set_name__") is not MISSING
    }
    hooked = any(type(tracer.class_attribute(base, "__init_subclass__")) is classmethod for base in bases)
    quiet = _QuietWithDict if any(base.__dictoffset__ for base in bases) else _Quiet
    blanks = dict.fromkeys(named)
    cls = tracer.real(type.__new__, winner, name, (quiet, *bases) if hooked else bases, entries | blanks)
    try:
        if hooked:
            type.__dict__["__bases__"].__set__(cls, bases)
        for key, entry in named.items():
            type.__setattr__(cls, key, entry)
    except (TypeError, AttributeError):
        raise Break("native-call", f"the class {name} cannot be made without running its hooks") from None
    heap.make(cls)
    for key, entry in vars(cls).items():
        if key not in entries or (entry is not entries[key] and type(entry) in (classmethod, staticmethod)):
            heap.fresh(entry)
    return Call(_run_hooks, (cls, tuple(named.items())), kwargs)


def _run_hooks(cls: Any, named: tuple[tuple[str, Any], ...], /, **keywords: Any) -> type:
    for name, entry in named:
        type(entry).__set_name__(entry, cls, name)
    super(cls, cls).__init_subclass__(**keywords)
    return cls


@native(*members("type", "__prepare__ __init__"))
def _without_state(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.heap.fresh(tracer.real(function, *args, **kwargs))


@native("typing.Generic.__init_subclass__", "_abc._abc_init", "property.__set_name__", "functools.partial.__setstate__")
@native(*[f"{name}.__init__" for name in ("property", "staticmethod", "classmethod")])
def _initialise_part(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if tracer.heap.is_old(args[0]):
        raise Break("native-call", "an object is finished that was begun outside the graph", silent=tracer.resumed)
    if (made := tracer.heap.made[id(args[0])]).recipe is not None:
        made.recipe = Call(
            _finished, (made.recipe.function, made.recipe.args, function, args[1:], tracer.heap.make(kwargs))
        )
    return tracer.real(function, *args, **kwargs)


def _finished(make: Any, ingredients: Args, finish: Any, args: Args, kwargs: Kwargs) -> Any:
    made = make(*ingredients)
    finish(made, *args, **kwargs)
    return made


@native("_abc._abc_instancecheck")
def _is_abstract_instance(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, instance = args
    if type(tracer.class_attribute(type(cls), "__subclasscheck__")) is not types.FunctionType:
        raise Break("native-call", "an abstract class has an unusual __subclasscheck__")
    actual = tracer.type_of(instance)
    is_ordinary = tracer.class_attribute(actual, "__class__") is vars(object)["__class__"]
    claimed = actual if is_ordinary else tracer.run(getattr, (instance, "__class__"))
    for subclass in (claimed,) if claimed is actual else (claimed, actual):
        is_old = tracer.heap.is_old(cls) and tracer.heap.is_old(subclass)
        if (tracer.observe if is_old else tracer.real)(asked_by_abc, cls, subclass):
            return True
    return False
