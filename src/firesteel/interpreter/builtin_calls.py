"""Decides, for builtins with a twin, whether a call needs it or can go straight to the native function."""

from __future__ import annotations

import operator
import types
from typing import TYPE_CHECKING, Any

from .host import MISSING, Call
from .lookup import directly, find_special, method_call
from .registry import resolves
from .twins import containers, copying, generator, iterators, primitives, text
from .twins.primitives import is_plain

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself


def _resolve_directly(function: object) -> None:
    @resolves(function)
    def resolve(machine: Machine, *args: object) -> object:
        return directly(function, *args)


_function: Any
_HELPERS = (is_plain, primitives.plain_order, generator.class_for_code, generator.delegate_of, iterators.disguise_of)
for _function in (*_HELPERS, copying.is_transparent, copying.slot_names):
    _resolve_directly(_function)


@resolves(containers.is_ready)
def _is_ready(machine: Machine, value: object) -> bool:
    return machine.host.type_of(value) in containers.READY


def _resolve_consumer(function: object, where: slice) -> None:
    @resolves(function)
    def resolve(machine: Machine, /, *args: object, **kwargs: object) -> object:
        if function is tuple and len(args) == 1 and type(args[0]) is tuple and not kwargs:
            return args[0]
        if all(_is_ready(machine, argument) for argument in args[where]):
            return machine.native(function, args, kwargs)
        return Call(containers.call_with_lists, (function, *where.indices(len(args))[:2], *args), kwargs)


for _function, _where in containers.ITERABLE_ARGUMENTS:
    _resolve_consumer(_function, _where)


@resolves(list.__setitem__)
def _set_list_item(machine: Machine, target: object, key: object, value: object) -> object:
    if type(key) is slice and not _is_ready(machine, value):
        return Call(containers.assign_slice, (target, key, value))
    return MISSING


@resolves(dict.__getitem__)
def _get_dict_item(machine: Machine, mapping: object, key: object) -> object:
    if type(mapping) is dict or find_special(machine, mapping, "__missing__") is MISSING:
        return MISSING
    return Call(containers.item_or_missing, (mapping, key))


@resolves(tuple.__add__)
def _join_tuples(machine: Machine, left: object, right: object) -> object:
    return left + right if type(left) is tuple and type(right) is tuple else MISSING


@resolves(range)
def _range(machine: Machine, *bounds: object) -> object:
    if any(type(find_special(machine, bound, "__index__")) is types.FunctionType for bound in bounds):
        return Call(iterators.make_range, bounds)
    return MISSING


@resolves(repr)
def _repr(machine: Machine, value: object) -> object:
    return directly(repr, value) if is_plain(value) else Call(text.to_repr, (value,))


@resolves(str)
def _str(machine: Machine, value: object) -> object:
    if machine.host.type_of(value) is str:
        return value
    return directly(str, value) if is_plain(value) else Call(text.to_str, (value,))


@resolves(format)
def _format(machine: Machine, value: object, spec: object = "") -> object:
    if is_plain(value) and type(spec) is str:
        return directly(format, value, spec)
    return Call(text.to_format, (value, spec)) if issubclass(machine.host.type_of(spec), str) else MISSING


def _resolve_conversion(convert: object, name: str) -> None:
    @resolves(convert)
    def resolve(machine: Machine, value: object) -> object:
        if (convert is int or convert is operator.index) and machine.host.type_of(value) is int:
            return value
        if type(find_special(machine, value, name)) is not types.FunctionType:
            return MISSING
        return Call(text.to_number, (convert, name, value))


def _resolve_rounding(function: object, name: str) -> None:
    @resolves(function)
    def resolve(machine: Machine, value: object, *digits: object) -> object:
        method = find_special(machine, value, name)
        if type(method) is not types.FunctionType or len(digits) > (function is round):
            return MISSING
        return method_call(method, value, *[digit for digit in digits if digit is not None])


for _function, _name in text.CONVERSIONS.items():
    _resolve_conversion(_function, _name)
for _function, _name in text.ROUNDINGS.items():
    _resolve_rounding(_function, _name)
