"""A group of loops that share one nest, and the test of whether one more fits in.

Two loops are lined up by a buffer that both touch: their variables are matched so that both touch the same element in
the same iteration, splitting variables where one loop sees as two dimensions what the other sees as one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from firesteel.core.layout import dense_strides
from firesteel.core.loop_body.indexing import Index, Variable, split
from firesteel.core.loop_body.program import Address, BodyBuilder, index_of
from firesteel.core.loop_body.tensors import Loop
from firesteel.core.size import Size, divide_exactly, hint, is_nonnegative, product

_MOST_INSTRUCTIONS = 500
_MOST_BUFFERS = 24
_LONG_ROW = 1 << 14  # elements; a row this long is worth splitting among threads
_FEW_ROWS, _FEW_ROWS_ON_GPU = 4, 64
_LONG_COLUMN, _LONG_COLUMN_ON_GPU = 32, 257  # a tile of shorter columns is still cached for a second pass
_CACHED_SLAB = 1 << 15  # elements; so are longer ones, in each of many matrices that are no larger than this
_ROWS_IN_CHUNK = range(64, 7, -1)
_WORTH_A_REMAINDER = 1 << 18  # elements; rows that fill no whole chunk need a second kernel

Variables = frozenset[Variable]


def likely_size(variables: Iterable[Variable]) -> int:
    return hint(product(variable.extent for variable in variables))


def coverage(index: Index) -> int:
    """How many different values the index is likely to take."""
    return likely_size({atom for atom in index.atoms() if isinstance(atom, Variable)})


def split_at_divisions(loop: Loop) -> Loop:
    """Splits each variable that a division cuts through, which removes the division. A scan keeps its one loop."""
    while True:
        indices = [index for index in map(index_of, loop.instructions) if index is not None and not index.is_affine()]
        splits = filter(None, map(Index.find_split, indices))
        found = next((each for each in splits if not (each[0] in loop.reduced and loop.scans)), None)
        if found is None:
            return loop
        index = split(*found)[2]
        program = BodyBuilder()
        program.include(loop.instructions, {found[0]: index})
        variables, reduced, ordered = (
            _refined(each, {found[0]: index}) for each in (loop.variables, loop.reduced, loop.ordered)
        )
        loop = replace(
            loop, variables=variables, instructions=program.instructions, reduced=tuple(reduced), ordered=tuple(ordered)
        )


def _refined(variables: Iterable[Variable], mapping: Mapping[Variable, Index]) -> list[Variable]:
    parts = [
        atom for variable in variables for atom in (mapping[variable].terms if variable in mapping else [variable])
    ]
    return [part for part in parts if isinstance(part, Variable)]


class Member(NamedTuple):
    """A loop in the variables of its group. The result of a `deferred` reduction exists only after the kernel."""

    loop: Loop
    rank: int  # its place in the graph's order
    mapping: Mapping[Variable, Index]
    loads: tuple[Address, ...]
    store: Address
    reduced: Variables
    deferred: bool
    down_columns: bool  # whether it reduces across the direction in which memory is contiguous

    def substitute(self, mapping: Mapping[Variable, Index]) -> "Member":
        def moved(place: Address) -> Address:
            return Address(place.buffer, place.index.substitute(mapping))

        return self._replace(
            mapping={own: index.substitute(mapping) for own, index in self.mapping.items()},
            loads=tuple(map(moved, self.loads)),
            store=moved(self.store),
            reduced=frozenset(_refined(self.reduced, mapping)),
        )


def _steps(loads: Iterable[Address]) -> dict[Variable, int]:
    """The strides of the widest load."""
    widest = max((place.index for place in loads), key=coverage, default=Index({}))
    return {atom: abs(hint(step)) for atom, step in widest.terms.items() if isinstance(atom, Variable)}


def member(loop: Loop, rank: int, host: bool) -> Member:
    loads = tuple(loop.reads)
    reduced = frozenset(loop.reduced)
    deferred = down_columns = False
    if reduced and not loop.scans:
        steps = _steps(loads)
        down_columns = not reduced.isdisjoint(steps) and min(steps, key=steps.__getitem__) not in reduced
        row, rows = likely_size(reduced), likely_size(set(loop.variables) - reduced)
        few_rows, long_column = (_FEW_ROWS, _LONG_COLUMN) if host else (_FEW_ROWS_ON_GPU, _LONG_COLUMN_ON_GPU)
        slab = max((hint(each.extent) * steps.get(each, 0) for each in reduced), default=0)
        is_cached = host and slab <= _CACHED_SLAB and few_rows * slab <= row * rows
        deferred = (row >= _LONG_ROW and rows < few_rows) or (down_columns and row >= long_column and not is_cached)
    mapping = {variable: Index({variable: 1}) for variable in loop.variables}
    return Member(loop, rank, mapping, loads, loop.instructions[-1].attr, reduced, deferred, down_columns)


class Arrangement(NamedTuple):
    """The inner loops of a nest. `chunked` is an outer loop that column reductions run down, and its chunks' length."""

    inner: Variables
    chunked: tuple[Variable, int] | None = None


@dataclass(frozen=True)
class FusionGroup:
    """`inner` holds the variables of the row. It is empty until the group has a reduction that is not deferred."""

    variables: tuple[Variable, ...]
    members: tuple[Member, ...]
    inner: Variables
    host: bool

    @classmethod
    def of(cls, first: Member, host: bool) -> "FusionGroup":
        return cls(tuple(first.loop.variables), (first,), frozenset() if first.deferred else first.reduced, host)

    def substitute(self, mapping: Mapping[Variable, Index]) -> "FusionGroup":
        members = tuple(each.substitute(mapping) for each in self.members)
        variables, inner = _refined(self.variables, mapping), _refined(self.inner, mapping)
        return FusionGroup(tuple(variables), members, frozenset(inner), self.host)

    def arrange(self) -> Arrangement | None:
        """How one nest can serve all the reductions, if it can.

        A deferred reduction over more than the inner loops, or over none of them, leaves partial results for a second,
        small kernel.
        """
        deferred = [each for each in self.members if each.deferred]
        if not deferred:
            return Arrangement(self.inner)
        choices = [self.inner]
        if not self.inner:
            narrowest = min(deferred, key=lambda each: len(each.reduced))
            choices = [narrowest.reduced]
            if self.host and narrowest.down_columns and len(deferred) < len(self.members):
                choices.insert(0, self._columns(narrowest))
        for inner in choices:
            across = [each.reduced for each in deferred if not inner <= each.reduced]
            if not across:
                return Arrangement(inner)
            if self.host and not any(reduced & inner for reduced in across):
                chunked = self._chunks(frozenset.intersection(*across), inner)
                if chunked is not None:
                    return Arrangement(inner, chunked)
        return None

    def _columns(self, reduction: Member) -> Variables:
        """The variables that a column reduction keeps, without those that lie further apart than its rows do."""
        steps = _steps(reduction.loads)
        row_step = min(steps[each] for each in reduction.reduced if each in steps)
        return frozenset(
            each for each in self.variables if each not in reduction.reduced and steps.get(each, 0) < row_step
        )

    def _chunks(self, candidates: Variables, inner: Variables) -> tuple[Variable, int] | None:
        rows = likely_size(candidates)
        for variable in reversed(self.variables):
            for length in _ROWS_IN_CHUNK:
                if variable in candidates and 4 * length <= rows and divide_exactly(variable.extent, length):
                    return variable, length
        longest = max(
            (each for each in self.variables if each in candidates), key=lambda each: hint(each.extent), default=None
        )
        if (
            longest is None
            or likely_size(self.variables) < _WORTH_A_REMAINDER
            or not is_nonnegative(longest.extent - 1)
        ):
            return None
        length = _ROWS_IN_CHUNK[len(_ROWS_IN_CHUNK) // 2]
        return (longest, length) if hint(longest.extent) > 3 * length else None

    def add(self, new: Member, of_row: bool = False) -> "FusionGroup | None":
        """The group with `new` in it, if that is possible. `of_row` says that row reductions will follow it in."""
        if new.loop.ordered or self.members[0].loop.ordered or new.loop.device != self.members[0].loop.device:
            return None
        members = (*self.members, new)
        if sum(len(each.loop.instructions) for each in members) > _MOST_INSTRUCTIONS:
            return None
        if len({place.buffer for each in members for place in (*each.loads, each.store)}) > _MOST_BUFFERS:
            return None
        for own, theirs in self._anchors(new):
            aligned = self._align(new, own, theirs)
            if aligned is not None and (joined := aligned[0]._admit(aligned[1], of_row)) is not None:
                return joined
        return None

    def _anchors(self, new: Member) -> Iterator[tuple[Index, Index]]:
        """Pairs of indices into one buffer, the widest first. One that is only read must be read in full."""
        pairs: dict[tuple[Index, Index], int] = {}
        size = new.loop.likely_iterations
        for own in (*new.loads, new.store):
            for each in self.members:
                for theirs in (*each.loads, each.store):
                    if own.buffer is theirs.buffer and own.index.is_affine() and theirs.index.is_affine():
                        covered = coverage(own.index)
                        if own is new.store or theirs is each.store or covered == size:
                            pairs[own.index, theirs.index] = covered
        yield from sorted(pairs, key=pairs.__getitem__, reverse=True)[:3]

    def _align(self, new: Member, own: Index, theirs: Index) -> "tuple[FusionGroup, Member] | None":
        if own.offset != theirs.offset:
            return None
        splits: list[dict[Variable, Index]] = []
        mapping = _match(_digits(own), _digits(theirs), splits)
        spare = [variable for variable in new.loop.variables if variable not in own.terms]
        if mapping is not None and spare:
            free = [variable for variable in self.variables if variable not in theirs.terms]
            broadcast = _match(_dense_digits(spare), _dense_digits(free), splits)
            mapping = None if broadcast is None else {**mapping, **broadcast}
        if mapping is None:
            return None
        group = self
        for refinement in splits:
            group = group.substitute(refinement)
        return group, new.substitute(mapping)

    def _admit(self, new: Member, of_row: bool) -> "FusionGroup | None":
        inner = self.inner
        missing = frozenset(self.variables).difference(*[index.terms for index in new.mapping.values()])
        if missing:
            if new.reduced or (missing != inner if inner else not of_row):
                return None
            inner = missing
        elif new.reduced and not new.deferred:
            inner = inner or new.reduced
            new = new._replace(deferred=new.reduced != inner)
        for each in self.members:
            if each.store.buffer is new.store.buffer or not (_feeds(each, new) and _feeds(new, each)):
                return None
        group = FusionGroup(self.variables, (*self.members, new), inner, self.host)
        if any(each.loop.scans and (each.reduced != inner or len(inner) > 1) for each in group.members):
            return None
        return None if group.arrange() is None else group


def _feeds(writer: Member, reader: Member) -> bool:
    """Whether `reader` needs from `writer`'s buffer only the element of the same iteration, if any."""
    buffer, index = writer.store
    for place in reader.loads:
        if place.buffer is buffer:
            if writer.deferred or not (buffer.simple or buffer.external) or place.index != index:
                return False
    return True


_Digit = tuple[Variable, Size]


def _digits(index: Index) -> list[_Digit]:
    """The variables of an index with their strides, the largest first: the digits of a mixed-radix number."""
    terms = [(atom, step) for atom, step in index.terms.items() if isinstance(atom, Variable)]
    return sorted(terms, key=lambda term: -abs(hint(term[1])))


def _dense_digits(variables: Sequence[Variable]) -> list[_Digit]:
    return list(zip(variables, dense_strides([variable.extent for variable in variables])))


def _match(
    own: list[_Digit], theirs: list[_Digit], splits: list[dict[Variable, Index]]
) -> dict[Variable, Index] | None:
    """Writes each of `own` in terms of `theirs`, so that both sums are equal. Adds the splits that this takes."""
    mapping = {}
    for variable, step in reversed(own):
        index = Index({})
        covered: Size = 1
        left = variable.extent
        while left != 1:
            if not theirs or theirs[-1][1] != step * covered:
                return None
            other, other_step = theirs.pop()
            remaining = divide_exactly(left, other.extent)
            if remaining is None:
                if divide_exactly(other.extent, left) is None:
                    return None
                upper, lower, whole = split(other, left)
                splits.append({other: whole})
                theirs.append((upper, other_step * left))
                other, remaining = lower, 1
            index = Index({other: covered, **index.terms})
            covered, left = covered * other.extent, remaining
        mapping[variable] = index
    return None if theirs else mapping
