"""Comparison sorts of an array of keys and indices.

They move elements as the introsort, introselect and heap of eager's C++ library do, since that decides the order of
equal ones. They gain on those by working on integers, and mostly without branches.
"""

from firesteel.devices.cpu import vectors
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.values import I1, I32, I64, PTR, VOID, Index, IRValue, Type

LONGEST_RANKED = 96
_SORTED_LEAF, _SELECTED_LEAF = 16, 3  # As in eager, no range this short is partitioned.


def define_functions(module: Module, key: Type) -> None:
    """Those that the methods of `SortItems` call."""
    with module.function("rank", [PTR, I64], exported=False) as builder:
        SortItems(builder.arguments[0], key).emit_rank(*builder.arguments[1:])
    with module.function("sift", [PTR, I64, I64, key[2]], exported=False) as builder:
        SortItems(builder.arguments[0], key).emit_sift(*builder.arguments[1:])
    with module.function("partition", [PTR, I64, PTR], I64, exported=False) as builder:
        builder.ret(SortItems(builder.arguments[0], key).emit_partition(*builder.arguments[1:]))


class SortItems:
    """An array of keys, each with its index in the row. An item is a vector of those two."""

    def __init__(self, start: IRValue, key: Type) -> None:
        self.builder, self.start, self.type = start.builder, start, key

    def __getitem__(self, place: Index) -> IRValue:
        return self.builder.load(self.type[2], self.start, 2 * place)

    def __setitem__(self, place: Index, item: IRValue) -> None:
        self.builder.store(item, self.start, 2 * place)

    def key(self, place: Index) -> IRValue:
        return self.builder.load(self.type, self.start, 2 * place)

    def after(self, count: Index) -> "SortItems":
        return SortItems(self.builder.offset(self.start, self.type, 2 * count), self.type)

    def swap(self, one: Index, other: Index) -> None:
        self[one], self[other] = self[other], self[one]

    def sort_by_rank(self, length: IRValue) -> None:
        self.builder.call("rank", VOID, self.start, length)

    def emit_rank(self, length: IRValue) -> None:
        builder, lanes = self.builder, self.builder.target.vector_bits // self.type.bits
        keys, ranks, spare = (builder.allocate(self.type, 2 * LONGEST_RANKED + lanes) for _ in range(3))
        copy = SortItems(spare, self.type)
        builder.store(builder.const(self.type[lanes], 0), keys, length)
        with builder.loop(0, length) as place:
            copy[place] = self[place]
            builder.store(self.key(place), keys, place)
        with builder.loop(0, length, lanes) as first:
            own, rank = builder.load(self.type[lanes], keys, first), builder.variable(0, self.type[lanes])
            places = vectors.iota(builder, self.type[lanes]) + first.to(self.type)
            with builder.loop(0, length) as other:
                key = builder.load(self.type, keys, other)
                ahead = (own > key) | (own.eq(key) & (places > other.to(self.type)))
                rank.set(rank.get() + ahead.to(self.type))
            builder.store(rank.get(), ranks, first)
        with builder.loop(0, length) as place:
            self[builder.load(self.type, ranks, place).to(I64)] = copy[place]

    # A heap, whose root has the greatest key

    def sift(self, size: Index, top: Index, item: IRValue) -> None:
        self.builder.call("sift", VOID, self.start, size, top, item)

    def emit_sift(self, size: IRValue, top: IRValue, item: IRValue) -> None:
        """Puts `item` in place of the one at `top`: the gap sinks to a leaf, and then rises as far as it must."""
        builder = self.builder
        gap = builder.variable(top)
        with builder.repeat_while(lambda: 2 * gap.get() + 1 < size):
            left = 2 * gap.get() + 1
            right = builder.min(left + 1, size - 1)
            child = right - (self.key(right) < self.key(left)).to(I64)
            self[gap.get()] = self[child]
            gap.set(child)

        def parent() -> IRValue:
            return builder.max(gap.get() - 1, 0) >> 1

        with builder.repeat_while(lambda: (gap.get() > top) & (self.key(parent()) < item.lane(0))):
            self[gap.get()] = self[parent()]
            gap.set(parent())
        self[gap.get()] = item

    def make_heap(self, size: IRValue) -> None:
        with self.builder.loop(0, size // 2) as done:
            self.sift(size, size // 2 - 1 - done, self[size // 2 - 1 - done])

    def offer(self, size: IRValue, item: IRValue) -> None:
        with self.builder.when(item.lane(0) < self.key(0)):
            self.sift(size, 0, item)

    def sort_heap(self, size: IRValue) -> None:
        with self.builder.loop(1, size) as done:
            last, self[size - done] = self[size - done], self[0]
            self.sift(size - done, 0, last)

    # Quicksort. `lists` is room for two more items than there are.

    def partition(self, length: IRValue, lists: IRValue) -> IRValue:
        return self.builder.call("partition", I64, self.start, length, lists)

    def emit_partition(self, length: IRValue, lists: IRValue) -> IRValue:
        """Hoare's, around a median of three. The places where its two scans would stop are listed beforehand."""
        builder, low, middle, high = self.builder, self.builder.value(1), length >> 1, length - 1
        a, b, c = map(self.key, (low, middle, high))
        if_rising = builder.select(b < c, middle, builder.select(a < c, high, low))
        self.swap(0, builder.select(a < b, if_rising, builder.select(a < c, low, builder.select(b < c, high, middle))))
        pivot, highs, lows = self.key(0), lists, builder.offset(lists, I32, length + 1)
        high_count, low_count = builder.variable(0), builder.variable(1)
        builder.store(builder.const(I32, 0), lows)
        with builder.loop(1, length) as place:
            for places, count, stops in ((highs, high_count, IRValue.__ge__), (lows, low_count, IRValue.__le__)):
                builder.store(place.to(I32), places, count.get())
                count.set(count.get() + stops(self.key(place), pivot).to(I64))
        builder.store(length.to(I32), highs, high_count.get())
        swaps, last_low, limit = builder.variable(0), low_count.get() - 1, builder.variable(length)

        def pair() -> tuple[IRValue, IRValue]:
            return builder.load(I32, highs, swaps.get()).to(I64), builder.load(I32, lows, last_low - swaps.get()).to(
                I64
            )

        with builder.repeat_while(lambda: IRValue.__lt__(*pair())):
            left, right = pair()
            self.swap(left, right)
            limit.set(right)
            swaps.set(swaps.get() + 1)
        return builder.min(pair()[0], limit.get())

    def _most_depth(self, length: IRValue) -> IRValue:
        """Past twice the logarithm the pivots have been unlucky, and a heap takes over."""
        return 2 * (63 - self.builder.call("llvm.ctlz.i64", I64, length, self.builder.const(I1, 0), pure=True))

    def quicksort(self, length: IRValue, lists: IRValue) -> None:
        builder = self.builder
        pending, count = builder.allocate(I64[4], 64), builder.variable(0)

        def push(start: Index, size: IRValue, depth: IRValue) -> None:
            for position, number in enumerate((start, size, depth)):
                builder.store(builder.value(number), pending, 4 * count.get() + position)
            count.set(count.get() + 1)

        push(0, length, self._most_depth(length))
        with builder.repeat_while(lambda: count.get() > 0):
            count.set(count.get() - 1)
            start, size, depth = (builder.load(I64, pending, 4 * count.get() + position) for position in range(3))
            part = self.after(start)
            with builder.when(size <= _SORTED_LEAF):
                part.sort_by_rank(size)
            with builder.when((size > _SORTED_LEAF) & depth.eq(0)):
                part.make_heap(size)
                part.sort_heap(size)
            with builder.when((size > _SORTED_LEAF) & (depth > 0)):
                cut = part.partition(size, lists)
                push(start, cut, depth - 1)
                push(start + cut, size - cut, depth - 1)

    def quickselect(self, length: IRValue, wanted: IRValue, lists: IRValue) -> None:
        """Puts the item at `wanted` in its sorted place, with none greater before it."""
        builder = self.builder
        start, end, depth = builder.variable(0), builder.variable(length), builder.variable(self._most_depth(length))
        with builder.repeat_while(lambda: (end.get() - start.get() > _SELECTED_LEAF) & (depth.get() > 0)):
            cut = start.get() + self.after(start.get()).partition(end.get() - start.get(), lists)
            start.set(builder.select(cut <= wanted, cut, start.get()))
            end.set(builder.select(cut <= wanted, end.get(), cut))
            depth.set(depth.get() - 1)
        part, size, kept = self.after(start.get()), end.get() - start.get(), wanted + 1 - start.get()
        with builder.when(size <= _SELECTED_LEAF):
            part.sort_by_rank(size)
        with builder.when(size > _SELECTED_LEAF):
            part.make_heap(kept)
            with builder.loop(kept, size) as place:
                part.offer(kept, part[place])
            part.swap(0, kept - 1)
