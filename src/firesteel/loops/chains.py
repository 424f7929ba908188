"""Joins routines that can work band by band, so that the wide tensors between them need no memory.

A chain is one routine of the role "window", with the routine that makes its first operand, or the one that reads its
result, or both. Its device keeps the few lines that are in flight in each thread's cache.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from firesteel.core import ir
from firesteel.core.graphs import OperatorUse
from firesteel.core.loop_body.program import Address
from firesteel.core.loop_body.tensors import Buffer
from firesteel.loops.calls import RoutineStep, ScalarArguments
from firesteel.loops.device import CHAIN, ChainStage
from firesteel.loops.routine_fusion import Work, can_pass, emit_routine, reads_of

_SMALLEST_BAND = 256 << 10  # bytes; a smaller tensor stays in the cache anyway


@dataclass(eq=False)
class ChainStep(RoutineStep):
    """Its other fields are those of the last stage."""

    stages: Sequence[RoutineStep] = ()

    @property
    def bands(self) -> list[Buffer]:
        return [buffer for stage in self.stages[:-1] for buffer in stage.writes]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.reads if buffer not in self.bands]

    @property
    def operators(self) -> tuple[OperatorUse, ...]:
        return tuple(dict.fromkeys(use for stage in self.stages for use in stage.operators))


def _hands_over(first: RoutineStep, second: RoutineStep, readers: Counter[Buffer]) -> bool:
    """Whether all that `first` leaves is the first operand of `second`, element for element, and is for it alone."""
    result, operand = first.results[0], second.operands[0]
    if operand._replace(buffer=result.buffer) != result or operand.dtype != result.dtype:
        return False
    if operand.buffer.likely_bytes < _SMALLEST_BAND or second.reads.count(operand.buffer) > 1:
        return False
    if {buffer: readers[buffer] for buffer in first.writes} != {result.buffer: 0, operand.buffer: 1}:
        return False
    accesses = [
        step.attr for step in (first.store.instructions if first.store else ()) if isinstance(step.attr, Address)
    ]
    return len({place.index for place in accesses if place.buffer in first.writes}) <= 1


def join_chains(work: Sequence[Work]) -> list[Work]:
    readers = Counter(buffer for each in work for buffer in set(reads_of(each)))
    joined: list[Work | None] = list(work)
    writers: dict[Buffer, int] = {}
    for place, step in enumerate(work):
        if not isinstance(step, RoutineStep) or not step.match.band:
            continue
        earlier = writers.get(step.operands[0].buffer)
        writers.update(dict.fromkeys(step.writes, place))
        if earlier is None or not isinstance(before := joined[earlier], RoutineStep):
            continue
        stages = [*(before.stages if isinstance(before, ChainStep) else [before]), step]
        roles = [stage.match.band for stage in stages]
        fits = roles.count("window") == 1 and roles[-2:] in (
            ["window", "pixel"],
            ["pixel", "window"],
            ["first", "window"],
        )
        if fits and _hands_over(stages[-2], step, readers) and can_pass(before, joined[earlier + 1 : place]):
            joined[earlier], joined[place] = None, ChainStep(**vars(step), stages=stages)
    return list(filter(None, joined))


def emit_chain(
    chain: ChainStep, scalars: ScalarArguments, result_is_read: bool, homes: dict[Buffer, Buffer]
) -> tuple[ir.Routine, list[Buffer]]:
    """As `emit_routine`. The routine's options are its stages, and its operands all the buffers that have memory."""
    positions: dict[Buffer, int] = {}
    stages = []
    for stage in chain.stages:
        last = stage is chain.stages[-1]
        routine, buffers = emit_routine(stage, scalars, result_is_read and last, homes if last else {})
        places = [None if each in chain.bands else positions.setdefault(each, len(positions)) for each in buffers]
        stages.append(ChainStage(routine, tuple(places)))
    layouts = tuple(scalars.layout(buffer.whole) for buffer in positions)
    return ir.Routine(CHAIN, tuple(stages), layouts, (), scalars.dtypes), list(positions)
