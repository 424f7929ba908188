"""The stored form of a guarded function.

Reading it takes its steps on the present call. A guard that tests an object's identity offers that object to the
table, so whatever the trace reached is found again the way the trace found it: closures and local classes too.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel.artifact.digests import Unstorable
from firesteel.artifact.document import DocumentReader, DocumentWriter
from firesteel.artifact.objects import Json, Mismatch
from firesteel.core.class_guards import ClassGuard
from firesteel.core.emitter import literal
from firesteel.core.expressions import INFIX, Binding, Expression, Literal, Operation, Reference, bindings_in
from firesteel.core.guards import Guard, GuardedFunction, identical
from firesteel.core.premises import Premise
from firesteel.torch_private.capture import without_torch_function

_OPERATIONS = frozenset({*INFIX, "attribute", "item", "call", "tuple", "not", "and", "or"})
_FIELDS = {
    GuardedFunction: "parameters steps leading results body constants pinned",
    Guard: "test subject expected found line",
}
_ASSIGN, _GUARD, _PREMISE, _ADDRESS = range(4)


def write_function(file: DocumentWriter, function: GuardedFunction) -> Json:
    """The objects that its parameters do not lead to, such as the function being compiled, are offered already."""
    for cls, known in _FIELDS.items():
        if unknown := {field.name for field in dataclasses.fields(cls)}.difference(known.split()):
            raise Unstorable(f"the store has no place for {cls.__name__}.{min(unknown)}")
    file.table.pin(origin.value for origin in function.pinned)
    steps = [_write_step(file, step) for step in function.steps]
    # An object that was pinned as the unchanging part of another is read by no step.
    tested = {found[0].key for step in function.guards if (found := _identity_test(step.test))}
    reached = [origin for origin in function.pinned if origin.reached and origin.reached.key not in tested]
    links = [[_write(file, origin.reached), file.table.offered(origin.value)] for origin in reached if origin.reached]
    for origin in function.pinned:
        file.table.needed(origin.value)
    kept = [function.parameters, function.leading, function.results, function.body]
    return {"steps": steps, "links": links, "constants": file.constants(function.constants), "rest": kept}


def write_outside_steps(file: DocumentWriter, function: GuardedFunction) -> Json:
    """Those steps that can be taken without its arguments, for `take_steps`."""
    file.table.pin(origin.value for origin in function.pinned)
    unknown, steps = set(function.parameters), []
    for step in function.steps:
        expression, mark = step.test if isinstance(step, Guard) else step.definition, file.table.mark()
        if expression is not None and unknown.isdisjoint(binding.name for binding in bindings_in(expression)):
            try:
                steps.append(_write_step(file, Guard(expression, str(step)) if isinstance(step, Guard) else step))
                continue
            except Unstorable:  # It needs an object that only the arguments lead to.
                file.table.roll_back(mark)
        if isinstance(step, Binding):
            unknown.add(step.name)
    return steps


def _identity_test(test: Expression) -> tuple[Expression, object] | None:
    """The read and the object, if the test is that they are the same, or else equal constants."""
    match test:
        case Operation("is", (read, Reference(value))):
            return read, value
        case Operation("or", (Operation("is", (read, Reference(value))), Operation("call", (Reference(other), *_)))):
            return (read, value) if other is identical else None
    return None


def _write_step(file: DocumentWriter, step: Binding | Guard) -> Json:
    if type(step) is Binding and step.definition is not None:
        return [_ASSIGN, _write(file, step.definition), step.name]
    if type(step) is not Guard:
        raise Unstorable(f"the store has no place for a step of the kind {type(step).__name__}")
    if type(step.test) is Reference and type(premise := step.test.value) is Premise:
        if premise.test is None:
            raise Unstorable(premise.description)
        kind = _PREMISE if premise.address is None else _ADDRESS
        if premise.address is not None:
            file.addresses.append(premise.address)
        return [kind, _write(file, premise.test), premise.address, step.subject, step.expected, None, None]
    for operand in _references(step.test):
        if type(operand) is ClassGuard:
            file.table.expect(operand)
    offer = None
    if found := _identity_test(step.test):
        offer = [_write(file, found[0]), file.table.offered(found[1])]
    test, shown = _write(file, step.test), step.found and _write(file, step.found)
    return [_GUARD, test, offer, step.subject, step.expected, shown, step.line]


def _references(expression: Expression) -> list[object]:
    if type(expression) is Operation:
        return [value for operand in expression.operands for value in _references(operand)]
    return [expression.value] if type(expression) is Reference else []


def _write(file: DocumentWriter, expression: Expression, compared: bool = False) -> Json:
    """A variable is its name, an object its position in the table, and all else a list."""
    if type(expression) is Binding:
        return expression.name
    if type(expression) is Reference:
        return file.table.needed(expression.value, may_copy=compared)
    if type(expression) is Literal:
        return ["literal", file.data(expression.value)]
    if type(expression) is not Operation or expression.op not in _OPERATIONS:
        raise Unstorable(f"the store has no place for the guard {expression!r}")
    callee = expression.operands[0] if expression.op == "call" else None
    compared = expression.op == "==" or (type(callee) is Reference and _only_compares(callee.value))
    return [expression.op, *[_write(file, operand, compared) for operand in expression.operands]]


def _only_compares(function: object) -> bool:
    return type(function) is type(identical) and function.__code__.co_name in ("identical", "flattens_to")


class StepTaker:
    """Takes stored steps on the values of this process. `variables` ends up with all that they have read."""

    def __init__(self, file: DocumentReader, variables: Mapping[str, object]) -> None:
        self._file, self._get = file, file.table.get
        self.variables = dict(variables)

    def take(self, steps: Sequence[Json]) -> None:
        value, variables = self.value, self.variables
        for step in steps:
            if step[0] == _ASSIGN:
                variables[step[2]] = value(step[1])
                continue
            if step[0] == _ADDRESS:
                self._file.addresses[step[2]] = value(step[1])
                continue
            if (offer := step[2]) is not None:
                try:
                    self._file.table.offer(offer[1], value(offer[0]))
                except Mismatch as mismatch:
                    raise Mismatch(f"{step[3]}: {mismatch}") from None
            if not value(step[1]):
                raise Mismatch(f"it no longer holds that {' is '.join(filter(None, step[3:5]))}")

    def value(self, stored: Json) -> Any:
        if type(stored) is str:
            return self.variables[stored]
        if type(stored) is int:
            return self._get(stored)
        op, value = stored[0], self.value
        if op == "literal":
            return self._file.literal(stored[1])
        if op == "call":
            return value(stored[1])(*map(value, stored[2:]))
        if op == "attribute":
            return getattr(value(stored[1]), stored[2][1])
        if op == "item":
            return value(stored[1])[value(stored[2])]
        if op == "tuple":
            return tuple(map(value, stored[1:]))
        if op == "not":
            return not value(stored[1])
        result = value(stored[1])
        for operand in stored[2:]:
            if op in INFIX:
                result = INFIX[op](result, value(operand))
            elif bool(result) == (op == "and"):
                result = value(operand)
        return result


def take_steps(file: DocumentReader, stored: Json, arguments: Sequence[object]) -> dict[str, object]:
    """Binds the objects of a stored function, and returns what its steps read. Raises `Mismatch` if one fails."""
    parameters, leading, *_ = stored["rest"]
    taker, steps = StepTaker(file, dict(zip(parameters, arguments))), stored["steps"]
    taker.take(steps[:leading])
    with without_torch_function():
        taker.take(steps[leading:])
    for read, position in stored["links"]:
        file.table.offer(position, taker.value(read))
    return taker.variables


def read_function(file: DocumentReader, stored: Json) -> GuardedFunction:
    """After `take_steps`."""
    bindings: dict[str, Binding] = {}

    def expression(part: Json) -> Expression:
        if type(part) is str:
            return bindings.get(part) or Binding(part)
        if type(part) is int:
            return Reference(file.table.get(part))
        if part[0] == "literal":
            return Literal(value := file.literal(part[1]), str(literal(value)))
        return Operation(part[0], *map(expression, part[1:]))

    steps: list[Binding | Guard] = []
    for kind, first, *rest in stored["steps"]:
        if kind == _ASSIGN:
            steps.append(bindings.setdefault(rest[0], Binding(rest[0], expression(first))))
        else:
            _, subject, expected, found, line = rest
            first = first if kind == _GUARD else ["literal", True]
            shown = None if found is None else expression(found)
            steps.append(Guard(expression(first), subject, expected, shown, line and (file.file(line[0]), line[1])))
    parameters, leading, results, body = stored["rest"]
    if file.addresses:
        moved = {str(old): str(new) for old, new in file.addresses.items()}
        body = [re.sub(r"(?<![\w.'])\d+\b", lambda number: moved.get(number[0], number[0]), line) for line in body]
    return GuardedFunction(parameters, steps, leading, results, body, file.constants(stored["constants"]))
