"""Decides which buffers are stored in memory, and inlines the others' arithmetic into the loops that read them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from firesteel.core.graphs import OperatorUse
from firesteel.core.ir import ITEM_SIZES, MATH, Instruction
from firesteel.core.loop_body.indexing import Index
from firesteel.core.loop_body.program import Address, BodyBuilder
from firesteel.core.loop_body.tensors import Buffer, Loop, Read, bind
from firesteel.core.size import hint, product
from firesteel.loops.state import Item

_COSTS = {**dict.fromkeys(MATH, 20), "div": 4, "sqrt": 4, "rem": 4, "const": 0, "scalar": 0, "load": 0, "store": 0}
_CHEAP = 12  # instructions that may be repeated to save a trip through memory
_LONG_LOOP, _OFTEN = 1 << 15, 32  # iterations, and reads of each element of an operand
_LARGEST_BODY = 250
_DEEPEST_NESTING = 60
_MOST_SOURCES = 16
_MOST_QUOTIENTS = 24  # in the position at which an inlined buffer is evaluated; each reshape can double them


class _Summary(NamedTuple):
    """What evaluating one element takes, with all that is inlined into it."""

    cost: int
    depth: int
    sources: dict[Buffer, int]  # bytes read from each buffer in memory
    checks: bool


def _live(items: Sequence[Item], updates: Sequence[Loop]) -> list[Item]:
    needed = {update.target for update in updates}
    kept: list[Item] = []
    for item in reversed(items):
        if not isinstance(item, Loop):
            needed.update(item.reads)
        elif item.target in needed:
            needed.update(read.view.buffer for read in item.reads)
        else:
            continue
        kept.append(item)
    return kept[::-1]


def _choose(items: Sequence[Item], updates: Sequence[Loop]) -> set[Buffer]:
    """The buffers to inline."""
    forced = {read.view.buffer for update in updates for read in update.reads}
    evaluations: dict[Buffer, int] = {}
    partly_read: set[Buffer] = set()
    in_every_lane: set[Buffer] = set()
    for item in items:
        if not isinstance(item, Loop):
            forced.update(item.reads)
            continue
        in_every_lane.update(_broadcast_along_vectors(item))
        for instruction in item.instructions:
            if instruction.op == "load":
                view, position = instruction.attr
                evaluations[view.buffer] = evaluations.get(view.buffer, 0) + item.likely_iterations
                if instruction.args or not all(map(Index.is_affine, position)) or _is_part(instruction.attr):
                    partly_read.add(view.buffer)
    inlined: dict[Buffer, _Summary] = {}
    for item in items:
        if not isinstance(item, Loop) or item.reduced:
            continue
        buffer = item.target
        if not buffer.simple or buffer in forced:
            continue
        summary = _summarise(item, inlined)
        if summary.cost > _LARGEST_BODY or summary.depth > _DEEPEST_NESTING or len(summary.sources) > _MOST_SOURCES:
            continue
        if summary.checks and buffer in partly_read:
            continue  # Every index is checked, as in eager, even one whose element nobody reads.
        if buffer in in_every_lane and (summary.cost >= _COSTS["div"] or _is_expansion(item)):
            continue
        repeated = evaluations[buffer] > item.likely_iterations
        if not repeated or (summary.cost <= _CHEAP and _is_light(summary, buffer)):
            inlined[buffer] = summary
    return set(inlined)


def _broadcast_along_vectors(loop: Loop) -> list[Buffer]:
    """On the host, the small operands of a long loop that vary along its unit stride, such as a channel's scale.

    What is inlined of them cannot move out of the innermost loop, and repeating elements would cut that loop short.
    """
    if loop.device.type != "cpu" or loop.likely_iterations < _LONG_LOOP or not loop.reads:
        return []
    widest, position = max(loop.reads, key=lambda read: read.view.likely_elements)
    innermost = {atom for atom, step in widest.address(position).terms.items() if step == 1}
    small = (read for read in loop.reads if read.view.likely_elements * _OFTEN <= loop.likely_iterations)
    return [view.buffer for view, own in small if not innermost.isdisjoint(view.address(own).terms)]


def _is_expansion(loop: Loop) -> bool:
    return any(1 < read.view.likely_elements < loop.likely_iterations for read in loop.reads)


def _is_part(read: Read) -> bool:
    view = read.view
    return view.likely_elements < hint(product(view.buffer.sizes))


def _is_light(summary: _Summary, buffer: Buffer) -> bool:
    """Whether reading the sources again moves little more memory than reading the buffer would."""
    return sum(summary.sources.values()) <= 1.5 * buffer.likely_bytes + 64


def _summarise(loop: Loop, inlined: dict[Buffer, _Summary]) -> _Summary:
    cost = sum(_COSTS.get(instruction.op, 1) for instruction in loop.instructions)
    depth, checks = 0, loop.checks
    sources: dict[Buffer, int] = {}
    for view, _ in loop.reads:
        inner = inlined.get(view.buffer)
        if inner is None:
            elements = min(view.likely_elements, loop.likely_iterations)
            sources[view.buffer] = max(sources.get(view.buffer, 0), elements * ITEM_SIZES[view.dtype])
        else:
            cost, depth, checks = cost + inner.cost, max(depth, inner.depth), checks or inner.checks
            share = min(view.likely_elements / max(view.buffer.whole.likely_elements, 1), 1)
            for source, nbytes in inner.sources.items():
                sources[source] = max(sources.get(source, 0), int(nbytes * share))
    return _Summary(cost, depth + 1, sources, checks)


class _Expansion:
    """One loop's program with the inlined buffers written out. Its loads have an `Address`.

    A buffer that would be evaluated at too intricate a position is loaded instead, and removed from `inlined`.
    """

    def __init__(self, inlined: set[Buffer]) -> None:
        self.program = BodyBuilder()
        self.operators: dict[OperatorUse, None] = {}
        self._inlined = inlined
        self._known: dict[tuple[Buffer, tuple[Index, ...], int | None], int] = {}

    def include(self, loop: Loop, count: int, variables: dict, mask: int | None) -> list[int]:
        def load(instruction: Instruction, numbers: list[int]) -> int:
            view, own = instruction.attr
            position = [index.substitute(variables, numbers) for index in own]
            active = mask
            if instruction.args:
                active = numbers[instruction.args[0]]
                active = active if mask is None else self.program.add("and", "bool", (mask, active))
            if view.buffer in self._inlined:
                located = tuple(view.locate(position))
                if sum(map(Index.count_quotients, located)) <= _MOST_QUOTIENTS:
                    return self._element(view.buffer, located, active)
                self._inlined.remove(view.buffer)
            place = Address(view.buffer, view.address(position))
            return self.program.add("load", view.dtype, () if active is None else (active,), place)

        numbers = self.program.include(loop.instructions[:count], variables, load)
        self.operators.update(dict.fromkeys(loop.operators))
        return numbers

    def _element(self, buffer: Buffer, position: tuple[Index, ...], mask: int | None) -> int:
        key = (buffer, position, mask)
        if key not in self._known:
            (writer,) = buffer.writers
            numbers = self.include(writer, -1, bind(buffer.position, position), mask)
            self._known[key] = numbers[writer.instructions[-1].args[0]]
        return self._known[key]


def inline(items: Sequence[Item], updates: Sequence[Loop]) -> list[Item]:
    """The live items, without the loops of inlined buffers. The loops that remain load only from memory."""
    live = _live(items, updates)
    inlined = _choose(live, updates)
    result: list[Item] = []
    for item in reversed(live):  # Readers come first, since one of them may want a buffer in memory after all.
        if not isinstance(item, Loop):
            result.append(item)
        elif item.target not in inlined:
            expansion = _Expansion(inlined)
            expansion.include(item, len(item.instructions), {}, None)
            result.append(
                replace(item, instructions=expansion.program.instructions, operators=tuple(expansion.operators))
            )
    return result[::-1]
