"""Writes a nest as an `ir.Kernel`: sorts its instructions into passes over the row, and numbers its arguments."""

from collections.abc import Callable, Container, Iterable, Sequence

from firesteel.core import ir
from firesteel.core.loop_body.indexing import Computed, Index, Quotient, Variable
from firesteel.core.loop_body.program import EFFECTS, Address, index_of, inputs_of
from firesteel.core.loop_body.tensors import Buffer
from firesteel.core.size import Size, is_nonnegative
from firesteel.loops.calls import ScalarArguments
from firesteel.loops.nests import Nest


class _Passes:
    """For each instruction, whether it varies along the row, and how many passes must be over before it can run."""

    def __init__(self, nest: Nest) -> None:
        self.instructions = nest.instructions
        self.inputs = [inputs_of(instruction) for instruction in nest.instructions]
        self.in_row: list[bool] = []
        self.stage: list[int] = []
        for instruction, inputs in zip(nest.instructions, self.inputs):
            index = index_of(instruction)
            varies = index is not None and any(atom in nest.inner for atom in index.atoms())
            varies |= instruction.op == "scan"
            reduces = instruction.op == "reduce"
            self.in_row.append(not reduces and (varies or any(self.in_row[each] for each in inputs)))
            self.stage.append(max((self.stage[each] for each in inputs), default=0) + reduces)
        effects = [number for number, instruction in enumerate(nest.instructions) if instruction.op in EFFECTS]
        self.live = sorted(self._closure(effects, lambda _: True))
        self.roots = {
            number: self.stage[number] - (not self.in_row[number])
            for number in self.live
            if nest.instructions[number].op == "reduce" or (self.in_row[number] and number in effects)
        }
        self.count = max(self.roots.values(), default=-1) + 1
        # A buffer is overwritten only once nothing is left to load from it.
        loaded = self.loaded(self.live)
        stores = [number for number in effects if nest.instructions[number].op == "store"]
        self.late = {number for number in stores if nest.instructions[number].attr.buffer in loaded}
        for number in self.late:
            if self.in_row[number]:
                self.roots[number] = self.count - 1
            else:
                self.stage[number] = self.count

    def loaded(self, numbers: Iterable[int]) -> set[Buffer]:
        return {self.instructions[each].attr.buffer for each in numbers if self.instructions[each].op == "load"}

    def _closure(self, start: Iterable[int], follow: Callable[[int], bool]) -> set[int]:
        found, pending = set(start), list(start)
        while pending:
            number = pending.pop()
            if follow(number):
                fresh = [each for each in self.inputs[number] if each not in found]
                found.update(fresh)
                pending += fresh
        return found

    def outer_block(self, stage: int) -> list[int]:
        chosen = [each for each in self.live if self.stage[each] == stage and not self.in_row[each]]
        return self._in_order(each for each in chosen if each not in self.roots)

    def row_block(self, stages: Sequence[int], saved: Container[int] = ()) -> list[int]:
        """The instructions that the passes in `stages` run, given that the values in `saved` can be loaded."""
        roots = [number for number, stage in self.roots.items() if stage in stages]
        needed = self._closure(roots, lambda each: each not in saved and (self.in_row[each] or each in roots))
        return self._in_order(each for each in needed if self.in_row[each] or each in roots)

    def _in_order(self, numbers: Iterable[int]) -> list[int]:
        return sorted(numbers, key=lambda each: (each in self.late, each))


class _Emitter:
    def __init__(self, nest: Nest, scalars: ScalarArguments) -> None:
        self.buffers: dict[Buffer, int] = {}
        self.blocks: list[ir.Block] = []
        self._scalars = scalars
        self._variables = [level.variable for level in nest.outer_loops + nest.inner_loops]
        self._passes = _Passes(nest)
        self._numbers: dict[int, int] = {}
        self._saved: dict[int, Address] = {}  # values of earlier passes that are in memory
        self._borrowed: set[int] = set()
        self._body: list[ir.Instruction] = []
        self._known: dict[ir.Instruction, int] = {}
        self._count = 0
        for stage in range(self._passes.count + 1):
            for number in self._passes.outer_block(stage):
                self._copy(number, nest.instructions[number])
            self._close(inner=False)
            if stage < self._passes.count:
                self._row(stage, nest.instructions)

    def _close(self, inner: bool) -> None:
        if self._body:
            self.blocks.append(ir.Block(inner, tuple(self._body)))
        self._body, self._known = [], {}

    def _row(self, stage: int, instructions: Sequence[ir.Instruction]) -> None:
        passes = self._passes
        block = passes.row_block([stage], self._saved)
        saved = {}
        for number in block:
            instruction = instructions[number]
            if number in self._saved:
                instruction = ir.Instruction("load", instruction.dtype, (), self._saved[number])
            self._copy(number, instruction)
            if instruction.op == "store" and instruction.attr.buffer.simple:
                (value,) = instruction.args
                if passes.in_row[value] and instructions[value].op != "load":
                    saved[value] = instruction.attr
        self._saved.update(saved)
        later = range(stage + 1, passes.count)
        for number in reversed(block):
            op, dtype, _, _ = instructions[number]
            if op in ir.MATH and number not in self._saved and number in passes.row_block(later, self._saved):
                place = self._borrow(dtype, passes.loaded(passes.row_block(later, {number, *self._saved})))
                if place is not None:
                    self._add("store", dtype, (self._numbers[number],), self._access(place))
                    self._saved[number] = place
        self._close(inner=True)

    def _borrow(self, dtype: str, still_loaded: set[Buffer]) -> Address | None:
        """An output that only the last pass writes, which until then can hold a costly value like softmax's `exp`."""
        passes = self._passes
        for number, stage in passes.roots.items():
            op, own, _, place = passes.instructions[number]
            if op == "store" and own == dtype and stage == passes.count - 1 and place.buffer.simple:
                if number not in self._borrowed and place.buffer not in still_loaded:
                    self._borrowed.add(number)
                    passes.late.add(number)
                    return place
        return None

    def _add(self, op: str, dtype: str, args: tuple[int, ...] = (), attr: object = None) -> int:
        instruction = ir.Instruction(op, dtype, args, attr)
        if instruction not in self._known:
            self._known[instruction] = self._count
            self._body.append(instruction)
            self._count += 1
        return self._known[instruction]

    def _copy(self, number: int, instruction: ir.Instruction) -> None:
        op, dtype, args, attr = instruction
        args = tuple([self._numbers[arg] for arg in args])
        if op == "index":
            self._numbers[number] = self._index(attr)
            return
        if op == "load":
            args, attr = (), self._access(attr, *args)
        elif isinstance(attr, Address):
            attr = self._access(attr)
        elif op == "scalar":
            attr = self._scalars.position(attr, dtype)
        self._numbers[number] = self._add(op, dtype, args, attr)

    def _access(self, place: Address, mask: int | None = None) -> ir.Access:
        buffer = self.buffers.setdefault(place.buffer, len(self.buffers))
        return ir.Access(buffer, self._affine(place.index), self._shift(place.index), mask)

    def _affine(self, index: Index) -> ir.Affine:
        strides = tuple([self._scalars.size(index.terms.get(variable, 0)) for variable in self._variables])
        return ir.Affine(strides, self._scalars.size(index.offset))

    def _size(self, size: Size) -> int:
        if isinstance(size, int):
            return self._add("const", "int64", attr=size)
        return self._add("scalar", "int64", attr=self._scalars.position(repr(size), "int64"))

    def _shift(self, index: Index) -> int | None:
        """The sum of the terms that are not affine."""
        total = None
        for atom, factor in index.terms.items():
            if isinstance(atom, Computed):
                term = self._numbers[atom.value]
            elif isinstance(atom, Quotient):
                divisor = self._size(atom.divisor)
                if not is_nonnegative(atom.divisor - 1):
                    divisor = self._add("max", "int64", (divisor, self._size(1)))
                term = self._add("div", "int64", (self._index(atom.dividend), divisor))
            else:
                continue
            if factor != 1:
                term = self._add("mul", "int64", (term, self._size(factor)))
            total = term if total is None else self._add("add", "int64", (total, term))
        return total

    def _index(self, index: Index) -> int:
        shift = self._shift(index)
        if any(isinstance(atom, Variable) for atom in index.terms):
            affine = self._add("index", "int64", attr=self._affine(index))
        elif shift is not None and index.offset == 0:
            return shift
        else:
            affine = self._size(index.offset)
        return affine if shift is None else self._add("add", "int64", (affine, shift))


def emit_kernel(nest: Nest, scalars: ScalarArguments) -> tuple[ir.Kernel, list[Buffer]]:
    outer, inner = (
        tuple(scalars.size(level.extent) for level in loops) for loops in (nest.outer_loops, nest.inner_loops)
    )
    emitter = _Emitter(nest, scalars)
    buffers = list(emitter.buffers)
    ordered = tuple(k for k, level in enumerate(nest.outer_loops) if level.variable in nest.ordered)
    dtypes = tuple(buffer.dtype for buffer in buffers)
    return ir.Kernel(outer, inner, dtypes, scalars.dtypes, tuple(emitter.blocks), ordered), buffers
