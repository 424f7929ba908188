"""Fuses pointwise groups into routines: as the store that follows a result, or as the load that gives an operand.

A store runs on each block of the result as soon as that is finished, and so finds it in the cache. A load runs where
the routine would have read the operand, which then needs no memory.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from firesteel.core import ir
from firesteel.core.layout import is_dense
from firesteel.core.loop_body.indexing import Index, Quotient, Variable, unflatten
from firesteel.core.loop_body.program import Address, BodyBuilder, index_of
from firesteel.core.loop_body.tensors import Buffer, View
from firesteel.core.size import hint, product
from firesteel.loops.calls import RoutineStep, ScalarArguments, Statement
from firesteel.loops.emission import emit_kernel
from firesteel.loops.groups import FusionGroup
from firesteel.loops.nests import Level, Nest, build_nests
from firesteel.loops.reuse import overwrite_dead_operands

Work = FusionGroup | Statement | RoutineStep

_FEWEST_COLUMNS = 16  # a store is vectorised along a row
_LONGEST_LOAD = 40  # instructions; a routine may load an element more than once
_SMALLEST_LOADED = 1 << 14  # elements; a smaller operand stays in the cache anyway
_ONE_BYTE = ("int8", "uint8", *ir.NARROW_FLOATS[2:])
_EXACT_IN = {"float32": (*_ONE_BYTE, "float16", "bfloat16"), "float16": _ONE_BYTE, "bfloat16": _ONE_BYTE}


def reads_of(work: Work) -> list[Buffer]:
    """The buffers that it reads from memory."""
    if not isinstance(work, FusionGroup):
        return work.reads
    written = set(_writes_of(work))
    return [place.buffer for each in work.members for place in each.loads if place.buffer not in written]


def _writes_of(work: Work) -> list[Buffer]:
    if isinstance(work, FusionGroup):
        return [each.store.buffer for each in work.members]
    # Python may write in place to an input that it is given.
    return work.writes + [buffer for buffer in work.reads if buffer.external and isinstance(work, Statement)]


def can_pass(work: Work, others: Iterable[Work | None]) -> bool:
    """Whether it may change places with all the others."""
    reads, writes = set(reads_of(work)), set(_writes_of(work))
    for other in filter(None, others):
        if (isinstance(other, Statement) and other.barrier) or not writes.isdisjoint(reads_of(other)):
            return False
        if any(buffer in reads or buffer in writes for buffer in _writes_of(other)):
            return False
    return True


def _is_pointwise(group: FusionGroup) -> bool:
    for each in group.members:
        if each.reduced or each.loop.ordered or each.loop.checks or each.store.buffer.external:
            return False
        if any(step.op == "accumulate" or (step.op == "load" and step.args) for step in each.loop.instructions):
            return False
    return True


def _over_view(nest: Nest, group: FusionGroup, index: Index, view: View, divisible: bool) -> Nest | None:
    """The nest with a loop for each dimension of `view`, in whose buffer the group touches element `index`.

    None unless it can then use whole vectors along the last. If `divisible`, it may divide that by `ir.LOAD_GROUP`s.
    """
    extents, steps = [each.extent for each in group.variables], [index.terms.get(each, 0) for each in group.variables]
    if not index.is_affine() or index.offset != 0 or 0 in steps or not is_dense(extents, steps):
        return None
    if product(extents) != product(view.buffer.sizes):
        return None
    levels = [Level(Variable(size), size) for size in view.sizes]
    position = unflatten(view.address([Index({level.variable: 1}) for level in levels]), extents, steps)
    program, column = BodyBuilder(), levels[-1].variable
    program.include(nest.instructions, dict(zip(group.variables, position)))
    for step in program.instructions:
        if (own := index_of(step)) is None:
            continue
        if isinstance(step.attr, Address) and own.terms.get(column, 0) not in (0, 1):
            return None
        for atom in own.atoms():
            if isinstance(atom, Quotient) and column in atom.dividend.atoms():
                whole = isinstance(atom.divisor, int) and atom.divisor % ir.LOAD_GROUP == 0
                if not (divisible and whole and atom.dividend == Index({column: 1})):
                    return None
    return nest._replace(outer_loops=levels, instructions=program.instructions)


def _narrow_source(load: Nest) -> View | None:
    """What the load reads, if it only casts that to a type which holds every value."""
    step = load.instructions[load.instructions[-1].args[0]]
    casts = []
    while step.op == "cast":
        casts.append(step.dtype)
        step = load.instructions[step.args[0]]
    if step.op != "load" or not casts or not all(step.dtype in _EXACT_IN.get(dtype, ()) for dtype in casts):
        return None
    buffer, index = step.attr
    strides = tuple(index.terms.get(level.variable, 0) for level in load.outer_loops)
    if not index.is_affine() or strides[-1] != 1:
        return None
    return View(buffer, tuple(level.extent for level in load.outer_loops), strides, index.offset)


class _RoutineFusion:
    """A group that has been fused leaves None in `work`."""

    def __init__(self, work: Sequence[Work]) -> None:
        self.work: list[Work | None] = list(work)
        self._readers = Counter(buffer for each in work for buffer in set(reads_of(each)))
        self._writer: dict[Buffer, int] = {}
        for place, each in enumerate(work):
            if isinstance(each, FusionGroup) and _is_pointwise(each):
                self._fuse_store(place, each)
            elif isinstance(each, RoutineStep):
                for position, operand in enumerate(each.match.operands):
                    if operand.load and operand.unit is not None:
                        self._fuse_load(place, position, operand.unit)
            self._writer.update(dict.fromkeys(_writes_of(each), place))

    def _nest(self, group: FusionGroup) -> Nest:
        (nest,) = build_nests(group, self._readers.__contains__, iter(()))
        return nest

    def _fuse_store(self, place: int, group: FusionGroup) -> None:
        for earlier in sorted({self._writer[each] for each in reads_of(group) if each in self._writer}, reverse=True):
            step = self.work[earlier]
            if not isinstance(step, RoutineStep) or not step.match.store or step.store is not None:
                continue
            result = step.results[0]
            indices = {index for each in group.members for buffer, index in each.loads if buffer is result.buffer}
            *outer, columns = (result.sizes[dim] for dim in step.match.orders[0] or ())
            if len(indices) != 1 or hint(columns) < _FEWEST_COLUMNS:
                continue
            between = self.work[earlier + 1 : place]
            meeting = earlier if can_pass(group, between) else place if can_pass(step, between) else None
            matrix = View(result.buffer, (product(outer), columns), (columns, 1), 0)
            if meeting is None or not (store := _over_view(self._nest(group), group, indices.pop(), matrix, False)):
                continue
            self.work[earlier] = self.work[place] = None
            self.work[meeting] = replace(step, store=store)
            self._writer.update(dict.fromkeys(step.writes, meeting))
            return

    def _fuse_load(self, place: int, position: int, unit: int) -> None:
        step = self.work[place]
        assert isinstance(step, RoutineStep)
        view = step.operands[position]
        earlier = self._writer.get(view.buffer)
        group = None if earlier is None else self.work[earlier]
        if earlier is None or not isinstance(group, FusionGroup) or not _is_pointwise(group) or not view.buffer.simple:
            return
        needed = [each.store for each in group.members if each.store.buffer in self._readers]
        if len(needed) > 1 or self._readers[view.buffer] > 1 or step.reads.count(view.buffer) > 1:
            return
        dims = [*(dim for dim in range(len(view.sizes)) if dim != unit), unit]
        load = _over_view(self._nest(group), group, needed[0].index, view.permute(dims), True)
        if load is None or not reads_of(group) or not can_pass(group, self.work[earlier + 1 : place]):
            return
        stores = [number for number, each in enumerate(load.instructions) if each.op == "store"]
        load = load._replace(instructions=load.instructions[: stores[0] + 1])
        if source := _narrow_source(load):
            operands = list(step.operands)
            operands[position] = source.permute([dims.index(dim) for dim in range(len(dims))])
            step = replace(step, operands=operands)
        elif len(load.instructions) > _LONGEST_LOAD or any(each.op in ir.MATH for each in load.instructions):
            return
        elif view.likely_elements < _SMALLEST_LOADED:
            return
        else:
            step = replace(step, loads={**step.loads, position: load})
        self.work[earlier], self.work[place] = None, step


def fuse_into_routines(work: Sequence[Work]) -> list[Work]:
    if not any(isinstance(each, RoutineStep) for each in work):
        return list(work)
    return list(filter(None, _RoutineFusion(work).work))


def emit_routine(
    step: RoutineStep, scalars: ScalarArguments, result_is_read: bool, homes: dict[Buffer, Buffer]
) -> tuple[ir.Routine, list[Buffer]]:
    """A result that only the store reads lives in the memory of one of the store's own, as `homes` records."""
    buffers = [view.buffer for view in step.operands + step.results]
    store, loads = None, {}
    if step.store is not None:
        result = step.results[0].buffer
        if nest := overwrite_dead_operands(step.store, lambda each: each is result and not result_is_read, homes):
            store, own = emit_kernel(nest, scalars)
            buffers += own
    for position, nest in sorted(step.loads.items()):
        kernel, (*sources, _) = emit_kernel(nest, scalars)
        *body, last = kernel.instructions
        assert last.args == (len(body) - 1,)
        loads[position] = replace(kernel, buffers=kernel.buffers[:-1], blocks=(ir.Block(False, tuple(body)),))
        buffers[position] = sources[0]
        buffers += sources
    return replace(step.routine(scalars), store=store, loads=tuple(loads.items())), buffers
