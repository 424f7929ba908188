"""The loop over time of a recurrent layer, forward and backward. `operators/cell_loops.py` defines both.

The weight is packed once for the whole sequence. Each step is a parallel loop over blocks of units by blocks of the
batch: a task multiplies for its block on the GEMM's micro-kernels, and runs the cell on the sums while they are in the
first-level cache. A thread gets the same units at each step, so its part of the weight stays near it.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from firesteel.core.cells import CELLS, CellState, RecurrentCell
from firesteel.core.ir import Routine
from firesteel.core.nodes import argument
from firesteel.devices.cpu import maths, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import microkernels, native
from firesteel.devices.cpu.gemm.matmul import block_function, packer
from firesteel.devices.cpu.gemm.microkernels import CacheBlock
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, LINE, PAD, Field, RoutineCall, TensorArgument, at
from firesteel.devices.cpu.gemm.packing import Matrix, Strided, spans
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import F32, I1, I32, I64, PTR, VOID, Index, IRValue, ceil_div, round_up
from firesteel.loops.device import Match, Operand

NAME = "cell_loop"

_FORWARD = "inputs weight bias first_hidden first_memory hidden memory previous gates".split()
_BACKWARD = "hidden weight last_carried first_memory memory previous gates inputs products first_hidden carried".split()
_MOST_ROWS = 48


def match(node: fx.Node) -> Match:
    tensors = [each for each in node.args if isinstance(each, fx.Node)]
    operands = tuple(Operand(each, order=tuple(range(each.meta["val"].dim()))) for each in tensors)
    keep = argument(node, "keep")
    return Match(NAME, operands, (argument(node, "cell"), argument(node, "reverse"), keep is None, bool(keep)))


class _Sequence(NamedTuple):
    """Each tensor has steps as its batch, the layer's batch as its lines, and unit stride in depth.

    In the backward, `hidden`, `inputs`, `products` and `first_hidden` are the gradients of those.
    """

    steps: Field
    batch: Field
    width: Field
    reverse: Field
    pack: Field
    block: Field
    weight: Strided
    inputs: Strided
    hidden: Strided
    memory: Strided
    previous: Strided
    gates: Strided
    first_hidden: Strided
    first_memory: Strided
    bias: Strided = Strided()
    products: Strided = Strided()
    carried: Strided = Strided()
    last_carried: Strided = Strided()


class _Needs(NamedTuple):
    """The tensors that a step's cells touch at that time: those with a part for each gate, and the rest."""

    time: IRValue
    gates: list[Strided]
    states: list[Strided]


class _Progress(NamedTuple):
    step: Field
    sequence: Field
    packed: Field


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    cell, reverse, backward, keep = routine.options
    layouts = dict(zip(_BACKWARD if backward else _FORWARD, routine.operands + routine.results))
    tensors = {
        name: Strided(TensorArgument(position), layout.offset, *[0, 0, *layout.strides][-3:-1])._replace(depth_stride=1)
        for position, (name, layout) in enumerate(layouts.items())
    }
    if backward and not CELLS[cell].gates_its_products:
        tensors["products"] = tensors["inputs"]
    steps, batch, width = layouts["hidden"].sizes
    pack = packer(tiling, torch.float32, True, not backward)
    record = _Sequence(steps, batch, width, int(reverse), pack, block_function(tiling), **tensors)
    return RoutineCall(native.compiled(_emit, tiling.target, tiling, cell, backward, keep), native.flatten(record))


class _VectorActivations:
    tanh = staticmethod(functools.partial(maths.call, "tanh"))

    def sigmoid(self, x: IRValue) -> IRValue:
        return 1.0 / (maths.exp(-x) + 1.0)

    def where(self, condition: IRValue, if_true: float, if_false: IRValue) -> IRValue:
        return condition.builder.select(condition, if_true, if_false)


class _CellLoop:
    """A panel of the packed weight serves `tiling.columns` units: of one gate in the forward, or else of all."""

    def __init__(self, builder: Builder, tiling: Tiling, cell: RecurrentCell, backward: bool, slots: IRValue) -> None:
        self.builder, self.tiling, self.cell = builder, tiling, cell
        self.sequence = sequence = native.read(builder, _Sequence, slots)
        self.blocks = ceil_div(sequence.width, tiling.columns)
        self.panels, self.depth = (1, sequence.width * cell.gates) if backward else (cell.gates, sequence.width)
        self.pitch = round_up(self.depth, tiling.lanes) * tiling.columns + PAD
        self.backward = backward

    def parallel(self, count: IRValue, work: IRValue) -> Iterator[IRValue]:
        """Loops over tasks. With checked accesses no other thread may read this one's working memory."""
        grain = count if self.tiling.target.checked else ceil_div(self.builder.value(native.WORK_PER_THREAD), work)
        with self.builder.parallel(count, grain) as (begin, end), self.builder.loop(begin, end) as task:
            yield task

    def units(self, block: IRValue) -> tuple[IRValue, IRValue]:
        first = block * self.tiling.columns
        return first, self.builder.min(self.sequence.width - first, self.tiling.columns)

    def pack(self, packed: IRValue) -> None:
        builder, sequence = self.builder, self.sequence
        strides = (1, sequence.width) if self.backward else (sequence.width, 1)
        source = native.write(builder, Matrix(Strided(*sequence.weight[:3], *strides)))
        for panel in self.parallel(self.blocks * self.panels, self.pitch * self.tiling.lanes):
            first, count = self.units(panel // self.panels)
            line, into = panel % self.panels * sequence.width + first, at(packed, ELEMENT, panel * self.pitch)
            native.invoke(builder, sequence.pack, source, into, self.pitch, 0, line, count, 0, self.depth)

    def time(self, step: IRValue) -> IRValue:
        return self.builder.select(self.sequence.reverse.ne(0), self.sequence.steps - 1 - step, step)

    def state_before(self, step: IRValue, first: Strided, rest: Strided) -> Strided:
        earlier = rest.address(ELEMENT, self.time(step - 1), 0, 0)
        start = self.builder.select(step > 0, earlier, first.address(ELEMENT, 0, 0, 0))
        return Strided(start, start.builder.value(0), start.builder.value(0), self.sequence.width, rest.depth_stride)

    def prefetch(self, needs: _Needs, gate: IRValue, top: IRValue, rows: IRValue, first: IRValue) -> None:
        """One gate's share of the lines that the cell will read and write for these rows. They lie too far apart for
        the processor to foresee, and a long sequence is in no cache.
        """
        builder = self.builder

        def fetch(tensor: Strided, unit: IRValue) -> None:
            with builder.loop(top, top + rows) as row:
                start = at(tensor.address(ELEMENT, needs.time, row, 0), ELEMENT, unit)
                for line in range(ceil_div(self.tiling.columns * ELEMENT, LINE)):
                    builder.prefetch(at(start, LINE, line), 2)

        for tensor in needs.gates:
            fetch(tensor, gate * self.sequence.width + first)
        for number, tensor in enumerate(needs.states):
            with builder.when(gate.eq(number % self.cell.gates)):
                fetch(tensor, first)

    def tasks(
        self, left: Strided, time: Index, multiplies: IRValue, packed: IRValue, needs: _Needs
    ) -> Iterator["_CellVector"]:
        """Multiplies `left` by the weight, unless the sums are to be zero, and loops over their vectors.

        It goes a gate at a time, whose part of the weight fits the first-level cache.
        """
        builder, tiling, sequence = self.builder, self.tiling, self.sequence
        cuts = ceil_div(builder.thread_count(), self.blocks)
        share = native.even_share(sequence.batch, builder.min(ceil_div(sequence.batch, cuts), _MOST_ROWS), tiling.rows)
        chunks, stride = ceil_div(sequence.batch, share), self.panels * tiling.columns
        work = builder.min(sequence.batch + 2, share) * self.depth * stride
        for task in self.parallel(self.blocks * chunks, work):
            block, top = task // chunks, task % chunks * share
            (first, count), rows = self.units(block), builder.min(sequence.batch - top, share)
            sums = builder.allocate(F32, (_MOST_ROWS + tiling.rows) * stride)
            with builder.when(~multiplies):
                builder.clear(sums, rows * stride * ELEMENT)
            with (
                builder.when(multiplies),
                builder.loop(0, self.cell.gates) as gate,
                builder.loop(0, rows, tiling.rows) as row,
            ):
                strip = builder.min(rows - row, tiling.rows)
                self.prefetch(needs, gate, top + row, strip, first)
                panel, depth = (block, gate * sequence.width) if self.backward else (block * self.panels + gate, 0)
                a = at(left.address(ELEMENT, time, top + row, 0), ELEMENT, depth), left.line_stride
                b = at(packed, ELEMENT, panel * self.pitch + depth * tiling.columns)
                c = at(sums, ELEMENT, row * stride + (0 if self.backward else gate * tiling.columns))
                addend = builder.select(gate > 0, c.to(I64), 0) if self.backward else 0
                sizes = strip, round_up(count, tiling.lanes), sequence.width
                product = CacheBlock(*sizes, *a, b, tiling.columns, self.pitch, c, stride, addend, stride)
                microkernels.multiply(builder, sequence.block, product)
            with builder.loop(0, rows) as row:
                for column, lanes in spans(builder, count, tiling.lanes):
                    places = [row * stride + column + panel * tiling.columns for panel in range(self.panels)]
                    products = [builder.load(F32[tiling.lanes], sums, place) for place in places]
                    yield _CellVector(sequence.width, top + row, first + column, lanes, products)

    def step_forward(self, step: IRValue, packed: IRValue, keep: bool) -> None:
        sequence, time, gates = self.sequence, self.time(step), range(self.cell.gates)
        hidden = self.state_before(step, sequence.first_hidden, sequence.hidden)
        memory = self.state_before(step, sequence.first_memory, sequence.memory)
        needs = _Needs(time, [sequence.inputs], [sequence.hidden, sequence.memory])
        if keep:
            needs.gates.append(sequence.gates)
            needs.states.append(sequence.previous)
        for vector in self.tasks(hidden, 0, step >= 0, packed, needs):
            before = CellState(vector.load(hidden), vector.load(memory))
            inputs = [vector.load(sequence.inputs, time, gate) for gate in gates]
            products = [vector.products[gate] + vector.load(sequence.bias, 0, gate) for gate in gates]
            after = self.cell.step(_VectorActivations(), before, inputs, products)
            vector.store([after.hidden], sequence.hidden, time)
            vector.store([after.memory], sequence.memory, time)
            if keep:
                vector.store([before.hidden], sequence.previous, time)
                vector.store(list(after.gates), sequence.gates, time)

    def step_backward(self, step: IRValue, packed: IRValue) -> None:
        """Step -1 only multiplies, for the gradient of the first hidden state."""
        builder, sequence, time = self.builder, self.sequence, self.time(step)
        memory, is_last = self.state_before(step, sequence.first_memory, sequence.memory), step.eq(sequence.steps - 1)
        carried = Strided(*(builder.select(is_last, *pair) for pair in zip(sequence.last_carried, sequence.carried)))
        written = [sequence.inputs, sequence.products][: 1 + self.cell.gates_its_products]
        needs = _Needs(time, [sequence.gates, *written], [sequence.hidden, memory, sequence.previous])
        for vector in self.tasks(sequence.products, self.time(step + 1), ~is_last, packed, needs):
            with builder.when(step < 0):
                vector.store(vector.products, sequence.first_hidden)
            with builder.when(step >= 0):
                before = CellState(vector.load(sequence.previous, time), vector.load(memory))
                gates = [vector.load(sequence.gates, time, gate) for gate in range(self.cell.gates)]
                after = CellState(None, vector.load(sequence.memory, time), gates)
                grad = vector.load(sequence.hidden, time) + vector.products[0]
                grads = self.cell.derivative(_VectorActivations(), before, after, grad, vector.load(carried))
                vector.store([grads.carried], sequence.carried)
                vector.store(list(grads.inputs), sequence.inputs, time)
                if self.cell.gates_its_products:
                    vector.store(list(grads.products), sequence.products, time)


class _CellVector(NamedTuple):
    """Consecutive units of one member of the batch: `lanes` of them, or a whole vector."""

    width: IRValue
    row: IRValue
    unit: IRValue
    lanes: IRValue | None
    products: list[IRValue]

    def _address(self, tensor: Strided, time: Index, gate: int) -> IRValue:
        return at(tensor.address(ELEMENT, time, self.row, 0), ELEMENT, self.width * gate + self.unit)

    def load(self, tensor: Strided, time: Index = 0, gate: int = 0) -> IRValue:
        return vectors.load_first(
            self.row.builder, self.products[0].type, self._address(tensor, time, gate), self.lanes
        )

    def store(self, gates: list[IRValue], tensor: Strided, time: Index = 0) -> None:
        for gate, value in enumerate(gates):
            vectors.store_first(value, self._address(tensor, time, gate), self.lanes)


def _emit(module: Module, tiling: Tiling, cell: str, backward: bool, keep: bool) -> None:
    """The steps are run as the driver runs kernels, so that they share one parallel region."""
    with module.function("step", [PTR], I1, exported=False) as builder:
        done, slots, packed = native.read(builder, _Progress, builder.arguments[0])
        loop = _CellLoop(builder, tiling, CELLS[cell], backward, slots.to(PTR))
        if backward:
            loop.step_backward(loop.sequence.steps - 1 - done, packed)
        else:
            loop.step_forward(done, packed, keep)
        builder.store(done + 1, builder.arguments[0])
        builder.ret(done + 1 < loop.sequence.steps + int(backward))
    with module.function(ENTRY, [PTR], I32) as builder:
        loop = _CellLoop(builder, tiling, CELLS[cell], backward, builder.arguments[0])
        with builder.when((loop.sequence.steps > 0) & (loop.sequence.batch > 0)):
            (packed,) = native.scratch(builder, [loop.blocks * loop.panels * loop.pitch])
            loop.pack(packed)
            progress = native.write(builder, _Progress(0, builder.arguments[0].to(I64), packed.to(I64)))
            builder.call("firesteel_run_steps", VOID, builder.symbol("step"), progress)
