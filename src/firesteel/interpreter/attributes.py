"""Reading, writing and deleting attributes, descriptors included."""

from __future__ import annotations

import ctypes
import functools
import types
from typing import TYPE_CHECKING, Any

from .errors import Thrown
from .host import MISSING, Call
from .lookup import PLAIN_METHODS, attempt, class_name, find_special, finish_import, method_call, then
from .registry import flatten, resolves
from .twins import primitives, protocols
from .twins.primitives import ABSENT, PRIMITIVES, Super

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

_GET_SLOT, _SET_SLOT = 58, 69  # Py_tp_getattro and Py_tp_setattro
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_CLASS = vars(object)["__class__"]
_namespace_of = vars(types.ModuleType)["__dict__"].__get__


@functools.cache
def _is_generic(wrapper: Any, slot: int) -> bool:
    """Many native types list `object`'s own attribute access under their name."""
    is_access = wrapper.__name__ in ("__getattribute__", "__setattr__", "__delattr__")
    return is_access and _slot_of(wrapper.__objclass__, slot) == _slot_of(object, slot)


def _reader(getter: object) -> Any:
    """Our version of a `__getattribute__`, if there is one. It answers MISSING in place of an AttributeError."""
    if getter is object.__getattribute__:
        return _instance_attribute
    if type(getter) is types.WrapperDescriptorType:
        return _READERS.get(getter) or (_instance_attribute if _is_generic(getter, _GET_SLOT) else None)
    return _super_attribute if getter is _SUPER_GETTER else None


def _no_attribute(machine: Machine, owner: Any, name: str) -> Thrown:
    cls = machine.host.type_of(owner)
    if issubclass(cls, type):
        subject = f"type object '{class_name(machine, owner)}'"
    elif issubclass(cls, types.ModuleType):
        module = machine.host.read_attribute(owner, "__name__")
        subject = f"module '{module}'" if type(module) is str else "module"
    else:
        subject = f"'{class_name(machine, types.FunctionType if cls is types.MethodType else cls)}' object"
    return Thrown(AttributeError(f"{subject} has no attribute '{name}'", name=name, obj=owner))


@resolves(getattr)
def get_attribute(machine: Machine, owner: object, name: object, default: object = MISSING) -> object:
    if type(name) is not str:
        return MISSING
    host = machine.host
    cls = host.type_of(owner)
    getter = host.class_attribute(cls, "__getattribute__")
    reader = _reader(getter)
    result = method_call(getter, owner, name) if reader is None else reader(machine, owner, cls, name)
    if result is not MISSING and type(result) is not Call:
        return result
    hook = host.class_attribute(cls, "__getattr__")
    if hook is not MISSING:
        fallback = method_call(hook, owner, name)
        result = fallback if result is MISSING else Call(protocols.or_else, (flatten(result), flatten(fallback)))
    if result is MISSING:
        if default is MISSING:
            raise _no_attribute(machine, owner, name)
        return default
    return result if default is MISSING else Call(protocols.or_default, (*flatten(result), default))


@resolves(hasattr)
def _has_attribute(machine: Machine, owner: object, name: object) -> object:
    result = get_attribute(machine, owner, name, ABSENT)
    if type(result) is Call:
        return then(result, protocols.is_present)
    return result if result is MISSING else result is not ABSENT


def get_method(machine: Machine, owner: object, name: str) -> Any:
    """The function that `owner.name` would bind to `owner`, or MISSING if it is anything else."""
    host = machine.host
    cls = host.type_of(owner)
    if _reader(host.class_attribute(cls, "__getattribute__")) is not _instance_attribute:
        return MISSING
    entry = host.class_attribute(cls, name)
    return entry if type(entry) in PLAIN_METHODS and _own_attribute(machine, owner, cls, name) is MISSING else MISSING


def _has_dict(cls: type) -> bool:
    return type.__dict__["__dictoffset__"].__get__(cls) != 0


def _own_attribute(machine: Machine, owner: Any, cls: type, name: str) -> object:
    if issubclass(cls, type):  # `object.__getattribute__` on a class reads that class's dict alone
        return machine.host.class_attribute(owner, name) if name in vars(owner) else MISSING
    return machine.host.read_attribute(owner, name) if _has_dict(cls) else MISSING


def _is_data_descriptor(machine: Machine, entry: object) -> bool:
    if entry is MISSING or type(entry) in PLAIN_METHODS or type(entry) in PRIMITIVES:
        return False
    host = machine.host
    kind = host.type_of(entry)
    if host.class_attribute(kind, "__get__") is MISSING:
        return False
    return host.class_attribute(kind, "__set__") is not MISSING or (
        host.class_attribute(kind, "__delete__") is not MISSING
    )


def bind(machine: Machine, entry: Any, instance: object, cls: type) -> Any:
    """What an entry of a class gives when read through `instance`, or through the class if that is MISSING."""
    kind = type(entry)
    if kind in PLAIN_METHODS:
        if instance is MISSING:
            return entry
        if instance is None:
            return getattr(None, entry.__name__)
        native = kind is not types.FunctionType and issubclass(type(instance), entry.__objclass__)
        return machine.host.made(entry.__get__(instance) if native else types.MethodType(entry, instance))
    if kind in PRIMITIVES:
        return entry
    if entry is _CLASS and instance is not MISSING:
        return machine.host.type_of(instance)
    getter = find_special(machine, entry, "__get__")
    if getter is MISSING:
        return entry
    instance = None if instance is MISSING else instance
    if getter is staticmethod.__get__:
        return _get_static(machine, entry, instance, cls)
    if kind is types.ClassMethodDescriptorType:
        return machine.host.made(entry.__get__(None, cls))
    return Call(getter, (entry, instance, cls))


@resolves(primitives.bind_entry)
def _bind_entry(machine: Machine, entry: object, instance: object) -> object:
    return bind(machine, entry, instance, machine.host.type_of(instance))


@resolves(types.FunctionType.__get__)
def _get_function(machine: Machine, function: object, instance: object, cls: Any = None) -> object:
    if type(function) is not types.FunctionType or (instance is None and cls is None):
        return MISSING
    return bind(machine, function, MISSING if instance is None else instance, cls)


@resolves(staticmethod.__get__)
def _get_static(machine: Machine, entry: object, instance: object, cls: object = None) -> object:
    return machine.host.read_field(entry, "__func__")


@resolves(classmethod.__get__)
def _get_class_method(machine: Machine, entry: object, instance: object, cls: Any = None) -> object:
    function = machine.host.read_field(entry, "__func__")
    cls = machine.host.type_of(instance) if cls is None else cls
    if primitives.CLASS_METHODS_CHAIN and type(function) is not types.FunctionType:
        if find_special(machine, function, "__get__") is not MISSING:
            return bind(machine, function, cls, cls)
    if find_special(machine, function, "__call__") is MISSING:  # MethodType refuses it
        return machine.native(classmethod.__get__, (entry, None, cls))
    return machine.host.made(types.MethodType(function, cls))


def _accessor_call(machine: Machine, entry: object, field: str, *args: object) -> object:
    accessor = machine.host.read_field(entry, field)
    return MISSING if accessor is None else Call(accessor, args)


@resolves(property.__get__)
def _get_property(machine: Machine, entry: object, instance: object, cls: object = None) -> object:
    return entry if instance is None else _accessor_call(machine, entry, "fget", instance)


@resolves(property.__set__)
def _set_property(machine: Machine, entry: object, instance: object, value: object) -> object:
    return _accessor_call(machine, entry, "fset", instance, value)


@resolves(property.__delete__)
def _delete_property(machine: Machine, entry: object, instance: object) -> object:
    return _accessor_call(machine, entry, "fdel", instance)


def _instance_attribute(machine: Machine, owner: object, cls: type, name: str) -> object:
    entry = machine.host.class_attribute(cls, name)
    if not _is_data_descriptor(machine, entry):
        own = _own_attribute(machine, owner, cls, name)
        if own is not MISSING or entry is MISSING:
            return own
    return bind(machine, entry, owner, cls)


def _class_attribute(machine: Machine, owner: Any, metaclass: type, name: str) -> object:
    meta_entry = machine.host.class_attribute(metaclass, name)
    if not _is_data_descriptor(machine, meta_entry):
        entry = machine.host.class_attribute(owner, name)
        if entry is not MISSING:
            return bind(machine, entry, MISSING, owner)
    return MISSING if meta_entry is MISSING else bind(machine, meta_entry, owner, metaclass)


def _module_attribute(machine: Machine, owner: object, cls: type, name: str) -> object:
    finish_import(_namespace_of(owner), name)
    result = _instance_attribute(machine, owner, cls, name)
    if result is MISSING and (hook := machine.host.read_attribute(owner, "__getattr__")) is not MISSING:
        return Call(hook, (name,))
    return result


def _method_attribute(machine: Machine, owner: object, cls: type, name: str) -> object:
    if name in ("__func__", "__self__"):
        return machine.host.read_field(owner, name)
    entry = machine.host.class_attribute(cls, name)
    if entry is MISSING or name == "__doc__":
        return Call(getattr, (machine.host.read_field(owner, "__func__"), name))
    return bind(machine, entry, owner, cls)


def _super_attribute(machine: Machine, owner: object, cls: type, name: str) -> object:
    host = machine.host
    start = host.read_field(owner, "__self_class__")
    if start is not None and name != "__class__":
        entry = host.class_attribute(start, name, host.read_field(owner, "__thisclass__"))
        if entry is not MISSING:
            instance = host.read_field(owner, "__self__")
            return bind(machine, entry, MISSING if instance is start else instance, start)
    return _instance_attribute(machine, owner, cls, name)


_SUPER_GETTER = vars(Super)["__getattribute__"]
_READERS: dict[Any, Any] = {
    type.__getattribute__: _class_attribute,
    types.ModuleType.__getattribute__: _module_attribute,
    types.MethodType.__getattribute__: _method_attribute,
    super.__getattribute__: _super_attribute,
}


def _resolve_getter(getter: Any) -> None:
    @resolves(getter)
    def read(machine: Machine, owner: Any, name: object) -> Any:
        cls = machine.host.type_of(owner)
        if type(name) is not str or not issubclass(cls, getter.__objclass__):
            return MISSING
        result = _reader(getter)(machine, owner, cls, name)
        if result is MISSING:
            raise _no_attribute(machine, owner, name)
        return result


for _getter in (object.__getattribute__, dict.__getattribute__, tuple.__getattribute__, *_READERS):
    _resolve_getter(_getter)


@resolves(setattr)
def _set_attribute(machine: Machine, owner: object, name: object, value: object) -> object:
    return _change(machine, "__setattr__", owner, name, value)


@resolves(delattr)
def _delete_attribute(machine: Machine, owner: object, name: object) -> object:
    return _change(machine, "__delattr__", owner, name)


def _change(machine: Machine, special: str, owner: object, name: object, *value: object) -> object:
    if type(name) is not str:
        return MISSING
    method = find_special(machine, owner, special)
    if type(method) is types.WrapperDescriptorType and _is_generic(method, _SET_SLOT):
        result = _change_instance(machine, owner, name, *value)
        return machine.native(method, (owner, name, *value)) if result is MISSING else result
    return then(method_call(method, owner, name, *value), protocols.discard)


def _change_through(machine: Machine, entry: object, owner: object, *value: object) -> object:
    """Write or delete through a data descriptor. MISSING if `entry` is none."""
    if entry is MISSING or type(entry) in PLAIN_METHODS or type(entry) in PRIMITIVES:
        return MISSING
    wanted, other = ("__set__", "__delete__") if value else ("__delete__", "__set__")
    method = find_special(machine, entry, wanted)
    if method is not MISSING:
        result = attempt(machine, method_call(method, entry, owner, *value))
        return then(result, protocols.discard) if type(result) is Call else None
    if find_special(machine, entry, other) is not MISSING:
        raise Thrown(AttributeError(wanted))
    return MISSING


def _change_instance(machine: Machine, owner: object, name: str, *value: object) -> object:
    """MISSING if the change is an error, which the native method then words."""
    host = machine.host
    cls = host.type_of(owner)
    result = _change_through(machine, host.class_attribute(cls, name), owner, *value)
    if result is not MISSING or not _has_dict(cls):
        return result
    if not value and host.read_attribute(owner, name) is MISSING:
        raise _no_attribute(machine, owner, name)
    host.write_attribute(owner, name, value[0] if value else MISSING)
    return None


@resolves(object.__setattr__, BaseException.__setattr__, types.ModuleType.__setattr__)
def _object_set(machine: Machine, owner: object, name: str, value: object) -> object:
    fits = type(name) is str and not issubclass(machine.host.type_of(owner), type)
    return _change_instance(machine, owner, name, value) if fits else MISSING


@resolves(object.__delattr__, BaseException.__delattr__, types.ModuleType.__delattr__)
def _object_delete(machine: Machine, owner: object, name: str) -> object:
    fits = type(name) is str and not issubclass(machine.host.type_of(owner), type)
    return _change_instance(machine, owner, name) if fits else MISSING


@resolves(type.__setattr__, type.__delattr__)
def _class_change(machine: Machine, owner: object, name: object, *value: object) -> object:
    entry = find_special(machine, owner, name) if type(name) is str else MISSING
    if type(entry) in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return MISSING
    return _change_through(machine, entry, owner, *value)


@resolves(primitives.class_entry)
def _class_entry(machine: Machine, cls: type, name: str) -> object:
    entry = machine.host.class_attribute(cls, name)
    return ABSENT if entry is MISSING else entry


@resolves(primitives.field)
def _field(machine: Machine, owner: object, name: str) -> object:
    if type(owner) is types.CellType:
        content = machine.host.read_cell(owner)
        return ABSENT if content is MISSING else content
    return machine.host.read_field(owner, name)
