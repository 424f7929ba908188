"""Writes one outer iteration of a kernel: its instructions, and the passes over its row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from firesteel.core import ir
from firesteel.devices.cpu import maths, vectors
from firesteel.devices.cpu.kernels import edges, operations, reductions, strided, tiles
from firesteel.devices.cpu.kernels.memory import KernelFrame, Place
from firesteel.devices.cpu.kernels.plan import WRITES, LoopPlan, estimate, own_loops
from firesteel.devices.cpu.values import I8, I64, IRValue

_FIXED = (*WRITES, "check", "reduce", "scan")
_BYTES_AHEAD, _ROWS_AHEAD = 1024, 8
_MOST_LOOKED_UP = 512  # bytes of a row; the processor fetches the rest by itself


class BodyEmitter:
    """A value that is the same in every lane stays a scalar. The counter of the vector loop is its first lane's.

    With a `window`, outer loop 0 numbers consecutive ranges of that length of the first inner loop.
    """

    def __init__(self, frame: KernelFrame, kernel: ir.Kernel, plan: LoopPlan, window: IRValue | None = None) -> None:
        self.frame, self.builder, self.kernel, self.plan, self.window = frame, frame.builder, kernel, plan, window
        self.extents = kernel.outer + kernel.inner
        self.counters: dict[int, IRValue] = {}
        self.values: dict[int, IRValue] = {}
        self.count: IRValue | None = None  # In the last, partial vector: how many lanes are in use.
        self.staged: dict[int, Callable[[], IRValue]] = {}  # For accesses that go through a tile: the address there.
        self.streaming: IRValue | None = None  # Whether the plan's streamed stores do bypass the caches in this call.
        self._accumulators: dict[int, reductions.Accumulator] = {}
        self._scans: dict[int, reductions.Scan] = {}
        self._bundles = {number: bundle for bundle in plan.bundles for number in bundle.numbers}
        self._one_by_one = False  # whether the vector loop's last iterations are being written as scalar code
        self._written = {each.attr.buffer for each in kernel.instructions if each.op in WRITES}
        self._blocks: list[tuple[bool, range]] = []
        for block in kernel.blocks:
            first = self._blocks[-1][1].stop if self._blocks else 0
            self._blocks.append((block.inner, range(first, first + len(block.body))))

    # Loops

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Afterwards forgets the counters set and the values computed meanwhile."""
        saved = self.counters, self.values, self.count
        self.counters, self.values = dict(self.counters), dict(self.values)
        yield
        self.counters, self.values, self.count = saved

    @contextmanager
    def at(self, loop: int, counter: IRValue, count: IRValue | None = None) -> Iterator[None]:
        with self.scope():
            self.counters[loop] = counter
            if count is not None:
                self.count = count
            yield

    def sweep(
        self, loop: int, start: IRValue, stop: IRValue, emit: Callable[[], None], numbers: range | None = None
    ) -> None:
        """Calls `emit` for the body of a loop, and again for a partial vector at its end if there may be one.

        Both ends are multiples of the vector's lanes, except where the loop itself ends. `numbers` are the instructions
        that `emit` writes, if not all.
        """
        builder, numbers = self.builder, numbers or range(len(self.kernel.instructions))
        if loop != self.plan.vector or not any(number in numbers for number in self.plan.slopes.edges):
            return self._vectors(loop, start, stop, self.extents[loop], emit)
        position = builder.variable(start)
        with builder.repeat_while(lambda: position.get() < stop), self.scope():
            first = position.get()
            end = first + self._begin_segment(loop, first, stop - first, numbers)
            position.set(end)
            self._vectors(loop, first, end, None, emit)

    def _begin_segment(self, loop: int, first: IRValue, length: IRValue, numbers: range) -> IRValue:
        """Computes the values that last until the next edge, and returns the distance to it, up to `length`."""
        slopes, instructions = self.plan.slopes, self.kernel.instructions
        with self.at(loop, first):
            for number in numbers:
                op, _, args, _ = instruction = instructions[number]
                if number in slopes.edges:
                    operands, rates = [*map(self._first_lane, args)], [slopes.of(arg) or 0 for arg in args]
                    length = self.builder.min(length, edges.distance(op, operands, rates))
                if slopes.of(number) == 0 and op not in _FIXED and number not in self.values:
                    if any(map(slopes.of, args)):
                        self.values[number] = self._first_lane(number)
                    else:
                        self._execute(number, instruction)
            lasting = {number: value for number, value in self.values.items() if number >= 0}
        self.values.update(lasting)
        return length

    def _vectors(
        self, loop: int, start: IRValue, stop: IRValue, extent: ir.KernelSize | None, emit: Callable[[], None]
    ) -> None:
        builder, lanes = self.builder, self.plan.lanes if loop == self.plan.vector else 1
        leftover = extent % lanes if isinstance(extent, int) else None
        if lanes == 1 or leftover == 0:
            with builder.loop(start, stop, lanes) as counter, self.at(loop, counter):
                emit()
        elif leftover and leftover == extent:
            with self.at(loop, start, builder.value(leftover)):
                emit()
        else:
            whole = stop - (stop - start) % lanes
            with builder.loop(start, whole, lanes) as counter, self.at(loop, counter):
                emit()
            if not self.plan.scalar_tail:
                with builder.when(whole < stop), self.at(loop, whole, builder.value(leftover or stop - whole)):
                    emit()
                return
            self._one_by_one = True
            with builder.loop(whole, stop) as counter, self.at(loop, counter, builder.value(1)):
                emit()
            self._one_by_one = False

    def iteration(self) -> None:
        for inner, numbers in self._blocks:
            if inner:
                self._pass(numbers)
            else:
                self._run(numbers)

    def _range(self, loop: int) -> tuple[IRValue, IRValue]:
        extent = self.frame.size(self.extents[loop])
        if self.window is None or loop != len(self.kernel.outer):
            return self.builder.value(0), extent
        start = self.counters[0] * self.window
        return start, self.builder.min(start + self.window, extent)

    def _pass(self, numbers: range) -> None:
        builder, kernel, plan = self.builder, self.kernel, self.plan
        loops = sorted(range(len(kernel.outer), len(self.extents)), key=lambda n: (n == plan.vector, n == plan.across))
        along_row = plan.vector in loops
        step = plan.lanes if along_row else 1
        reduces = {
            number: kernel.instructions[number] for number in numbers if kernel.instructions[number].op == "reduce"
        }
        short = (
            all(isinstance(n, int) for n in kernel.inner)
            and estimate(kernel.inner) <= 2 * reductions.BLOCK_STEPS * step
        )
        blocked = not short and any(map(reductions.is_float_sum, reduces.values()))
        self._accumulators = {
            n: reductions.Accumulator(builder, each, plan.lanes, blocked) for n, each in reduces.items()
        }
        scans = [number for number in numbers if kernel.instructions[number].op == "scan"]
        self._scans = {n: reductions.Scan(builder, kernel.instructions[n], plan.lanes, along_row) for n in scans}
        if not loops:
            self._run(numbers)
        elif 0 not in kernel.inner:
            with ExitStack() as nest:
                ranges = {loop: self._range(loop) for loop in loops}
                staged = [number for number in plan.staged if number in numbers]
                for loop in loops:
                    if staged and loop == plan.across:
                        nest.enter_context(self._in_tiles(ranges, staged))
                    if loop != loops[-1]:
                        nest.enter_context(self.at(loop, nest.enter_context(builder.loop(*ranges[loop]))))
                start, stop = ranges[loops[-1]]
                if not isinstance(self.extents[loops[-1]], int):
                    nest.enter_context(builder.when(start < stop))
                nest.enter_context(self.scope())
                self._hoist(numbers)
                if blocked:
                    length = reductions.BLOCK_STEPS * step
                    start = nest.enter_context(builder.loop(start, stop, length))
                    stop = builder.min(start + length, stop)
                self.sweep(loops[-1], start, stop, lambda: self._run(numbers), numbers)
                for accumulator in self._accumulators.values():
                    accumulator.end_block()
        for number, accumulator in self._accumulators.items():
            self.values[number] = accumulator.result(across_lanes=along_row)

    @contextmanager
    def _in_tiles(self, ranges: dict[int, tuple[IRValue, IRValue]], staged: list[int]) -> Iterator[None]:
        """Loops over the tiles of a pass, and narrows `ranges` to each. An outer vector loop gives them one vector."""
        builder, plan = self.builder, self.plan
        with ExitStack() as nest:
            for loop in (plan.across, plan.vector):
                assert loop is not None
                if loop in ranges:
                    start = nest.enter_context(builder.loop(*ranges[loop], tiles.SIDE))
                    ranges[loop] = start, builder.min(start + tiles.SIDE, ranges[loop][1])
                else:
                    start = self.counters[loop]
                    ranges[loop] = start, start + (plan.lanes if self.count is None else self.count)
            with tiles.staged(self, ranges, staged):
                yield

    # Instructions

    def hoist(self) -> None:
        """Computes what it can of the outer blocks from the counters set so far. No outer loop may be empty."""
        for inner, numbers in self._blocks:
            if not inner:
                self._hoist(numbers)

    def prefetch_looked_up(self, start: IRValue, stop: IRValue) -> None:
        """Asks for this range of the rows that indices in memory will pick, some iterations of the latest loop on."""
        builder, vector, instructions = self.builder, self.plan.vector, self.kernel.instructions
        if not self.plan.looked_up or not self.counters or vector is None:
            return
        loop = next(reversed(self.counters))
        later = builder.min(self.counters[loop] + _ROWS_AHEAD, self.frame.size(self.extents[loop]) - 1)
        with self.at(loop, later), self.at(vector, start):
            self.values = {}
            for number in range(max(self.plan.looked_up)):
                if self.plan.slopes.of(number) == 0 and self.values.keys() >= {*instructions[number].inputs}:
                    self._execute(number, instructions[number])
            for _, dtype, _, access in (instructions[number] for number in self.plan.looked_up):
                if access.shift in self.values:
                    size = ir.ITEM_SIZES[dtype]
                    first = (self.first_index(access.index) + self.values[access.shift]) * size
                    with builder.loop(0, builder.min((stop - start) * size, _MOST_LOOKED_UP), 64) as line:
                        builder.prefetch(builder.offset(self.frame.buffers[access.buffer], I8, first + line))

    def _hoist(self, numbers: range) -> None:
        for number in numbers:
            instruction = self.kernel.instructions[number]
            if (
                number not in self.values
                and (instruction.op == "check" or instruction.op not in _FIXED)
                and not (instruction.op == "load" and instruction.attr.buffer in self._written)
                and all(each in self.values for each in instruction.inputs)
                and own_loops(instruction) <= self.counters.keys()
            ):
                self._execute(number, instruction)

    def _run(self, numbers: range) -> None:
        for number in numbers:
            if number not in self.values:
                self._execute(number, self.kernel.instructions[number])

    def _live(self) -> IRValue | None:
        return None if self.count is None else vectors.first_lanes(self.builder, self.plan.lanes, self.count)

    def _execute(self, number: int, instruction: ir.Instruction) -> None:
        op, dtype, args, attr = instruction
        builder, operands = self.builder, [self.values[arg] for arg in args]
        match op:
            case "const":
                self.values[number] = builder.const(operations.register_type(dtype), ir.constant(instruction))
            case "scalar":
                self.values[number] = self.frame.scalars[attr]
            case "index":
                self.values[number] = self.first_index(attr) + self._lane_offsets(self._vector_stride(attr))
            case "load" | "store" if number in self._bundles and self._is_whole_vector():
                self._move(self._bundles[number], number)
            case "load":
                place = self._place(number, attr, 1)
                if number in self.plan.prefetched and self.count is None:
                    place.prefetch(self._distance_ahead(attr))
                loaded = place.load()
                self.values[number] = loaded.ne(0) if dtype == "bool" else loaded
            case "store" | "accumulate":
                place = self._place(number, attr, operands[0].type.lanes)
                value = operands[0].to(place.type)
                if op == "accumulate":
                    value = place.load() | value if dtype == "bool" else place.load() + value
                if self.streaming is not None and number in self.plan.streamed and self.count is None:
                    place.stream(value, self.streaming)
                else:
                    place.store(value)
            case "check":
                live = self._live() if operands[0].type.lanes > 1 else None
                self.frame.fail(~operands[0] if live is None else live & ~operands[0], attr)
                self.values[number] = operands[0]  # It has been made.
            case "reduce":
                along_row = self.plan.vector is not None and self.plan.vector >= len(self.kernel.outer)
                self._accumulators[number].add(operands[0], self._live() if along_row else None)
            case "scan":
                self.values[number] = self._scans[number].add(operands[0], self._live())
            case "erf" | "exp" if attr == ir.ABSOLUTE and dtype == "float32":
                self.values[number] = (maths.absolute_erf if op == "erf" else maths.absolute_exp)(*operands)
            case _:
                self.values[number] = operations.apply(op, dtype, operands, self.kernel.instructions[args[-1]].dtype)

    def _distance_ahead(self, access: ir.Access) -> IRValue:
        """In bytes: further along the vector loop if that is the innermost, and otherwise some rows down."""
        innermost = next(reversed(self.counters))
        if innermost == self.plan.vector:
            return self.builder.value(_BYTES_AHEAD)
        size = ir.ITEM_SIZES[self.kernel.buffers[access.buffer]]
        return self.frame.size(access.index.strides[innermost]) * (size * _ROWS_AHEAD)

    def _is_whole_vector(self) -> bool:
        return self.count is None and self.frame.bounds is None and self.plan.vector in self.counters

    def _move(self, bundle: strided.Bundle, number: int) -> None:
        members = [self.kernel.instructions[each] for each in bundle.numbers]
        op, dtype, _, access = members[0]
        type = operations.storage_type(dtype)[self.plan.lanes]
        first = self.first_index(access.index) + (0 if access.shift is None else self._first_lane(access.shift))
        place = self.builder.offset(self.frame.buffers[access.buffer], type, first), self.frame.size(bundle.stride)
        if op == "load":
            for each, loaded in zip(bundle.numbers, strided.load(bundle, *place, type)):
                self.values[each] = loaded.ne(0) if dtype == "bool" else loaded
        elif number == max(bundle.numbers):
            strided.store(bundle, *place, [self.values[each.args[0]].to(type).splat(type.lanes) for each in members])

    # Addresses

    def _first_lane(self, number: int) -> IRValue:
        """The scalar form of a value that has a slope. It is kept in `values` under the number's complement."""
        op, dtype, args, attr = self.kernel.instructions[number]
        if number in self.values and (op == "load" or self.values[number].type.lanes == 1):
            return self.values[number].lane(0)
        if ~number not in self.values:
            if op == "index":
                self.values[~number] = self.first_index(attr)
            else:
                operands, operand_dtype = [*map(self._first_lane, args)], self.kernel.instructions[args[-1]].dtype
                self.values[~number] = operations.apply(op, dtype, operands, operand_dtype)
        return self.values[~number]

    def first_index(self, index: ir.Affine) -> IRValue:
        """Terms are added from the outermost inwards, so that partial sums move out of loops."""
        total = self.frame.size(index.offset)
        for loop, counter in self.counters.items():
            if loop < len(index.strides):
                total = total + counter * self.frame.size(index.strides[loop])
        return total

    def _vector_stride(self, index: ir.Affine) -> ir.KernelSize:
        loop = self.plan.vector
        in_vectors = loop in self.counters and self.plan.lanes > 1 and not self._one_by_one
        return index.strides[loop] if loop is not None and in_vectors else 0

    def _lane_offsets(self, stride: ir.KernelSize) -> IRValue:
        lanes = self.plan.lanes
        if isinstance(stride, ir.Scalar):
            return vectors.iota(self.builder, I64[lanes]) * self.frame.size(stride)
        return (
            self.builder.const(I64[lanes], [lane * stride for lane in range(lanes)]) if stride else self.frame.size(0)
        )

    def _place(self, number: int, access: ir.Access, value_lanes: int) -> Place:
        builder, lanes = self.builder, self.plan.lanes
        element = operations.storage_type(self.kernel.buffers[access.buffer])
        if number in self.staged:
            return Place(self.staged[number](), element[lanes])
        shift = builder.value(0 if access.shift is None else self.values[access.shift])
        mask = None if access.mask is None else self.values[access.mask]
        stride, slope = self._vector_stride(access.index), self.plan.slopes.of(access.shift)
        if access.shift is not None and shift.type.lanes > 1 and slope is not None and isinstance(stride, int):
            shift, stride = self._first_lane(access.shift), stride + slope
        address = builder.offset(self.frame.buffers[access.buffer], element, self.first_index(access.index))
        if stride == 0 and shift.type.lanes == value_lanes == 1 and (mask is None or mask.type.lanes == 1):
            place = Place(builder.offset(address, element, shift), element, None, mask)
        elif stride == 1 and shift.type.lanes == 1:
            place = Place(builder.offset(address, element, shift), element[lanes], self.count, mask)
        else:
            offsets = (shift + self._lane_offsets(stride)).splat(lanes)
            place = Place(builder.offset(address, element, offsets), element[lanes], self.count, mask)
        return place if self.frame.bounds is None else place.checked(self.frame, access.buffer)
