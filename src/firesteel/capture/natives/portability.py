"""Native calls whose results hold in this process alone, because they depend on addresses, on hashes of strings, or on
Python that no guard follows.

A segment that has one is not stored. An `id` that serves only as a key is the exception: the store replaces it.
"""

from __future__ import annotations

import copy
import enum
import operator
import types
from typing import TYPE_CHECKING, Any

from firesteel.capture import values
from firesteel.core.breaks import is_library
from firesteel.core.class_guards import IMMUTABLE_TYPE
from firesteel.core.expressions import call
from firesteel.core.premises import address_premise, premise
from firesteel.interpreter import Frame

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

SETS = frozenset({set, frozenset})
_NUMBERS = (int, float, bool)
_HOLDING = frozenset("len isinstance append add __setitem__ setdefault get set __get__ __set__ __eq__ __ne__".split())
_BY_KEY = (operator.getitem, operator.setitem, operator.delitem, operator.contains, operator.eq, operator.ne)
_CONVERSIONS = "__repr__ __str__ __format__ __index__ __int__ __float__ __complex__ __bool__ __lt__ __gt__".split()
_COMPUTES = "it computes with an id, and ids differ between processes"


def note_sets(tracer: Tracer, owner: str, name: str, args: tuple[Any, ...]) -> None:
    if name not in _HOLDING and (owner not in ("set", "frozenset") or name in ("__iter__", "__repr__", "pop")):
        for items in (tracer.heap.contents(arg) for arg in args if type(arg) in SETS):
            if len(items) > 1 and any(type(item) not in _NUMBERS or item in tracer.heap.addresses for item in items):
                tracer.guards.require(*premise("it follows the order of a set, which differs between processes"))


def python_conversions(tracer: Tracer, cls: type) -> list[types.FunctionType]:
    """Those methods in Python by which native code would turn an instance into a text or a number."""
    methods = [] if cls.__flags__ & IMMUTABLE_TYPE else [tracer.class_attribute(cls, name) for name in _CONVERSIONS]
    return [method for method in methods if type(method) is types.FunctionType]


def note_native_read(tracer: Tracer, value: object) -> None:
    """Native code gets a class, an enum member or the like, and runs its methods with no guard on what they read."""
    cls = type(value)
    for method in python_conversions(tracer, cls):
        if not is_library(method.__code__.co_filename):
            tracer.guards.require(*premise(f"native code may run {method.__qualname__}, unseen by the guards"))
    if issubclass(cls, enum.Enum) and tracer.heap.is_old(value):
        held = tracer.concrete(tracer.read_attribute(value, "_value_"))
        if not values.is_constant(held):
            tracer.guards.require(*premise(f"native code may read the value of a {cls.__qualname__}"))


def note_result(tracer: Tracer, result: Any, depth: int = 2) -> None:
    """An id that comes back out of its container could be put to any use."""
    if type(result) is int and result in tracer.heap.addresses:
        tracer.guards.require(*premise(_COMPUTES))
    elif depth and type(result) in (tuple, list):
        for item in result:
            note_result(tracer, item, depth - 1)


def note_identity(tracer: Tracer, function: Any, value: Any) -> None:
    """For a call of `id`, `hash`, or a `repr` that shows an address."""
    if function is not id:
        finds_key = len(tracer.machines) > 1 and any(frame.code.co_name == "__hash__" for frame in tracer.frames())
        if not finds_key and not (function is hash and tracer.type_of(value) in _NUMBERS):
            tracer.guards.require(*premise("it holds an address or a hash, and these differ between processes"))
    elif origin := tracer.guards.origins.get(id(value)):
        if not _becomes_key(tracer.machines[-1].frames[-1]):
            tracer.guards.require(*premise(_COMPUTES))
        elif id(value) not in tracer.heap.addresses:
            tracer.heap.addresses.add(id(value))
            tracer.guards.require(*address_premise(call(id, origin.read), id(value)))


def _becomes_key(frame: Frame) -> bool:
    """Whether the result of the call that a frame is making goes straight into a dict, a set or a test of equality."""
    if frame.code.co_filename == copy.__file__:  # It keeps ids in locals, but only for the keys of its memo.
        return True
    instructions, above = frame.program.instructions, 0  # `above` values lie on it
    for name, operands in instructions[frame.pc + 1 :] if instructions[frame.pc][0] == "CALL" else ():
        if name in ("LOAD", "LOAD_CELL", "LOAD_GLOBAL", "CONST"):
            above += 1
        elif name == "ATTRIBUTE" and above:
            continue
        elif name == "BUILD" and operands[1] > above:
            return operands[0] in (dict, set)
        elif name == "APPLY" and operands[2] > above:
            return operands[0] in (*_BY_KEY, dict.__setitem__, set.add)
        elif name == "CALL" and operands[0] > above:
            end = len(frame.stack) - (operands[0] - above - 1)
            return any(map(_is_keyed_method, frame.stack[end - 2 : end]))
        elif name in ("BUILD", "APPLY", "CALL"):
            above += 1 - (operands[1] if name == "BUILD" else operands[2] if name == "APPLY" else operands[0] + 2)
        else:
            break
    return False


def _is_keyed_method(function: Any) -> bool:
    if type(function) is types.BuiltinFunctionType:
        return issubclass(type(function.__self__), dict | set)
    return type(function) is types.MethodDescriptorType and issubclass(function.__objclass__, dict | set)
