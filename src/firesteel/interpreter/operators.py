"""Operators, truth, subscripts and iteration: the choice of which special methods to call, and in what order."""

from __future__ import annotations

import array
import collections
import operator
import types
from typing import TYPE_CHECKING, Any

from .errors import Thrown
from .generators import resume_generator
from .host import MISSING, Call
from .lookup import (
    attempt,
    directly,
    find_special,
    is_subclass,
    method_call,
    then,
    type_error,
)
from .registry import flatten, resolves
from .twins import iterators, primitives, protocols
from .twins.generator import Generator
from .twins.primitives import EXHAUSTED, PRIMITIVES, is_plain

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "matmul": "@", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
}
_COMPARISONS = {"lt": ("<", "gt"), "le": ("<=", "ge"), "eq": ("==", "eq"), "ne": ("!=", "ne")}
_COMPARISONS |= {"gt": (">", "lt"), "ge": (">=", "le")}
_SEQUENCES = (list, tuple, str, bytes, bytearray, collections.deque, array.array)
_CONCATENATIONS = {id(vars(cls).get(name, cls)) for cls in _SEQUENCES for name in ("__add__", "__iadd__")}
_REPETITIONS = {id(vars(cls).get(name, cls)) for cls in _SEQUENCES for name in ("__mul__", "__rmul__", "__imul__")}


def _first_implemented(machine: Machine, calls: list[Call], otherwise: Call) -> object:
    for index, call in enumerate(calls):
        result = attempt(machine, call)
        if type(result) is Call:
            remaining = tuple(map(flatten, (result, *calls[index + 1 :])))
            return Call(protocols.first_implemented, (remaining, flatten(otherwise)))
        if result is not NotImplemented:
            return result
    return otherwise


def _arithmetic(machine: Machine, name: str, symbol: str, in_place: bool, left: object, right: object) -> object:
    host = machine.host
    left_type, right_type = host.type_of(left), host.type_of(right)
    candidates = [(host.class_attribute(left_type, f"__{name}__"), left, right)]
    if left_type is not right_type:
        reflected = host.class_attribute(right_type, f"__r{name}__")
        overrides = reflected is not MISSING and is_subclass(machine, right_type, left_type)
        first = overrides and reflected is not host.class_attribute(left_type, f"__r{name}__")
        candidates.insert(0 if first else 1, (reflected, right, left))
    if in_place:
        candidates.insert(0, (host.class_attribute(left_type, f"__i{name}__"), left, right))
    # A sequence's own `+` and `*` come last, and raise where a number's would decline.
    calls, otherwise = [], None
    for method, receiver, other in candidates:
        if id(method) in _REPETITIONS:
            otherwise = otherwise or Call(protocols.repeat, (method, receiver, other))
        elif id(method) in _CONCATENATIONS:
            otherwise = otherwise or Call(method, (receiver, other))
        elif method is not MISSING:
            calls.append(method_call(method, receiver, other))
    template = f"unsupported operand type(s) for {symbol}: '{{}}' and '{{}}'"
    return _first_implemented(machine, calls, otherwise or Call(protocols.reject, (template, left, right)))


def _resolve_arithmetic(function: object, name: str, symbol: str, in_place: bool = False) -> None:
    @resolves(function)
    def resolve(machine: Machine, left: object, right: object) -> object:
        if type(left) in PRIMITIVES and is_plain(right):
            return directly(function, left, right)
        return _arithmetic(machine, name, symbol, in_place, left, right)


def _resolve_comparison(name: str, symbol: str, mirror: str) -> None:
    function = getattr(operator, name)

    @resolves(function)
    def resolve(machine: Machine, left: object, right: object) -> object:
        if is_plain(left) and is_plain(right):
            return directly(function, left, right)
        host = machine.host
        left_type, right_type = host.type_of(left), host.type_of(right)
        calls = [
            method_call(host.class_attribute(left_type, f"__{name}__"), left, right),
            method_call(host.class_attribute(right_type, f"__{mirror}__"), right, left),
        ]
        if left_type is not right_type and is_subclass(machine, right_type, left_type):
            calls.reverse()
        if name in ("eq", "ne"):
            otherwise = Call(operator.is_ if name == "eq" else operator.is_not, (left, right))
        else:
            template = f"'{symbol}' not supported between instances of '{{}}' and '{{}}'"
            otherwise = Call(protocols.reject, (template, left, right))
        return _first_implemented(machine, calls, otherwise)


def _resolve_unary(function: object, special: str, description: str) -> None:
    @resolves(function)
    def resolve(machine: Machine, value: object) -> object:
        if type(value) in PRIMITIVES:
            return directly(function, value)
        method = find_special(machine, value, special)
        if method is MISSING:
            raise type_error(machine, f"bad operand type for {description}: '{{}}'", value)
        return method_call(method, value)


for _name, _symbol in _SYMBOLS.items():
    _resolve_arithmetic(getattr(operator, f"__{_name}__"), _name, "** or pow()" if _name == "pow" else _symbol)
    _resolve_arithmetic(getattr(operator, f"__i{_name}__"), _name, f"{_symbol}=", in_place=True)
_resolve_arithmetic(divmod, "divmod", "divmod()")
_resolve_arithmetic(pow, "pow", "** or pow()")
for _name, (_symbol, _mirror) in _COMPARISONS.items():
    _resolve_comparison(_name, _symbol, _mirror)
_resolve_unary(operator.neg, "__neg__", "unary -")
_resolve_unary(operator.pos, "__pos__", "unary +")
_resolve_unary(operator.invert, "__invert__", "unary ~")
_resolve_unary(operator.abs, "__abs__", "abs()")
_resolve_unary(abs, "__abs__", "abs()")


@resolves(protocols.repeat)
def _repeat(machine: Machine, method: object, sequence: object, count: object) -> object:
    return Call(method, (sequence, count)) if machine.host.type_of(count) is int else MISSING


@resolves(object.__eq__)
def _object_equals(machine: Machine, left: object, right: object) -> object:
    return True if machine.host.same(left, right) else NotImplemented


@resolves(operator.is_)
def _is(machine: Machine, left: object, right: object) -> bool:
    return machine.host.same(left, right)


@resolves(operator.is_not)
def _is_not(machine: Machine, left: object, right: object) -> bool:
    return not machine.host.same(left, right)


@resolves(bool, operator.truth)
def truth(machine: Machine, value: object) -> Any:
    """A real bool, never a placeholder, or a call that gives one."""
    if type(value) in PRIMITIVES or type(value) is tuple:
        return bool(value)
    method = find_special(machine, value, "__bool__")
    if method is not MISSING:
        result = attempt(machine, method_call(method, value))
        return result if type(result) is bool else then(result, protocols.checked_truth)
    if find_special(machine, value, "__len__") is MISSING:
        return True
    size = _length(machine, value)
    return size > 0 if type(size) is int else then(size, bool)


@resolves(len)
def _length(machine: Machine, value: object) -> object:
    if type(value) is tuple or type(value) is str:
        return len(value)
    method = find_special(machine, value, "__len__")
    if method is MISSING:
        raise type_error(machine, "object of type '{}' has no len()", value)
    result = attempt(machine, method_call(method, value))
    return then(result, protocols.checked_length) if type(result) is Call else result


@resolves(operator.contains)
def _contains(machine: Machine, container: object, item: object) -> object:
    if is_plain(item) and is_plain(container):
        return directly(operator.contains, container, item)
    method = find_special(machine, container, "__contains__")
    if method is None:
        raise type_error(machine, "'{}' object is not a container", container)
    if method is MISSING:
        return Call(protocols.search, (container, item))
    result = attempt(machine, method_call(method, container, item))
    return result if type(result) is bool else then(result, bool)


@resolves(operator.getitem)
def _get_item(machine: Machine, container: object, key: object) -> object:
    if (type(container) is tuple or type(container) is str) and is_plain(key):
        return directly(operator.getitem, container, key)
    method = find_special(machine, container, "__getitem__")
    if method is not MISSING:
        return _keyed(machine, method, container, key)
    if issubclass(machine.host.type_of(container), type):
        return Call(protocols.subscript_class, (container, key))
    raise type_error(machine, "'{}' object is not subscriptable", container)


_INDEXED = {
    id(vars(cls).get(name, cls))
    for cls in (*_SEQUENCES, range)
    for name in ("__getitem__", "__setitem__", "__delitem__")
}


def _keyed(machine: Machine, method: object, container: object, key: object, *value: object) -> Call:
    """Call an item method. A native sequence would call a key's `__index__`, so that is done first."""
    if id(method) in _INDEXED and type(key) is not int and type(key) is not slice:
        if machine.host.type_of(key) is not int and find_special(machine, key, "__index__") is not MISSING:
            return Call(protocols.call_with_index, (method, container, key, value))
    return method_call(method, container, key, *value)


@resolves(operator.setitem)
def _set_item(machine: Machine, container: object, key: object, value: object) -> object:
    return _change_item(machine, "__setitem__", container, key, value)


@resolves(operator.delitem)
def _delete_item(machine: Machine, container: object, key: object) -> object:
    return _change_item(machine, "__delitem__", container, key)


def _change_item(machine: Machine, special: str, container: object, key: object, *value: object) -> object:
    method = find_special(machine, container, special)
    if method is not MISSING:
        call = _keyed(machine, method, container, key, *value)
        return call if type(method) is types.WrapperDescriptorType else then(call, protocols.discard)
    if find_special(machine, container, "__delitem__" if value else "__setitem__") is not MISSING:
        raise Thrown(AttributeError(special))
    if value:
        raise type_error(machine, "'{}' object does not support item assignment", container)
    is_sequence = type(key) is int and find_special(machine, container, "__len__") is not MISSING
    verb = "doesn't" if is_sequence else "does not"
    raise type_error(machine, f"'{{}}' object {verb} support item deletion", container)


@resolves(iter)
def _iterate(machine: Machine, iterable: object, sentinel: object = MISSING) -> object:
    if sentinel is not MISSING:
        return Call(iterators.call_until, (iterable, sentinel)) if _is_callable(machine, iterable) else MISSING
    if type(iterable) is Generator:
        return iterable
    method = find_special(machine, iterable, "__iter__")
    if method is MISSING and find_special(machine, iterable, "__getitem__") is not MISSING:
        return Call(iterators.Indexing, (iterable,))
    if method is MISSING or method is None:
        raise type_error(machine, "'{}' object is not iterable", iterable)
    result = attempt(machine, method_call(method, iterable))
    return then(result, protocols.checked_iterator) if type(result) is Call else result


@resolves(callable)
def _is_callable(machine: Machine, value: object) -> bool:
    return find_special(machine, value, "__call__") is not MISSING


def _next_call(machine: Machine, iterator: object) -> Call:
    method = find_special(machine, iterator, "__next__")
    if method is MISSING:
        raise type_error(machine, "'{}' object is not an iterator", iterator)
    return method_call(method, iterator)


@resolves(next)
def _next(machine: Machine, iterator: object, default: object = MISSING) -> object:
    if default is not MISSING:
        return Call(protocols.next_or, (*flatten(_next_call(machine, iterator)), default))
    if machine.host.type_of(iterator) is Generator:
        return resume_generator(machine, iterator, None, None)
    return _next_call(machine, iterator)


@resolves(primitives.advance)
def _advance(machine: Machine, iterator: object) -> object:
    if machine.host.type_of(iterator) is Generator:
        return resume_generator(machine, iterator, None, None, in_loop=True)
    try:
        result = attempt(machine, _next_call(machine, iterator))
    except Thrown as thrown:
        if isinstance(thrown.error, StopIteration):
            return EXHAUSTED
        raise
    return Call(protocols.next_or, (*flatten(result), EXHAUSTED)) if type(result) is Call else result
