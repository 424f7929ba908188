"""Draws a dropout mask with a generated routine, which works on a copy of the state of PyTorch's generator."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch

from firesteel.core.code import SMALLEST_DRAWN, EntryPoint, NativeLaunch, NativeRun
from firesteel.runtime.driver import load_run

Draw = Callable[[torch.Tensor, torch.Tensor, int, int], int]
_STATE_BYTES = 5056  # of `Generator.get_state()`


def step(
    p: float, sizes: Sequence[int | tuple[int]], routine: EntryPoint | None = None
) -> Callable[..., tuple[torch.Tensor]]:
    """A size `(n,)` is the nth scalar of the call."""

    def run(*scalars: int) -> tuple[torch.Tensor]:
        shape = [size if isinstance(size, int) else scalars[size[0]] for size in sizes]
        mask = torch.empty(shape, dtype=torch.bool, device="cpu")
        draw = _verified(routine) if routine and mask.numel() >= SMALLEST_DRAWN else None
        if not draw or not fill(draw, mask, p, torch.default_generator):
            mask.bernoulli_(p)
        return (mask,)

    return run


def load_draw(routine: EntryPoint) -> Draw:
    return load_run(NativeRun([NativeLaunch(routine, [(slot, 0) for slot in range(4)])]))


@functools.lru_cache(8)
def _verified(routine: EntryPoint) -> Draw | None:
    return draw if matches_pytorch(draw := load_draw(routine)) else None


def fill(draw: Draw, mask: torch.Tensor, p: float, generator: torch.Generator) -> bool:
    """`mask.bernoulli_(p)` for contiguous booleans. False, with nothing drawn, if another thread drew meanwhile."""
    state = generator.get_state()
    before = _contents(state)
    draw(state, mask, mask.numel(), math.ceil(p * 2**53))
    if _contents(generator.get_state()) != before:
        return False
    generator.set_state(state)
    return True


def _contents(state: torch.Tensor) -> bytes:
    """Unlike `torch.equal`, comparing bytes does not let another thread run."""
    return ctypes.string_at(state.data_ptr(), _STATE_BYTES)


def matches_pytorch(draw: Draw) -> bool:
    """Whether this PyTorch draws as `fill` does. One built to draw with MKL does not, and a later version may not."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    if ours.get_state().numel() != _STATE_BYTES:
        return False
    for p in (0.3, 0.9):
        mask = torch.empty(3001, dtype=torch.bool, device="cpu")
        wanted = torch.empty_like(mask).bernoulli_(p, generator=theirs)
        fill(draw, mask, p, ours)
        if not torch.equal(mask, wanted) or not torch.equal(ours.get_state(), theirs.get_state()):
            return False
    return True
