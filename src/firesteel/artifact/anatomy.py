"""What a trace can know of an object without a guard, because it does not change for as long as the object lives.

Within a process, a guard on the object's identity covers all that. In another process an object may take its place if
it has the same anatomy: the same kind and facts, and parts that can take the places of its parts. All else that the
trace read of it is guarded, and the guards run on the new object. A kind that is not listed here is never stored.
"""

import _thread
import collections
import contextvars
import enum
import functools
import operator
import re
import struct
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.artifact.digests import Unstorable, code_digest, digest, function_digest, reach_digest
from firesteel.core.breaks import is_library
from firesteel.core.class_guards import class_entry, module_of
from firesteel.torch_private import capture as private
from firesteel.torch_private import registrations
from firesteel.torch_private.distributed import is_mesh, is_placement


class Anatomy(NamedTuple):
    kind: str
    facts: object  # as JSON gives them back: None, a bool or a string
    parts: Sequence[object] = ()


_HEAP_TYPE, _ABSTRACT = 1 << 9, 1 << 20
_DESCRIPTORS = (
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_SCALARS = (int, float, str, bytes)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_FIELD_GETTER = type(vars(Anatomy)["kind"])
# Native classes whose instances a trace reads only through guards.
_GUARDED_STATE = frozenset(
    {object, dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque}
    | {types.SimpleNamespace, types.CellType, types.MappingProxyType, functools.partial, functools._lru_cache_wrapper}
    | {operator.attrgetter, operator.itemgetter, operator.methodcaller, weakref.ref, contextvars.ContextVar}
    | {_thread._local, _thread.LockType, _thread.RLock, private.TensorBase}
)
_SET_ON_FIRST_USE = frozenset(
    "__annotations__ __annotations_cache__ __annotate_func__ __slotnames__ __doc__ __static_attributes__".split()
)
_CONVERSIONS = ("__index__", "__int__", "__float__")
_RUN_NATIVELY = ("__eq__", "__hash__", *_CONVERSIONS)
_RUN_BY_PYTORCH = ("__tensor_flatten__", "__tensor_unflatten__")
_mro, _entries, _flags = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__flags__"))


def anatomy(value: Any) -> Anatomy:
    cls = type(value)
    if (describe := _BY_CLASS.get(cls)) is not None:
        return describe(value)
    if issubclass(cls, type):
        return _class(value)
    if issubclass(cls, types.ModuleType):
        return Anatomy("module", None, (cls, vars(value)))
    if issubclass(cls, registrations.OPERATOR_TYPES):
        return Anatomy("operator", f"{registrations.operator_path(value)} {reach_digest(value)}")
    if issubclass(cls, (enum.Enum, *_SCALARS)):
        _refuse_own_conversions(cls)
    if issubclass(cls, enum.Enum):
        native = [base.__getnewargs__(value) for base in _SCALARS if issubclass(cls, base)]
        return Anatomy("member", vars(value)["_name_"], (cls, *(parts[0] for parts in native)))
    if (module_of(cls), cls.__name__) == ("builtins", "instancemethod"):  # as pybind11 puts a method into a class
        return Anatomy("instancemethod", None, (value.__func__,))
    if private.is_native_enum(cls):
        return Anatomy("native member", str(int(value)), (cls,))
    if module_of(cls).partition(".")[0] == "numpy":
        return _numpy(value)
    if issubclass(cls, tuple) and not getattr(value, "__dict__", None):
        return Anatomy("tuple class", None, (cls, *tuple.__iter__(value)))
    native = next(base for base in _mro(cls) if _is_native(base))
    if native in _SCALARS and not getattr(value, "__dict__", None):  # such as `torch.__version__`
        return Anatomy("scalar class", None, (cls, *native.__getnewargs__(value)))  # type: ignore[attr-defined]
    if native not in _GUARDED_STATE or is_mesh(cls) or is_placement(cls):
        raise Unstorable(f"it depends on a {module_of(cls)}.{cls.__qualname__}, which another process cannot check")
    return Anatomy("instance", None, (cls,))


def _refuse_own_conversions(cls: type) -> None:
    """An operator takes such a value as it is, and PyTorch then runs these where no guard sees what they read."""
    for name in _CONVERSIONS:
        if type(_entry(class_entry(cls, name, None, None))) is str:
            raise Unstorable(f"PyTorch may run {cls.__qualname__}.{name}, unseen by the guards")


def _is_native(cls: type) -> bool:
    """Whether C code lays out its instances."""
    return (
        cls in _GUARDED_STATE
        or not _flags(cls) & _HEAP_TYPE
        or type(_entries(cls).get("__new__")) is types.BuiltinFunctionType
    )


def _version(module: object) -> str:
    package = sys.modules.get(module.partition(".")[0]) if type(module) is str else None
    version = getattr(package, "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) else ""


def _class(cls: type) -> Anatomy:
    module, entries = module_of(cls), _entries(cls)
    names = [vars(type)[name].__get__(cls) for name in ("__qualname__", "__name__", "__basicsize__")]
    facts: list[object] = [names, _version(module), _flags(cls) & (_HEAP_TYPE | _ABSTRACT)]
    if _flags(cls) & _HEAP_TYPE:
        # Native code asks which special methods and slots there are. PyTorch's looks further into its own kinds.
        special = [name for name in entries if name.startswith("__") and name not in _SET_ON_FIRST_USE]
        facts.append(sorted(special + [name for name, entry in entries.items() if type(entry) in _DESCRIPTORS]))
        is_pytorchs = issubclass(cls, private.TensorBase | torch.autograd.Function)
        consulted = sorted(entries) if is_pytorchs and module.partition(".")[0] != "torch" else _RUN_NATIVELY
        facts += [(name, _entry(entries[name])) for name in consulted if name in entries.keys() - _SET_ON_FIRST_USE]
        if any(name in _entries(base) for base in _mro(cls) for name in _RUN_BY_PYTORCH):
            called = [entries.get(name) for name in (*_RUN_BY_PYTORCH, "__new__", "__init__")]
            facts.append(reach_digest(*[entry for entry in called if type(_entry(entry)) is str]))
    return Anatomy("class", f"{module}.{names[0]} {digest(facts)}", (type(cls), *_mro(cls)[1:]))


def _entry(entry: object) -> object:
    """The digest of a function, unless it is Python's, PyTorch's or ours."""
    function = entry.__func__ if type(entry) is staticmethod or type(entry) is classmethod else entry
    if type(function) is types.FunctionType:
        return is_library(function.__code__.co_filename) or function_digest(function)
    return entry if type(entry) is bool else None


def _function(function: types.FunctionType) -> Anatomy:
    builtins = function.__builtins__  # type: ignore[attr-defined]
    parts = function.__code__, function.__globals__, builtins, *(function.__closure__ or ())
    return Anatomy("function", f"{function.__code__.co_qualname} {function_digest(function)}", parts)


def _code(code: types.CodeType) -> Anatomy:
    inner = [constant for constant in code.co_consts if type(constant) is types.CodeType]
    return Anatomy("code", f"{code.co_qualname} {code_digest(code)}", inner)


def _builtin(function: Any) -> Anatomy:
    owner = function.__self__
    if owner is None or type(owner) is types.ModuleType or private.is_binding(type(owner)):
        module = getattr(function, "__module__", None)
        return Anatomy("builtin", f"{module}.{function.__name__} {_version(module)}")
    return Anatomy("native method", function.__name__, (owner,))


def _static_method(entry: Any) -> Anatomy:
    is_native = type(entry.__func__) is types.BuiltinFunctionType  # Its class is mostly immutable, and has no guard.
    return Anatomy("native staticmethod" if is_native else "staticmethod", None, (entry.__func__,))


def _namespace(entries: dict[object, object]) -> Anatomy:
    name = entries.get("__name__")
    return Anatomy("dict", f"{name} {_version(name)}" if type(name) is str else None)


def _numpy(value: Any) -> Anatomy:
    if callable(value):
        return Anatomy("builtin", f"numpy.{value.__name__} {_version('numpy')}", (type(value),))
    if not isinstance(value, sys.modules["numpy"].number | sys.modules["numpy"].bool_):
        raise Unstorable(f"it depends on a numpy.{type(value).__qualname__}, which another process cannot check")
    return Anatomy("numpy scalar", value.tobytes().hex(), (type(value),))


def _frozenset(items: frozenset[object]) -> Anatomy:
    return Anatomy("frozenset", None, sorted(items, key=_order))


def _order(value: object) -> str:
    kind, facts, parts = anatomy(value)
    return f"{kind} {facts} {[*map(_order, parts)] if type(value) in (tuple, frozenset) else ''}"


_BY_CLASS: dict[type, Callable[[Any], Anatomy]] = {
    **dict.fromkeys((type(None), bool, str), lambda value: Anatomy("plain", value)),
    **dict.fromkeys((type(...), type(NotImplemented)), lambda value: Anatomy("singleton", repr(value))),
    int: lambda value: Anatomy("int", hex(value)),
    float: lambda value: Anatomy("float", struct.pack("<d", value).hex()),
    complex: lambda value: Anatomy("complex", None, (value.real, value.imag)),
    bytes: lambda value: Anatomy("bytes", value.hex()),
    tuple: lambda value: Anatomy("tuple", None, value),
    frozenset: _frozenset,
    range: lambda value: Anatomy("range", None, (value.start, value.stop, value.step)),
    slice: lambda value: Anatomy("slice", None, (value.start, value.stop, value.step)),
    re.Pattern: lambda value: Anatomy("pattern", None, (value.pattern, value.flags)),
    torch.device: lambda value: Anatomy("device", str(value)),
    **dict.fromkeys(_TORCH_CONSTANTS, lambda value: Anatomy("torch", str(value).removeprefix("torch."))),
    **dict.fromkeys((torch.finfo, torch.iinfo), lambda value: Anatomy("limits", value.dtype, (type(value),))),
    **dict.fromkeys(_DESCRIPTORS, lambda value: Anatomy("descriptor", value.__name__, (value.__objclass__,))),
    _FIELD_GETTER: lambda value: Anatomy("field", str(value.__reduce__()[1][0])),
    types.FunctionType: _function,
    types.CodeType: _code,
    types.BuiltinFunctionType: _builtin,
    types.MethodWrapperType: _builtin,
    types.MethodType: lambda value: Anatomy("method", None, (value.__func__, value.__self__)),
    types.GenericAlias: lambda value: Anatomy("alias", None, (value.__origin__, value.__args__)),
    types.UnionType: lambda value: Anatomy("union", None, value.__args__),
    staticmethod: _static_method,
    classmethod: lambda value: Anatomy("classmethod", None, (value.__func__,)),
    property: lambda value: Anatomy("property", None, (value.fget, value.fset, value.fdel)),
    dict: _namespace,
}


def _tuple_class(_: None, cls: Any, *items: object) -> object:
    return cls(items) if cls is torch.Size or hasattr(cls, "n_sequence_fields") else tuple.__new__(cls, items)


BUILDERS: dict[str, Callable[..., object]] = {
    "plain": lambda value: value,
    "singleton": lambda name: ... if name == "Ellipsis" else NotImplemented,
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack("<d", bytes.fromhex(text))[0],
    "complex": lambda _, *parts: complex(*parts),
    "bytes": bytes.fromhex,
    "tuple": lambda _, *items: items,
    "tuple class": _tuple_class,
    "scalar class": lambda _, cls, value: type(value).__new__(cls, value),
    "frozenset": lambda _, *items: frozenset(items),
    "range": lambda _, *parts: range(*parts),
    "slice": lambda _, *parts: slice(*parts),
    "pattern": lambda _, *parts: re.compile(*parts),
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
    "limits": lambda dtype, cls: cls(getattr(torch, dtype)),
    "descriptor": lambda name, cls: _entries(cls)[name],
    "native method": lambda name, owner: getattr(owner, name),
    "native staticmethod": lambda _, function: staticmethod(function),
    "method": lambda _, function, owner: types.MethodType(function, owner),
    "alias": lambda _, origin, arguments: types.GenericAlias(origin, arguments),
    "union": lambda _, *classes: functools.reduce(operator.or_, classes),
    "operator": lambda facts: operator.attrgetter(facts.partition(" ")[0])(torch.ops),
    "member": lambda name, cls, *_: cls.__members__[name],
    "native member": lambda number, cls: cls(int(number)),
    "numpy scalar": lambda text, cls: sys.modules["numpy"].frombuffer(bytes.fromhex(text), cls)[0],
}
"""For the kinds that facts and parts determine: `builder(facts, *parts)` makes or finds the object."""
