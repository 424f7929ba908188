"""Makes a group into nests: one program over ordered and merged loops, and small ones to finish partial reductions."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from firesteel.loops.groups import Group, Member, Variables, coverage, member
from firesteel.loops.indexing import Index, Quotient, Variable, combine, split
from firesteel.loops.ir import ITEM_SIZES, Instruction
from firesteel.loops.program import Place, Program, Value, index_of
from firesteel.loops.sizes import Dim, dense_strides, hint
from firesteel.loops.tensors import COMBINERS, Buffer, Loop


class Level(NamedTuple):
    """One loop of a kernel. It stands for `variable` and for those merged into it, which indices then ignore."""

    variable: Variable
    extent: Dim


class Nest(NamedTuple):
    """`instructions` may include dead ones. `inner` lists every variable of the inner loops, merged or not."""

    outer_loops: list[Level]
    inner_loops: list[Level]
    inner: Variables
    ordered: Variables
    instructions: list[Instruction]
    operators: tuple[str, ...]


def build_nests(group: Group, is_needed: Callable[[Buffer], bool], names: Iterator[str]) -> Iterator[Nest]:
    """`is_needed` tells whether anything outside the group reads a buffer."""
    arrangement = group.arrange()
    assert arrangement is not None
    inner, ordered = arrangement.inner, frozenset(group.members[0].loop.ordered)
    running = None
    if arrangement.chunked is not None:
        variable, length = arrangement.chunked
        running = variable
        if variable.extent != length:
            _, running, index = split(variable, length)
            group = group.substitute({variable: index})
        ordered = frozenset([running])
    program = Program()
    stored: dict[Buffer, int] = {}
    finishers = []
    members = sorted(group.members, key=lambda each: each.rank)
    for each in members:
        instructions = each.loop.instructions
        partial = bool(each.reduced) and each.reduced != inner
        end = (
            next(k for k, step in enumerate(instructions) if step.op == "reduce") if partial else len(instructions) - 1
        )
        numbers = program.include(instructions[:end], each.mapping, lambda load, _: stored.get(load.attr.buffer))
        value = numbers[instructions[end].args[0]]
        if partial:
            gone = inner if inner <= each.reduced else ordered
            kept = [variable for variable in group.variables if variable not in gone]
            finishers.append(_leave_partial(program, each, end, value, kept, None if gone is inner else running, names))
            continue
        buffer = each.store.buffer
        if buffer.external or is_needed(buffer):
            op, dtype, _, place = instructions[end]
            program.add(op, dtype, (value,), Place(buffer, place.index.substitute(each.mapping, numbers)))
        if buffer.simple:
            stored[buffer] = value
    operators = tuple(dict.fromkeys(name for each in members for name in each.loop.operators))
    by_stride = _by_stride(group.variables, program.instructions)
    outer_loops = _merge([variable for variable in by_stride if variable not in inner], ordered, program.instructions)
    inner_loops = _merge([variable for variable in by_stride if variable in inner], ordered, program.instructions)
    yield Nest(outer_loops, inner_loops, inner, ordered, program.instructions, operators)
    for loop in finishers:
        yield from build_nests(Group.of(member(loop, 0, group.host), group.host), lambda _: True, names)


def _leave_partial(
    program: Program,
    reduction: Member,
    end: int,
    value: int,
    kept: list[Variable],
    running: Variable | None,
    names: Iterator[str],
) -> Loop:
    """Reduces over the inner loops, or else along `running`, and returns the loop that reduces over the rest."""
    _, dtype, _, kind = reduction.loop.instructions[end]
    kept.sort(key=lambda variable: variable not in reduction.reduced)
    sizes = tuple(variable.extent for variable in kept)
    strides = dense_strides(sizes)
    buffer = Buffer(next(names), dtype, reduction.loop.device, sizes, strides)
    place = Place(buffer, combine([Index({variable: 1}) for variable in kept], strides))
    element = Value(program, value, dtype)
    if running is None:
        total = program.emit("reduce", dtype, element, attr=kind)
    else:
        started = program.index(Index({running: 1})) > 0
        so_far = program.emit("load", dtype, started, attr=place)
        total = so_far + element if kind == "sum" else started.where(so_far.apply(COMBINERS[kind], element), element)
    program.emit("store", dtype, total, attr=place)

    finisher = Program()
    total = finisher.emit("reduce", dtype, finisher.emit("load", dtype, attr=place), attr=kind)
    target = reduction.store.buffer
    finisher.emit("store", target.dtype, total.to(target.dtype), attr=reduction.store)
    reduced = tuple(variable for variable in kept if variable in reduction.reduced)
    return Loop(kept, finisher.instructions, target, buffer.device, reduction.loop.operators[-1:], reduced)


def _by_stride(variables: Sequence[Variable], instructions: Sequence[Instruction]) -> list[Variable]:
    """Outermost first, by the strides of the accesses that move the most bytes. A store counts double."""
    totals = dict.fromkeys(variables, 0.0)
    weights = dict.fromkeys(variables, 1e-9)
    for op, dtype, _, place in instructions:
        if isinstance(place, Place):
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
