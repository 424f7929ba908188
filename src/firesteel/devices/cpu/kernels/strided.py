"""Accesses whose lanes are a fixed stride apart. Those to neighbouring elements share wide moves and a transposition.

The x, y and z of consecutive points are such neighbours, and so are the elements of a batch of small matrices.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from firesteel.core import ir
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.kernels.edges import Slopes
from firesteel.devices.cpu.values import Index, IRValue, Type

_SHORT_STRIDE = 4
_GROUP_BITS = 128  # Shuffles within groups of this size are cheap on every target.


class Bundle(NamedTuple):
    """Loads, or stores, that are made together. Each is `offsets` elements past the first, by ascending address.

    With a `window`, each lane moves that many elements at once. With none, all that lies between the lanes is moved.
    """

    numbers: tuple[int, ...]
    offsets: tuple[int, ...]
    stride: ir.KernelSize
    window: int | None

    def cost(self, lanes: int, is_load: bool) -> float:
        """Instructions for each of its accesses."""
        if self.window is None:
            assert isinstance(self.stride, int)
            return abs(self.stride) * (1 + (1 if is_load else 2) / len(self.numbers))
        moves = lanes * (1.5 if is_load else 2.5) + self.window * (self.window.bit_length() - 1)
        return moves * len(_window_starts(self)) / len(self.numbers)


def stride_of(access: ir.Access, loop: int, slopes: Slopes) -> ir.KernelSize | None:
    """The distance between lanes, or None if they are anywhere."""
    stride, slope = access.index.strides[loop], slopes.of(access.shift)
    if slope is None or (slope and not isinstance(stride, int)):
        return None
    return stride + slope if isinstance(stride, int) else stride


def find_bundles(kernel: ir.Kernel, loop: int, lanes: int, slopes: Slopes, taken: Container[int]) -> tuple[Bundle, ...]:
    """A bundle of loads is made at the first of them, and one of stores at the last."""
    families: dict[object, dict[int, int]] = {}
    turns: dict[int, tuple[object, int]] = {}  # No access moves past a write to its buffer, nor a write past any.
    blocks = [position for position, block in enumerate(kernel.blocks) for _ in block.body]
    for number, (op, _, _, access) in enumerate(kernel.instructions):
        if not isinstance(access, ir.Access):
            continue
        offset = access.index.offset
        fixed = isinstance(offset, int)
        pattern = access._replace(index=access.index._replace(offset=0)) if fixed else access
        kind = op if op == "load" else (op, pattern)
        if turns.get(access.buffer, (None, 0))[0] != kind:
            turns[access.buffer] = kind, number
        if op != "accumulate" and access.mask is None and number not in taken:
            if stride_of(access, loop, slopes) not in (None, 0, 1):
                family = families.setdefault((blocks[number], turns[access.buffer], pattern), {})
                family[number] = offset if isinstance(offset, int) else 0
    found: list[Bundle] = []
    for family in families.values():
        op, dtype, _, access = kernel.instructions[min(family)]
        stride = stride_of(access, loop, slopes)
        assert stride is not None
        if len(set(family.values())) == len(family):
            widest = min(_GROUP_BITS // (8 * ir.ITEM_SIZES[dtype]), lanes)
            found += _bundled({offset: number for number, offset in family.items()}, stride, widest, op == "load")
    return tuple(found)


def _bundled(numbers: dict[int, int], stride: ir.KernelSize, widest: int, is_load: bool) -> Iterator[Bundle]:
    """A load may pass over elements that it does not want, and a store may not."""
    short = abs(stride) if isinstance(stride, int) and abs(stride) <= _SHORT_STRIDE else None
    runs: list[list[int]] = []
    for offset in sorted(numbers):
        if runs and offset - runs[-1][-1] <= (2 if is_load else 1) and (not short or offset - runs[-1][0] < short):
            runs[-1].append(offset)
        else:
            runs.append([offset])
    for run in runs:
        span = run[-1] - run[0] + 1
        window = None if short and (is_load or span == short) else min(1 << span.bit_length() - 1, widest)
        yield Bundle(tuple(numbers[each] for each in run), tuple(each - run[0] for each in run), stride, window)


def _window_starts(bundle: Bundle) -> list[int]:
    assert bundle.window is not None
    last = bundle.offsets[-1] + 1 - bundle.window
    return [*range(0, last, bundle.window), last]


def load(bundle: Bundle, address: IRValue, stride: IRValue, type: Type) -> list[IRValue]:
    """`address` is that of the first access's first lane."""
    builder, lanes = address.builder, range(type.lanes)
    if bundle.window is None:
        assert isinstance(bundle.stride, int)
        picks = [[offset + lane * bundle.stride for lane in lanes] for offset in bundle.offsets]
        low, high = min(picks[0]), max(picks[-1])
        span = builder.load(type[high - low + 1], address, low)
        return [span.shuffle([pick - low for pick in each]) for each in picks]
    loaded: dict[int, IRValue] = {}
    for start in _window_starts(bundle):
        pieces = [builder.load(type[bundle.window], _lane(address, type, stride, lane), start) for lane in lanes]
        rows = [vectors.concatenate(pieces[row :: bundle.window]) for row in range(bundle.window)]
        loaded.update(enumerate(_transposed_groups(rows), start))
    return [loaded[offset] for offset in bundle.offsets]


def store(bundle: Bundle, address: IRValue, stride: IRValue, values: list[IRValue]) -> None:
    builder, type, window = address.builder, values[0].type, bundle.window
    if window is None:
        assert isinstance(bundle.stride, int)
        count, order = len(values), range(type.lanes)[:: 1 if bundle.stride > 0 else -1]
        joined = vectors.concatenate(values + values[:1] * (count == 3))
        picks = [part * type.lanes + lane for lane in order for part in range(count)]
        builder.store(joined.shuffle(picks), address, order[0] * bundle.stride)
        return
    for start in _window_starts(bundle):
        rows = _transposed_groups(values[start : start + window])
        for lane in range(type.lanes):
            first = lane - lane % window
            piece = rows[lane % window].shuffle(range(first, first + window))
            builder.store(piece, _lane(address, type, stride, lane), start)


def _lane(address: IRValue, type: Type, stride: IRValue, lane: Index) -> IRValue:
    return address.builder.offset(address, type, stride * lane)


def _transposed_groups(rows: list[IRValue]) -> list[IRValue]:
    """Transposes each square that n rows make with n consecutive lanes."""
    count, lanes = len(rows), rows[0].type.lanes
    low = [start + lane // 2 + lane % 2 * lanes for start in range(0, lanes, count) for lane in range(count)]
    high = [pick + count // 2 for pick in low]
    for _ in range(count.bit_length() - 1):
        rows = [rows[row].shuffle(picks, rows[row + count // 2]) for row in range(count // 2) for picks in (low, high)]
    return rows
