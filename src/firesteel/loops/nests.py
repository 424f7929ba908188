"""Turns a fusion group into one loop nest, plus a small nest for each reduction that leaves partial results."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from firesteel.core.expressions import Operation
from firesteel.core.graphs import OperatorUse
from firesteel.core.ir import COMBINERS, ITEM_SIZES, Instruction
from firesteel.core.layout import dense_strides
from firesteel.core.loop_body.indexing import Index, Quotient, Variable, counters
from firesteel.core.loop_body.program import Address, BodyBuilder, Value, index_of
from firesteel.core.loop_body.tensors import Buffer, Loop, replace_at
from firesteel.core.size import Size, divide_exactly, hint, symbol
from firesteel.loops.groups import FusionGroup, Member, Variables, coverage, member


class Level(NamedTuple):
    """One loop of a kernel. It stands for `variable` and for those merged into it, which indices then ignore."""

    variable: Variable
    extent: Size


class Nest(NamedTuple):
    """`instructions` may include dead ones. `inner` lists every variable of the inner loops, merged or not."""

    outer_loops: list[Level]
    inner_loops: list[Level]
    inner: Variables
    ordered: Variables
    instructions: list[Instruction]
    operators: tuple[OperatorUse, ...]


class _Chunks(NamedTuple):
    """`variable` runs in chunks of `length`. `which` counts the chunks, and `step` the iterations within one."""

    variable: Variable
    length: int
    which: Variable
    step: Variable

    @classmethod
    def of(cls, variable: Variable, length: int) -> "_Chunks":
        extent = variable.extent
        count = divide_exactly(extent, length)
        if count is None:
            full: Size = (hint(extent) - 1) // length
            if not isinstance(extent, int):
                full = symbol(Operation("//", Operation("-", extent.expression, 1), length), hint(full), 0)
            count = full + 1
        return cls(variable, length, Variable(count), Variable(length))

    def parts(self) -> Iterator[tuple[list[Variable], dict[Variable, Index]]]:
        """The loops that replace `variable`, and the substitution: for whole chunks, then for a shorter last one."""
        extent, count = self.variable.extent, self.which.extent
        whole = count if count * self.length == extent else count - 1
        for first, sizes in ((0, (whole, self.length)), (whole, (1, extent - whole * self.length))):
            if 0 not in sizes:
                variables, (which, _) = counters([sizes[0], 1])
                step = Variable(sizes[1])
                within = Index({step: 1})
                mapping = {self.variable: (which + first) * self.length + within, self.which: which + first}
                yield [*variables, step], {**mapping, self.step: within}


def build_nests(group: FusionGroup, is_needed: Callable[[Buffer], bool], names: Iterator[str]) -> Iterator[Nest]:
    """`is_needed` tells whether anything outside the group reads a buffer."""
    arrangement = group.arrange()
    assert arrangement is not None
    inner = arrangement.inner
    chunks = None if arrangement.chunked is None else _Chunks.of(*arrangement.chunked)
    program = BodyBuilder()
    stored: dict[Buffer, int] = {}
    finishers = []
    members = sorted(group.members, key=lambda each: each.rank)
    for each in members:
        instructions = each.loop.instructions
        partial = bool(each.reduced) and each.reduced != inner
        end = [step.op for step in instructions].index("reduce") if partial else len(instructions) - 1
        numbers = program.include(instructions[:end], each.mapping, lambda load, _: stored.get(load.attr.buffer))
        op, dtype, (value,), attr = instructions[end]
        value = numbers[value]
        if partial:
            down = None if inner <= each.reduced else chunks
            kept = [variable for variable in group.variables if down or variable not in inner]
            finishers.append(_leave_partial(each, attr, Value(program, value, dtype), kept, down, next(names)))
            continue
        buffer = each.store.buffer
        if buffer.external or is_needed(buffer):
            program.add(op, dtype, (value,), Address(buffer, attr.index.substitute(each.mapping, numbers)))
        if buffer.simple:
            stored[buffer] = value
    operators = tuple(dict.fromkeys(use for each in members for use in each.loop.operators))
    if chunks is None:
        yield _nest(group.variables, inner, frozenset(members[0].loop.ordered), program, operators)
    else:
        place = group.variables.index(chunks.variable)
        for variables, mapping in chunks.parts():
            part = BodyBuilder()
            part.include(program.instructions, mapping)
            yield _nest(
                replace_at(group.variables, place, *variables), inner, frozenset(variables[-1:]), part, operators
            )
    for loop in finishers:
        yield from build_nests(FusionGroup.of(member(loop, 0, group.host), group.host), lambda _: True, names)


def _nest(
    variables: Sequence[Variable],
    inner: Variables,
    ordered: Variables,
    program: BodyBuilder,
    operators: tuple[OperatorUse, ...],
) -> Nest:
    by_stride = _by_stride(variables, program.instructions)
    outer_loops = _merge([variable for variable in by_stride if variable not in inner], ordered, program.instructions)
    inner_loops = _merge([variable for variable in by_stride if variable in inner], ordered, program.instructions)
    return Nest(outer_loops, inner_loops, inner, ordered, program.instructions, operators)


def _leave_partial(
    reduction: Member, kind: str, element: Value, variables: Sequence[Variable], down: _Chunks | None, name: str
) -> Loop:
    """Reduces over the inner loops, or else `down` each chunk, and returns the loop that reduces over the rest."""
    program, dtype = element.program, element.dtype
    reduced = [
        down.which if down and each is down.variable else each for each in variables if each in reduction.reduced
    ]
    others = [each for each in variables if each not in reduction.reduced]
    kept = reduced + sorted(others, key=lambda each: -abs(hint(reduction.store.index.terms.get(each, 0))))
    sizes = tuple(variable.extent for variable in kept)
    buffer = Buffer(name, dtype, reduction.loop.device, sizes, dense_strides(sizes))
    place = Address(buffer, buffer.whole.address([Index({variable: 1}) for variable in kept]))
    if down is None:
        total = program.emit("reduce", dtype, element, attr=kind)
    else:
        started = program.index(Index({down.step: 1})) > 0
        so_far = program.emit("load", dtype, started, attr=place)
        total = so_far + element if kind == "sum" else started.where(so_far.apply(COMBINERS[kind], element), element)
    program.emit("store", dtype, total, attr=place)

    finisher = BodyBuilder()
    total = finisher.emit("reduce", dtype, finisher.emit("load", dtype, attr=place), attr=kind)
    target = reduction.store.buffer
    finisher.emit("store", target.dtype, total.to(target.dtype), attr=reduction.store)
    return Loop(kept, finisher.instructions, target, buffer.device, reduction.loop.operators[-1:], tuple(reduced))


def _by_stride(variables: Sequence[Variable], instructions: Sequence[Instruction]) -> list[Variable]:
    """Outermost first, by the strides of the accesses that move the most bytes. A store counts double."""
    totals = dict.fromkeys(variables, 0.0)
    weights = dict.fromkeys(variables, 1e-9)
    for op, dtype, _, place in instructions:
        if isinstance(place, Address):
            weight = coverage(place.index) * ITEM_SIZES[dtype] * (1 if op == "load" else 2)
            for atom, step in place.index.terms.items():
                if isinstance(atom, Variable):
                    totals[atom] += weight * math.log1p(abs(hint(step)))
                    weights[atom] += weight
    return sorted(variables, key=lambda variable: -totals[variable] / weights[variable])


def _merge(variables: Sequence[Variable], ordered: Variables, instructions: Sequence[Instruction]) -> list[Level]:
    indices = {index for index in map(index_of, instructions) if index is not None}
    indices.update([atom.dividend for index in indices for atom in index.atoms() if isinstance(atom, Quotient)])
    levels: list[Level] = []
    for variable in variables:
        extent = variable.extent
        if levels and (levels[-1].variable in ordered) == (variable in ordered):
            above = levels[-1].variable
            if all(index.terms.get(above, 0) == index.terms.get(variable, 0) * extent for index in indices):
                extent = extent * levels.pop().extent
        levels.append(Level(variable, extent))
    return levels
