"""Host memory for results, which is handed out again once nothing refers to it.

The C allocator returns large blocks to the system, and touching fresh pages can cost more than the kernel that fills
them. The pool keeps such storages and lends one whenever no tensor, view, saved activation or Python reference holds
it. So a block is never overwritten under its user, and nothing has to be given back.
"""

import ctypes
import mmap
import sys
import threading
from collections.abc import Sequence

import torch

from firesteel.runtime.arena import HUGE_PAGE, SMALLEST_KEPT
from firesteel.torch_private.memory import empty_on_host, reinterpret, storage_holders

_HEADROOM = 1.25
_LONGEST_IDLE = 1 << 15  # requests


class _Block:
    __slots__ = ("storage", "nbytes", "address", "last_used")

    def __init__(self, nbytes: int) -> None:
        self.storage = empty_on_host((nbytes,), (1,), torch.uint8).untyped_storage()
        self.nbytes = nbytes
        self.address = self.storage.data_ptr()
        self.last_used = 0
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
    """Holds little more than the most that was ever in use at once, and drops what has long been idle."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}
        self._clock = 0
        self._peak = 0
        self._unshared = _Block(1).references()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(nbytes * len(blocks) for nbytes, blocks in self._blocks.items())

    def clear(self) -> None:
        """Frees the idle blocks. The others stay with their users."""
        with self._lock:
            self._blocks, self._peak = {}, 0

    def empty(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        """A tensor on a storage of exactly `nbytes`."""
        if nbytes < SMALLEST_KEPT or 0 in sizes:
            return empty_on_host(sizes, strides, dtype)
        with self._lock:
            self._clock += 1
            block = self._find(nbytes) or self._grow(nbytes)
            block.last_used = self._clock
            # Setting the storage counts as a write, so the tensor to hand out is a second one, with version 0.
            return reinterpret(empty_on_host((0,), (1,), dtype).set_(block.storage), sizes, strides, 0)

    def _is_idle(self, block: _Block) -> bool:
        return storage_holders(block.storage) == 1 and block.references() <= self._unshared

    def _find(self, nbytes: int) -> _Block | None:
        """The idle block that was lent last, which is the most likely to be in a cache."""
        blocks = self._blocks.get(nbytes, [])
        for place in reversed(range(len(blocks))):
            if self._is_idle(blocks[place]):
                block = blocks.pop(place)
                if block.is_intact():
                    blocks.append(block)
                    return block
        return None

    def _grow(self, nbytes: int) -> _Block:
        blocks = [block for same_size in self._blocks.values() for block in same_size]
        idle = sorted(filter(self._is_idle, blocks), key=lambda block: block.last_used)
        total = nbytes + sum(block.nbytes for block in blocks)
        self._peak = max(self._peak, total - sum(block.nbytes for block in idle))
        for block in idle:
            if total <= _HEADROOM * self._peak and self._clock - block.last_used < _LONGEST_IDLE:
                break
            self._drop(block)
            total -= block.nbytes
        block = _Block(nbytes)
        self._blocks.setdefault(nbytes, []).append(block)
        return block

    def _drop(self, block: _Block) -> None:
        self._blocks[block.nbytes].remove(block)
        if not self._blocks[block.nbytes]:
            del self._blocks[block.nbytes]


POOL = Pool()
