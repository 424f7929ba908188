"""The stored form of a guarded function.

A model has tens of thousands of steps, and most lead to objects that an earlier step has met. So the reader takes by
itself only those that bring new objects, and then lets the function's own bytecode check them all.
"""

import dataclasses
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from firesteel.artifact.digests import Unstorable
from firesteel.artifact.document import DocumentReader, DocumentWriter
from firesteel.artifact.objects import Json, Mismatch
from firesteel.artifact.steps import (
    PREMISE,
    StepTaker,
    StoredSteps,
    as_lines,
    binds,
    identity_test,
    parsed,
    references,
    write_expression,
    write_step,
)
from firesteel.core.class_guards import ClassGuard
from firesteel.core.emitter import PythonFunction, define
from firesteel.core.expressions import Binding, Expression, bindings_in
from firesteel.core.guards import Guard, GuardedFunction, Miss
from firesteel.torch_private.capture import without_torch_function

_FIELDS = {
    GuardedFunction: "parameters steps leading results body constants pinned",
    Guard: "test subject expected found line",
}
_BEFORE_THE_GRAPH = ("generators = save_generators(", "context = ", "try:")
_GRAPH = "    out = program("


def write_function(file: DocumentWriter, function: GuardedFunction) -> Json:
    """The objects that its parameters do not lead to, such as the function being compiled, are offered already."""
    for cls, known in _FIELDS.items():
        if unknown := {field.name for field in dataclasses.fields(cls)}.difference(known.split()):
            raise Unstorable(f"the store has no place for {cls.__name__}.{min(unknown)}")
    table = file.table
    table.pin(origin.value for origin in function.pinned)
    steps, bringing = [], set()
    for place, step in enumerate(function.steps):
        before = table.mark()
        steps.append(write_step(file, step))
        if isinstance(step, Guard) and binds(steps[-1], step, range(before, table.mark())):
            bringing.add(place)
    # An object that was pinned as the unchanging part of another is read by no step.
    before, tested = table.mark(), {found[0].key for step in function.guards if (found := identity_test(step.test))}
    reached = [
        (each.reached, each.value) for each in function.pinned if each.reached and each.reached.key not in tested
    ]
    links = [[write_expression(file, read), table.offered(value)] for read, value in reached]
    can_skip = table.mark() == before and _can_probe(function) and all(step[0] != PREMISE for step in steps)
    for origin in function.pinned:
        table.needed(origin.value)
    return {
        "steps": [file.blob(as_lines(steps)), len(steps)],
        "some steps": [steps[place] for place in _needed_for(function, bringing)] if can_skip else None,
        "links": links,
        "constants": file.constants(function.constants),
        "python": file.data(function.python()),
        "rest": [function.parameters, function.leading, function.results, function.body],
    }


def _can_probe(function: GuardedFunction) -> bool:
    """Whether it takes all its steps, and does nothing else, before it calls its graph."""
    first = next((line for line in function.body if not line.startswith(_BEFORE_THE_GRAPH)), "")
    return first.startswith(_GRAPH) and function.leading == len(function.steps)


def _needed_for(function: GuardedFunction, places: set[int]) -> list[int]:
    """Those steps, the assignments that they need, and the guards that make these safe."""

    def variables(*parts: Expression | None) -> set[str]:
        return {binding.name for part in parts if part is not None for binding in bindings_in(part)}

    steps, needed, chosen = function.steps, set(function.parameters), set(places)
    for place in reversed(range(len(steps))):
        step = steps[place]
        if isinstance(step, Binding) and (place in places or step.name in needed):
            chosen.add(place)
            needed |= variables(step, step.definition)
        elif isinstance(step, Guard) and place in places:
            needed |= variables(step.test, getattr(getattr(step.test, "value", None), "test", None))
    for place, step in enumerate(steps):
        if isinstance(step, Guard) and (first := next(bindings_in(step.test), None)) and first.name in needed:
            chosen.update([place] if variables(step.test) <= needed else [])
    return sorted(chosen)


def write_outside_steps(file: DocumentWriter, function: GuardedFunction) -> Json:
    """Those steps that can be taken without its arguments, for a `StepTaker`."""
    file.table.pin(origin.value for origin in function.pinned)
    unknown, steps = set(function.parameters), []
    pinned = {id(origin.value) for origin in function.pinned if type(origin.value) is not types.BuiltinFunctionType}

    def is_program_state(value: object) -> bool:
        """PyTorch's modes are left out, since a backward runs under other modes than its forward."""
        return id(value) in pinned or type(value) is ClassGuard

    for step in function.steps:
        expression, mark = step.test if isinstance(step, Guard) else step.definition, file.table.mark()
        needs = {binding.name for binding in bindings_in(expression)} if expression else set()
        is_of_program = needs or (expression and any(map(is_program_state, references(expression))))
        if expression is not None and is_of_program and unknown.isdisjoint(needs):
            try:
                steps.append(write_step(file, Guard(expression, str(step)) if isinstance(step, Guard) else step))
                continue
            except Unstorable:  # It needs an object that only the arguments lead to.
                file.table.roll_back(mark)
        if isinstance(step, Binding):
            unknown.add(step.name)
    return steps


class BoundFunction(NamedTuple):
    function: GuardedFunction
    read: Iterable[object]  # by its steps


def read_function(file: DocumentReader, stored: Json, arguments: Sequence[object]) -> BoundFunction:
    """Binds every object of the file. Raises `Mismatch` unless each guard passes on these arguments."""
    parameters, leading, results, body = stored["rest"]
    lines, taker = file.blob(stored["steps"][0]), StepTaker(file, dict(zip(parameters, arguments)))
    if stored["some steps"] is not None:
        taker.take(stored["some steps"])
    else:
        every = parsed(lines)
        taker.take(every[:leading])
        with without_torch_function():
            taker.take(every[leading:])
        _check_links(file, taker, stored["links"])
    steps, python = StoredSteps(file, lines, stored["steps"][1]), file.data(stored["python"])
    if stored["some steps"] is not None:
        taker.variables.update(_probe(python, arguments, steps))
        _check_links(file, taker, stored["links"])
    constants, body = file.constants(stored["constants"]), [*map(file.with_addresses, body)]
    function = GuardedFunction(parameters, steps, leading, results, body, constants)
    return BoundFunction(function.written_as(python), taker.variables.values())


def _check_links(file: DocumentReader, taker: StepTaker, links: Json) -> None:
    for read, position in links:
        file.table.offer(position, taker.value(read))


class _Passed(Exception):
    pass


def _probe(python: PythonFunction, arguments: Sequence[object], steps: StoredSteps) -> Mapping[str, object]:
    """Runs the function up to its graph, and returns its variables."""
    variables: dict[str, object] = {}

    def program(*inputs: object) -> NoReturn:
        variables.update(sys._getframe(1).f_locals)
        raise _Passed

    nothing = dict.fromkeys(("save_generators", "restore_generators", "failed"), lambda _: None)
    result = define(python, program=program, **nothing)(*arguments)
    if type(result) is Miss:
        raise Mismatch(f"it no longer holds that {steps.guard(result.index)}")
    return variables
