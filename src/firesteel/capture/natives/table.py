"""The one table of what functions mean to a trace.

Entries are keyed by dotted name, so that no library is imported merely to be recognised. `owner.*` covers what a
class or module has no entry of its own for. A native function with no entry is a graph break. A Python function with
no entry is interpreted, as is one whose handler returns MISSING.

A call is first bound through the function's real signature, so a handler gets by position all that can be given so.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firesteel.capture.natives import marks, portability
from firesteel.core import signatures
from firesteel.core.class_guards import module_of
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[["Tracer", Any, Args, Kwargs], Any]

_NATIVE: dict[str, Handler] = {}
_PYTHON: dict[str, dict[str, Handler]] = {}
_DECLARING = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_SAME_MODULES = {"nt": "posix", "math.integer": "math"}  # what Windows and Python 3.15 call them
_BY_DESCRIPTOR: dict[Any, Handler | None] = {}


def members(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


def native(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _NATIVE.update(dict.fromkeys(names, functools.partial(_call_native, handler)))
        return handler

    return register


def python(module: str, qualified_names: str) -> Callable[[Handler], Handler]:
    """Give a meaning to the functions whose code has these names, in place of their bytecode."""

    def register(handler: Handler) -> Handler:
        for name in qualified_names.split():
            _PYTHON.setdefault(name, {})[module] = functools.partial(_call_python, handler)
        return handler

    return register


def _call_native(handler: Handler, tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if not portability.SETS.isdisjoint(map(type, args)):
        portability.note_sets(tracer, *_name(function), args)
    if kwargs and type(function) in _DECLARING and (signature := signatures.signature_of(function)) is not None:
        try:
            bound, keywords = signatures.bind(signature, args, kwargs)
        except TypeError:
            return tracer.real(function, *args, **kwargs)  # which words the error
        if len(keywords) < len(kwargs):
            return Call(function, bound, keywords)  # The interpreter may know the call in this form.
    result = handler(tracer, function, args, kwargs)
    if tracer.heap.addresses and function is not id:
        portability.note_result(tracer, result)
    return result


def _call_python(handler: Handler, tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) != function.__code__.co_argcount:
        try:
            args, kwargs = signatures.bind(signatures.of_code(function), args, kwargs)
        except TypeError:
            return MISSING  # The interpreter words the error.
    return handler(tracer, function, args, kwargs)


def native_handler(function: Any) -> Handler | None:
    is_descriptor = type(function) in (types.WrapperDescriptorType, types.MethodDescriptorType)
    if is_descriptor and function in _BY_DESCRIPTOR:
        return _BY_DESCRIPTOR[function]
    owner, name = _name(function)
    handler = _NATIVE.get(f"{owner}.{name}") or _NATIVE.get(f"{owner}.*")
    if is_descriptor:
        _BY_DESCRIPTOR[function] = handler
    return handler


def python_handler(function: types.FunctionType) -> Handler | None:
    by_module = _PYTHON.get(function.__code__.co_qualname)
    handler = by_module.get(function.__globals__.get("__name__", "")) if by_module else None
    return handler or marks.handler_of(function)


def _class_name(cls: type) -> str:
    return cls.__qualname__ if module_of(cls) == "builtins" else f"{module_of(cls)}.{cls.__qualname__}"


def _name(function: Any) -> tuple[str, str]:
    cls = type(function)
    if cls is types.BuiltinFunctionType:
        owner, (prefix, _, name) = function.__self__, function.__qualname__.rpartition(".")
        if isinstance(owner, type):
            owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
            return _class_name(owner), name
        if prefix and not private.is_binding(type(owner)):
            return (prefix if owner is None else _class_name(type(owner))), name
        return _SAME_MODULES.get(function.__module__, function.__module__ or "builtins"), name
    if module_of(cls) == "builtins" and hasattr(cls, "__objclass__"):
        return _class_name(function.__objclass__), function.__name__
    if issubclass(cls, type):
        return _class_name(function), "__call__"
    return _class_name(cls), "__call__"
