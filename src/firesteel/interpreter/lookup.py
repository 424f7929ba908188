"""Finding and calling special methods: the helpers that all resolvers share."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from .errors import Thrown
from .host import MISSING, Call, _Marker
from .registry import RESOLVERS, TWINS, flatten
from .twins import primitives, protocols

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

ENTERED: Any = _Marker("ENTERED")
"""In place of a result: control moved to another frame or instruction."""

NATIVE_METHODS = frozenset({types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType})
PLAIN_METHODS = frozenset({types.FunctionType, types.WrapperDescriptorType, types.MethodDescriptorType})


def directly(function: Any, *args: object) -> object:
    """Apply a builtin to plain values."""
    try:
        return function(*args)
    except Exception as error:
        if error.__traceback__.tb_next is not None or not error.args:  # type: ignore[union-attr]
            raise  # An interruption: the builtin runs no Python, and gives its errors a message.
        raise Thrown(error.with_traceback(None)) from None


def type_error(machine: Machine, template: str, *values: object) -> Thrown:
    """A TypeError whose message names the types of `values`."""
    return Thrown(TypeError(template.format(*[class_name(machine, machine.host.type_of(value)) for value in values])))


def class_name(machine: Machine, cls: type) -> str:
    return primitives.class_name(primitives.DISGUISES.get(id(cls), cls))


def is_subclass(machine: Machine, cls: type, base: type) -> bool:
    return cls is base or machine.native(type.__subclasscheck__, (base, cls))


def find_special(machine: Machine, value: object, name: str) -> Any:
    return machine.host.class_attribute(machine.host.type_of(value), name)


def method_call(method: object, receiver: object, *args: object) -> Call:
    """The call of an entry found in the class of `receiver`."""
    if type(method) in PLAIN_METHODS:
        return Call(method, (receiver, *args))
    return Call(protocols.call_entry, (method, receiver, args, ()))


def attempt(machine: Machine, call: Call) -> Any:
    """Make a call now if it is to a native method with no twin. The answer may be a `Call` either way."""
    function = call.function
    if type(function) in NATIVE_METHODS and id(function) not in RESOLVERS and id(function) not in TWINS:
        return machine.native(function, call.args, call.kwargs)
    return call


def then(result: object, finish: object, *extra: object) -> Call:
    """Pass a result, or the result of a `Call`, to `finish`."""
    if type(result) is Call:
        return Call(protocols.after, (finish, extra, *flatten(result)))
    return Call(finish, (result, *extra))


def call_special(machine: Machine, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Call an object through the `__call__` of its class."""
    method = find_special(machine, function, "__call__")
    if method is MISSING:
        raise type_error(machine, "'{}' object is not callable", function)
    if type(method) is types.WrapperDescriptorType and id(method) not in RESOLVERS and id(method) not in TWINS:
        return machine.native(function, args, kwargs)
    if type(method) in PLAIN_METHODS:
        return Call(method, (function, *args), kwargs)
    return Call(protocols.call_entry, (method, function, (*args, *kwargs.values()), tuple(kwargs)))


def unbind(function: Any) -> Any:
    """The descriptor that a bound native method came from, or None if it is a plain function."""
    receiver = function.__self__
    if receiver is None or type(receiver) is types.ModuleType:
        return None
    owners = [(type(receiver), (types.WrapperDescriptorType, types.MethodDescriptorType), (receiver,))]
    if issubclass(type(receiver), type):
        owners.append((receiver, (types.ClassMethodDescriptorType,), (None, receiver)))  # type: ignore[arg-type]
    for cls, kinds, binding in owners:
        for base in type.__dict__["__mro__"].__get__(cls):
            entry = type.__dict__["__dict__"].__get__(base).get(function.__name__)
            if type(entry) in kinds and entry.__get__(*binding) == function:
                return entry
    return None


_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # from Python 3.15


def finish_import(namespace: dict[str, Any], name: str) -> None:
    """If a `lazy import` left a placeholder under this name, import now, so that the host sees only the real thing."""
    placeholder: Any = _LAZY_IMPORT and dict.get(namespace, name)
    if type(placeholder) is _LAZY_IMPORT:
        try:
            namespace[name] = placeholder.resolve()
        except Exception as error:
            raise Thrown(error, fresh=False) from None
