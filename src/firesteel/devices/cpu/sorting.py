"""`sort` and `topk` along contiguous rows, on integer keys whose ascending order is the order wanted.

A sort is stable: short rows count each element's rank, and long ones are radix sorted. `topk` keeps a heap, and tests
whole vectors against its root. A call whose indices are used is matched only if eager orders equal elements likewise.
"""

from typing import NamedTuple

from torch import fx

from firesteel.core import ir
from firesteel.core.code import OUT_OF_MEMORY, NativeLaunch
from firesteel.core.nodes import argument, item_index, node_argument
from firesteel.core.size import identity
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, Slots, TensorArgument, at
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I1, I32, I64, INTEGERS, PTR, Index, IRValue, ceil_div
from firesteel.loops.device import Match, Operand
from firesteel.torch_private.rewriting import size_hint

NAME = "sort"

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
_DTYPES = (*_INFINITY_BITS, "int8", "int16", "int32", "int64")
_EAGERS_HEAP = 64  # Eager's `topk` uses a heap if the row is this many times as long as k.
_EAGERS_INSERTION = 16  # Eager sorts rows up to this long by insertion, which is stable.
_OUR_HEAP = 16
_LONGEST_RANKED = 96
_LONGEST_ROW = 1 << 21  # A thread keeps its working memory, which is up to 32 bytes an element.
_DIGITS = 256


def match(node: fx.Node) -> Match | None:
    source = node_argument(node)
    x, k = source.meta["val"], argument(node, "k")
    if str(x.dtype).removeprefix("torch.") not in _DTYPES or not x.dim():
        return None
    dim = argument(node, "dim") % x.dim()
    length, descending = identity(x.shape[dim]), argument(node, "descending" if k is None else "largest")
    if size_hint(x.shape[dim]) > _LONGEST_ROW or not isinstance(descending, bool):
        return None
    only_values = all(user.op == "call_function" and not (item_index(user) and user.users) for user in node.users)
    if k is None:
        as_eager = only_values or argument(node, "stable") or (isinstance(length, int) and length <= _EAGERS_INSERTION)
    else:
        in_a_heap = isinstance(length, int) and isinstance(k, int) and k * _EAGERS_HEAP <= length
        as_eager = in_a_heap or (only_values and argument(node, "sorted"))
    if not as_eager:
        return None
    order = (*(each for each in range(x.dim()) if each != dim), dim)
    return Match(NAME, (Operand(source, order=order),), (dim, descending, k is not None), orders=(order, order))


class _SortedRows(NamedTuple):
    """The first `kept` elements of each row are results. The number of rows is the product of `sizes`."""

    source: Field
    offset: Field
    values: Field
    indices: Field
    length: Field
    kept: Field
    flip: Field  # -1 to invert the keys, or 0
    rank: Field
    sizes: Field


def bind(routine: ir.Routine, target: Target) -> NativeLaunch:
    (dim, descending, selects), (x,) = routine.options, routine.operands
    others = (*x.sizes[:dim], *x.sizes[dim + 1 :])
    source, values, indices = map(TensorArgument, range(3))
    length, kept = x.sizes[dim], routine.results[0].sizes[dim]
    rows = _SortedRows(source, x.offset, values, indices, length, kept, -descending, len(others), Slots(others))
    function = native.compiled(_emit, target, x.dtype, selects)
    return native.launch(native.RoutineCall(function, native.flatten(rows)), routine.buffer_count, target)


class _RowSorter:
    """An item is a key and an index, as a vector of two."""

    def __init__(self, builder: Builder, dtype: str, rows: _SortedRows, row: IRValue) -> None:
        self.builder, self.dtype, self.rows, self.row = builder, dtype, rows, row
        self.stored = INTEGERS[8 * ir.ITEM_SIZES[dtype]]
        self.key = I64 if self.stored is I64 else I32
        self.item = self.key[2]
        self.source = builder.offset(rows.source.to(PTR), self.stored, rows.offset + row * rows.length)

    def keys(self, start: IRValue, lanes: int = 1, count: IRValue | None = None) -> IRValue:
        """NaN is the largest float, and the two zeros are equal."""
        builder = self.builder
        address = builder.offset(self.source, self.stored, start)
        keys = vectors.load_first(builder, self.stored[lanes], address, count).to(self.key)
        if infinity := _INFINITY_BITS.get(self.dtype):
            size = keys & (1 << self.stored.bits - 1) - 1
            keys = builder.select(size > infinity, infinity + 1, builder.select(keys < 0, -size, size))
        return keys ^ self.rows.flip.to(self.key)

    def item_at(self, index: IRValue) -> IRValue:
        return vectors.concatenate([self.keys(index), index.to(self.key)])

    def get(self, items: IRValue, place: Index) -> IRValue:
        return self.builder.load(self.item, items, 2 * place)

    def key_of(self, items: IRValue, place: Index) -> IRValue:
        return self.builder.load(self.key, items, 2 * place)

    def put(self, item: IRValue, items: IRValue, place: Index) -> None:
        self.builder.store(item, items, 2 * place)

    def room(self, *counts: Index) -> list[IRValue]:
        return native.scratch(self.builder, [count * (2 * self.key.bits // 8 // ELEMENT) for count in counts])

    def finish(self, items: IRValue) -> None:
        builder, rows = self.builder, self.rows
        with builder.loop(0, rows.kept) as place:
            index = builder.load(self.key, items, 2 * place + 1).to(I64)
            builder.store(index, rows.indices.to(PTR), self.row * rows.kept + place)
            builder.store(
                builder.load(self.stored, self.source, index), rows.values.to(PTR), self.row * rows.kept + place
            )
        builder.ret(builder.const(I32, 0))

    def by_rank(self) -> None:
        builder, length, lanes = self.builder, self.rows.length, self.builder.target.vector_bits // self.key.bits
        items, keys, ranks = (builder.allocate(self.key, 2 * _LONGEST_RANKED + lanes) for _ in range(3))
        with builder.loop(0, length, lanes) as first:
            builder.store(self.keys(first, lanes, builder.min(length - first, lanes)), keys, first)
        with builder.loop(0, length, lanes) as first:
            own, rank = builder.load(self.key[lanes], keys, first), builder.variable(0, self.key[lanes])
            places = vectors.iota(builder, self.key[lanes]) + first.to(self.key)
            with builder.loop(0, length) as other:
                key = builder.load(self.key, keys, other)
                ahead = (own > key) | (own.eq(key) & (places > other.to(self.key)))
                rank.set(rank.get() + ahead.to(self.key))
            builder.store(rank.get(), ranks, first)
        with builder.loop(0, length) as index:
            builder.store(index.to(self.key), items, 2 * builder.load(self.key, ranks, index).to(I64) + 1)
        self.finish(items)

    def by_radix(self) -> None:
        """A pass for each byte of the keys, from the lowest, unless it is the same in all."""
        builder, length, passes = self.builder, self.rows.length, self.stored.bits // 8
        counts = builder.allocate(I32, passes * _DIGITS)
        source, spare = map(builder.variable, self.room(length, length))

        def counter(key: IRValue, byte: Index) -> IRValue:
            digit = (key.to(I64) ^ 1 << self.stored.bits - 1) >> builder.value(8 * byte) & _DIGITS - 1
            return builder.offset(builder.offset(counts, I32, byte * _DIGITS), I32, digit)

        def advance(address: IRValue, amount: Index) -> IRValue:
            builder.store((before := builder.load(I32, address)) + amount, address)
            return before

        builder.clear(counts, passes * _DIGITS * ELEMENT)
        with builder.loop(0, length) as index:
            self.put(item := self.item_at(index), source.get(), index)
            for each in range(passes):
                advance(counter(item.lane(0), each), 1)
        with builder.loop(0, passes) as byte:
            before, after = source.get(), spare.get()
            with builder.when(builder.load(I32, counter(self.key_of(before, 0), byte)).to(I64) < length):
                total = builder.variable(0, I32)
                with builder.loop(byte * _DIGITS, (byte + 1) * _DIGITS) as digit:
                    count = builder.load(I32, counts, digit)
                    builder.store(total.get(), counts, digit)
                    total.set(total.get() + count)
                with builder.loop(0, length) as index:
                    place = advance(counter(self.key_of(before, index), byte), 1)
                    self.put(self.get(before, index), after, place.to(I64, signed=False))
                source.set(after)
                spare.set(before)
        self.finish(source.get())

    def by_heap(self) -> None:
        """The root is the worst element kept so far."""
        builder, length, kept, lanes = self.builder, self.rows.length, self.rows.kept, 4 * self.builder.target.lanes
        (heap,) = self.room(kept)
        with builder.loop(0, kept) as index:
            self.put(self.item_at(index), heap, index)
        with builder.loop(0, kept // 2) as done:
            parent = kept // 2 - 1 - done
            self._sift(heap, kept, parent, self.get(heap, parent))

        def offer(index: IRValue) -> None:
            item = self.item_at(index)
            with builder.when(item.lane(0) < self.key_of(heap, 0)):
                self._sift(heap, kept, builder.value(0), item)

        whole = length - (length - kept) % lanes
        with builder.loop(kept, whole, lanes) as first:
            better = self.keys(first, lanes) < self.key_of(heap, 0)
            with builder.when(vectors.any_lane(better)):
                hits = builder.variable(better.view(INTEGERS[lanes]).to(I64, signed=False))
                with builder.repeat_while(lambda: hits.get().ne(0)):
                    bits = hits.get()
                    hits.set(bits & bits - 1)
                    offer(first + builder.call("llvm.cttz.i64", I64, bits, builder.const(I1, 1), pure=True))
        with builder.loop(whole, length) as index:
            offer(index)
        with builder.loop(1, kept) as done:
            last = self.get(heap, kept - done)
            self.put(self.get(heap, 0), heap, kept - done)
            self._sift(heap, kept - done, builder.value(0), last)
        self.finish(heap)

    def _sift(self, heap: IRValue, size: IRValue, top: IRValue, item: IRValue) -> None:
        """Puts `item` in place of the one at `top`: the gap sinks to a leaf, and then rises as far as it must."""
        builder = self.builder
        gap = builder.variable(top)
        with builder.repeat_while(lambda: 2 * gap.get() + 1 < size):
            left = 2 * gap.get() + 1
            right = builder.min(left + 1, size - 1)
            child = right - (self.key_of(heap, right) < self.key_of(heap, left)).to(I64)
            self.put(self.get(heap, child), heap, gap.get())
            gap.set(child)

        def parent() -> IRValue:
            return builder.max(gap.get() - 1, 0) >> 1

        with builder.repeat_while(lambda: (gap.get() > top) & (self.key_of(heap, parent()) < item.lane(0))):
            self.put(self.get(heap, parent()), heap, gap.get())
            gap.set(parent())
        self.put(item, heap, gap.get())


def _emit(module: Module, dtype: str, selects: bool) -> None:
    with module.function("row", [PTR, I64], I32, exported=False) as builder:
        rows = native.read(builder, _SortedRows, builder.arguments[0])
        sorter = _RowSorter(builder, dtype, rows, builder.arguments[1])
        if selects:
            with builder.when(rows.kept * _OUR_HEAP <= rows.length):
                sorter.by_heap()
        with builder.when(rows.length <= _LONGEST_RANKED):
            sorter.by_rank()
        sorter.by_radix()
    with module.function("rows", [PTR, I64, I64, I64], I32, exported=False) as builder:
        slots, count, share, task = builder.arguments
        with builder.loop(task * share, builder.min((task + 1) * share, count)) as row:
            with builder.when((status := builder.call("row", I32, slots, row)).ne(0)):
                builder.ret(status)
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        rows, total = native.read(builder, _SortedRows, slots), builder.variable(1)
        with builder.loop(0, rows.rank) as dim:
            total.set(total.get() * builder.load(I64, at(rows.sizes, 8, dim)))
        with builder.when(rows.length >= 2**31):
            builder.ret(builder.const(I32, OUT_OF_MEMORY))
        with builder.when(rows.kept > 0):
            count, share = total.get(), ceil_div(builder.value(2048), rows.length)
            threads = native.threads_for(builder, count * rows.length * 16)
            builder.ret(native.run_tasks(builder, threads, ceil_div(count, share), "rows", slots, count, share))
