"""What a graph assumes of its inputs, as guards that are worded in the user's own expressions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from firesteel.capture.guards import show
from firesteel.capture.values import Number
from firesteel.core.emitter import Emitter
from firesteel.core.expressions import Binding, Expression, Literal, Operation, Reference, call, to_python, tuple_of
from firesteel.core.guards import Condition, Guard, Origin, SourceLine
from firesteel.torch_private import capture as private

Input = tuple[Origin | Number, SourceLine | None]  # with the line that first used it


class ConditionGuards:
    """Conditions call the `inputs` by the names in `variables`."""

    def __init__(self, variables: Sequence[str], inputs: Sequence[Input], line: SourceLine | None) -> None:
        self._inputs, self._line, self._emitter = inputs, line, Emitter(max=max, min=min, repr=repr)
        self._by_name = dict(zip(variables, inputs))
        self._paths = {name: origin.path for name, (origin, _) in self._by_name.items()}

    def guard(self, index: int | None, condition: Condition) -> Guard:
        """For a condition on input number `index`, or on several."""
        if index is None:
            return self._of_several(condition)
        (origin, line), test = self._inputs[index], condition.test
        line = line or self._line
        match test:
            case Operation("==" | "is", (read, Literal(value) | Reference(value))) if _input_of(read):
                found = call(tuple, read) if type(value) is tuple else read
                return Guard(test, self._text(read), show(value), found, line)
            case Operation("not", (read,)) if _input_of(read):
                return Guard(test, self._text(read), "False", read, line)
        if _input_of(test):
            return Guard(test, self._text(test), "True", test, line)
        return Guard(test, origin.path, f"such that {condition.description}", origin.read, line)

    def _of_several(self, condition: Condition) -> Guard:
        reads = list(dict.fromkeys(_numbers_in(condition.test, set())))
        if not reads:
            return Guard(condition.test, "the inputs", f"such that {condition.description}", None, self._line)
        with private.without_torch_function():
            values = tuple(_value_of(read, self._by_name) for read in reads)
        found, value = (reads[0], values[0]) if len(reads) == 1 else (tuple_of(reads), values)
        line = self._by_name[_input_of(reads[0]) or ""][1] or self._line
        expected = f"{show(value)}, with {self._text(_spelled_out(condition.test))}"
        return Guard(condition.test, self._text(found), expected, found, line)

    def _text(self, expression: Expression) -> str:
        return to_python(expression, self._emitter, self._paths)


def _input_of(read: Expression) -> str | None:
    """The input's name, if `read` is only attributes of it and calls of them, such as `x.size(0)`."""
    match read:
        case Binding(name, None):
            return name
        case Operation("attribute", (owner, _)):
            return _input_of(owner)
        case Operation("call", (method, *arguments)) if all(type(argument) is Literal for argument in arguments):
            return _input_of(method)
    return None


def _numbers_in(test: Expression, seen: set[str]) -> Iterator[Expression]:
    """The sizes, strides and number inputs in a test, if it is arithmetic on those. It skips the variables `seen`."""
    match test:
        case Binding(_, None) | Operation("call", (Operation("attribute", (_, Literal("size" | "stride"))), _)):
            if _input_of(test):
                yield test
        case Binding(name, definition) if definition is not None and name not in seen:
            seen.add(name)
            yield from _numbers_in(definition, seen)
        case Operation("call", (Reference(function), *operands)) if function in (max, min, repr):
            for operand in operands:
                yield from _numbers_in(operand, seen)
        case Operation(op, operands) if op not in ("call", "attribute"):
            for operand in operands:
                yield from _numbers_in(operand, seen)


def _spelled_out(test: Expression, depth: int = 2) -> Expression:
    """Only the nearest definitions: a chain that uses each variable twice would double with each link."""
    match test:
        case Binding(_, definition) if definition is not None:
            return _spelled_out(definition, depth - 1) if depth else Binding("...")
        case Operation(op, operands):
            return Operation(op, *(_spelled_out(operand, depth) for operand in operands))
    return test


def _value_of(read: Expression, inputs: Mapping[str, Input]) -> Any:
    match read:
        case Binding(name):
            origin = inputs[name][0]
            return origin.hint if isinstance(origin, Number) else origin.value
        case Operation("attribute", (owner, Literal(str(name)))):
            return getattr(_value_of(owner, inputs), name)
        case Operation("call", (method, *arguments)):
            return _value_of(method, inputs)(*(_value_of(argument, inputs) for argument in arguments))
    assert isinstance(read, Literal)
    return read.value
