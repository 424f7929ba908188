"""Writes a score function of `flex_attention` as a Triton function on one tile of scores."""

import dataclasses
import math
from collections.abc import Sequence

from firesteel.core import ir
from firesteel.core.code import GpuTarget
from firesteel.devices.cuda.operations import constant, type_text
from firesteel.devices.cuda.source import KernelWriter, TritonValue, jit_function
from firesteel.devices.cuda.tiling import GpuTiling, value_of
from firesteel.loops.formulas import SCORES, SLOPES

_ROWS, _COLUMNS = 2, 3
_TILE = frozenset((_ROWS, _COLUMNS))
_OUTSIDE = {SCORES: -math.inf, SLOPES: 0.0}


class ScoreWriter(KernelWriter):
    """Takes what `formula_kernel` returned. `SCORES` and `SLOPES` are not memory here, but arguments and results.

    `extents` are those of the kernel's four loops, and `values` those of the routine's scalars.
    """

    def __init__(
        self,
        body: tuple[ir.Kernel, list[str | int], list[ir.Scalar]],
        extents: Sequence[ir.KernelSize],
        tile: tuple[int, int],
        values: Sequence[float],
        target: GpuTarget,
    ) -> None:
        kernel, self.roles, scalars = body
        self.sizes: list[ir.KernelSize] = [*scalars, *extents]
        loops = tuple(map(ir.Scalar, range(len(scalars), len(self.sizes))))
        kernel = dataclasses.replace(kernel, outer=loops, scalars=("int64",) * len(self.sizes))
        tiling = GpuTiling((1, 1, *tile), warps=1)
        super().__init__(kernel, tiling, [value_of(size, values) for size in self.sizes], target)

    def functions(self, name: str) -> dict[str, str]:
        """By name, the function and those that it calls.

        It takes the scores, the slopes, the four counters, the `roles` that are memory, and the `sizes`. It returns
        the new scores and slopes, which are -inf and 0 past the edges of the matrix.
        """
        types = {f"i{loop}": self._index_type for loop in self._outer}
        counters = list(types)
        types |= {f"s{place}": dtype for place, dtype in enumerate(self.scalar_types)}
        for variable, dtype in types.items():
            self._line(f"{variable} = tl.cast({variable}, {type_text(dtype)})")
        self._line(f"inside = {' & '.join(self._bounds(_TILE))}")
        for number, step in enumerate(self._kernel.instructions):
            self._instruction(number, step, self._outer)
        self._line(f"return {SCORES}, {SLOPES}")
        buffers = [f"b{place}" for place, role in enumerate(self.roles) if role not in _OUTSIDE]
        parameters = [SCORES, SLOPES, *counters, *buffers, *list(types)[len(counters) :]]
        return self._helpers | {name: jit_function(name, parameters, self._lines)}

    def _load(self, number: int, step: ir.Instruction) -> None:
        if (role := self.roles[step.attr.buffer]) in _OUTSIDE:
            self._define(number, str(role), step.dtype, _TILE)
        else:
            super()._load(number, step)

    def _store(self, number: int, step: ir.Instruction, scope: frozenset[int]) -> None:
        role, value = self.roles[step.attr.buffer], self._values[step.args[0]]
        if isinstance(role, str) and role in _OUTSIDE:
            self._line(f"{role} = tl.where(inside, {value.text}, {constant(_OUTSIDE[role], 'float32')})")
        else:
            self._add_atomically(f"v{number}", step.attr, value)

    def _add_atomically(self, total: str, access: ir.Access, term: TritonValue) -> None:
        """The terms of a row or a column that all go to one element are summed first."""
        pointer, mask, axes = self._address(access)
        self._line(f"{total} = tl.where(inside, {term.text}, 0.0)")
        add = self._combiner("sum", "float32")
        for axis in sorted(_TILE - axes):
            self._line(f"{total} = tl.reduce({total}, {axis - _ROWS}, {add}, keep_dims=True)")
        if not axes:
            pointer += f" + {constant(0, 'int32', (1, 1))}"
        wanted = " & ".join(filter(None, [f"({total} != 0)", mask]))
        self._line(f"tl.atomic_add({pointer}, {total}, {wanted}, sem='relaxed')")
