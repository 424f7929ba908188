"""Sizes, strides and offsets: ints, or polynomials over values known only at run time."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias


class Symbol(NamedTuple):
    """An integer that the Python expression `text` gives at run time, at least `low` (None: of unknown sign)."""

    text: str
    hint: int
    low: int | None


Monomial: TypeAlias = tuple[Symbol, ...]


class Polynomial:
    """Never constant: arithmetic returns an int then. So `==` tells whether two sizes are known to be equal."""

    __slots__ = ("terms", "_hash")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: "Dim") -> "Dim":
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms(other).items():
                monomial = tuple(sorted(left + right, key=_symbol_text)) if right else left
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __repr__(self) -> str:
        """A Python expression."""
        products = [
            "*".join([str(factor)] * (factor != 1 or not monomial) + [symbol.text for symbol in monomial])
            for monomial, factor in sorted(self.terms.items(), key=lambda term: _grade(term[0]), reverse=True)
        ]
        return products[0] if len(products) == 1 else f"({' + '.join(products)})"


Dim: TypeAlias = int | Polynomial


def _symbol_text(symbol: Symbol) -> str:
    return symbol.text


def _grade(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [symbol.text for symbol in monomial]


def _terms(size: Dim) -> dict[Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    return {(): size} if size else {}


def _from_terms(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def symbol(text: str, hint: int, low: int | None = None) -> Polynomial:
    return Polynomial({(Symbol(text, hint, low),): 1})


def hint(size: Dim) -> int:
    """A likely value, for heuristics only."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(part.hint for part in monomial) for monomial, factor in size.terms.items())


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def is_nonnegative(size: Dim) -> bool:
    """True only if that can be proved."""
    if isinstance(size, int):
        return size >= 0
    if any(part.low is None for monomial in size.terms for part in monomial):
        return False
    if all(factor > 0 for factor in size.terms.values()):
        return True
    shifted: Dim = 0
    for monomial, factor in size.terms.items():
        shifted = shifted + factor * product(symbol(part.text, 0, 0) + (part.low or 0) for part in monomial)
    return all(factor > 0 for factor in _terms(shifted).values())


def maximum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(left - right):
        return left
    if is_nonnegative(right - left):
        return right
    low = 0 if is_nonnegative(left) or is_nonnegative(right) else None
    return symbol(f"max({left}, {right})", max(hint(left), hint(right)), low)


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is known that nothing remains."""
    if divisor == 0:
        return None
    if isinstance(dividend, int):
        if isinstance(divisor, int):
            return None if dividend % divisor else dividend // divisor
        return None if dividend else 0
    leading = max(_terms(divisor), key=_grade)
    quotient: Dim = 0
    remainder: Dim = dividend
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


def dense_strides(sizes: Sequence[Dim], order: Iterable[int] | None = None) -> tuple[Dim, ...]:
    """Strides without gaps, with the dimensions of `order` from outermost to innermost."""
    strides: list[Dim] = [1] * len(sizes)
    step: Dim = 1
    for dim in reversed(range(len(sizes)) if order is None else list(order)):
        strides[dim] = step
        step = step * (sizes[dim] if sizes[dim] != 0 else 1)
    return tuple(strides)


def stride_order(strides: Sequence[Dim]) -> list[int]:
    """Dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def same_strides(sizes: Sequence[Dim], left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    """Whether both address the same elements."""
    return left == right or 0 in sizes or all(size == 1 or a == b for size, a, b in zip(sizes, left, right))


def is_dense(sizes: Sequence[Dim], strides: Sequence[Dim]) -> bool:
    return same_strides(sizes, strides, dense_strides(sizes, stride_order(strides)))


def span(sizes: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    """How many elements of storage a tensor needs, unless a symbolic size turns out to be 0."""
    if 0 in sizes:
        return 0
    result: Dim = 1
    for size, stride in zip(sizes, strides):
        result = result + (size - 1) * stride
    return result


def reshape_strides(sizes: Sequence[Dim], strides: Sequence[Dim], new_sizes: Sequence[Dim]) -> tuple[Dim, ...] | None:
    """The strides that show the same elements under `new_sizes`, or None if none are known."""
    runs: list[tuple[Dim, Dim]] = []  # (length, stride) of evenly spaced elements, the innermost last
    for size, stride in zip(sizes, strides):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    if len(runs) <= 1 or 0 in sizes:
        step = runs[0][1] if runs and 0 not in sizes else 1
        return tuple(stride * step for stride in dense_strides(new_sizes))
    result: list[Dim] = []
    length, step = runs.pop()
    for size in reversed(new_sizes):
        if length == 1 and size != 1 and runs:
            length, step = runs.pop()
        left = divide_exactly(length, size)
        if left is None:
            return None
        result.append(step)
        length, step = left, step * size
    return tuple(reversed(result))
