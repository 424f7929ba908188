"""Sizes, strides and offsets: ints, or polynomials over values known only at run time.

PyTorch's shape rules need its own `SymInt`, so that is what a size is while tracing, and in the graph's fake tensors.
It becomes a `Size` when the graph is lowered, and an `ir.KernelSize` inside a kernel.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from firesteel.core import expressions
from firesteel.core.expressions import Binding, Expression, Operation, call
from firesteel.torch_private.sizes import expression_of, traced_hint, traced_size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Symbol(NamedTuple):
    """An integer that `value` gives at run time, at least `low` (None: of unknown sign). `text` sorts symbols."""

    text: str
    value: Expression
    hint: int
    low: int | None


Monomial: TypeAlias = tuple[Symbol, ...]


class Polynomial:
    """Never constant: arithmetic returns an int then. So `==` tells whether two sizes are known to be equal."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: "Size") -> "Size":
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: "Size") -> "Size":
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms(other).items():
                monomial = tuple(sorted(left + right, key=lambda part: part.text)) if right else left
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    @functools.cached_property
    def expression(self) -> Expression:
        products = [
            _folded("*", [factor] * (factor != 1 or not monomial) + [part.value for part in monomial])
            for monomial, factor in sorted(self.terms.items(), key=lambda term: _grade(term[0]), reverse=True)
        ]
        return _folded("+", products)

    def __repr__(self) -> str:
        """Python, to be an operand anywhere."""
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = repr(self.expression)
        return text if text.isidentifier() else f"({text})"


Size: TypeAlias = int | Polynomial
TracedSize: TypeAlias = int | torch.SymInt


def _folded(op: str, operands: Iterable[object]) -> Expression:
    return functools.reduce(functools.partial(Operation, op), map(expressions.expression_of, operands))


def _grade(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [symbol.text for symbol in monomial]


def _terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    return {(): size} if size else {}


def _from_terms(terms: dict[Monomial, int]) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def symbol(value: Expression, hint: int, low: int | None = None) -> Polynomial:
    return Polynomial({(Symbol(repr(value), value, hint, low),): 1})


def as_expression(size: Size) -> Expression:
    return expressions.expression_of(size) if isinstance(size, int) else size.expression


def identity(number: Any) -> Any:
    """A hashable that is equal for numbers that are certainly equal. Comparing `SymInt`s would add a guard."""
    if type(number) is int or not isinstance(number, SYMBOLIC):
        return number
    expr = expression_of(number)
    return int(expr) if expr.is_Integer else expr


def simplest(size: TracedSize) -> TracedSize:
    """An int, if that is all that a `SymInt` has turned out to be."""
    return known if type(known := identity(size)) is int else size


def times(a: Any, b: Any) -> Any:
    """`a * b` for sizes of any kind, at a fraction of the cost of `SymInt`'s own."""
    owner = a if type(a) is torch.SymInt else b
    return traced_size(owner, identity(a) * identity(b)) if type(owner) is torch.SymInt else a * b


def hint(size: Size | TracedSize) -> int:
    """A likely value. It adds no guard, so it may steer layouts and heuristics, but never values."""
    if isinstance(size, int):
        return size
    if isinstance(size, torch.SymInt):
        return traced_hint(size)
    return sum(factor * math.prod(part.hint for part in monomial) for monomial, factor in size.terms.items())


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def is_nonnegative(size: Size) -> bool:
    """True only if that can be proved."""
    if isinstance(size, int):
        return size >= 0
    if any(part.low is None for monomial in size.terms for part in monomial):
        return False
    if all(factor > 0 for factor in size.terms.values()):
        return True
    shifted: Size = 0
    for monomial, factor in size.terms.items():
        shifted = shifted + factor * product(_above_its_bound(part) + (part.low or 0) for part in monomial)
    return all(factor > 0 for factor in _terms(shifted).values())


def _above_its_bound(part: Symbol) -> Polynomial:
    """Stands for how far a symbol is above `low`."""
    return Polynomial({(Symbol(part.text, part.value, 0, 0),): 1})


def maximum(left: Size, right: Size) -> Size:
    if is_nonnegative(left - right):
        return left
    if is_nonnegative(right - left):
        return right
    low = 0 if is_nonnegative(left) or is_nonnegative(right) else None
    return symbol(call(Binding("max"), as_expression(left), as_expression(right)), max(hint(left), hint(right)), low)


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is known that nothing remains."""
    if divisor == 0:
        return None
    if isinstance(dividend, int):
        if isinstance(divisor, int):
            return None if dividend % divisor else dividend // divisor
        return None if dividend else 0
    leading = max(_terms(divisor), key=_grade)
    quotient: Size = 0
    remainder: Size = dividend
    while remainder != 0:
        monomial = max(_terms(remainder), key=_grade)
        factor, left_over = divmod(_terms(remainder)[monomial], _terms(divisor)[leading])
        parts = list(monomial)
        for part in leading:
            if part not in parts:
                return None
            parts.remove(part)
        if left_over:
            return None
        term = _from_terms({tuple(parts): factor})
        quotient, remainder = quotient + term, remainder - term * divisor
    return quotient
