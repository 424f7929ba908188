"""Instances, classes, exceptions, and the descriptors of slots and C attributes."""

from __future__ import annotations

import builtins
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture import values, varying_keys
from firesteel.capture.arrays.border import is_array
from firesteel.capture.breaks import Break, Raised, title
from firesteel.capture.natives import arrays, portability, tensor_calls
from firesteel.capture.natives.containers import key_of
from firesteel.capture.natives.numbers import pure
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.core.class_guards import IMMUTABLE_TYPE
from firesteel.core.expressions import Reference, call
from firesteel.core.guards import attempt
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_EXCEPTIONS = [name for name, cls in vars(builtins).items() if isinstance(cls, type) and issubclass(cls, BaseException)]
_FUNCTION_FIELDS = ("__code__", "__globals__", "__defaults__", "__kwdefaults__", "__closure__")


@native("object.__new__", "object.__call__", "types.SimpleNamespace.__new__", "types.SimpleNamespace.__call__")
def _new(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], type) and tracer.class_attribute(args[0], "__del__") is not MISSING:
        raise Break("escaping-object", f"a {title(args[0])} has a __del__, which has to run exactly once")
    return tracer.heap.make(tracer.real(function, *args, **kwargs))


@native(*[f"{name}.*" for name in _EXCEPTIONS], "types.SimpleNamespace.__init__")
def _exception_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    if name in ("__str__", "__repr__"):
        if not tracer.heap.is_old(args[0]) and any(type(arg) in values.VARYING for arg in args[0].args):
            args[0].args = tracer.plain(args[0].args, function)
        return _read(tracer, function, args)
    if not isinstance(function, type) and name != "__new__" and tracer.heap.is_old(args[0]):
        raise Break("native-call", f"{title(function)} is called on an exception from outside the graph")
    if name in ("split", "subgroup") and type(args[1]) is types.FunctionType:
        matches = args[1]
        args = (args[0], lambda error: tracer.run(bool, (tracer.run(matches, (error,)),)))
    return tracer.heap.fresh(tracer.real(function, *args, **kwargs))


def _read(tracer: Tracer, function: Any, args: Args) -> Any:
    """A native method that reads its receiver and changes nothing."""
    if id(args[0]) in tracer.guards.origins:
        return tracer.observe(function, *args)
    return tracer.heap.fresh(tracer.real(function, *args))


@native(
    *members("object", "__init__ __init_subclass__ __subclasshook__ __lt__ __le__ __gt__ __ge__ __format__"),
    *members("object", "__setattr__ __delattr__"),  # only reached to word an error
    *members("builtins", "len iter next isinstance issubclass callable abs repr vars"),
    *members("property", "__get__ __set__ __delete__"),  # only reached to word an error
    "super.__call__",
)
def _independent_of_state(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.heap.fresh(tracer.real(function, *args, **kwargs))


@native("builtins.id", "builtins.hash", "object.__hash__", "object.__repr__", "function.__repr__")
def _identity(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """An address is good for telling objects apart within the call, and the guards keep it so."""
    if args:
        portability.note_identity(tracer, function, args[0])
    if function is id and args and id(args[0]) in tracer.guards.origins:
        tracer.guards.used_as_key(args[0])
        return tracer.observe(id, args[0], exact=True)
    if args and type(args[0]) in values.VARYING or function is hash:
        args = tuple(key_of(tracer, arg) for arg in args)
    return _read(tracer, function, args) if args else tracer.real(function)


@native("type.__subclasscheck__")
def _is_subclass(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    result = tracer.real(function, *args)
    if isinstance(args[1], type) and not args[1].__flags__ & IMMUTABLE_TYPE and tracer.heap.is_old(args[1]):
        tracer.guards.class_guard(args[1])
    return result


@native("_abc._abc_subclasscheck", *members("type", "__subclasses__ __dir__ mro"), "module.__dir__", "module.__repr__")
def _class_query(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if any(id(arg) in tracer.heap.made for arg in args):
        return tracer.heap.fresh(tracer.real(function, *args))
    return tracer.observe(function, *args)


native("type.__repr__", "code.*")(pure)


@native(*members("type", "__or__ __ror__"), "types.UnionType.*", "typing.Union.*", "types.GenericAlias.*")
@native(*members("typing", "Generic.__class_getitem__ TypeVar.* ParamSpec.* TypeVarTuple.*"), "_typing._idfunc")
@python("typing", "_tp_cache.<locals>.decorator.<locals>.inner _CallableType.__getitem__")
@python("collections.abc", "_CallableGenericAlias.__new__")
def _type_expression(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Annotations such as `list[T] | None` only hold their arguments."""
    return tracer.real(function, *args, **kwargs)


@native("type.__setattr__", "type.__delattr__")
def _write_class(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, name = args[0], tracer.concrete(args[1])
    if not tracer.heap.is_old(cls) or cls.__flags__ & IMMUTABLE_TYPE:
        return tracer.real(function, *args)
    if name.startswith("__") or (len(args) == 2 and not tracer.class_defines(cls, name)):
        raise Break("native-call", f"the attribute {name} of the class {title(cls)} is changed")
    tracer.class_writes.setdefault(name, {})[id(cls)] = args[2] if len(args) == 3 else MISSING
    tracer.heap.effect(function, cls, name, *args[2:])
    return None


@native("getset_descriptor.*", "member_descriptor.*", "_collections._tuplegetter.*", "collections._tuplegetter.*")
def _descriptor_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    action, descriptor, instance = function.__name__, args[0], args[1] if len(args) > 1 else None
    if action not in ("__get__", "__set__", "__delete__") or instance is None:
        return tracer.real(function, *args)
    if not hasattr(descriptor, "__objclass__"):  # a field of a named tuple
        return tracer.real(function, *args)
    name, owner, heap = descriptor.__name__, descriptor.__objclass__, tracer.heap
    if not type.__subclasscheck__(owner, tracer.type_of(instance)) and not tracer.is_placeholder(instance):
        return tracer.real(function, *args)  # which words the error
    if name == "__dict__" and action == "__get__" and not isinstance(instance, type):
        return tracer.dict_of(instance)
    if is_array(instance) and (found := arrays.attribute(tracer, name, action, instance)) is not MISSING:
        return found
    if owner is private.TensorBase:
        return tensor_calls.tensor_attribute(tracer, descriptor, action, instance, args[2:])
    if owner is private.FunctionBase:
        written = tuple(map(tracer.tensors.lower_result, args[2:])) if action == "__set__" else ()
        return tracer.tensors.lift(tracer.real(tracer.recorder.call, function, (descriptor, instance, *written), {}))
    if type(instance) in values.VARYING:
        return tracer.real(function, descriptor, tracer.concrete(instance), *args[2:])
    is_value = issubclass(type(instance), (*values.VALUE_TYPES, slice, tuple, frozenset, types.CodeType))
    if not heap.is_old(instance) or tracer.is_placeholder(instance) or is_value:
        if name in ("__class__", "__dict__") and action != "__get__":
            raise Break("native-call", f"the {name} of an object is replaced")
        if action == "__set__":
            args = (descriptor, instance, tracer.stored_in(instance, args[2]))
        result = tracer.real(function, *args)
        return tracer.tensors.lift(result) if values.is_tensor(result) else heap.fresh(result, Call(function, args))
    if action == "__get__":
        return _read_field(tracer, descriptor, instance)
    is_slot = type(descriptor) is types.MemberDescriptorType and not owner.__flags__ & IMMUTABLE_TYPE
    if not (is_slot or owner is types.FunctionType or owner is types.CellType) or name in ("__dict__", "__code__"):
        raise Break("native-call", f"the attribute {name} of a {title(owner)} from outside the graph is written")
    if owner is types.FunctionType:  # a copy checks the value, and shows what deleting leaves
        copy = types.FunctionType(instance.__code__, {}, closure=instance.__closure__)
        written = tuple(map(tracer.concrete, args[2:]))
        tracer.real(function, descriptor, copy, *written)
        return heap.write_field(
            instance, name, written[0] if written else heap.fresh(getattr(copy, name)), Call(function, args)
        )
    if action == "__delete__":
        _read_field(tracer, descriptor, instance)
    heap.write_field(instance, name, args[2] if action == "__set__" else MISSING, Call(function, args))
    return None


def _read_field(tracer: Tracer, descriptor: Any, instance: Any) -> Any:
    name, heap = descriptor.__name__, tracer.heap
    if descriptor.__objclass__ is types.FunctionType and name in _FUNCTION_FIELDS:
        return tracer.read_field(instance, name)
    if isinstance(instance, type) and name in ("__name__", "__qualname__", "__mro__", "__bases__", "__flags__"):
        tracer.guards.pin(instance)

    def read() -> Any:
        guards = tracer.guards
        origin = guards.origin(instance)
        found = heap.pending_field(instance, name, attempt(descriptor.__get__, AttributeError, MISSING, instance))
        slot = call(attempt, Reference(descriptor).attribute("__get__"), AttributeError, MISSING, origin.read)
        return guards.adopt(found, guards.load(slot), f"{origin.path}.{name}")

    found = heap.read_field(instance, name, read)
    if found is MISSING:
        raise Raised(heap.make(AttributeError(f"'{type(instance).__name__}' object has no attribute '{name}'")))
    return found


@native(
    *members("method", "__call__ __eq__ __ne__ __hash__"),
    *[f"{name}.__call__" for name in ("property", "staticmethod", "classmethod", "functools.partial")],
    *(
        "functools.partial.__new__",
        *members("property", "__new__ getter setter deleter"),
        *("staticmethod.__new__", "classmethod.__new__"),
        "method_descriptor.__get__",
        "wrapper_descriptor.__get__",
    ),
    *members("builtin_function_or_method", "__eq__ __ne__ __hash__ __repr__"),
    *members("method-wrapper", "__eq__ __ne__ __hash__"),
)
def holder(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """An immutable object that holds its arguments without looking into them."""
    return tracer.heap.fresh(tracer.real(function, *args, **kwargs), Call(function, args, kwargs))


@native(*members("builtins", "getattr hasattr setattr delattr"))
def _by_varying_name(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The interpreter leaves these to the host only if the name is a placeholder, or the call is an error."""
    if len(args) > 1 and type(args[1]) is values.Text:
        if function in (getattr, hasattr) and not kwargs:
            if (found := varying_keys.attribute(tracer, function, *args)) is not MISSING:
                return found
        return Call(function, (args[0], tracer.concrete(args[1]), *args[2:]), kwargs)
    return tracer.real(function, *args, **kwargs)
