"""Host memory for results, which is handed out again once nothing refers to it.

The C allocator returns large blocks to the system, and touching fresh pages can cost more than the kernel that fills
them. The pool keeps such storages and lends one whenever no tensor, view, saved activation or Python reference holds
it. So a block is never overwritten under its user, and nothing has to be given back.
"""

import ctypes
import mmap
import sys
import time
from collections.abc import Sequence

import torch

from firesteel.runtime.limits import HUGE_PAGE, IDLE_SECONDS, LOCK, SMALLEST_KEPT, capacity
from firesteel.torch_private.memory import empty_on_host, reinterpret, storage_holders

_SLACK = 1 << 23
_LONGEST_SEARCH = 256


class _Block:
    __slots__ = ("storage", "nbytes", "address", "last_used")

    def __init__(self, nbytes: int) -> None:
        self.storage = empty_on_host((nbytes,), (1,), torch.uint8).untyped_storage()
        self.nbytes = nbytes
        self.address = self.storage.data_ptr()
        self.last_used = 0.0
        if nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -self.address % mmap.PAGESIZE
            start, length = ctypes.c_void_p(self.address + skipped), ctypes.c_size_t(nbytes - skipped)
            ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)

    def references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_intact(self) -> bool:
        """False once its last user has resized it, moved it to shared memory, or lent it to NumPy."""
        storage = self.storage
        return storage.data_ptr() == self.address and storage.nbytes() == self.nbytes and storage.resizable()


class Pool:
    """Holds at most about twice what was in use at once, and drops what has long been idle."""

    def __init__(self) -> None:
        self._capacity = capacity()
        self._blocks: dict[int, list[_Block]] = {}  # by size, in the order they were lent
        self._limit = _SLACK
        self._trimmed = time.monotonic()
        self._unshared = _Block(1).references()
        self.nbytes = 0

    def clear(self) -> None:
        """Frees the idle blocks. The others stay with their users."""
        with LOCK:
            self._blocks, self._limit, self.nbytes = {}, _SLACK, 0

    def empty(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """A tensor on a storage of exactly `nbytes`."""
        if not SMALLEST_KEPT <= nbytes <= self._capacity or 0 in sizes:
            return empty_on_host(sizes, strides, dtype)
        with LOCK:
            block = self._find(nbytes)
            if block is None:
                if self.nbytes + nbytes > min(self._limit, self._capacity):
                    self._make_room(nbytes)
                if self.nbytes + nbytes > self._capacity:
                    return empty_on_host(sizes, strides, dtype)
                block = _Block(nbytes)
                self.nbytes += nbytes
            return self._lend(block, sizes, strides, dtype)

    def spare(
        self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int
    ) -> torch.Tensor | None:
        """As `empty`, but only if a block of that size is idle."""
        with LOCK:
            block = self._find(nbytes)
            return block and self._lend(block, sizes, strides, dtype)

    def _lend(self, block: _Block, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if (now := time.monotonic()) - self._trimmed > IDLE_SECONDS:
            self._drop_unused(now)
        block.last_used = now
        self._blocks.setdefault(block.nbytes, []).append(block)
        # Setting the storage counts as a write, so the tensor to hand out is a second one, with version 0.
        return reinterpret(empty_on_host((0,), (1,), dtype).set_(block.storage), sizes, strides, 0)

    def _is_idle(self, block: _Block) -> bool:
        return storage_holders(block.storage) == 1 and block.references() <= self._unshared

    def _find(self, nbytes: int) -> _Block | None:
        """Tries the block lent last, which may be in a cache still, and then those most likely to be idle."""
        blocks = self._blocks.get(nbytes, [])
        for place in range(-1, min(len(blocks) - 1, _LONGEST_SEARCH)):
            if blocks and self._is_idle(blocks[place]):
                block = blocks.pop(place)
                if block.is_intact():
                    return block
                self.nbytes -= nbytes
                return self._find(nbytes)
        blocks[:] = blocks[_LONGEST_SEARCH:] + blocks[:_LONGEST_SEARCH]  # Those that users keep go to the back.
        return None

    def _idle(self) -> list[_Block]:
        idle = [block for blocks in self._blocks.values() for block in blocks if self._is_idle(block)]
        return sorted(idle, key=lambda block: block.last_used)

    def _make_room(self, nbytes: int) -> None:
        idle = self._idle()
        in_use = nbytes + self.nbytes - sum(block.nbytes for block in idle)
        self._limit = max(self._limit, 2 * in_use + _SLACK)
        for block in idle:
            if self.nbytes + nbytes > min(self._limit, self._capacity):
                self._drop(block)

    def _drop_unused(self, now: float) -> None:
        for block in self._idle():
            if block.last_used < self._trimmed:
                self._drop(block)
        self._trimmed, self._limit = now, self.nbytes + _SLACK

    def _drop(self, block: _Block) -> None:
        self.nbytes -= block.nbytes
        self._blocks[block.nbytes].remove(block)
        if not self._blocks[block.nbytes]:
            del self._blocks[block.nbytes]


POOL = Pool()
