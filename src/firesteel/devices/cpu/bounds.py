"""Checked memory accesses for routines that compute their addresses at run time, as the GEMMs do.

An access must lie in a tensor of the launch, in the thread's working memory, or on a stack. Any other is skipped and
noted. The runtime lists the tensors in the table `firesteel_bounds` before each launch.
"""

from firesteel.core.code import BOUNDS_COUNT, BOUNDS_EXTENTS, BOUNDS_FAILED, BOUNDS_LAUNCHER, BOUNDS_SINK
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I1, I8, I32, I64, PTR, Index, IRValue, Operand, Type

SCRATCH_HEADER = 64
"""Bytes in front of a thread's working memory. The first int64 is its capacity, and the second the bytes in use."""

_STACK = 1 << 17  # bytes on either side of a frame
_INSIDE = "inside"


def share_stack(builder: Builder) -> None:
    """Lets every thread of the launch read the records on this thread's stack."""
    builder.store(builder.allocate(I8).to(I64), builder.symbol("firesteel_bounds"), BOUNDS_LAUNCHER)


def share_memory(builder: Builder, start: IRValue, size: IRValue) -> None:
    """Lets the rest of a checked launch use memory that it has allocated."""
    if builder.target.checked:
        table = builder.symbol("firesteel_bounds")
        count = builder.load(I64, table, BOUNDS_COUNT)
        for side, address in enumerate((start.to(I64), start.to(I64) + size)):
            builder.store(address, table, 2 * count + BOUNDS_EXTENTS + side)
        builder.store(count + 1, table, BOUNDS_COUNT)


class CheckedModule(Module):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        with self.function(_INSIDE, [I64, I64], I1, exported=False) as builder:
            _emit_inside(builder)
        self.builder_class = _CheckedBuilder


def _emit_inside(builder: Builder) -> None:
    start, size = builder.arguments
    table = builder.symbol("firesteel_bounds")

    def allow(first: IRValue, end: IRValue) -> None:
        with builder.when(size.eq(0) | (start >= first) & (start + size <= end) & (size > 0)):
            builder.ret(builder.const(I1, 1))

    for frame in (builder.allocate(I8).to(I64), builder.load(I64, table, BOUNDS_LAUNCHER)):
        allow(frame - _STACK, frame + _STACK)
    with builder.loop(0, builder.load(I64, table, BOUNDS_COUNT)) as tensor:
        allow(*(builder.load(I64, table, 2 * tensor + BOUNDS_EXTENTS + side) for side in (0, 1)))
    scratch = builder.call("pthread_getspecific", PTR, builder.load(I64, builder.symbol("firesteel_scratch_key")))
    with builder.when(scratch.ne(0)):
        allow(scratch.to(I64), scratch.to(I64) + SCRATCH_HEADER)
        allow(scratch.to(I64), scratch.to(I64) + builder.load(I64, scratch, 1))
    builder.store(builder.value(1), table, BOUNDS_FAILED)


class _CheckedBuilder(Builder):
    def _inside(self, address: IRValue, size: Index) -> IRValue:
        return self.call(_INSIDE, I1, address.to(I64), size)

    def _or_sink(self, pointer: IRValue, type: Type, index: Index = 0, lanes: Index | None = None) -> IRValue:
        address = self.offset(pointer, type, index)
        if pointer.text.startswith("@"):  # a variable or a table of our own
            return address
        size = self.value(type.lanes if lanes is None else lanes) * (type.bits // 8)
        sink = self.offset(self.symbol("firesteel_bounds"), I64, BOUNDS_SINK)
        return self.select(self._inside(address, size), address, sink)

    def load(self, type: Type, pointer: IRValue, index: Index = 0) -> IRValue:
        return super().load(type, self._or_sink(pointer, type, index))

    def store(self, value: IRValue, pointer: IRValue, index: Index = 0) -> None:
        super().store(value, self._or_sink(pointer, value.type, index))

    def atomic(self, operation: str, pointer: IRValue, value: IRValue) -> IRValue:
        return super().atomic(operation, self._or_sink(pointer, value.type), value)

    def copy(self, destination: IRValue, source: IRValue, size: Index) -> None:
        with self.when(self._inside(destination, size) & self._inside(source, size)):
            super().copy(destination, source, size)

    def clear(self, destination: IRValue, size: Index) -> None:
        with self.when(self._inside(destination, size)):
            super().clear(destination, size)

    def call(self, name: str, returns: Type, *operands: Operand, pure: bool = False) -> IRValue:
        if not name.startswith(("llvm.masked.load", "llvm.masked.store")):
            return super().call(name, returns, *operands, pure=pure)
        values = [*map(self.value, operands)]
        place, type = (0, returns) if name.startswith("llvm.masked.load") else (1, values[0].type)
        ends = self.select(values[place + 2], self.const(I32[type.lanes], range(1, type.lanes + 1)), 0)
        lanes = self.call(f"llvm.vector.reduce.smax.{ends.type.suffix}", I32, ends, pure=True)
        values[place] = self._or_sink(values[place], type, lanes=lanes.to(I64))
        return super().call(name, returns, *values)
