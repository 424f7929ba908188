"""Twins of the standard library's native helpers that call back."""

import _abc
import functools
import operator
from typing import Any

from ..registry import twin_of
from .primitives import ABSENT, field


@twin_of(functools.partial.__call__)
def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return field(partial, "func")(*field(partial, "args") + args, **{**field(partial, "keywords"), **kwargs})


@twin_of(staticmethod.__call__)
def call_static(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return field(method, "__func__")(*args, **kwargs)


@twin_of(operator.call)
def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@twin_of(operator.not_)
def negate(value: Any, /) -> bool:
    return not value


@twin_of(functools.reduce)
def reduce(function: Any, iterable: Any, total: Any = ABSENT, /) -> Any:
    for item in iterable:
        total = item if total is ABSENT else function(total, item)
    if total is ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


@twin_of(_abc._abc_instancecheck)
def is_abstract_instance(cls: Any, instance: Any, /) -> Any:
    claimed = instance.__class__
    result = cls.__subclasscheck__(claimed)
    return result if result or claimed is type(instance) else cls.__subclasscheck__(type(instance))
