"""The stored form of the steps of a guarded function: how to write them, take them, and have them back as data.

A guard that tests an object's identity offers that object to the table. So whatever the trace reached is found again
the way the trace found it, closures and local classes too.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from firesteel.artifact.digests import Unstorable
from firesteel.artifact.document import DocumentReader, DocumentWriter
from firesteel.artifact.objects import Json, Mismatch
from firesteel.core.class_guards import ClassGuard
from firesteel.core.collection import without_collection
from firesteel.core.emitter import literal
from firesteel.core.expressions import INFIX, Binding, Expression, Literal, Operation, Reference, bindings_in
from firesteel.core.guards import Guard, LazySteps, identical
from firesteel.core.premises import Premise

_OPERATIONS = frozenset({*INFIX, "attribute", "item", "call", "tuple", "not", "and", "or"})
_PER_LINE = 256
_ASSIGN, _GUARD, PREMISE, _ADDRESS = range(4)


def identity_test(test: Expression) -> tuple[Expression, object] | None:
    """The read and the object, if the test is that they are the same, or else equal constants."""
    match test:
        case Operation("is", (read, Reference(value))):
            return read, value
        case Operation("or", (Operation("is", (read, Reference(value))), Operation("call", (Reference(other), *_)))):
            return (read, value) if other is identical else None
    return None


def write_step(file: DocumentWriter, step: Binding | Guard) -> Json:
    if type(step) is Binding and step.definition is not None:
        return [_ASSIGN, write_expression(file, step.definition), step.name]
    if type(step) is not Guard:
        raise Unstorable(f"the store has no place for a step of the kind {type(step).__name__}")
    if type(step.test) is Reference and type(premise := step.test.value) is Premise:
        if premise.test is None:
            raise Unstorable(premise.description)
        kind = PREMISE if premise.address is None else _ADDRESS
        if premise.address is not None:
            file.addresses.append(premise.address)
        return [kind, write_expression(file, premise.test), premise.address, step.subject, step.expected, None, None]
    if type(step.found) is Reference and type(step.found.value) is ClassGuard:
        file.table.expect(step.found.value)
    offer, read = None, None
    if found := identity_test(step.test):
        read = found[0]
        offer = [write_expression(file, read), file.table.offered(found[1])]
    is_only_offer = offer is not None and type(step.test) is Operation and step.test.op == "is"  # as most guards are
    test = ["is", *offer] if offer and is_only_offer else write_expression(file, step.test)
    shown = offer[0] if offer and step.found is read else step.found and write_expression(file, step.found)
    return [_GUARD, test, offer, step.subject, step.expected, shown, step.line]


def binds(stored: Json, guard: Guard, new: range) -> bool:
    """Whether a step has to be taken to find an address, or the objects at the positions `new`."""
    if stored[0] == _ADDRESS:
        return True
    return bool(new) and (not any(bindings_in(guard.test)) or (stored[2] is not None and stored[2][1] in new))


def references(expression: Expression) -> list[object]:
    if type(expression) is Operation:
        return [value for operand in expression.operands for value in references(operand)]
    return [expression.value] if type(expression) is Reference else []


def write_expression(file: DocumentWriter, expression: Expression, compared: bool = False) -> Json:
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
    written: list[Json] = [expression.op]
    for each in expression.operands:
        if type(each) is Binding:
            written.append(each.name)
        elif type(each) is Literal and type(each.value) is str:  # With variables, these are most operands.
            written.append(["literal", each.value])
        else:
            written.append(write_expression(file, each, compared))
    return written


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


class StoredSteps(LazySteps):
    """`lines` come from `as_lines`. The objects are bound already."""

    def __init__(self, file: DocumentReader, lines: bytes, count: int) -> None:
        self._file, self._lines, self._count = file, lines, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def guard(self, index: int) -> Guard:
        for line in self._lines.splitlines():
            count, _, steps = line.partition(b" ")
            if index < int(count):
                return self._guard([step for step in json.loads(steps) if step[0] != _ASSIGN][index], {})
            index -= int(count)
        raise IndexError(index)

    @functools.cached_property
    @without_collection()
    def _steps(self) -> list[Binding | Guard]:
        bindings: dict[str, Binding] = {}
        steps: list[Binding | Guard] = []
        for step in parsed(self._lines):
            if step[0] == _ASSIGN:
                bindings[step[2]] = Binding(step[2], self._expression(step[1], bindings))
            steps.append(bindings[step[2]] if step[0] == _ASSIGN else self._guard(step, bindings))
        return steps

    def _guard(self, step: Json, bindings: dict[str, Binding]) -> Guard:
        kind, test, _, subject, expected, found, line = step
        test = self._expression(test if kind == _GUARD else ["literal", True], bindings)
        shown = None if found is None else self._expression(found, bindings)
        return Guard(test, subject, expected, shown, line and (self._file.file(line[0]), line[1]))

    def _expression(self, part: Json, bindings: dict[str, Binding]) -> Expression:
        if type(part) is str:
            return bindings.get(part) or Binding(part)
        if type(part) is int:
            return Reference(self._file.table.get(part))
        if part[0] == "literal":
            return Literal(value := self._file.literal(part[1]), str(literal(value)))
        return Operation(part[0], *[self._expression(operand, bindings) for operand in part[1:]])


def as_lines(steps: Sequence[Json]) -> bytes:
    """Each line has some steps, after the number of guards among them. So one guard can be read without the rest."""
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    groups = (steps[start : start + _PER_LINE] for start in range(0, len(steps), _PER_LINE))
    return "\n".join(f"{sum(step[0] != _ASSIGN for step in group)} {encode(group)}" for group in groups).encode()


def parsed(lines: bytes) -> list[Json]:
    return [step for line in lines.splitlines() for step in json.loads(line.partition(b" ")[2])]
