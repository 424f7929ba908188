"""Host memory for results, which is handed out again once nothing refers to it.

The C allocator returns large blocks to the system, and touching fresh pages can cost more than the kernel that fills
them. The pool keeps such storages and lends one whenever no tensor, view, saved activation or Python reference holds
it. So a block is never overwritten under its user, and nothing has to be given back.
"""

import gc
import sys
import time
from collections.abc import Sequence

import torch

from firesteel.core import system
from firesteel.core.code import SMALLEST_KEPT
from firesteel.runtime import leftovers
from firesteel.runtime.limits import HUGE_PAGE, IDLE_SECONDS, LOCK, Keeper, allocate
from firesteel.torch_private.memory import empty_on_host, reinterpret, storage_holders

_SLACK = 1 << 23
_BYTES_PER_LOOK = 1 << 14  # Looking at one block costs far less than touching this much fresh memory.
_MOST_SAVED_LOOKS = 1024
_NO_STORAGE = empty_on_host((0,), (1,), torch.uint8).untyped_storage()


class _Block:
    __slots__ = ("storage", "nbytes", "address", "last_used")

    def __init__(self, nbytes: int) -> None:
        self.storage = allocate((nbytes,), (1,), torch.uint8).untyped_storage()
        self.nbytes = nbytes
        self.address = self.storage.data_ptr()
        self.last_used = 0.0
        if nbytes >= 2 * HUGE_PAGE:
            system.prefer_huge_pages(self.address, nbytes)

    def references(self) -> int:
        return sys.getrefcount(self.storage)

    def is_intact(self) -> bool:
        """False once a user has resized it, moved it to shared memory, or lent it to NumPy."""
        storage = self.storage
        return storage.nbytes() == self.nbytes and storage.resizable() and storage.data_ptr() == self.address


class Pool(Keeper):
    """Holds at most about twice what was in use at once, and drops what has long been idle.

    Nothing says when a block becomes idle, so a sweep looks at all that are lent. Each request earns a few looks, and
    a sweep waits until it is paid for. A request therefore costs the same on average, however many blocks users hold.
    """

    def __init__(self) -> None:
        super().__init__()
        self._unshared = _Block(1).references()
        self._trimmed = time.monotonic()
        self._looks = 0
        self.clear()

    def clear(self) -> None:
        with LOCK:
            self._lent: list[_Block] = []
            self._idle: dict[_Block, None] = {}  # oldest first
            self._idle_by_size: dict[int, dict[_Block, None]] = {}
            self._limit, self.nbytes, self._idle_bytes = _SLACK, 0, 0

    def empty(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """A tensor on a storage of exactly `nbytes`."""
        if nbytes >= SMALLEST_KEPT and 0 not in sizes:
            with LOCK:
                block = self._find(nbytes)
                if block is None and self._make_room(nbytes):
                    leftovers.release_for(self.nbytes + nbytes)
                    block = _Block(nbytes)
                    self.nbytes += nbytes
                if block is not None:
                    return self._lend(block, sizes, strides, dtype)
        return allocate(sizes, strides, dtype)

    def spare(
        self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int
    ) -> torch.Tensor | None:
        """As `empty`, but only if a block of that size is idle."""
        with LOCK:
            block = self._find(nbytes)
            return self._lend(block, sizes, strides, dtype) if block else None

    def let_go_of_changed(self, phase: str, details: dict[str, int]) -> None:
        """After a full garbage collection, so that a shared result's descriptor closes even if no call follows.

        A collection can interrupt any other method, so this one leaves the lists to the next sweep.
        """
        if phase == "stop" and details["generation"] == 2:
            for block in self._lent[:]:
                if not block.is_intact():
                    block.storage = _NO_STORAGE

    def _lend(self, block: _Block, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if (now := time.monotonic()) - self._trimmed > IDLE_SECONDS:
            self._drop_unused(now)
        # Setting the storage counts as a write, so the tensor to hand out is a second one, with version 0.
        tensor = reinterpret(empty_on_host((0,), (1,), dtype).set_(block.storage), sizes, strides, 0)
        block.last_used = now
        self._lent.append(block)
        return tensor

    def _find(self, nbytes: int) -> _Block | None:
        """Prefers the block that was lent last, which may be in a cache still."""
        self._looks += nbytes // _BYTES_PER_LOOK
        self._sweep(-1)
        surplus = self._looks - len(self._lent)
        if surplus >= (_MOST_SAVED_LOOKS if nbytes in self._idle_by_size else 0):
            self._looks = min(surplus, _MOST_SAVED_LOOKS // 2)
            self._sweep()
        if nbytes not in self._idle_by_size:
            return None
        block = next(reversed(self._idle_by_size[nbytes]))
        self._unlist(block)
        return block

    def _sweep(self, first: int = 0) -> None:
        """Of the lent blocks from `first` on, takes back the idle ones and forgets those that were changed."""
        blocks = self._lent[first:]
        del self._lent[first:]
        for block in blocks:
            # In this order, since another thread may change a block just before it drops it.
            is_idle = storage_holders(block.storage) == 1 and block.references() <= self._unshared
            if not block.is_intact():
                self.nbytes -= block.nbytes
            elif is_idle:
                self._idle[block] = self._idle_by_size.setdefault(block.nbytes, {})[block] = None
                self._idle_bytes += block.nbytes
            else:
                self._lent.append(block)

    def _make_room(self, nbytes: int) -> bool:
        """Drops the oldest idle blocks until a new one fits. Returns whether the pool may own it."""
        capacity = self.capacity(self.nbytes)
        if self.nbytes + nbytes > self._limit:
            self._limit = max(self._limit, 2 * (nbytes + self.nbytes - self._idle_bytes) + _SLACK)
        room = min(self._limit, capacity) - (nbytes if nbytes <= capacity else 0)
        while self._idle and self.nbytes > room:
            self._drop(next(iter(self._idle)))
        return self.nbytes + nbytes <= capacity

    def _drop_unused(self, now: float) -> None:
        self._sweep()
        for block in [block for block in self._idle if block.last_used < self._trimmed]:
            self._drop(block)
        self._trimmed, self._limit = now, self.nbytes + _SLACK

    def _drop(self, block: _Block) -> None:
        self._unlist(block)
        self.nbytes -= block.nbytes

    def _unlist(self, block: _Block) -> None:
        del self._idle[block], self._idle_by_size[block.nbytes][block]
        self._idle_bytes -= block.nbytes
        if not self._idle_by_size[block.nbytes]:
            del self._idle_by_size[block.nbytes]


POOL = Pool()
gc.callbacks.append(POOL.let_go_of_changed)
