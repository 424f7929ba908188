"""Limits on how far loops unroll."""

import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from firesteel.capture.breaks import Break
from firesteel.interpreter import Frame, Machine

UNROLLED_ITERATIONS = 1024  # of one loop that runs an operator each time round
INTERPRETED_ITERATIONS = 20_000  # of any one loop
NODES = 100_000  # in one graph
STEPS = 3_000_000  # instructions in one trace
BLOCKS = 4  # instances of a class of module, from which `reuse_blocks` takes a loop over them for a stack of blocks
BLOCK_NODES = 16  # in one round of that loop

Site = tuple[types.CodeType, int]


@dataclass(slots=True)
class _Loop:
    frame: Frame
    first_step: int
    first_nodes: int
    iterations: int = 0


class _ModuleCall(NamedTuple):
    pc: int  # in a frame that it was made beneath
    instances: int  # of the module's class, among the objects that the trace had met
    nodes: int  # before the call


class LoopBudget:
    """A long loop over tensors is cut at its back edge, so that its body is compiled once and reused.

    `cuts` holds the loops that have been found long, and is shared by all traces of one callable. With `unroll`,
    for a graph that cannot be cut, only the limits on size apply.
    """

    def __init__(self, cuts: set[Site], unroll: bool = False) -> None:
        self._cuts, self._unroll = cuts, unroll
        self._loops: dict[tuple[int, int], _Loop] = {}
        self._module_calls: dict[Frame, list[_ModuleCall]] = {}  # since the frame's last back edge

    def note_module(self, frames: Sequence[Frame], instances: int, nodes: int) -> None:
        """At the call of a module, if loops over blocks are to be cut as well, however short they are."""
        for frame in frames:
            self._module_calls.setdefault(frame, []).append(_ModuleCall(frame.pc, instances, nodes))

    def _has_run_a_block(self, frame: Frame, nodes: int) -> bool:
        """At a back edge: whether the round began with a module that has many like it, and did much."""
        _, (head, *_) = frame.program.instructions[frame.pc]
        first = next((each for each in self._module_calls.pop(frame) if each.pc >= head), None)
        return first is not None and first.instances >= BLOCKS and nodes - first.nodes >= BLOCK_NODES

    def check_size(self, step: int, nodes: int) -> None:
        """At a call. A loop is cut well before this, so it only stops what grows by recursion."""
        if nodes > NODES * 3 // 2 or step > STEPS * 3 // 2:
            reason = f"the trace has reached {nodes} operators and {step} instructions, outside any loop"
            raise Break("too-large", reason, uncompiled=True)

    def count(self, machines: Sequence[Machine], nodes: int) -> None:
        frame, step = machines[-1].frames[-1], machines[0].steps
        key = (id(frame), frame.line)
        loop = self._loops.get(key)
        if loop is None:
            loop = self._loops[key] = _Loop(frame, step, nodes)
            if self._cuts and len(machines) == 1 and (frame.code, frame.line) in self._cuts:
                raise _cut(step)
        loop.iterations += 1
        if frame in self._module_calls and not frame.is_twin and self._has_run_a_block(frame, nodes):
            self._cuts.add((frame.code, frame.line))
            raise _cut(loop.first_step)
        unrolled = loop.iterations >= UNROLLED_ITERATIONS and nodes - loop.first_nodes >= loop.iterations - 1
        if not (
            (unrolled and not self._unroll)
            or loop.iterations >= INTERPRETED_ITERATIONS
            or nodes > NODES
            or step > STEPS
        ):
            return
        if len(machines) > 1:
            raise Break("too-large", f"a loop beneath native code is still running after {loop.iterations} rounds")
        if nodes > loop.first_nodes and not frame.is_twin:
            if nodes > NODES or step > STEPS:
                raise _cut(step)
            self._cuts.add((frame.code, frame.line))
            raise _cut(loop.first_step)
        reason = f"a loop with no operator in it is still running after {loop.iterations} rounds"
        raise Break("too-large", reason, step=frame.entered_at, uncompiled=frame.entered_at is None)


def _cut(step: int) -> Break:
    return Break("too-large", "a long loop is cut at its back edge", silent=True, step=step)
