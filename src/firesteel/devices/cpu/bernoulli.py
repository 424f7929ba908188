"""Dropout masks from PyTorch's own stream, in vector code.

On a CPU, `bernoulli_(p)` takes two words from a Mersenne Twister (MT19937) for each element, one element at a time.
It joins them, the first on top, and gives 1 if their low 53 bits are below `p * 2**53`. The routine here does the same
on a copy of the generator's state, a vector at a time, and hands the state back.
"""

import functools
import math

import torch
from torch import fx

from firesteel.core import ir
from firesteel.core.code import SMALLEST_DRAWN, EntryPoint, LibraryCall
from firesteel.core.nodes import argument
from firesteel.devices.cpu import jit, vectors
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I8, I32, I64, PTR, IRValue
from firesteel.loops.device import Match

NAME = "bernoulli"

_BLOCK, _LAG = 624, 397
"""MT19937 keeps a block of words, and makes word `n + _BLOCK` from words `n`, `n + 1` and `n + _LAG`."""

_BLOCKS_AT_ONCE = 8  # They stay in the first-level cache.

# The bytes of `Generator.get_state()`: an int32 one more than the block's unused words, an int64 that counts the used
# ones, and the block with each word in an int64.
_LEFT, _NEXT, _WORDS = 8, 16, 24


def match(node: fx.Node) -> Match | None:
    """For `aten.bernoulli.p`. The passes have made its result boolean wherever that draws the same."""
    p, generator, result = argument(node, "p"), argument(node, "generator"), node.meta["val"]
    if generator is not None or not isinstance(p, int | float) or not 0 <= p <= 1 or result.dtype != torch.bool:
        return None
    return Match(NAME, (), (float(p),), orders=(tuple(range(result.dim())),), native=False)


def function(routine: ir.Routine, target: Target) -> LibraryCall:
    sizes = tuple(size if isinstance(size, int) else (size.position,) for size in routine.results[0].sizes)
    fixed = [size for size in sizes if isinstance(size, int)]
    small = len(fixed) == len(sizes) and math.prod(fixed) < SMALLEST_DRAWN
    return LibraryCall(NAME, (*routine.options, sizes), None if small else draw_routine(target))


@functools.cache
def draw_routine(target: Target) -> EntryPoint:
    """Its arguments are the generator's state, the mask, the number of elements, and `p * 2**53`."""
    module = Module(target)
    with module.routine("draw") as builder:
        _emit(builder, builder.slot(0, PTR), builder.slot(1, PTR), builder.slot(2), builder.slot(3))
    return jit.compile_routine(module, "draw")


def _emit(builder: Builder, state: IRValue, mask: IRValue, count: IRValue, limit: IRValue) -> None:
    lanes = builder.target.lanes
    left, used, kept = (builder.offset(state, I8, place) for place in (_LEFT, _NEXT, _WORDS))
    words = builder.allocate(I32, _BLOCK * (1 + _BLOCKS_AT_ONCE))  # the present block, then those that follow it
    with builder.loop(0, _BLOCK, lanes) as at:
        builder.store(builder.load(I64[lanes], kept, at).to(I32), words, at)
    position = builder.variable(_BLOCK + 1 - builder.load(I32, left).to(I64))

    step = _BLOCK * _BLOCKS_AT_ONCE // 2
    with builder.loop(0, count, step) as done:
        elements, start = builder.min(count - done, step), position.get()
        end = start + 2 * elements
        last_block = (end - 1) // _BLOCK * _BLOCK
        with builder.loop(0, last_block, lanes) as at:
            sources = (builder.load(I32[lanes], words, at + shift) for shift in (0, 1, _LAG))
            builder.store(_twisted(*sources), words, at + _BLOCK)
        whole = elements // lanes * lanes
        for first, stop, width in ((0, whole, lanes), (whole, elements, 1)):
            with builder.loop(first, stop, width) as at:
                pairs = builder.load(I32[2 * width], words, start + 2 * at)
                builder.store(_is_below(pairs, limit), mask, done + at)
        with builder.loop(0, _BLOCK, lanes) as at:
            builder.store(builder.load(I32[lanes], words, last_block + at), words, at)
        position.set(end - last_block)

    with builder.loop(0, _BLOCK, lanes) as at:
        builder.store(builder.load(I32[lanes], words, at).to(I64, signed=False), kept, at)
    builder.store((_BLOCK + 1 - position.get()).to(I32), left)
    builder.store(position.get(), used)


def _twisted(word: IRValue, following: IRValue, lagged: IRValue) -> IRValue:
    joined = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return lagged ^ (joined >> 1) ^ (-(following & 1) & 0x9908B0DF)


def _tempered(word: IRValue) -> IRValue:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


def _is_below(pairs: IRValue, limit: IRValue) -> IRValue:
    """For each pair of words, whether its 53 bits are below the limit. Halves keep the vectors' lanes narrow."""
    builder, places = pairs.builder, range(pairs.type.lanes)
    high, limit_high = _tempered(pairs.shuffle(places[::2])) & 0x1FFFFF, (limit >> 32).to(I32)
    below = builder.variable((high < limit_high).to(I8))
    with builder.when(vectors.any_lane(high.eq(limit_high))):  # Once in two million, the low word decides.
        low = builder.compare("ult", _tempered(pairs.shuffle(places[1::2])), limit.to(I32))
        below.set(below.get() | (high.eq(limit_high) & low).to(I8))
    return below.get()
