"""Gathers loops into groups, and puts groups and other steps in order.

One sweep in the graph's order. A loop joins a group that it reads from, or that reads what it reads, if the group can
come after all else that the loop needs; then the loop's other producers are drawn in. Steps only ever move later, and
never past a step that needs them, so no cycle can form and no search is needed.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from firesteel.core.loop_body.tensors import Buffer, Loop
from firesteel.loops.calls import RoutineStep, Statement
from firesteel.loops.groups import FusionGroup, Member, member, split_at_divisions
from firesteel.loops.state import Item

_NEARBY = 8  # steps; running a loop much earlier than the graph does would keep its result in memory for longer
_RECENT_READERS = 3


@dataclass(eq=False)
class _Step:
    work: FusionGroup | Statement | RoutineStep
    position: tuple[int, int]
    users: list["_Step"] = field(default_factory=list)
    merged_into: "_Step | None" = None

    @property
    def current(self) -> "_Step":
        step = self
        while step.merged_into is not None:
            step = step.merged_into
        return step

    @property
    def may_raise(self) -> bool:
        if isinstance(self.work, FusionGroup):
            return any(each.loop.checks for each in self.work.members)
        return isinstance(self.work, Statement)

    def can_wait_until(self, position: tuple[int, int]) -> bool:
        return all(user.current is self or user.current.position >= position for user in self.users)


def _latest_first(steps: Iterable[_Step]) -> list[_Step]:
    return sorted({step.current for step in steps}, key=lambda step: step.position, reverse=True)


class _Fusion:
    def __init__(self, is_host: Callable[[torch.device], bool]) -> None:
        self.steps: list[_Step] = []
        self._is_host = is_host
        self._clock = itertools.count()
        self._last_writer: dict[Buffer, _Step] = {}
        self._readers: dict[Buffer, list[_Step]] = {}
        self._barrier: list[_Step] = []
        self._updating = False

    def add_call(self, call: Statement | RoutineStep) -> None:
        step = self._append(call)
        self._record(step, self._producers(call.reads), call.reads, call.writes)
        if isinstance(call, Statement) and call.barrier:
            self._barrier = [step]

    def add_loop(self, loop: Loop, rank: int) -> None:
        new = member(split_at_divisions(loop), rank, self._is_host(loop.device))
        target = new.store.buffer
        reads = list(dict.fromkeys(place.buffer for place in new.loads))
        producers = _latest_first(self._producers([*reads, target]))
        needs = list(producers)
        if target.external:
            if not self._updating:  # No input is written until all that can raise has run.
                self._barrier = _latest_first(step for step in self.steps if step.current.may_raise)[:1]
                self._updating = True
            needs += self._readers.get(target, ())
        needs = _latest_first(needs + self._barrier)
        siblings = [] if target.external else self._siblings(new, reads)
        step = next((each for each in producers + siblings if self._join(each, new, needs)), None)
        if step is None:
            step = self._append(FusionGroup.of(new, self._is_host(loop.device)))
        self._record(step, needs, reads, [target])
        if not target.external:
            for producer in producers:
                self._draw_in(producer, step)

    def _append(self, work: FusionGroup | Statement | RoutineStep) -> _Step:
        self.steps.append(_Step(work, (len(self.steps), next(self._clock))))
        return self.steps[-1]

    def _producers(self, buffers: Iterable[Buffer]) -> list[_Step]:
        return [self._last_writer[buffer] for buffer in buffers if buffer in self._last_writer]

    def _record(self, step: _Step, needs: Iterable[_Step], reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
        for need in needs:
            need.current.users.append(step)
        for buffer in reads:
            self._readers.setdefault(buffer, []).append(step)
        for buffer in writes:
            self._last_writer[buffer] = step

    def _siblings(self, new: Member, reads: Sequence[Buffer]) -> list[_Step]:
        recent = _latest_first(step for buffer in reads for step in self._readers.get(buffer, ())[-_RECENT_READERS:])
        return [step for step in recent if new.reduced or len(self.steps) - step.position[0] <= _NEARBY]

    def _join(self, step: _Step, new: Member, needs: Sequence[_Step]) -> bool:
        if not isinstance(step.work, FusionGroup) or (new.store.buffer.external and step.may_raise):
            return False
        position = step.position
        blocker = next((need for need in needs if need is not step), None)
        if blocker is not None and blocker.position > position:
            position = (blocker.position[0], next(self._clock))
            if not step.can_wait_until(position):
                return False
        group = step.work.add(new)
        if group is not None:
            step.work, step.position = group, position
        return group is not None

    def _draw_in(self, producer: _Step, step: _Step) -> None:
        if producer is step or not isinstance(producer.work, FusionGroup) or not isinstance(step.work, FusionGroup):
            return
        if not producer.can_wait_until(step.position):
            return
        group: FusionGroup | None = step.work
        for each in sorted(producer.work.members, key=lambda each: -each.rank):
            group = group and group.add(member(each.loop, each.rank, group.host), of_row=bool(producer.work.inner))
        if group is not None:
            step.work, producer.merged_into = group, step
            step.users += producer.users


def fuse(items: Sequence[Item], is_host: Callable[[torch.device], bool]) -> list[FusionGroup | Statement | RoutineStep]:
    fusion = _Fusion(is_host)
    for rank, item in enumerate(items):
        if isinstance(item, Loop):
            fusion.add_loop(item, rank)
        else:
            fusion.add_call(item)
    return [step.work for step in reversed(_latest_first(fusion.steps))]
