"""Sorts a row by integer keys, whose ascending order is the order wanted.

A stable sort has one right answer: short rows count each element's rank, and long ones are radix sorted. The other
methods follow eager's own, which `items` has.
"""

import enum
from typing import NamedTuple

from firesteel.core import ir
from firesteel.core.code import OUT_OF_MEMORY
from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, at
from firesteel.devices.cpu.sorting.items import LONGEST_RANKED, SortItems, define_functions
from firesteel.devices.cpu.values import I1, I32, I64, INTEGERS, PTR, Index, IRValue, Type, ceil_div

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
DTYPES = (*_INFINITY_BITS, "int8", "int16", "int32", "int64")

_DIGITS = 256
_HEAP_RATIO = 64  # As in eager, `topk` uses a heap if the row is this many times as long as k.


class SortMethod(enum.IntEnum):
    STABLE = 0
    QUICK = 1
    TOP = 2
    TOP_UNSORTED = 3


class SortedRows(NamedTuple):
    """The first `kept` elements of each row are results. The number of rows is the product of `sizes`."""

    source: Field
    offset: Field
    values: Field
    indices: Field
    length: Field
    kept: Field
    flip: Field  # -1 to invert the keys, or 0
    method: Field
    rank: Field
    sizes: Field


class _RowSorter:
    def __init__(self, builder: Builder, dtype: str, rows: SortedRows, row: IRValue) -> None:
        self.builder, self.dtype, self.rows, self.row = builder, dtype, rows, row
        self.stored, self.key = INTEGERS[8 * ir.ITEM_SIZES[dtype]], _key_type(dtype)
        self.source = builder.offset(rows.source.to(PTR), self.stored, rows.offset + row * rows.length)

    def keys(self, start: IRValue, lanes: int = 1) -> IRValue:
        """NaN is the largest float, and the two zeros are equal."""
        builder = self.builder
        keys = builder.load(self.stored[lanes], self.source, start).to(self.key)
        if infinity := _INFINITY_BITS.get(self.dtype):
            size = keys & (1 << self.stored.bits - 1) - 1
            keys = builder.select(size > infinity, infinity + 1, builder.select(keys < 0, -size, size))
        return keys ^ self.rows.flip.to(self.key)

    def item_at(self, index: IRValue) -> IRValue:
        return vectors.concatenate([self.keys(index), index.to(self.key)])

    def emit(self) -> None:
        builder, (length, kept, method) = self.builder, (self.rows.length, self.rows.kept, self.rows.method)
        in_a_heap = (method >= SortMethod.TOP.value) & (kept * _HEAP_RATIO <= length)
        held = builder.select(in_a_heap, kept, length)
        first, spare = native.scratch(builder, [(held + 2) * (2 * self.key.bits // 8 // ELEMENT)] * 2)
        items, stable = SortItems(first, self.key), method.eq(SortMethod.STABLE.value)
        with builder.loop(0, held) as index:
            items[index] = self.item_at(index)
        with builder.when(in_a_heap):
            self._keep_the_best(items)
        with builder.when(stable & (length <= LONGEST_RANKED)):
            items.sort_by_rank(length)
        result = builder.variable(first)
        with builder.when(stable & (length > LONGEST_RANKED)):
            result.set(self._by_radix(first, spare))
        with builder.when(~stable & ~in_a_heap):
            with builder.when(method >= SortMethod.TOP.value):
                items.quickselect(length, kept - 1, spare)
            with builder.when(method <= SortMethod.TOP.value):
                items.quicksort(kept - method.eq(SortMethod.TOP.value).to(I64), spare)
        with builder.loop(0, kept) as place:
            index = builder.load(self.key, result.get(), 2 * place + 1).to(I64)
            builder.store(index, self.rows.indices.to(PTR), self.row * kept + place)
            value = builder.load(self.stored, self.source, index)
            builder.store(value, self.rows.values.to(PTR), self.row * kept + place)

    def _by_radix(self, first: IRValue, second: IRValue) -> IRValue:
        """A pass for each byte of the keys, from the lowest, unless it is the same in all. Returns the result."""
        builder, length, passes = self.builder, self.rows.length, self.stored.bits // 8
        counts, source, spare = (
            builder.allocate(I32, passes * _DIGITS),
            builder.variable(first),
            builder.variable(second),
        )

        def counter(key: IRValue, byte: Index) -> IRValue:
            digit = (key.to(I64) ^ 1 << self.stored.bits - 1) >> builder.value(8 * byte) & _DIGITS - 1
            return builder.offset(builder.offset(counts, I32, byte * _DIGITS), I32, digit)

        def advance(address: IRValue) -> IRValue:
            builder.store((before := builder.load(I32, address)) + 1, address)
            return before.to(I64, signed=False)

        builder.clear(counts, passes * _DIGITS * ELEMENT)
        with builder.loop(0, length) as index:
            key = SortItems(first, self.key).key(index)
            for each in range(passes):
                advance(counter(key, each))
        with builder.loop(0, passes) as byte:
            before, after = SortItems(source.get(), self.key), SortItems(spare.get(), self.key)
            with builder.when(builder.load(I32, counter(before.key(0), byte)).to(I64) < length):
                total = builder.variable(0, I32)
                with builder.loop(byte * _DIGITS, (byte + 1) * _DIGITS) as digit:
                    count = builder.load(I32, counts, digit)
                    builder.store(total.get(), counts, digit)
                    total.set(total.get() + count)
                with builder.loop(0, length) as index:
                    after[advance(counter(before.key(index), byte))] = before[index]
                source.set(after.start)
                spare.set(before.start)
        return source.get()

    def _keep_the_best(self, heap: SortItems) -> None:
        """Few elements beat the root, so whole vectors are tested against it."""
        builder, length, kept, lanes = self.builder, self.rows.length, self.rows.kept, 4 * self.builder.target.lanes
        heap.make_heap(kept)
        whole = length - (length - kept) % lanes
        with builder.loop(kept, whole, lanes) as first:
            better = self.keys(first, lanes) < heap.key(0)
            with builder.when(vectors.any_lane(better)):
                hits = builder.variable(better.view(INTEGERS[lanes]).to(I64, signed=False))
                with builder.repeat_while(lambda: hits.get().ne(0)):
                    bits = hits.get()
                    hits.set(bits & bits - 1)
                    lane = builder.call("llvm.cttz.i64", I64, bits, builder.const(I1, 1), pure=True)
                    heap.offer(kept, self.item_at(first + lane))
        with builder.loop(whole, length) as index:
            heap.offer(kept, self.item_at(index))
        heap.sort_heap(kept)


def _key_type(dtype: str) -> Type:
    return I64 if ir.ITEM_SIZES[dtype] == 8 else I32


def emit_sort(module: Module, dtype: str) -> None:
    """A routine whose slots are a `SortedRows`."""
    define_functions(module, _key_type(dtype))
    with module.function("rows", [PTR, I64, I64, I64], I32, exported=False) as builder:
        slots, count, share, task = builder.arguments
        rows = native.read(builder, SortedRows, slots)
        with builder.loop(task * share, builder.min((task + 1) * share, count)) as row:
            _RowSorter(builder, dtype, rows, row).emit()
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        rows, total = native.read(builder, SortedRows, slots), builder.variable(1)
        with builder.loop(0, rows.rank) as dim:
            total.set(total.get() * builder.load(I64, at(rows.sizes, 8, dim)))
        with builder.when(rows.length >= 2**31):
            builder.ret(builder.const(I32, OUT_OF_MEMORY))
        with builder.when(rows.kept > 0):
            count, share = total.get(), ceil_div(builder.value(2048), rows.length)
            threads = native.threads_for(builder, count * rows.length * 16)
            builder.ret(native.run_tasks(builder, threads, ceil_div(count, share), "rows", slots, count, share))
