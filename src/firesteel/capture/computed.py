"""Values that differ between calls, and that the guards can compute: numbers, strings, and the sizes of inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.values import Number, Text
from firesteel.core.class_guards import module_of
from firesteel.core.expressions import INFIX, Binding, Expression, Operation, call, tuple_of
from firesteel.core.guards import attempt
from firesteel.interpreter import MISSING

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer  # a circle, of types only

_ERRORS = (ArithmeticError, LookupError, ValueError)


def expression(tracer: Tracer, value: object) -> Expression | None:
    """How the guards compute or name a value, or None if only running the call can give it."""
    if type(value) is Text:
        if value.kwargs or not values.has_fixed_identity(value.function) or not _is_immutable(value.args):
            return None
        parts = [expression(tracer, arg) for arg in value.args]
        if not all(parts):
            return None
        is_read = value.function is str and type(value.args[0]) is Number and type(value.args[0].hint) is str
        return parts[0] if is_read else call(value.function, *parts)
    if type(value) is torch.SymInt:
        return _size(tracer, value)
    if type(value) is torch.Size or (type(value) is tuple and id(value) not in tracer.guards.origins):
        parts = [expression(tracer, item) for item in value]
        if not all(parts):
            return None
        return tuple_of(parts) if type(value) is tuple else call(torch.Size, tuple_of(parts))
    return tracer.heap.expression(value)


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in values.SCALARS or type(value) in values.VARYING


def _size(tracer: Tracer, size: torch.SymInt) -> Expression | None:
    """The graph's conditions come after all other guards, so this relies on none of them."""
    recorder, tensors = tracer.recorder, tracer.tensors
    is_backward = tracer.locks is None
    if is_backward or tracer.modes.modes_on_entry or not recorder.tape.symbols.is_backed(size):
        return None
    inputs = dict(zip(recorder.inputs.variables, tensors.inputs))
    ordinary = (torch.Tensor, torch.nn.Parameter)
    named: dict[str, Expression | None] = {}

    def restated(part: Expression) -> Expression | None:
        if type(part) is Binding:
            if part.definition is not None:
                if part.name not in named:  # once, or a chain of sizes would double with each link
                    found = restated(part.definition)
                    named[part.name] = found and tracer.guards.load(found)
                return named[part.name]
            source = inputs[part.name]
            if isinstance(source, Number):
                return source.read
            if type(source.value) not in ordinary:
                return None
            rank, found = source.value.dim(), source.read.method("dim")
            tracer.guards.require(found.equals(rank), f"{source.path}.dim()", str(rank), found)
            return source.read
        if type(part) is not Operation:
            return part
        operands = [restated(operand) for operand in part.operands]
        if not all(operands):
            return None
        if part.op in ("//", "%"):
            return call(attempt, INFIX[part.op], ZeroDivisionError, 0, *operands)
        return Operation(part.op, *operands)

    found = restated(recorder.tape.symbols.expression(size))
    return found and tracer.guards.load(found)


def evaluate(tracer: Tracer, function: Callable[..., object], args: tuple[object, ...]) -> Any:
    """A pure function of numbers and strings, called by Python itself among the guards.

    A bool that it gives becomes a guard, and a number or string varies in its turn. Otherwise the arguments are fixed.
    """
    operands = [expression(tracer, arg) for arg in args] if _is_plain(args) else [None]
    result = attempt(function, (*_ERRORS, TypeError), MISSING, *values.present(args)) if all(operands) else MISSING
    if result is NotImplemented:
        return result
    parts = result if type(result) is list or type(result) is tuple else [result]
    if not all(type(part) is str or _is_truth(part) or values.is_number_type(type(part)) for part in parts):
        return tracer.heap.fresh(tracer.real(function, *tracer.plain(args, function)))
    guards = tracer.guards
    read = guards.load(call(attempt, function, _ERRORS, MISSING, *operands))
    path = f"{function.__name__.strip('_')}({', '.join(map(_path, args))})"

    def placeholder(value: object, read: Expression, path: str) -> object:
        if _is_truth(value):
            guards.require_same(read, value, path)
            return value
        return guards.varying(value, read, path)

    if parts is not result:
        return placeholder(result, read, path)
    guards.require_type(read, type(result), path)
    guards.require_length(read, len(parts), f"len({path})")
    items = type(result)(placeholder(part, read.item(i), f"{path}[{i}]") for i, part in enumerate(parts))
    return tracer.heap.fresh(items)


def is_among(tracer: Tracer, key: object, keys: Mapping[object, object] | set[object] | frozenset[object]) -> Any:
    """Whether a varying key is one of some constants, or MISSING if the key has to be fixed to tell."""
    if type(key) not in values.VARYING or not all(type(each) in (int, str) for each in keys):
        return MISSING
    return evaluate(tracer, operator.contains, (tuple(sorted(keys, key=repr)), key))


def _is_truth(value: object) -> bool:
    """NumPy's two bools are single objects too."""
    return type(value).__name__ in ("bool", "bool_") and module_of(type(value)) in ("builtins", "numpy")


def _is_plain(value: object) -> bool:
    """Whether native code may be given what a value is at present."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return _is_immutable(value) or values.is_number_type(type(value))


def _path(value: object) -> str:
    if type(value) is Text:
        return _path(value.args[0]) if value.function is str else "a string"
    return (value.path if type(value) is Number else repr(value))[:40]
