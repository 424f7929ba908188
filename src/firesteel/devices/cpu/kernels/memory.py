"""A kernel's arguments, and its loads and stores: contiguous, broadcast, strided or indirect, whole or masked."""

from dataclasses import dataclass

from firesteel.core import ir
from firesteel.core.code import OUT_OF_BOUNDS
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.values import I1, I8, I32, I64, IRValue, Type

_WIDEST_VECTOR = 64


@dataclass
class KernelFrame:
    """`status` points at the error code. `bounds`, if accesses are checked, are each buffer's first and end address."""

    builder: Builder
    buffers: list[IRValue]
    scalars: list[IRValue]
    status: IRValue
    bounds: list[tuple[IRValue, IRValue]] | None = None

    def size(self, size: ir.KernelSize) -> IRValue:
        return self.scalars[size.position] if isinstance(size, ir.Scalar) else self.builder.value(size)

    def product(self, sizes: tuple[ir.KernelSize, ...]) -> IRValue:
        result = self.builder.value(1)
        for size in sizes:
            result = result * self.size(size)
        return result

    def fail(self, failed: IRValue, code: int) -> None:
        """Records the code, from any thread, if any lane of `failed` is true."""
        with self.builder.when(vectors.any_lane(failed)):
            self.builder.emit(f"store atomic {self.builder.const(I32, code)}, {self.status} monotonic, align 4")

    def within(self, buffer: int, addresses: IRValue, element: Type) -> IRValue:
        assert self.bounds is not None
        first, end = self.bounds[buffer]
        return (addresses.to(I64) >= first) & (addresses.to(I64) + element.bits // 8 <= end)


@dataclass
class Place:
    """Where the lanes of one access are: at a vector of addresses, or from one address onwards.

    Lanes from `count` on are idle, as are those where `mask`, a scalar or a vector, is false.
    """

    address: IRValue
    type: Type
    count: IRValue | None = None
    mask: IRValue | None = None

    @property
    def builder(self) -> Builder:
        return self.address.builder

    @property
    def is_scattered(self) -> bool:
        return self.address.type.lanes > 1

    def addresses(self) -> IRValue:
        if self.is_scattered or self.type.lanes == 1:
            return self.address
        return self.builder.offset(self.address, self.type, vectors.iota(self.builder, I64[self.type.lanes]))

    def live(self) -> IRValue | None:
        if self.count is None:
            return self.mask
        first = vectors.first_lanes(self.builder, self.type.lanes, self.count)
        return first if self.mask is None else first & self.mask

    def checked(self, frame: KernelFrame, buffer: int) -> "Place":
        """Reports the lanes that are outside the buffer, and leaves them idle."""
        inside, live = frame.within(buffer, self.addresses(), self.type), self.live()
        frame.fail(~inside if live is None else live & ~inside, OUT_OF_BOUNDS)
        return Place(self.addresses(), self.type, None, inside if live is None else live & inside)

    def prefetch(self, ahead: IRValue) -> None:
        """The processor's own prefetcher stops at each page, and falls behind a loop that computes much."""
        if not self.is_scattered:
            for line in range(0, self.type.lanes * self.type.bits // 8, 64):
                self.builder.prefetch(self.builder.offset(self.address, I8, ahead + line))

    def load(self) -> IRValue:
        builder, type, mask = self.builder, self.type, self.mask
        zeros = (
            None if self.live() is None else builder.symbol(builder.module.table("zeros", I64, [0] * _WIDEST_VECTOR))
        )
        if self.is_scattered and mask is not None and mask.type.lanes == 1:
            result = builder.variable(0, type)
            with builder.when(mask):
                result.set(Place(self.address, type, self.count).load())
            return result.get()
        if self.is_scattered:
            return _gather(self._diverted(zeros), type)
        if mask is None or mask.type.lanes == 1:
            address = self.address if mask is None or zeros is None else builder.select(mask, self.address, zeros)
            return vectors.load_first(builder, type, address, self.count)
        live = self.live()
        assert live is not None
        if builder.target.masks_memory(type.bits):
            return vectors.load_masked(builder, type, self.address, live)
        result, some_idle = builder.variable(0, type), vectors.any_lane(~live)
        with builder.when(~some_idle):
            result.set(builder.load(type, self.address))
        with builder.when(some_idle & vectors.any_lane(live)):
            result.set(_gather(self._diverted(zeros), type))
        return result.get()

    def store(self, value: IRValue) -> None:
        builder, mask = self.builder, self.mask
        value = value.splat(self.type.lanes)
        if self.is_scattered:
            self._scatter(value)
        elif mask is None:
            vectors.store_first(value, self.address, self.count)
        elif mask.type.lanes == 1:
            with builder.when(mask):
                vectors.store_first(value, self.address, self.count)
        else:
            live = self.live()
            assert live is not None
            some_idle = vectors.any_lane(~live)
            with builder.when(~some_idle):
                builder.store(value, self.address)
            with builder.when(some_idle & vectors.any_lane(live)):
                self._scatter(value)

    def stream(self, value: IRValue, wanted: IRValue) -> None:
        """Stores a whole, contiguous vector: past the caches if that is `wanted` and the address allows it."""
        builder, value = self.builder, value.splat(self.type.lanes)
        direct = (self.address.to(I64) & builder.select(wanted, builder.target.vector_bits // 8 - 1, -1)).eq(0)
        with builder.when(direct):
            builder.stream(value, self.address)
        with builder.when(~direct):
            builder.store(value, self.address)

    def _scatter(self, value: IRValue) -> None:
        addresses = self._diverted(None if self.live() is None else self.builder.allocate(I8, 8, align=8))
        for lane in range(self.type.lanes):
            self.builder.store(value.lane(lane), addresses.lane(lane))

    def _diverted(self, harmless: IRValue | None) -> IRValue:
        """Idle lanes go to a harmless address, which needs no branches."""
        live = self.live()
        if live is None or harmless is None:
            return self.addresses()
        return self.builder.select(live, self.addresses(), harmless)


def _gather(addresses: IRValue, type: Type) -> IRValue:
    builder = addresses.builder
    return vectors.load_masked(builder, type, addresses, builder.const(I1[type.lanes], True))
