"""Writes a kernel as a Triton function, for one tiling.

Every loop with a block above 1 is an axis of the tile. A value is a scalar or has all the axes, with size 1 along the
loops that it does not depend on. The text may rest on the values of the scalars (that an index fits 32 bits, that a row
fits one tile), so it is written anew for new values; equal texts share a binary.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firesteel.core import ir
from firesteel.core.code import GpuTarget, TritonSource
from firesteel.devices.cuda import operations
from firesteel.devices.cuda.casts import Casts
from firesteel.devices.cuda.operations import constant
from firesteel.devices.cuda.ranges import affine_range, fits_int32, value_ranges
from firesteel.devices.cuda.tiling import WARP, GpuTiling, accesses, tile_count, value_of

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n"


class TritonValue(NamedTuple):
    """`dtype` is what Triton holds, which is int32 for an int64 known to fit."""

    text: str
    dtype: str
    axes: frozenset[int] = frozenset()


def program_count(kernel: ir.Kernel, tiling: GpuTiling, scalars: Sequence[float]) -> int:
    extents = [1 if loop in tiling.serial else value_of(size, scalars) for loop, size in enumerate(kernel.outer)]
    return tile_count(extents, tiling.blocks)


def write_source(
    kernel: ir.Kernel, tiling: GpuTiling, scalars: Sequence[float], target: GpuTarget, misaligned: Sequence[int] = ()
) -> TritonSource:
    """With `tiling.shares` above 1 the kernel is the first of a `Split`."""
    signature = ["*" + operations.signature_type(dtype) for dtype in kernel.buffers]
    aligned = [place for place in range(len(signature)) if place not in misaligned]
    writer = KernelWriter(kernel, tiling, scalars, target)
    for dtype, scalar in zip(writer.scalar_types, scalars):
        if dtype != "float64" and scalar % 16 == 0:
            aligned.append(len(signature))
        signature.append(operations.signature_type(dtype))
    name = f"firesteel_{'reduction' if kernel.inner else 'pointwise'}_{zlib.crc32(kernel.text.encode()):08x}"
    return TritonSource(name, writer.text(name), tuple(signature), tuple(aligned), tiling.warps, target.capability)


class KernelWriter:
    def __init__(self, kernel: ir.Kernel, tiling: GpuTiling, scalars: Sequence[float], target: GpuTarget) -> None:
        self._kernel, self._tiling = kernel, tiling
        self._casts = Casts(
            kernel.instructions, target.capability, lambda number: self._values[number].text, self._helper
        )
        self._sizes = kernel.outer + kernel.inner
        self._extents = [value_of(size, scalars) for size in self._sizes]
        self._outer, self._inner = range(len(kernel.outer)), range(len(kernel.outer), len(self._sizes))
        self._axes = [loop for loop, block in enumerate(tiling.blocks) if block > 1]
        self._ranges = value_ranges(kernel, scalars)
        indices = [access.index for access in accesses(kernel)]
        indices += [step.attr for step in kernel.instructions if step.op == "index"]
        reaches = [affine_range(index, self._extents, scalars) for index in indices]
        reaches += [(0, extent + block) for extent, block in zip(self._extents, tiling.blocks)]
        self._index_type = "int32" if all(map(fits_int32, reaches)) else "int64"
        self.scalar_types = [
            self._index_type if dtype == "int64" and fits_int32((scalar, scalar)) else dtype
            for dtype, scalar in zip(kernel.scalars, scalars)
        ]
        self._steps = tile_count(self._extents[len(self._outer) :], tiling.blocks[len(self._outer) :])
        self._resident = self._steps == tiling.shares  # A program meets one tile of the row, and keeps it in registers.
        self._lines: list[str] = []
        self._depth = 1
        self._helpers: dict[str, str] = {}
        self._values: dict[int, TritonValue] = {}
        self._contents: dict[ir.Access, TritonValue] = {}
        self._loaded: list[tuple[ir.Access, TritonValue]] = []
        self._stored: set[int] = set()

    def text(self, name: str) -> str:
        kernel, serial = self._kernel, self._tiling.serial
        self._line(f"program = {self._as_index('tl.program_id(0)')}")
        self._counters("program", [loop for loop in self._outer if loop not in serial])
        if self._inner and self._resident:
            self._counters(f"i{self._outer[-1]}" if self._tiling.shares > 1 else None, self._inner)
        with self._loop("turn", serial) if serial else contextlib.nullcontext():
            first = 0
            for block in kernel.blocks:
                numbered = list(enumerate(block.body, first))
                first += len(block.body)
                if block.inner:
                    self._pass(numbered)
                else:
                    for number, step in numbered:
                        self._instruction(number, step, self._outer)
            if serial:
                self._line("tl.debug_barrier()")
        names = [*(f"b{k}" for k in range(len(kernel.buffers))), *(f"s{k}" for k in range(len(kernel.scalars)))]
        return "\n\n".join([*self._helpers.values(), jit_function(name, names, self._lines)])

    def _line(self, text: str) -> None:
        self._lines.append("    " * (self._depth - 1) + text)

    def _helper(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
        self._helpers[name] = jit_function(name, parameters, body)
        return name

    # Loops

    def _as_index(self, text: str) -> str:
        return text if self._index_type == "int32" else f"tl.cast({text}, tl.int64)"

    def _tiles(self, loop: int) -> str:
        size, block = self._sizes[loop], self._tiling.blocks[loop]
        if isinstance(size, int):
            return str(-(-size // block))
        return ir.size_text(size) if block == 1 else f"(({ir.size_text(size)} + {block - 1}) // {block})"

    def _counters(self, tile: str | None, loops: Sequence[int]) -> None:
        """Defines the counters of `loops` from the number of a tile; None stands for the only tile."""
        for place, loop in reversed(list(enumerate(loops))):
            block, tiles, terms = self._tiling.blocks[loop], self._tiles(loop), []
            if tile and tiles != "1":
                position = f"{tile} % {tiles}" if place else tile
                terms.append(position if block == 1 else f"{position} * {block}")
                tile = f"{tile} // {tiles}"
            if block > 1:
                spread = ", ".join(":" if axis == loop else "None" for axis in self._axes)
                terms.append(self._as_index(f"tl.arange(0, {block})") + (f"[{spread}]" if "None" in spread else ""))
            self._line(f"i{loop} = {' + '.join(terms) or constant(0, self._index_type)}")

    @contextlib.contextmanager
    def _loop(self, name: str, loops: Sequence[int], start: str = "0", step: str = "1") -> Iterator[None]:
        self._line(f"for {name} in tl.range({start}, {' * '.join(map(self._tiles, loops)) or 1}, {step}):")
        self._depth += 1
        known = dict(self._contents)
        self._counters(self._as_index(name), loops)
        yield
        self._depth -= 1
        self._contents = {access: value for access, value in known.items() if self._contents.get(access) == value}

    def _shape(self, axes: frozenset[int]) -> list[int]:
        return [self._tiling.blocks[axis] if axis in axes else 1 for axis in self._axes]

    def _tiled(self, loops: Sequence[int]) -> frozenset[int]:
        return frozenset(loops).intersection(self._axes)

    def _bounds(self, axes: frozenset[int]) -> list[str]:
        """The conditions under which a place in the tile is an iteration."""
        return [
            f"(i{axis} < {ir.size_text(size)})"
            for axis in sorted(axes)
            if not isinstance(size := self._sizes[axis], int) or size % self._tiling.blocks[axis]
        ]

    def _pass(self, numbered: Sequence[tuple[int, ir.Instruction]]) -> None:
        reductions = [(number, step) for number, step in numbered if step.op == "reduce"]
        everything, row = frozenset(self._axes), self._tiled(self._inner)
        loop: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if not self._resident:
            for number, step in reductions:
                start = constant(operations.identity(step.attr, step.dtype), step.dtype, self._shape(everything))
                self._line(f"v{number} = {start}")
            turns = (f"i{self._outer[-1]}", ir.size_text(self._kernel.outer[-1])) if self._tiling.shares > 1 else ()
            loop = self._loop(f"step{numbered[0][0]}", self._inner, *turns)
        with loop:
            for number, step in numbered:
                if step.op != "reduce":
                    self._instruction(number, step, range(len(self._sizes)))
                    continue
                term = self._operand(step.args[0], step.dtype)
                if inside := self._bounds(row):
                    neutral = constant(operations.identity(step.attr, step.dtype), step.dtype)
                    term = f"tl.where({' & '.join(inside)}, {term}, {neutral})"
                if not self._resident:
                    term = operations.apply(ir.COMBINERS[step.attr], step.dtype, [f"v{number}", term])
                elif everything and self._values[step.args[0]].axes != everything:
                    term = f"tl.broadcast_to({term}, {self._shape(everything)})"
                self._line(f"v{number} = {term}")
        for number, step in reductions:
            combine = self._combiner(step.attr, step.dtype)
            for axis in sorted(row, reverse=True):
                self._line(f"v{number} = tl.reduce(v{number}, {self._axes.index(axis)}, {combine}, keep_dims=True)")
            if step.attr == "sum" and step.dtype in ir.FLOATS and self._resident:
                self._line(f"v{number} = v{number} + 0.0")  # A sum of -0.0 is 0.0.
            self._values[number] = TritonValue(f"v{number}", step.dtype, everything - row)

    def _combiner(self, reduction: str, dtype: str) -> str:
        combined = operations.apply(ir.COMBINERS[reduction], dtype, "ab")
        return self._helper(f"{reduction}_{dtype}", "ab", [f"return {combined}"])

    # Values

    def _operand(self, number: int, dtype: str) -> str:
        value = self._values[number]
        return value.text if value.dtype == dtype else f"{value.text}.to({operations.type_text(dtype)})"

    def _define(self, number: int, text: str, dtype: str, axes: frozenset[int]) -> None:
        self._line(f"v{number} = {text}")
        self._values[number] = TritonValue(f"v{number}", dtype, axes)

    def _affine(self, index: ir.Affine) -> TritonValue:
        moving = [loop for loop, stride in enumerate(index.strides) if stride != 0]
        terms = [
            f"i{loop}" + ("" if index.strides[loop] == 1 else f" * {ir.size_text(index.strides[loop])}")
            for loop in moving
        ]
        if isinstance(index.offset, int) and not terms:
            terms.append(constant(index.offset, self._index_type))
        elif index.offset != 0:
            terms.append(ir.size_text(index.offset))
        return TritonValue(" + ".join(terms), self._index_type, self._tiled(moving))

    def _instruction(self, number: int, step: ir.Instruction, loops: Sequence[int]) -> None:
        axes = frozenset[int]().union(*(self._values[source].axes for source in step.inputs))
        held = "int32" if step.dtype == "int64" and fits_int32(self._ranges[number]) else step.dtype
        if step.op == "load":
            self._load(number, step)
        elif step.op in ("store", "accumulate"):
            self._store(number, step, self._tiled(loops))
        elif step.op == "check":
            self._check(step, axes)
        elif step.op == "const":
            self._define(number, constant(ir.constant(step), held), held, axes)
        elif step.op == "scalar":
            self._values[number] = TritonValue(f"s{step.attr}", self.scalar_types[step.attr])
        elif step.op == "index":
            self._define(number, *self._affine(step.attr))
        elif step.op == "cast":
            self._define(number, self._casts.text(step.args[0], step.dtype), step.dtype, axes)
        else:
            self._define(number, *self._operation(step, held), axes)

    def _operation(self, step: ir.Instruction, held: str) -> tuple[str, str]:
        """The expression and its type. It works in 32 bits if the operands are held so and the result fits."""
        operands = step.args[step.op == "where" :]
        dtype = self._kernel.instructions[operands[-1]].dtype
        if step.op == "bitcast":
            return operations.bitcast(self._operand(operands[0], dtype), step.dtype), step.dtype
        if dtype == "int64" and held != "int64" and all(self._values[arg].dtype == "int32" for arg in operands):
            dtype = "int32"
        texts = [self._operand(arg, "bool") for arg in step.args[: step.op == "where"]]
        texts += [self._operand(arg, dtype) for arg in operands]
        if step.op == "div" and self._is_logistic(operands[1]):
            return f"{texts[0]} / {texts[1]}", dtype
        return operations.apply(step.op, dtype, texts), "bool" if step.dtype == "bool" else dtype

    def _is_logistic(self, divisor: int) -> bool:
        """`c + exp(x)` is inexact already, and exact division by it would cost more than the memory traffic."""
        steps = self._kernel.instructions
        return steps[divisor].op == "add" and {steps[arg].op for arg in steps[divisor].args} == {"const", "exp"}

    def _check(self, step: ir.Instruction, axes: frozenset[int]) -> None:
        if step.attr == ir.ZERO_DIVISION:  # On a GPU, PyTorch does not report it either.
            return
        fine = self._values[step.args[0]].text
        if inside := self._bounds(axes):
            fine = f"tl.where({' & '.join(inside)}, {fine}, True)"
        message = step.attr if isinstance(step.attr, str) else ir.ERRORS[step.attr][1]
        self._line(f"tl.device_assert({fine}, {message!r})")

    # Memory

    def _address(self, access: ir.Access, scope: frozenset[int] | None = None) -> tuple[str, str, frozenset[int]]:
        """The pointers, their mask and their axes. With a `scope`, they have those axes, whatever they depend on."""
        text, _, own = self._affine(access.index)
        pointer = f"b{access.buffer} + ({text})"
        if access.shift is not None:
            pointer += f" + {self._values[access.shift].text}"
            own |= self._values[access.shift].axes
        conditions = [] if access.mask is None else [self._values[access.mask]]
        axes = own.union(scope or (), *(condition.axes for condition in conditions))
        if self._axes and (axes != own or (not own and (conditions or scope is not None))):
            pointer += f" + {constant(0, 'int32', self._shape(axes))}"
        return pointer, " & ".join([*self._bounds(axes), *(condition.text for condition in conditions)]), axes

    def _load(self, number: int, step: ir.Instruction) -> None:
        access = step.attr
        if access in self._contents:
            self._values[number] = self._contents[access]
            return
        if access.buffer in self._stored:
            self._line("tl.debug_barrier()")
        pointer, mask, axes = self._address(access)
        text = f"tl.load({pointer}, {mask}, 0)" if mask else f"tl.load({pointer})"
        self._define(number, f"{text} != 0" if step.dtype == "bool" else text, step.dtype, axes)
        self._contents[access] = self._values[number]
        self._loaded.append((access, self._values[number]))

    def _store(self, number: int, step: ir.Instruction, scope: frozenset[int]) -> None:
        access = step.attr
        value = self._values[step.args[0]]
        self._contents = {known: held for known, held in self._contents.items() if known.buffer != access.buffer}
        if step.op == "store" and access.mask is None and not self._kernel.ordered:
            self._contents[access] = value
            if self._resident and self._is_overwritten(number, access):
                return
        if access.buffer in self._stored or any(self._may_race(access, *load) for load in self._loaded):
            self._line("tl.debug_barrier()")
        self._stored.add(access.buffer)
        pointer, mask, _ = self._address(access, scope)
        text = self._operand(step.args[0], "uint8" if step.dtype == "bool" else step.dtype)
        masked = f", {mask}" if mask else ""
        if step.op == "store":
            self._line(f"tl.store({pointer}, {text}{masked})")
        elif self._tiling.serial or not self._kernel.ordered:
            self._line(f"tl.store({pointer}, {self._sum(f'tl.load({pointer}{masked})', text, step.dtype)}{masked})")
        else:
            self._line(f"tl.atomic_add({pointer}, {text}{masked}, sem='relaxed')")

    def _sum(self, old: str, term: str, dtype: str) -> str:
        if dtype in ir.NARROW_FLOATS:
            return f"({old}.to(tl.float32) + {term}.to(tl.float32)).to(tl.{dtype})"
        return f"{old} {'|' if dtype == 'bool' else '+'} {term}"

    def _is_overwritten(self, number: int, access: ir.Access) -> bool:
        """Whether this store only parks a value between passes, which stays in registers instead."""
        steps = self._kernel.instructions[number + 1 :]
        later = [step for step in steps if isinstance(step.attr, ir.Access) and step.attr.buffer == access.buffer]
        plain = all(step.attr == access and step.op != "accumulate" for step in later)
        return plain and any(step.op == "store" for step in later)

    def _may_race(self, store: ir.Access, load: ir.Access, loaded: TritonValue) -> bool:
        """Whether another thread may still have to read what this store overwrites.

        A tile with fewer elements than the program has threads is loaded by several of them.
        """
        if load.buffer == store.buffer and load != store:
            return True
        buffers = self._kernel.buffers
        may_alias = buffers[load.buffer] == buffers[store.buffer] and load.index.strides == store.index.strides
        return may_alias and math.prod(self._shape(loaded.axes)) < WARP * self._tiling.warps


def jit_function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
