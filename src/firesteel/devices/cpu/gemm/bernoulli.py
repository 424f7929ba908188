"""Dropout masks from PyTorch's own stream, in vector code.

On a CPU, `bernoulli_(p)` takes two words from a Mersenne Twister (MT19937) for each element, one element at a time.
It joins them, the first on top, and gives 1 if their low 53 bits are below `p * 2**53`. The routine here does the same
on a copy of the generator's state, a vector at a time, and hands the state back.
"""

import ctypes
import functools
import math
from collections.abc import Callable

import torch
from torch import fx

from firesteel.core import ir
from firesteel.devices.cpu import driver, jit, targets
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm.nodes import arguments_of
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I8, I32, I64, PTR, Value
from firesteel.loops.device import Claim

NAME = "bernoulli"

_SMALLEST = 1024
"""PyTorch draws fewer elements than this sooner than the state is copied out and back."""

_BLOCK, _LAG = 624, 397
"""MT19937 keeps a block of words, and makes word `n + _BLOCK` from words `n`, `n + 1` and `n + _LAG`."""

_BLOCKS_AT_ONCE = 8  # They stay in the first-level cache.

# The bytes of `Generator.get_state()`: an int32 one more than the block's unused words, an int64 that counts the used
# ones, and the block with each word in an int64.
_STATE_BYTES, _LEFT, _NEXT, _WORDS = 5056, 8, 16, 24


def claim(node: fx.Node) -> Claim | None:
    """For `aten.bernoulli.p`. The passes have made its result boolean wherever that draws the same."""
    _, p, generator = arguments_of(node)
    result = node.meta["val"]
    if generator is not None or not isinstance(p, int | float) or not 0 <= p <= 1 or result.dtype != torch.bool:
        return None
    return Claim(NAME, (), (float(p),), orders=(tuple(range(result.dim())),), native=False)


def function(routine: ir.Routine) -> Callable[..., tuple[torch.Tensor]]:
    (p,), (result,) = routine.options, routine.results

    def draw(*scalars: int) -> tuple[torch.Tensor]:
        # A package gives each `ir.Scalar` back as a plain tuple.
        sizes = [size if isinstance(size, int) else scalars[size[0]] for size in result.sizes]
        mask = torch.empty(sizes, dtype=torch.bool, device="cpu")
        if mask.numel() < _SMALLEST or not matches_pytorch() or not fill(mask, p, torch.default_generator):
            mask.bernoulli_(p)
        return (mask,)

    return draw


def fill(mask: torch.Tensor, p: float, generator: torch.Generator, target: Target | None = None) -> bool:
    """`mask.bernoulli_(p)` for contiguous booleans. False, with nothing drawn, if another thread drew meanwhile."""
    state = generator.get_state()
    before = _contents(state)
    _routine(target or targets.host())(state, mask, mask.numel(), math.ceil(p * 2**53))
    if _contents(generator.get_state()) != before:
        return False
    generator.set_state(state)
    return True


def _contents(state: torch.Tensor) -> bytes:
    """Unlike `torch.equal`, comparing bytes does not let another thread run."""
    return ctypes.string_at(state.data_ptr(), _STATE_BYTES)


@functools.cache
def matches_pytorch() -> bool:
    """Whether this PyTorch draws as `fill` does. One built to draw with MKL does not, and a later version may not."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    if ours.get_state().numel() != _STATE_BYTES:
        return False
    for p in (0.3, 0.9):
        mask = torch.empty(3001, dtype=torch.bool, device="cpu")
        wanted = torch.empty_like(mask).bernoulli_(p, generator=theirs)
        fill(mask, p, ours)
        if not torch.equal(mask, wanted) or not torch.equal(ours.get_state(), theirs.get_state()):
            return False
    return True


@functools.cache
def _routine(target: Target) -> driver.Run:
    module = Module(target)
    with module.routine("draw") as builder:
        _emit(builder, builder.slot(0, PTR), builder.slot(1, PTR), builder.slot(2), builder.slot(3))
    launch = driver.Launch(jit.compile_module(module).routine("draw"), [(slot, 0) for slot in range(4)])
    return driver.sequence([launch])


def _emit(builder: Builder, state: Value, mask: Value, count: Value, limit: Value) -> None:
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
                builder.store(_is_below(pairs, limit).to(I8), mask, done + at)
        with builder.loop(0, _BLOCK, lanes) as at:
            builder.store(builder.load(I32[lanes], words, last_block + at), words, at)
        position.set(end - last_block)

    with builder.loop(0, _BLOCK, lanes) as at:
        builder.store(builder.load(I32[lanes], words, at).to(I64, signed=False), kept, at)
    builder.store((_BLOCK + 1 - position.get()).to(I32), left)
    builder.store(position.get(), used)


def _twisted(word: Value, following: Value, lagged: Value) -> Value:
    joined = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return lagged ^ (joined >> 1) ^ (-(following & 1) & 0x9908B0DF)


def _tempered(word: Value) -> Value:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


def _is_below(pairs: Value, limit: Value) -> Value:
    """For each pair of words, whether its 53 bits are below the limit. Halves keep the vectors' lanes narrow."""
    high, low = (_tempered(pairs.shuffle(range(half, pairs.type.lanes, 2))) for half in (0, 1))
    high, limit_high = high & 0x1FFFFF, (limit >> 32).to(I32)
    return (high < limit_high) | (high.eq(limit_high) & pairs.builder.compare("ult", low, limit.to(I32)))
