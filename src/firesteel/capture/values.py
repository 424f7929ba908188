"""The kinds of value that a trace handles, and the placeholders that it adds to them."""

import collections
import enum
import re
import types
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from firesteel.core.class_guards import module_of
from firesteel.core.expressions import Expression
from firesteel.interpreter import MISSING, Deferred
from firesteel.torch_private import capture as private
from firesteel.torch_private.distributed import is_placement
from firesteel.torch_private.sizes import hint_of


class Number:
    """An int, float or NumPy scalar that differs between calls. The guards compute it, in Python, by `read`.

    Inside a `Text` it may also be a string.
    """

    __slots__ = ("hint", "path", "read")

    def __init__(self, hint: Any, read: Expression, path: str) -> None:
        self.hint, self.read, self.path = hint, read, path


class Text:
    """A string made from tensors or varying numbers: `function(*args, **kwargs)`, once the graph has run."""

    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs


@dataclass(slots=True, eq=False)
class Snapshot:
    """A tensor as it was when a log call saw it. `copy` is used if the tensor is written afterwards."""

    tensor: torch.Tensor
    version: int
    copy: torch.Tensor


class Array:
    """A NumPy array or scalar, of the class `cls`, that the graph computes."""

    __slots__ = ("cls", "fake")

    def __init__(self, fake: torch.Tensor, cls: type) -> None:
        self.fake, self.cls = fake, cls


@dataclass(slots=True, eq=False)
class Jagged:
    """A jagged nested tensor that the graph computes. `torch_private.nested.jagged` makes the real one."""

    rows: torch.Tensor
    offsets: torch.Tensor
    extremes: Any
    heads_first: bool = False  # whether dimensions 1 and 2 of `rows` are to be swapped


class Local(Deferred):
    """A local of a resumed frame. It is guarded only if the segment loads it."""

    __slots__ = ("path", "read", "seen", "value")

    def __init__(self, value: object, read: Expression, path: str) -> None:
        self.value, self.read, self.path = value, read, path
        self.seen: Any = MISSING


SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
VARYING = frozenset({Number, Text, *SYMBOLS})
SINGLETONS = frozenset({type(None), bool, type(...), type(NotImplemented), type(MISSING)})
SCALARS = frozenset({int, float, complex, str, bytes, *SINGLETONS})

_NUMPY_NUMBERS = frozenset("float16 float32 float64 int8 int16 int32 int64 uint8".split())

# Immutable, and interchangeable when equal.
VALUE_TYPES = (
    *(int, float, complex, str, bytes, range, re.Pattern, re.Match),
    *(torch.device, torch.finfo, torch.iinfo, numpy.dtype),
)

# Long-lived objects whose identity is their meaning.
IDENTITY_TYPES = (
    type,
    types.ModuleType,
    types.CodeType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.GenericAlias,
    types.UnionType,
    enum.Enum,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
    *private.OPERATOR_TYPES,
)

CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)


def container_base(cls: type) -> Any:
    """The native mutable container that a class is or extends, or None."""
    return next((base for base in CONTAINERS if issubclass(cls, base)), None)


def is_tensor(value: Any) -> bool:
    """`isinstance`, without asking the value for its `__class__`."""
    return issubclass(type(value), torch.Tensor)


def has_fixed_identity(value: Any) -> bool:
    cls = type(value)
    if cls is types.FunctionType:
        return "<" not in value.__code__.co_qualname
    if cls is types.BuiltinFunctionType:
        owner = type(value.__self__)
        return value.__self__ is None or issubclass(owner, (type, types.ModuleType)) or private.is_binding(owner)
    return issubclass(cls, IDENTITY_TYPES)


def is_constant(value: Any) -> bool:
    """Whether a value is a scalar, or a plain tuple or frozenset of constants."""
    cls = type(value)
    return cls in SCALARS or ((cls is tuple or cls is frozenset) and all(map(is_constant, value)))


def present(value: Any) -> Any:
    """What a placeholder that the guards can compute is in the call being traced. This adds no guard."""
    if type(value) is Text:
        return value.function(*present(value.args))
    if type(value) is tuple or type(value) is torch.Size:
        return type(value)([*map(present, value)])
    if type(value) in SYMBOLS:
        return hint_of(value)
    return value.hint if type(value) is Number else value


def retuple(cls: type, items: Any) -> Any:
    """An instance of a tuple class, made without running any Python of that class."""
    if cls is tuple or cls is torch.Size or hasattr(cls, "n_sequence_fields"):
        return cls(items)
    return tuple.__new__(cls, items)


def is_number_type(cls: type) -> bool:
    """Whether a `Number` may stand for instances."""
    return cls is int or cls is float or (cls.__name__ in _NUMPY_NUMBERS and module_of(cls) == "numpy")


def is_value_type(cls: type) -> bool:
    """Whether instances are immutable, and interchangeable when equal."""
    is_numpy_scalar = module_of(cls) == "numpy" and cls.__hash__ is not None and hasattr(cls, "item")
    return issubclass(cls, VALUE_TYPES) or is_numpy_scalar or private.is_native_enum(cls) or is_placement(cls)
