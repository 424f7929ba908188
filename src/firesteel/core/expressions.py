"""Reads of Python objects and tests on them, as trees. Guards are made of these.

Wherever an expression is expected, any other object stands for itself: as a `Literal` if it has one, else as a
`Reference`.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

from firesteel.core.emitter import Emitter, literal, tuple_text

INFIX: dict[str, Callable[..., object]] = {
    "is": operator.is_,
    "is not": operator.is_not,
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge},
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv},
    **{"%": operator.mod, "&": operator.and_, "|": operator.or_},
}
_LONGEST_NAME = 64
_WITH_LITERALS = (str, int, float, tuple)
_NEED_BRACKETS = frozenset({*INFIX, "and", "or", "not"})


class Expression:
    """Expressions with equal keys compute the same thing."""

    __slots__ = ("key",)
    key: Hashable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return to_python(self, Emitter())

    def attribute(self, name: str) -> "Expression":
        return Operation("attribute", self, name) if name.isidentifier() else call(getattr, self, name)

    def method(self, name: str, *arguments: object) -> "Expression":
        return call(self.attribute(name), *arguments)

    def item(self, key: object) -> "Expression":
        return Operation("item", self, key)

    def equals(self, other: object) -> "Expression":
        return Operation("==", self, other)

    def is_(self, other: object) -> "Expression":
        is_ready = other is None or type(other) is bool or type(other) in _NODES
        return Operation("is", self, other if is_ready else Reference(other))

    def has_type(self, cls: type) -> "Expression":
        return call(type, self).is_(cls)


class Binding(Expression):
    """A variable that holds `definition`. Without one, its value is given: it is an argument, or a graph's input."""

    __slots__ = __match_args__ = ("name", "definition")

    def __init__(self, name: str, definition: Expression | None = None) -> None:
        self.key = self.name = name
        self.definition = definition


class Literal(Expression):
    """A constant that is written out as `text`, so that any equal one will do."""

    __slots__ = __match_args__ = ("value", "text")

    def __init__(self, value: object, text: str) -> None:
        self.key, self.value, self.text = ("literal", text), value, text


class Reference(Expression):
    """This very object."""

    __slots__ = __match_args__ = ("value",)

    def __init__(self, value: object) -> None:
        self.key, self.value = id(value), value


class Operation(Expression):
    """`op` is "attribute", "item", "call", "tuple", "not", "and", "or", or one of `INFIX`, as in Python."""

    __slots__ = __match_args__ = ("op", "operands")

    def __init__(self, op: str, *operands: object) -> None:
        self.op, self.operands = op, tuple(map(expression_of, operands))
        self.key = (op, *[operand.key for operand in self.operands])


_NODES = (Binding, Operation, Reference, Literal)


def expression_of(value: object) -> Expression:
    # `isinstance` could ask a user's object for its `__class__`.
    if type(value) is Binding or type(value) is Operation or type(value) is Reference or type(value) is Literal:
        return value
    if (type(value) is str and len(value) < _LONGEST_NAME) or value is None or type(value) is bool:
        return _common(value)
    return _constant(value) if type(value) in _WITH_LITERALS else Reference(value)


def _constant(value: object) -> Expression:
    text = literal(value)
    return Reference(value) if text is None else Literal(value, text)


_common = functools.lru_cache(4096)(_constant)


def call(function: object, *arguments: object) -> Expression:
    return Operation("call", function, *arguments)


def tuple_of(items: Iterable[object]) -> Expression:
    made = Operation("tuple", *items)
    known = tuple(item.value for item in made.operands if type(item) is Literal)
    return expression_of(known) if len(known) == len(made.operands) else made


def bindings_in(expression: Expression) -> Iterator[Binding]:
    if type(expression) is Binding:
        yield expression
    elif type(expression) is Operation:
        for operand in expression.operands:
            yield from bindings_in(operand)


def dependencies(expression: Expression, seen: set[str]) -> Iterator[Binding]:
    """The variables behind an expression, each after those that define it. It skips, and adds to, the names `seen`."""
    for binding in bindings_in(expression):
        if binding.name not in seen:
            seen.add(binding.name)
            if binding.definition is not None:
                yield from dependencies(binding.definition, seen)
            yield binding


def to_python(expression: Expression, emitter: Emitter, renamed: Mapping[str, str] | None = None) -> str:
    """`renamed` gives other code for some of the variables."""
    if type(expression) is not Operation:
        return _parts((expression,), emitter, renamed)[0]
    op, operands = expression.op, expression.operands
    if op == "attribute" and type(name := operands[1]) is Literal:
        return f"{_parts(operands[:1], emitter, renamed)[0]}.{name.value}"
    parts = _parts(operands, emitter, renamed)
    if op == "call":
        return f"{parts[0]}({', '.join(parts[1:])})"
    if op == "item":
        return f"{parts[0]}[{parts[1]}]"
    if op == "tuple":
        return tuple_text(parts)
    return f"not {parts[0]}" if op == "not" else f" {op} ".join(parts)


def _parts(operands: Iterable[Expression], emitter: Emitter, renamed: Mapping[str, str] | None) -> list[str]:
    parts = []
    for each in operands:
        if type(each) is Binding:
            parts.append(each.name if renamed is None else renamed.get(each.name, each.name))
        elif type(each) is Literal:
            parts.append(each.text)
        elif type(each) is Reference:
            parts.append(emitter.name(each.value))
        else:
            assert type(each) is Operation
            text = to_python(each, emitter, renamed)
            parts.append(f"({text})" if each.op in _NEED_BRACKETS else text)
    return parts
