"""Native calls whose results hold in this process alone, because they depend on addresses or on hashes of strings.

A segment that has one is not stored. An `id` that serves only as a key is the exception: the store replaces it.
"""

from __future__ import annotations

import copy
import operator
import types
from typing import TYPE_CHECKING, Any

from firesteel.core.expressions import call
from firesteel.core.premises import address_premise, premise
from firesteel.interpreter import Frame

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

SETS = frozenset({set, frozenset})
_NUMBERS = (int, float, bool)
_HOLDING = frozenset("len isinstance append add __setitem__ setdefault get set __get__ __set__ __eq__ __ne__".split())
_BY_KEY = (operator.getitem, operator.setitem, operator.delitem, operator.contains, operator.eq, operator.ne)
_COMPUTES = "it computes with an id, and ids differ between processes"


def note_sets(tracer: Tracer, owner: str, name: str, args: tuple[Any, ...]) -> None:
    if name not in _HOLDING and (owner not in ("set", "frozenset") or name in ("__iter__", "__repr__", "pop")):
        for items in (tracer.heap.contents(arg) for arg in args if type(arg) in SETS):
            if len(items) > 1 and any(type(item) not in _NUMBERS or item in tracer.heap.addresses for item in items):
                tracer.guards.require(*premise("it follows the order of a set, which differs between processes"))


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
