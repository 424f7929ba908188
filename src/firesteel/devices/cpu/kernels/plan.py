"""Chooses how a kernel is vectorised, by a rough count of instructions."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from firesteel.core import ir
from firesteel.devices.cpu.kernels import edges, strided
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import Index

ASSUMED_EXTENT = 1024
"""What a symbolic extent counts as."""

WRITES = ("store", "accumulate")
_WEIGHTS = {"const": 0, "scalar": 0, "div": 4, "rem": 4, "sqrt": 4, **dict.fromkeys(ir.MATH, 20)}
_MOST_STAGED = 8
_LOOP_COST, _EDGE_COST, _MASKED_STORE_COST = 4, 10, 8


@dataclass(frozen=True)
class LoopPlan:
    """Loops are numbered as in `ir.Affine`. The accesses in `staged` are contiguous along `across`, not `vector`.

    The stores in `streamed` may bypass the caches, and the loads in `prefetched` ask for their data ahead. The vector
    loop is cut at the edges of `slopes`. The accesses in `looked_up` go to rows that data picks. `cost` is about how
    many instructions the whole kernel runs.
    """

    vector: int | None
    lanes: int
    across: int | None = None
    staged: tuple[int, ...] = ()
    streamed: tuple[int, ...] = ()
    prefetched: tuple[int, ...] = ()
    slopes: edges.Slopes = edges.Slopes()
    bundles: tuple[strided.Bundle, ...] = ()
    looked_up: tuple[int, ...] = ()
    scalar_tail: bool = False  # whether what is left after the whole vectors runs an element at a time
    cost: float = 0.0


def estimate(extents: tuple[ir.KernelSize, ...]) -> int:
    return math.prod(extent if isinstance(extent, int) else ASSUMED_EXTENT for extent in extents)


def weight(kernel: ir.Kernel, *, inner: bool) -> int:
    """About how many machine instructions the inner or the outer blocks hold."""
    return sum(_weight(each) for block in kernel.blocks if block.inner == inner for each in block.body)


def work(kernel: ir.Kernel) -> int:
    return estimate(kernel.outer) * (weight(kernel, inner=False) + estimate(kernel.inner) * weight(kernel, inner=True))


def _weight(instruction: ir.Instruction) -> int:
    if instruction.op == "cast" and instruction.dtype in ir.NARROW_FLOATS:
        return 6
    return _WEIGHTS.get(instruction.op, 1)


def affine_of(instruction: ir.Instruction) -> ir.Affine | None:
    attr = instruction.attr
    return attr.index if isinstance(attr, ir.Access) else attr if isinstance(attr, ir.Affine) else None


def own_loops(instruction: ir.Instruction) -> set[int]:
    """The loops whose counters the instruction itself reads."""
    index = affine_of(instruction)
    return {loop for loop, stride in enumerate(index.strides) if stride != 0} if index else set()


def _variation(kernel: ir.Kernel) -> list[set[int]]:
    """For each value, the loops along which it changes."""
    varies: list[set[int]] = []
    for instruction in kernel.instructions:
        loops = own_loops(instruction).union(*(varies[number] for number in instruction.inputs))
        if instruction.op == "scan":
            loops.add(len(kernel.outer))
        varies.append({loop for loop in loops if loop < len(kernel.outer)} if instruction.op == "reduce" else loops)
    return varies


def choose(kernel: ir.Kernel, target: Target) -> LoopPlan:
    varies = _variation(kernel)
    extents = kernel.outer + kernel.inner
    plans = [LoopPlan(None, 1)]
    for loop in reversed(range(len(extents))):
        if loop not in kernel.ordered and estimate((extents[loop],)) > 1:
            plans += _plans_along(kernel, loop, target)
    cost, best = min(((_cost(kernel, plan, varies, target), plan) for plan in plans), key=lambda pair: pair[0])
    streamed, prefetched = _streamed(kernel, best, target), _prefetched(kernel, best)
    best = dataclasses.replace(best, streamed=streamed, prefetched=prefetched, looked_up=_looked_up(kernel, best))
    return dataclasses.replace(best, cost=cost * estimate(kernel.outer))


def _plans_along(kernel: ir.Kernel, loop: int, target: Target) -> Iterator[LoopPlan]:
    lanes, (across, staged) = lanes_for(kernel, loop, target), _transposed(kernel, loop)
    whole_vectors = estimate(((kernel.outer + kernel.inner)[loop],)) >= lanes
    innermost = not staged and (loop >= len(kernel.outer) or not kernel.inner)
    for cut in (False, True) if innermost else (False,):
        slopes = edges.slopes_along(kernel, loop, cut=cut)
        if slopes.edges or not cut:
            bundles = strided.find_bundles(kernel, loop, lanes, slopes, staged) if whole_vectors else ()
            # A partial vector gathers for each access of a bundle, and copies for each that the target cannot mask.
            copies = cut and not all(target.masks_memory(8 * ir.ITEM_SIZES[dtype]) for dtype in kernel.buffers)
            scalar_tail = not staged and (copies or any(len(bundle.numbers) > 1 for bundle in bundles))
            yield LoopPlan(loop, lanes, across, staged, slopes=slopes, bundles=bundles, scalar_tail=scalar_tail)


def is_plain(kernel: ir.Kernel, plan: LoopPlan, target: Target) -> bool:
    """Whether the plan is long runs of whole, contiguous vectors."""
    if plan.vector is None or estimate(((kernel.outer + kernel.inner)[plan.vector],)) <= 2 * target.lanes:
        return False
    return not plan.bundles


def cache_bytes(threads: Index) -> Index:
    """Data beyond which little stays cached from one kernel to the next: AMD has 32 MiB for each 8 cores."""
    return (threads + 7) // 8 * 48 * 2**20


def footprint(kernel: ir.Kernel) -> int:
    """About how many bytes the kernel touches."""
    extents, sizes = kernel.outer + kernel.inner, {}
    for instruction in kernel.instructions:
        if isinstance(instruction.attr, ir.Access):
            count = estimate(tuple(extents[loop] for loop in own_loops(instruction)))
            sizes[instruction.attr.buffer] = count * ir.ITEM_SIZES[instruction.dtype]
    return sum(sizes.values())


def _sweeps_memory(kernel: ir.Kernel, plan: LoopPlan, instruction: ir.Instruction) -> bool:
    """Whether an access moves on with every loop, in long contiguous runs."""
    extents = kernel.outer + kernel.inner
    return (
        plan.vector is not None
        and instruction.attr.shift is None
        and instruction.attr.mask is None
        and instruction.attr.index.strides[plan.vector] == 1
        and estimate((extents[plan.vector],)) >= 256
        and len(own_loops(instruction)) == len(extents)
    )


def _prefetched(kernel: ir.Kernel, plan: LoopPlan) -> tuple[int, ...]:
    """The first load of each large buffer, as later passes find their row in the cache. Or each load down columns."""
    if footprint(kernel) < 2**21 or plan.vector is None:
        return ()
    if kernel.inner and plan.vector < len(kernel.outer):
        loads = [(n, each.attr.index.strides) for n, each in enumerate(kernel.instructions) if each.op == "load"]
        innermost = -1 if plan.across is None else plan.across
        return tuple(n for n, strides in loads if strides[plan.vector] == 1 and estimate((strides[innermost],)) >= 64)
    if plan.staged:
        return ()
    first: dict[int, int] = {}
    for number, each in enumerate(kernel.instructions):
        if isinstance(each.attr, ir.Access):
            first.setdefault(each.attr.buffer, number)
    leading = [number for number in first.values() if kernel.instructions[number].op == "load"]
    return tuple(number for number in leading if _sweeps_memory(kernel, plan, kernel.instructions[number]))


def _looked_up(kernel: ir.Kernel, plan: LoopPlan) -> tuple[int, ...]:
    """No hardware foresees these, and a row is over before the next has arrived."""
    if kernel.inner or plan.vector is None or plan.staged or estimate(kernel.outer) < 2**16:
        return ()
    from_memory: list[bool] = []
    found = []
    for number, (op, _, _, access) in enumerate(kernel.instructions):
        from_memory.append(op == "load" or any(from_memory[each] for each in kernel.instructions[number].inputs))
        if isinstance(access, ir.Access) and access.shift is not None and from_memory[access.shift]:
            if access.index.strides[plan.vector] == 1 and plan.slopes.of(access.shift) == 0:
                found.append(number)
    return tuple(found)


def _streamed(kernel: ir.Kernel, plan: LoopPlan, target: Target) -> tuple[int, ...]:
    """A store that bypasses the caches saves reading the line first."""
    extents = kernel.outer + kernel.inner
    if not target.streams_stores or not all(isinstance(n, int) for n in extents):
        return ()
    if footprint(kernel) <= cache_bytes(1) or plan.staged:
        return ()
    read = {each.attr.buffer for each in kernel.instructions if each.op in ("load", "accumulate")}
    return tuple(
        number
        for number, each in enumerate(kernel.instructions)
        if each.op == "store"
        and each.attr.buffer not in read
        and _sweeps_memory(kernel, plan, each)
        and plan.lanes * ir.ITEM_SIZES[each.dtype] * 8 >= target.vector_bits
    )


def lanes_for(kernel: ir.Kernel, loop: int, target: Target) -> int:
    """Several registers at a time hide the latency of reductions and polynomials, and pack narrow results well."""
    extent = (kernel.outer + kernel.inner)[loop]
    lanes = target.lanes
    if work(kernel) >= 2**16:
        heaviest = max(sum(map(_weight, block.body)) for block in kernel.blocks)
        reductions = max(sum(each.op == "reduce" for each in block.body) for block in kernel.blocks)
        narrowest = min((ir.ITEM_SIZES[dtype] for dtype in kernel.buffers), default=4)
        functions = max(sum(each.op in ir.MATH for each in block.body) for block in kernel.blocks)
        if functions >= 3 and heaviest <= 128 and work(kernel) >= 2**24:
            lanes *= 4  # A chain of polynomials is longer than the processor can look ahead.
        elif reductions or narrowest < 4 or functions:
            lanes *= 4 if heaviest <= 16 and reductions <= 1 else 2 if heaviest <= 64 else 1
    if isinstance(extent, int):
        while lanes > target.lanes and extent % lanes and extent < 8 * lanes:
            lanes //= 2
        while lanes >= 2 * extent and lanes > 1:
            lanes //= 2
    return lanes


def _transposed(kernel: ir.Kernel, loop: int) -> tuple[int | None, tuple[int, ...]]:
    """The second loop of a tile, and the accesses that are worth transposing a tile at a time.

    In a kernel with a row, that loop is an inner one, and each pass has tiles of its own.
    """
    extents = kernel.outer + kernel.inner
    if kernel.ordered or estimate((extents[loop],)) < 8 or estimate(extents) < 1024:
        return None, ()
    candidates: dict[int, list[int]] = {}
    for number, access in _movable_accesses(kernel):
        if access.shift is None and access.mask is None and access.index.strides[loop] not in (0, 1):
            for across in range(len(kernel.outer) if kernel.inner else 0, len(extents)):
                if access.index.strides[across] == 1 and estimate((extents[across],)) >= (32 if kernel.inner else 8):
                    candidates.setdefault(across, []).append(number)
    if not candidates:
        return None, ()
    across = max(candidates, key=lambda across: len(candidates[across]))
    return across, tuple(candidates[across][:_MOST_STAGED])


def _movable_accesses(kernel: ir.Kernel) -> Iterator[tuple[int, ir.Access]]:
    """The loads that can be made before all of their block, and the stores that can be made after it."""
    first = 0
    for block in kernel.blocks:
        accesses = [(n, each) for n, each in enumerate(block.body, first) if isinstance(each.attr, ir.Access)]
        writes = [(number, each) for number, each in accesses if each.op in WRITES]
        fixed = {each.attr.buffer for _, each in writes if each.op == "accumulate"}
        for number, write in writes:
            fixed.update(
                each.attr.buffer for n, each in accesses if n > number and each.attr.buffer == write.attr.buffer
            )
        yield from ((number, each.attr) for number, each in accesses if each.attr.buffer not in fixed)
        first += len(block.body)


def _cost(kernel: ir.Kernel, plan: LoopPlan, varies: list[set[int]], target: Target) -> float:
    """Instructions for each outer iteration."""
    loop, width = plan.vector, min(plan.lanes, target.lanes)
    extent = 1 if loop is None else estimate(((kernel.outer + kernel.inner)[loop],))
    segments = edges.likely_segments(kernel, plan.slopes, extent)
    partial = segments if plan.slopes.edges else int(extent % width > 0)
    filled = extent / (extent // width + partial * (plan.lanes // width if plan.slopes.edges else 1))
    along_row = loop is not None and loop >= len(kernel.outer)
    bundles = {number: bundle for bundle in plan.bundles for number in bundle.numbers}
    rows = 8 if plan.across is None else estimate(((kernel.outer + kernel.inner)[plan.across],))
    ragged = rows % 8 / rows  # the share of a tile that is transposed an element at a time
    total, number = 0.0, 0
    for block in kernel.blocks:
        share = (estimate(kernel.inner) if block.inner else 1) / (filled if block.inner or not along_row else 1)
        sweeps = share * filled / extent if block.inner == along_row and loop is not None else 0
        total += sweeps * _LOOP_COST
        for instruction in block.body:
            cost: float = _weight(instruction)
            is_load = instruction.op == "load"
            if number in plan.staged:
                cost = (4 if is_load else 5) + 2 * width * ragged
            elif number in bundles:
                cost = bundles[number].cost(width, is_load)
            elif number in plan.slopes.edges:
                cost, total = 0, total + sweeps * segments * _EDGE_COST
            elif instruction.op == "reduce" and along_row:
                total += 6
            elif instruction.op == "scan":
                cost = width + 2 if along_row else 4
            elif loop is not None and loop in varies[number]:
                cost = _vector_cost(instruction, plan, varies, width, plan.slopes.of(number) is not None)
            total += share * cost + sweeps * partial * _MASKED_STORE_COST * (instruction.op in WRITES)
            number += 1
    return total


def _vector_cost(instruction: ir.Instruction, plan: LoopPlan, varies: list[set[int]], width: int, even: bool) -> float:
    """For an instruction that varies along the vector loop. An `even` one is needed only in its first lane."""
    op, dtype, _, access = instruction
    if isinstance(access, ir.Access):
        assert plan.vector is not None
        indirect = access.shift is not None and plan.vector in varies[access.shift]
        stride = strided.stride_of(access, plan.vector, plan.slopes) if indirect else access.index.strides[plan.vector]
        if stride not in (0, 1):
            return width * (2 if op == "load" else 3)
        masked = access.mask is not None and plan.vector in varies[access.mask] and plan.slopes.of(access.mask) is None
        return 4 if masked else 1
    if even and plan.slopes.edges:
        return 0
    return _weight(instruction) * (width if op in ("div", "rem") and dtype in ir.INTEGERS else 1)
