"""Operations across the lanes of a vector, and accesses to part of one."""

from collections.abc import Callable, Sequence

from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.values import I1, I32, VOID, Index, IRValue, Type


def iota(builder: Builder, type: Type) -> IRValue:
    return builder.const(type, range(type.lanes))


def first_lanes(builder: Builder, lanes: int, count: Index) -> IRValue:
    """A mask of the first `count` lanes, where `count` fits in 32 bits."""
    count = builder.value(count)
    if count.constant is not None:
        return builder.const(I1[lanes], [lane < count.constant for lane in range(lanes)])
    return iota(builder, I32[lanes]) < count.to(I32)


def any_lane(mask: IRValue) -> IRValue:
    lanes = mask.type.lanes
    return mask if lanes == 1 else mask.builder.call(f"llvm.vector.reduce.or.v{lanes}i1", I1, mask, pure=True)


def fold(vector: IRValue, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
    """Combines the lanes, a power of two, as a balanced tree."""
    while vector.type.lanes > 1:
        vector = combine(*halves(vector))
    return vector


def halves(vector: IRValue) -> tuple[IRValue, IRValue]:
    lanes = vector.type.lanes
    return vector.shuffle(range(lanes // 2)), vector.shuffle(range(lanes // 2, lanes))


def concatenate(parts: Sequence[IRValue]) -> IRValue:
    """Joins a power of two of vectors, or of scalars, of one type."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].type.lanes == 1:
        result = parts[0].builder.const(parts[0].type[len(parts)], 0)
        for lane, part in enumerate(parts):
            result = part.builder.pure(result.type, f"insertelement {result}, {part}, i32 {lane}", result, part)
        return result
    low, high = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


def transpose(rows: Sequence[IRValue]) -> list[IRValue]:
    """The columns of a square of n vectors of n lanes, n a power of two.

    Rows are interleaved within 128-bit groups first and whole groups are exchanged last, so that every step is one
    shuffle instruction on x86 and Arm.
    """
    size, rows = len(rows), list(rows)
    group = min(size, 128 // rows[0].type.bits)
    for _ in range(group.bit_length() - 1):
        low = [start + lane // 2 + lane % 2 * size for start in range(0, size, group) for lane in range(group)]
        high = [pick + group // 2 for pick in low]
        rows = [
            rows[start + row].shuffle(picks, rows[start + row + group // 2])
            for start in range(0, size, group)
            for row in range(group // 2)
            for picks in (low, high)
        ]
    while group < size:
        low = [lane + size - group if lane & group else lane for lane in range(size)]
        high = [pick + group for pick in low]
        rows = [rows[row & ~group].shuffle(high if row & group else low, rows[row | group]) for row in range(size)]
        group *= 2
    return rows


def _masked_call(builder: Builder, name: str, returns: Type, before: list[IRValue], after: list[IRValue]) -> IRValue:
    """LLVM 22 dropped the alignment operand of these intrinsics, and still reads the older form."""
    return builder.call(name, returns, *before, builder.const(I32, 1), *after)


def load_masked(builder: Builder, type: Type, address: IRValue, mask: IRValue) -> IRValue:
    """Consecutive elements, or with a vector of addresses any elements. Masked lanes are not read and give zero."""
    name = f"llvm.masked.{'load' if address.type.lanes == 1 else 'gather'}.{type.suffix}.{address.type.suffix}"
    return _masked_call(builder, name, type, [address], [mask.splat(type.lanes), builder.const(type, 0)])


def store_masked(value: IRValue, address: IRValue, mask: IRValue) -> None:
    """The reverse of `load_masked`. Lanes are written in order."""
    name = f"llvm.masked.{'store' if address.type.lanes == 1 else 'scatter'}.{value.type.suffix}.{address.type.suffix}"
    _masked_call(value.builder, name, VOID, [value, address], [mask.splat(value.type.lanes)])


def load_first(builder: Builder, type: Type, address: IRValue, count: Index | None) -> IRValue:
    """Reads `count` elements, from none to a whole vector (also written None). The other lanes are zero."""
    count = builder.value(type.lanes if count is None else count)
    if count.constant == type.lanes:
        return builder.load(type, address)
    if count.constant is not None or builder.target.masks_memory(type.bits):
        return load_masked(builder, type, address, first_lanes(builder, type.lanes, count))
    staging = builder.allocate(type)
    builder.store(builder.const(type, 0), staging)
    builder.copy(staging, address, count * (type.bits // 8))
    return builder.load(type, staging)


def store_first(value: IRValue, address: IRValue, count: Index | None) -> None:
    """Writes the first `count` lanes, from none to all (also written None)."""
    builder, type = value.builder, value.type
    count = builder.value(type.lanes if count is None else count)
    if count.constant == type.lanes:
        builder.store(value, address)
    elif count.constant is not None or builder.target.masks_memory(type.bits):
        store_masked(value, address, first_lanes(builder, type.lanes, count))
    else:
        staging = builder.allocate(type)
        builder.store(value, staging)
        builder.copy(address, staging, count * (type.bits // 8))
