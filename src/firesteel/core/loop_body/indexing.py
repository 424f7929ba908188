"""Index arithmetic: sums of loop variables, floor divisions and computed values, each times a size.

There is no remainder: `x % d` is `x - d * (x // d)`, so that digits which are put back together simply cancel.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from firesteel.core.layout import stride_order
from firesteel.core.size import Size, divide_exactly, hint, is_nonnegative


class Variable:
    """A loop counter, from 0 up to `extent`."""

    __slots__ = ("extent",)

    def __init__(self, extent: Size) -> None:
        self.extent = extent


class Quotient(NamedTuple):
    """`dividend // divisor`, where the dividend is not negative."""

    dividend: "Index"
    divisor: Size


class Computed(NamedTuple):
    """The int64 value with this number in the program, from 0 up to `extent`."""

    value: int
    extent: Size


Atom: TypeAlias = Variable | Quotient | Computed


class Index:
    __slots__ = ("terms", "offset", "_hash")

    def __init__(self, terms: dict[Atom, Size], offset: Size = 0) -> None:
        self.terms = terms
        self.offset = offset
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.offset))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: "Index | Size") -> "Index":
        if isinstance(other, Index):
            return combine((self, other), (1, 1))
        return Index(self.terms, self.offset + other)

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + other * -1

    def __mul__(self, factor: Size) -> "Index":
        return combine((self,), (factor,))

    def __floordiv__(self, divisor: Size) -> "Index":
        if divisor == 1:
            return self
        whole, rest = self._separate(divisor)
        bounds = rest.bounds()
        if bounds is None or not is_nonnegative(bounds[0]):
            return Index({Quotient(self, divisor): 1})
        if is_nonnegative(divisor - 1 - bounds[1]):
            return whole
        for factor in sorted(rest.terms.values(), key=hint, reverse=True):
            left = divide_exactly(divisor, factor) if hint(factor) > 1 else None
            if left is not None:
                coarse, fine = rest._separate(factor)
                if fine.is_within(factor):
                    return whole + coarse // left
        if len(rest.terms) == 1 and rest.offset == 0:
            ((atom, factor),) = rest.terms.items()
            if isinstance(atom, Quotient) and factor == 1:
                return whole + atom.dividend // (atom.divisor * divisor)
        return whole + Index({Quotient(rest, divisor): 1})

    def __mod__(self, divisor: Size) -> "Index":
        return self - self // divisor * divisor

    def _separate(self, divisor: Size) -> tuple["Index", "Index"]:
        """`whole` and `rest` such that `self == whole * divisor + rest`."""
        whole: dict[Atom, Size] = {}
        rest: dict[Atom, Size] = {}
        for atom, factor in self.terms.items():
            quotient = divide_exactly(factor, divisor)
            if quotient is None:
                rest[atom] = factor
            else:
                whole[atom] = quotient
        if isinstance(self.offset, int) and isinstance(divisor, int) and divisor > 0:
            times: Size = self.offset // divisor
        else:
            times = divide_exactly(self.offset, divisor) or 0
        return Index(whole, times), Index(rest, self.offset - times * divisor)

    def bounds(self) -> tuple[Size, Size] | None:
        """A least and a greatest value, where no loop is empty; None if a factor's sign is unknown."""
        low = high = self.offset
        for atom, factor in self.terms.items():
            top = _greatest(atom)
            if top is None:
                return None
            if is_nonnegative(factor):
                high = high + factor * top
            elif is_nonnegative(-factor):
                low = low + factor * top
            else:
                return None
        return low, high

    def is_within(self, extent: Size) -> bool:
        bounds = self.bounds()
        return bounds is not None and is_nonnegative(bounds[0]) and is_nonnegative(extent - 1 - bounds[1])

    def is_affine(self) -> bool:
        return all(type(atom) is Variable for atom in self.terms)

    def atoms(self) -> Iterator[Atom]:
        """Those within quotients too."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient):
                yield from atom.dividend.atoms()

    def count_quotients(self) -> int:
        """How many divisions it has when written out, which is what every walk over it costs."""
        return sum(isinstance(atom, Quotient) for atom in self.atoms())

    def substitute(self, variables: Mapping[Variable, "Index"], numbers: Sequence[int] | None = None) -> "Index":
        """Replaces the variables that are listed, and renumbers computed values."""
        parts = []
        for atom in self.terms:
            if isinstance(atom, Variable):
                parts.append(variables.get(atom) or Index({atom: 1}))
            elif isinstance(atom, Quotient):
                parts.append(atom.dividend.substitute(variables, numbers) // atom.divisor)
            else:
                parts.append(Index({atom if numbers is None else Computed(numbers[atom.value], atom.extent): 1}))
        return combine(parts, list(self.terms.values()), self.offset)

    def find_split(self) -> tuple[Variable, Size] | None:
        """A variable that a division cuts through, and the extent of its lower part."""
        for quotient in self.atoms():
            if isinstance(quotient, Quotient):
                for atom, factor in quotient.dividend.terms.items():
                    if isinstance(atom, Variable):
                        lower = divide_exactly(quotient.divisor, factor if hint(factor) > 0 else -factor)
                        if lower is not None and lower != 1 and divide_exactly(atom.extent, lower) not in (None, 1):
                            return atom, lower
        return None


ZERO = Index({})


def _greatest(atom: Atom) -> Size | None:
    if not isinstance(atom, Quotient):
        return atom.extent - 1
    bounds = atom.dividend.bounds()
    if bounds is None:
        return None
    if isinstance(bounds[1], int) and isinstance(atom.divisor, int) and atom.divisor > 0:
        return bounds[1] // atom.divisor
    count = divide_exactly(bounds[1] + 1, atom.divisor)
    return bounds[1] if count is None else count - 1


def combine(indices: Sequence[Index], factors: Sequence[Size], offset: Size = 0) -> Index:
    """`offset + sum(index * factor)`."""
    terms: dict[Atom, Size] = {}
    for index, factor in zip(indices, factors):
        if factor == 0:
            continue
        if index.offset != 0:
            offset = offset + index.offset * factor
        for atom, own in index.terms.items():
            total = terms[atom] + own * factor if atom in terms else own * factor
            if total == 0:
                del terms[atom]
            else:
                terms[atom] = total
    return Index(terms, offset)


def counters(sizes: Sequence[Size]) -> tuple[list[Variable], list[Index]]:
    """New loop variables over `sizes`, and the index of each dimension. A dimension of size 1 needs no loop."""
    variables, indices = [], []
    for size in sizes:
        if size == 1:
            indices.append(ZERO)
        else:
            variables.append(Variable(size))
            indices.append(Index({variables[-1]: 1}))
    return variables, indices


def unflatten(flat: Index, sizes: Sequence[Size], strides: Sequence[Size]) -> list[Index]:
    """The position of element `flat` of a dense tensor."""
    position = [ZERO] * len(sizes)
    above = ZERO
    for dim in stride_order(strides):
        if sizes[dim] != 1:
            digits = flat // strides[dim]
            position[dim] = combine((digits, above), (1, -sizes[dim]))
            above = digits
    return position


def split(variable: Variable, lower_extent: Size) -> tuple[Variable, Variable, Index]:
    """An upper and a lower variable, and the index that stands for `variable`."""
    upper_extent = divide_exactly(variable.extent, lower_extent)
    assert upper_extent is not None
    upper, lower = Variable(upper_extent), Variable(lower_extent)
    return upper, lower, Index({upper: lower_extent, lower: 1})
