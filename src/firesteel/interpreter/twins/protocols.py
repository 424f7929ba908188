"""The steps of the object protocols that have to wait for a call. A *call* here is the three arguments of `apply`."""

import types
from collections.abc import Callable, Iterable
from operator import index
from typing import Any, SupportsIndex

from ..registry import twin_of
from .primitives import ABSENT, apply, bind_entry, class_entry, class_name, class_of, is_a, native, type_name

Args = tuple[Any, ...]
Names = tuple[str, ...]


def start(function: object, args: Args, names: Names) -> Any:
    """The outermost frame of a run."""
    return apply(function, args, names)


def after(finish: object, extra: Args, function: object, args: Args, names: Names) -> Any:
    return apply(finish, (apply(function, args, names),) + extra, ())


def discard(result: object) -> None:
    return None


def is_present(result: object) -> bool:
    return result is not ABSENT


def call_entry(entry: object, receiver: object, args: Args, names: Names) -> object:
    return apply(bind_entry(entry, receiver), args, names)


def special(value: object, name: str) -> Any:
    """The bound special method, or ABSENT."""
    entry = class_entry(class_of(value), name)
    return entry if entry is ABSENT else bind_entry(entry, value)


def or_else(call: Args, fallback: Args) -> object:
    try:
        return apply(*call)
    except AttributeError:
        pass
    return apply(*fallback)


def or_default(function: object, args: Args, names: Names, default: object) -> object:
    try:
        return apply(function, args, names)
    except AttributeError:
        return default


def next_or(function: object, args: Args, names: Names, default: object) -> object:
    try:
        return apply(function, args, names)
    except StopIteration:
        return default


def first_implemented(calls: tuple[Args, ...], otherwise: Args) -> object:
    while calls:
        result = apply(*calls[0])
        if result is not NotImplemented:
            return result
        calls = calls[1:]
    return apply(*otherwise)


def reject(template: str, left: object, right: object) -> None:
    raise TypeError(native(str.format, template, type_name(left), type_name(right)))


def repeat(method: Callable[..., object], sequence: object, count: SupportsIndex) -> Any:
    if class_entry(class_of(count), "__index__") is ABSENT:
        raise TypeError(f"can't multiply sequence by non-int of type '{type_name(count)}'")
    return method(sequence, index(count))


def call_with_index(method: Callable[..., object], container: object, key: Any, value: Args) -> object:
    return method(container, index(key), *value)


def checked_truth(result: object) -> bool:
    if class_of(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type_name(result)}")
    return True if result else False


def checked_length(result: Any) -> int:
    size = index(result)
    if size < 0:
        raise ValueError("__len__() should return >= 0")
    return size


def checked_iterator(result: object) -> object:
    if class_entry(class_of(result), "__next__") is ABSENT:
        raise TypeError(f"iter() returned non-iterator of type '{type_name(result)}'")
    return result


def is_iterable(value: object) -> bool:
    cls = class_of(value)
    return class_entry(cls, "__iter__") is not ABSENT or class_entry(cls, "__getitem__") is not ABSENT


def search(container: Iterable[object], item: object) -> bool:
    if not is_iterable(container):
        raise TypeError(f"argument of type '{type_name(container)}' is not iterable")
    for candidate in container:
        if candidate is item or candidate == item:
            return True
    return False


def subscript_class(cls: type, key: object) -> object:
    if cls is type:
        return types.GenericAlias(type, key)
    method = getattr(cls, "__class_getitem__", None)
    if method is None:
        raise TypeError(f"type '{class_name(cls)}' is not subscriptable")
    return method(key)


@twin_of(object.__ne__)
def not_equal(left: object, right: object, /) -> object:
    result = special(left, "__eq__")(right)
    return result if result is NotImplemented else not result


def construct(cls: type, args: Args, names: Names) -> object:
    instance = apply(cls.__new__, (cls,) + args, names)
    return initialise(instance, args, names) if is_a(instance, cls) else instance


def initialise(instance: object, args: Args, names: Names) -> object:
    entry = class_entry(class_of(instance), "__init__")
    if class_of(entry) is types.FunctionType:
        result = apply(entry, (instance,) + args, names)
    elif entry is object.__init__ and class_entry(class_of(instance), "__new__") is not object.__new__:
        result = None
    else:
        result = call_entry(entry, instance, args, names)
    if result is not None:
        raise TypeError(f"__init__() should return None, not '{type_name(result)}'")
    return instance


def any_member(check: Callable[..., object], value: object, members: Args) -> bool:
    for member in members:
        if check(value, member):
            return True
    return False


def claims_class(value: object, cls: type) -> bool:
    claimed = getattr(value, "__class__", None)
    return is_a(claimed, type) and type.__subclasscheck__(cls, claimed)  # type: ignore[arg-type]


def attributes_of(owner: object) -> object:
    attributes = getattr(owner, "__dict__", ABSENT)
    if attributes is ABSENT:
        raise TypeError("vars() argument must have __dict__ attribute")
    return attributes


@twin_of(object.__dir__)
def default_names(owner: object, /) -> list[str]:
    own: Any = getattr(owner, "__dict__", None)
    return list(dict.fromkeys([*(own if is_a(own, dict) else ()), *type.__dir__(owner.__class__)]))


def names_of(owner: object) -> list[str]:
    return sorted(special(owner, "__dir__")())
