"""Making instances, `super`, and questions about types."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .decoding import program_of
from .errors import Thrown
from .frames import new_frame
from .host import MISSING, Call
from .instructions import read_slot
from .lookup import class_name, find_special, is_subclass, method_call, then
from .registry import resolves
from .twins import primitives, protocols, statements
from .twins.generator import Generator, visible_class
from .twins.primitives import Super

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

_CLASS = vars(object)["__class__"]


def _is_class(machine: Machine, value: object) -> bool:
    return issubclass(machine.host.type_of(value), type)


@resolves(type)
def _type(machine: Machine, value: object) -> object:
    cls = machine.host.type_of(value)
    return Call(visible_class, (value,)) if cls is Generator else primitives.DISGUISES.get(id(cls), cls)


@resolves(primitives.class_of)
def _class_of(machine: Machine, value: object) -> type:
    return machine.host.type_of(value)


@resolves(primitives.type_name)
def _type_name(machine: Machine, value: object) -> str:
    return class_name(machine, machine.host.type_of(value))


@resolves(primitives.class_name)
def _class_name(machine: Machine, cls: type) -> str:
    return class_name(machine, cls)


@resolves(primitives.is_a)
def _is_a(machine: Machine, value: object, cls: type) -> bool:
    return is_subclass(machine, machine.host.type_of(value), cls)


@resolves(type.__call__)
def _instantiate(machine: Machine, cls: type, /, *args: object, **kwargs: object) -> object:
    if not _is_class(machine, cls):
        return MISSING
    host = machine.host
    if type.__dict__["__flags__"].__get__(cls) & primitives.IMMUTABLE_TYPE:
        return machine.native(cls, args, kwargs)
    new, initialise = host.class_attribute(cls, "__new__"), host.class_attribute(cls, "__init__")
    if type(new) is types.BuiltinFunctionType and new.__self__ is cls:
        return machine.native(cls, args, kwargs)
    arguments = (*args, *kwargs.values()), tuple(kwargs)
    if new is not object.__new__:
        return Call(protocols.construct, (cls, *arguments))
    if initialise is object.__init__:
        if args or kwargs:
            raise Thrown(TypeError(f"{class_name(machine, cls)}() takes no arguments"))
        return machine.native(new, (cls,))
    return then(machine.native(new, (cls,)), protocols.initialise, *arguments)


def _members(machine: Machine, classes: object) -> Any:
    """The alternatives in the second argument of `isinstance`, or None if it is not a tuple or a union."""
    if type(classes) is types.UnionType:
        return machine.host.read_field(classes, "__args__")
    return classes if type(classes) is tuple else None


def _any_member(
    machine: Machine, check: object, resolve: Callable[..., object], value: object, members: tuple[object, ...]
) -> Any:
    for index, member in enumerate(members):
        result = resolve(machine, value, member)
        if result is True:
            return True
        if result is not False:
            return Call(protocols.any_member, (check, value, members[index:]))
    return False


@resolves(isinstance)
def _is_instance(machine: Machine, value: object, cls: object) -> Any:
    if machine.host.type_of(value) is cls:
        return True
    if (members := _members(machine, cls)) is not None:
        return _any_member(machine, isinstance, _is_instance, value, members)
    check = find_special(machine, cls, "__instancecheck__")
    if check is type.__instancecheck__:
        return _plain_is_instance(machine, cls, value)
    return MISSING if check is MISSING else then(method_call(check, cls, value), bool)


@resolves(type.__instancecheck__)
def _plain_is_instance(machine: Machine, cls: Any, value: object) -> Any:
    host = machine.host
    actual = host.type_of(value)
    if is_subclass(machine, actual, cls):
        return True
    getter = host.class_attribute(actual, "__getattribute__")
    is_proxy = type(getter) is not types.WrapperDescriptorType or getter.__objclass__.__module__ == "weakref"
    if is_proxy or host.class_attribute(actual, "__class__") is not _CLASS:
        return Call(protocols.claims_class, (value, cls))
    return False


@resolves(issubclass)
def _is_subclass(machine: Machine, value: object, cls: object) -> Any:
    if (members := _members(machine, cls)) is not None:
        return _any_member(machine, issubclass, _is_subclass, value, members)
    check = find_special(machine, cls, "__subclasscheck__")
    if check is type.__subclasscheck__:
        return machine.native(check, (cls, value))
    return MISSING if check is MISSING else then(method_call(check, cls, value), bool)


@resolves(super, needs_frame=True)
def _super(machine: Machine, *args: Any) -> object:
    args = args or _implicit_arguments(machine)
    if len(args) == 2 and _is_class(machine, args[0]) and machine.inlines:
        cls, instance = args
        seen = machine.host.type_of(instance)
        if _is_class(machine, instance) and is_subclass(machine, instance, cls):
            return machine.host.made(super(cls, instance))
        if is_subclass(machine, seen, cls):
            return machine.host.made(super(cls, instance) if seen is type(instance) else Super(cls, instance, seen))
    return machine.native(super, args)


def _implicit_arguments(machine: Machine) -> tuple[object, object]:
    frame, host = machine.frames[-1], machine.host
    code = frame.code
    if code.co_argcount == 0:
        raise Thrown(RuntimeError("super(): no arguments"))
    instance = read_slot(machine, frame, 0)
    if code.co_varnames[0] in code.co_cellvars and type(instance) is types.CellType:
        instance = host.read_cell(instance)
    if instance is MISSING:
        raise Thrown(RuntimeError("super(): arg[0] deleted"))
    if "__class__" not in code.co_freevars:
        raise Thrown(RuntimeError("super(): __class__ cell not found"))
    cls = host.read_cell(read_slot(machine, frame, frame.program.first_free + code.co_freevars.index("__class__")))
    if cls is MISSING:
        raise Thrown(RuntimeError("super(): empty __class__ cell"))
    if not _is_class(machine, cls):
        raise Thrown(RuntimeError(f"super(): __class__ is not a type ({class_name(machine, host.type_of(cls))})"))
    return cls, instance


@resolves(statements.run_class_body)
def _run_class_body(machine: Machine, body: object, namespace: object) -> Any:
    program = program_of(machine.host.read_field(body, "__code__"))
    frame = new_frame(machine.host, body, program, (), {}) if program.runnable else None
    if frame is None:
        return machine.native(statements.run_class_body, (body, namespace))
    frame.namespace = namespace
    return machine.enter(frame)
