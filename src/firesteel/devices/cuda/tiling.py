"""Chooses the tile that one GPU program works on, from a kernel's strides and sizes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from firesteel.core import ir
from firesteel.core.code import GpuTarget

WARP = 32
_LONGEST_RESIDENT_ROW = 16384
_MOST_SHARES = 4096
_ATOMIC_TYPES = ("int32", "uint32", "int64", "uint64", "float32", "float64")


class GpuTiling(NamedTuple):
    """`blocks` has a power of two for each loop, outer ones first.

    With `shares` above 1, that many programs take turns at the tiles of one row. `serial` lists outer loops that each
    program runs in order.
    """

    blocks: tuple[int, ...]
    warps: int
    shares: int = 1
    serial: tuple[int, ...] = ()


def value_of(size: ir.KernelSize, scalars: Sequence[float]) -> int:
    return int(scalars[size.position]) if isinstance(size, ir.Scalar) else size


def tile_count(extents: Sequence[int], blocks: Sequence[int]) -> int:
    return math.prod(-(-extent // block) for extent, block in zip(extents, blocks))


def accesses(kernel: ir.Kernel) -> list[ir.Access]:
    return [step.attr for step in kernel.instructions if isinstance(step.attr, ir.Access)]


def can_split(kernel: ir.Kernel) -> bool:
    """Whether the kernel has one pass, and nothing before it that may run only once."""
    passes = [place for place, block in enumerate(kernel.blocks) if block.inner]
    if len(passes) != 1 or kernel.ordered:
        return False
    return not any(step.op in ("store", "accumulate") for block in kernel.blocks[: passes[0]] for step in block.body)


class Tiler:
    """Tilings of one kernel at given values of its scalars."""

    def __init__(
        self, kernel: ir.Kernel, scalars: Sequence[float], target: GpuTarget, deterministic: bool = False
    ) -> None:
        self.kernel, self._target = kernel, target
        loops = kernel.outer + kernel.inner
        self._extents = [value_of(size, scalars) for size in loops]
        # Coarse steps for symbolic extents keep the number of binaries small.
        self._caps = [
            round_up(extent, 4 if isinstance(size, ir.Scalar) else 2) for size, extent in zip(loops, self._extents)
        ]
        atomic = all(step.dtype in _ATOMIC_TYPES for step in kernel.instructions if step.op == "accumulate")
        self._serial = kernel.ordered if deterministic or not atomic else ()
        for loop in self._serial:
            self._caps[loop] = 1
        self._outer = range(len(kernel.outer))
        self._inner = range(len(kernel.outer), len(loops))
        self._dense, self._narrowest = self._dense_loops(scalars)
        self.iterations = math.prod(self._extents)
        self.size_class = tuple(self._caps)

    def _dense_loops(self, scalars: Sequence[float]) -> tuple[list[int], int]:
        """The loops along which large operands are contiguous, innermost first, and their smallest item size."""
        found = []
        for access in accesses(self.kernel):
            strides = [abs(value_of(stride, scalars)) for stride in access.index.strides]
            moving = [loop for loop, stride in enumerate(strides) if stride and self._caps[loop] > 1]
            if moving:
                loop = (
                    min(moving, key=strides.__getitem__) if access.shift is None or 1 in strides else len(strides) - 1
                )
                elements = math.prod(self._caps[each] for each in moving)
                found.append((elements, loop, ir.ITEM_SIZES[self.kernel.buffers[access.buffer]]))
        large = [each for each in found if 8 * each[0] >= max(found)[0]]
        return sorted({loop for _, loop, _ in large}, reverse=True), min((size for _, _, size in large), default=4)

    def default(self) -> GpuTiling:
        return self._tiling(1, 1, 1)

    def whole_rows(self) -> GpuTiling:
        """One that splits no row, for a kernel that only combines partial results."""
        return self._tiling(4, 0.5, 4)._replace(shares=1)

    def with_tile(self, blocks: Sequence[int], warps: int) -> GpuTiling:
        return GpuTiling(tuple(blocks), warps, self._shares(blocks), self._serial)

    def candidates(self) -> list[GpuTiling]:
        """The default first, then its neighbours: other areas, other shapes and other numbers of warps."""
        sizes = [(1, 1), (1, 2), (1, 0.5), (2, 1), (2, 2), (0.5, 1), (0.5, 0.5), (4, 2)]
        return list(dict.fromkeys(self._tiling(area, width, warps) for width in (1, 2, 0.5) for area, warps in sizes))

    def _tiling(self, area: float, width: float, warps: float) -> GpuTiling:
        blocks = [1] * len(self._caps)

        def grow(loops: Sequence[int], limit: float, cap: float = math.inf) -> None:
            for loop in loops:
                room = max(1, int(limit) // math.prod(blocks))
                blocks[loop] = max(blocks[loop], int(min(self._caps[loop], cap, blocks[loop] * room)))

        crossed = len(self._dense) > 1
        by_columns = bool(self._inner and self._dense) and self._dense[-1] in self._outer
        row = math.prod(self._caps[loop] for loop in self._inner)
        passes = sum(block.inner for block in self.kernel.blocks)
        usual = 4096 if crossed or self._inner else 2048 if self._narrowest == 1 else 1024
        filling = round_up(math.prod(self._caps) // (4 * self._target.processors), 4)
        limit = area * min(usual, max(filling, 1024 if crossed or self._inner else 256))
        if crossed or by_columns:
            grow(self._dense[::-1], limit, 64 * width)
        if passes > 1 and row * math.prod(blocks[loop] for loop in self._outer) <= _LONGEST_RESIDENT_ROW:
            grow(self._inner, _LONGEST_RESIDENT_ROW)
        grow([loop for loop in self._dense if loop in self._inner], limit)
        grow(self._inner[::-1], limit)
        grow(self._dense, limit)
        grow(self._outer[::-1], limit)

        per_thread = 16 if crossed or self._inner or self._narrowest == 1 else 8
        usual_warps = max(math.prod(blocks) / area / per_thread / WARP, min(4, math.prod(blocks) // (2 * WARP)))
        return self.with_tile(blocks, int(min(max(usual_warps * warps, 1), 16)))

    def _shares(self, blocks: Sequence[int]) -> int:
        count = len(self._outer)
        programs = tile_count(self._extents[:count], blocks[:count])
        steps = tile_count(self._extents[count:], blocks[count:])
        if not 0 < programs < 8 * self._target.processors or steps <= 4 or not can_split(self.kernel):
            return 1
        if programs == 1 and math.prod(blocks[:count]) == 1:
            # A tile that is wide both ways has no registers to spare for sums that last from one step to the next.
            return min(steps, _MOST_SHARES * (16 if len(self._dense) > 1 else 1))
        return min(steps // 2, -(-16 * self._target.processors // programs))


def round_up(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power
