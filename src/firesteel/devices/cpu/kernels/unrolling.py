"""Writes out a kernel's very short loops, so that a long one can be vectorised in their place.

A batch of 3 by 3 products then works on one element of many matrices at a time, and `strided` does the transposing.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from firesteel.core import ir
from firesteel.devices.cpu.kernels.plan import affine_of, estimate

_SHORT_OUTER, _SHORT_ROW = 9, 16
_LONG_ENOUGH = 64  # iterations of the loops that remain
_MOST_INSTRUCTIONS = 1500
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv}

_Point = dict[int, int]
"""The counters of the loops that are written out."""


class _UnknownOverlap(Exception):
    """A load may or may not touch an element that a store has yet to write."""


def unrolled_forms(kernel: ir.Kernel) -> Iterator[ir.Kernel]:
    """Kernels that do the same with fewer loops."""
    if kernel.ordered or any(each.op == "accumulate" for each in kernel.instructions):
        return
    extents = kernel.outer + kernel.inner
    indices = [index for index in map(affine_of, kernel.instructions) if index is not None]

    def is_short(loop: int, limit: int) -> bool:
        moving = [index for index in indices if index.strides[loop] != 0]
        fixed = all(isinstance(index.strides[loop], int) and isinstance(index.offset, int) for index in moving)
        return fixed and isinstance(extents[loop], int) and 0 < estimate((extents[loop],)) <= limit

    short = [loop for loop in range(len(kernel.outer)) if is_short(loop, _SHORT_OUTER)][-3:]
    row = tuple(range(len(kernel.outer), len(extents)))
    whole_row = row and all(is_short(loop, _SHORT_ROW) for loop in row) and estimate(kernel.inner) <= _SHORT_ROW
    rows = [(), row] if whole_row and all(each.op != "scan" for each in kernel.instructions) else [()]
    for outer, inner in itertools.product(dict.fromkeys([(), tuple(short), *zip(short)]), rows):
        loops = (*outer, *inner)
        copies = estimate(tuple(extents[loop] for loop in loops))
        if loops and estimate(extents) >= copies * _LONG_ENOUGH:
            if copies * len(kernel.instructions) <= _MOST_INSTRUCTIONS and (form := unrolled(kernel, loops)):
                yield form


def unrolled(kernel: ir.Kernel, loops: Sequence[int]) -> ir.Kernel | None:
    """The kernel without these loops, which include all of the inner ones or none."""
    try:
        return _Unroller(kernel, loops).result
    except _UnknownOverlap:
        return None


class _Unroller:
    """The copies of a block share it, and its stores go to its end, where they can be made together."""

    def __init__(self, kernel: ir.Kernel, loops: Sequence[int]) -> None:
        self._extents = extents = kernel.outer + kernel.inner
        self._kept = [loop for loop in range(len(extents)) if loop not in loops]
        self._blocks: list[ir.Block] = []
        self._all: list[ir.Instruction] = []
        self._known: dict[ir.Instruction, int] = {}
        self._stores: dict[ir.Access, ir.Instruction] = {}
        outer, row = [n for n in loops if n < len(kernel.outer)], [n for n in loops if n >= len(kernel.outer)]
        copies: list[tuple[_Point, dict[int, int]]] = [(point, {}) for point in self._points(outer)]
        first = 0
        for block in kernel.blocks:
            for point, numbers in copies:
                for place, step in enumerate(self._points(row if block.inner else [])):
                    for number, instruction in enumerate(block.body, first):
                        if row and instruction.op == "reduce":
                            so_far = numbers[number] if place else None
                            numbers[number] = self._combine(instruction, so_far, numbers[instruction.args[0]])
                        else:
                            numbers[number] = self._copy(instruction, point | step, numbers)
            first += len(block.body)
            if not row:
                self._close(block.inner)
        self._close(False)
        remaining = tuple(extents[loop] for loop in self._kept if loop < len(kernel.outer))
        inner = () if row else kernel.inner
        self.result = dataclasses.replace(kernel, outer=remaining, inner=inner, blocks=tuple(self._blocks))

    def _points(self, loops: list[int]) -> list[_Point]:
        ranges = [range(estimate((self._extents[loop],))) for loop in loops]
        return [dict(zip(loops, counters)) for counters in itertools.product(*ranges)]

    def _close(self, inner: bool) -> None:
        self._all += self._stores.values()
        if body := tuple(self._all[sum(len(block.body) for block in self._blocks) :]):
            self._blocks.append(ir.Block(inner, body))
        self._known, self._stores = {}, {}

    def _add(self, instruction: ir.Instruction) -> int:
        if instruction not in self._known:
            self._known[instruction] = len(self._all)
            self._all.append(instruction)
        return self._known[instruction]

    def _integer(self, number: int | None) -> int | None:
        known = number is not None and self._all[number][:2] == ("const", "int64")
        return self._all[number or 0].attr if known else None

    def _combine(self, reduction: ir.Instruction, so_far: int | None, value: int) -> int:
        kind, dtype = reduction.attr, reduction.dtype
        if so_far is None and kind == "sum" and dtype in ir.FLOATS:
            so_far = self._add(ir.Instruction("const", dtype, (), (0.0).hex()))  # A sum of -0.0 is 0.0.
        return value if so_far is None else self._add(ir.Instruction(ir.COMBINERS[kind], dtype, (value, so_far)))

    def _affine(self, index: ir.Affine, point: _Point, shift: int = 0) -> ir.Affine:
        steps = [(index.strides[loop], counter) for loop, counter in point.items()]
        shift += sum(stride * counter for stride, counter in steps if isinstance(stride, int))
        offset = index.offset + shift if isinstance(index.offset, int) else index.offset
        return ir.Affine(tuple(index.strides[loop] for loop in self._kept), offset)

    def _copy(self, instruction: ir.Instruction, point: _Point, numbers: dict[int, int]) -> int:
        op, dtype, args, attr = instruction
        args = tuple(numbers[arg] for arg in args)
        if isinstance(attr, ir.Access):
            shift, mask = (None if each is None else numbers[each] for each in (attr.shift, attr.mask))
            known = self._integer(shift) if isinstance(attr.index.offset, int) else None
            index = self._affine(attr.index, point, known or 0)
            access = ir.Access(attr.buffer, index, shift if known is None else None, mask)
            return self._access(ir.Instruction(op, dtype, args, access))
        if op == "index":
            attr = self._affine(attr, point)
            if not any(attr.strides) and isinstance(attr.offset, int):
                op, attr = "const", attr.offset
        elif op in _FOLDS and None not in (operands := [*map(self._integer, args)]):
            left, right = (each or 0 for each in operands)
            if (op != "div" or (left >= 0 and right > 0)) and math.hypot(left, right) < 2**31:
                op, args, attr = "const", (), _FOLDS[op](left, right)
        return self._add(ir.Instruction(op, dtype, args, attr))

    def _access(self, instruction: ir.Instruction) -> int:
        access = instruction.attr
        if instruction.op == "store":
            self._stores.pop(access, None)
            self._stores[access] = instruction
            return -1
        if access in self._stores and access.mask is None:
            return self._stores[access].args[0]
        if not all(_are_apart(access, other) for other in self._stores):
            raise _UnknownOverlap
        return self._add(instruction)


def _are_apart(one: ir.Access, other: ir.Access) -> bool:
    """Whether they surely touch different elements in one iteration."""
    if one.buffer != other.buffer:
        return True
    fixed = isinstance(one.index.offset, int) and isinstance(other.index.offset, int)
    alike = one.index.strides == other.index.strides and one.shift == other.shift
    return fixed and alike and one.index.offset != other.index.offset
