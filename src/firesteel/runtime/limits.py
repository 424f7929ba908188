"""What the arena and the pool share: when they keep memory, and how much."""

import os
import threading
import warnings
import weakref
from collections.abc import Sequence

import torch

from firesteel.core import system
from firesteel.torch_private.memory import empty_on_host

IDLE_SECONDS = 30.0
"""Memory that has not been lent for this long may go back to the system."""

HUGE_PAGE = 1 << 21

LOCK = threading.RLock()
system.at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


_KEEPERS: "weakref.WeakSet[Keeper]" = weakref.WeakSet()


class Keeper:
    """Keeps host memory between calls, within half of `FIRESTEEL_POOL_MB` or a quarter of the process's limit."""

    def __init__(self) -> None:
        self._bound = _total_bound() // 2
        with LOCK:
            _KEEPERS.add(self)

    def capacity(self, owned: int) -> int:
        """The most bytes to own. A limit on address space may be set at any time, so ask before each growth."""
        left = system.address_space_left()
        return self._bound if left is None else min(self._bound, (left + owned) // 4)

    def clear(self) -> None:
        """Frees what is idle. The rest stays with its users."""
        raise NotImplementedError


def allocate(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor from PyTorch's allocator. If that fails, all idle memory is given back before a second try."""
    try:
        return empty_on_host(sizes, strides, dtype)
    except (RuntimeError, MemoryError) as error:
        if "alloc" not in str(error) and not isinstance(error, MemoryError):
            raise
    with LOCK:
        for keeper in list(_KEEPERS):
            keeper.clear()
    return empty_on_host(sizes, strides, dtype)


def _total_bound() -> int:
    text = os.environ.get("FIRESTEEL_POOL_MB", "").strip()
    if text.isdecimal():
        return int(text) << 20
    default = system.memory_limit() // 2
    if text:
        message = f"FIRESTEEL_POOL_MB={text!r} is not a whole number of megabytes, so {default >> 20} is used"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return default
