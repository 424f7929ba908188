"""Host memory for tensors that no user sees: temporaries, and activations saved for backward.

They are carved from large mappings that stay resident, in huge pages where the system has them, so that a steady
program takes no page faults and few TLB misses. A piece returns when the last tensor on it dies, and merges with its
neighbours, so memory that held an activation can next hold temporaries of other sizes. PyTorch cannot resize such a
storage, which is why results come from `pool` instead.
"""

import ctypes
import errno
import mmap
import time
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from firesteel.core import system
from firesteel.core.code import SMALLEST_KEPT
from firesteel.core.gaps import Gaps
from firesteel.runtime import leftovers
from firesteel.runtime.limits import HUGE_PAGE, IDLE_SECONDS, LOCK, Keeper, allocate
from firesteel.runtime.pool import POOL, Pool
from firesteel.torch_private.memory import reinterpret

_REGION = system.MAPPING_STEP
_STAGGER = 9 * 64  # so that tensors of equal size do not compete for the same sets of a cache


class _Region:
    def __init__(self, size: int) -> None:
        self.size = size
        self.mapping = system.map_memory(size + HUGE_PAGE)
        self.first = -ctypes.addressof(ctypes.c_char.from_buffer(self.mapping)) % HUGE_PAGE
        self.memory = memoryview(self.mapping)[self.first :]
        self.gaps = Gaps(size)
        self.touched = 0  # the end of what may be resident
        self.recent = 0  # the end of what was lent since the last trim

    def trim(self) -> None:
        """Returns to the system the free pages that lie beyond all recent use."""
        for start, end in self.gaps.spans:
            start, end = _round_up(max(start, self.recent), mmap.PAGESIZE), end - end % mmap.PAGESIZE
            if start < min(end, self.touched):
                system.discard_pages(self.mapping, self.first + start, end - start)
                if end >= self.touched:
                    self.touched = start
        self.recent = 0


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Arena(Keeper):
    """Before it grows it borrows an idle block of `lender`, as the gradient of logits can from the dropped logits."""

    def __init__(self, lender: Pool | None = None) -> None:
        super().__init__()
        self._lender = lender
        self._regions: list[_Region] = []
        self._lent: dict[int, tuple[weakref.ref[memoryview], _Region, int, int]] = {}
        self._returned: deque[weakref.ref[memoryview]] = deque()  # appended to by any thread, without the lock
        self._trimmed = time.monotonic()

    @property
    def nbytes(self) -> int:
        """At most this much is resident."""
        return sum(region.touched for region in self._regions)

    def clear(self) -> None:
        with LOCK:
            self._collect()
            self._regions = [region for region in self._regions if region.gaps.spans != [(0, region.size)]]
            for region in self._regions:
                region.recent = 0
                region.trim()

    def empty(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        if not SMALLEST_KEPT <= nbytes <= self._bound or 0 in sizes:
            return allocate(sizes, strides, dtype)
        with LOCK:
            try:
                return self._lend(sizes, strides, dtype, nbytes)
            except BaseException:
                self._recover()
                raise

    def _lend(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
        length = _round_up(nbytes, 64) + _STAGGER
        self._collect()
        if (place := self._take(length)) is None:
            return allocate(sizes, strides, dtype)
        region, start = place
        if (growth := start + length - region.touched) > 0:
            spare = self._lender.spare(sizes, strides, dtype, nbytes) if self._lender else None
            if spare is not None or self.nbytes + growth > self._bound:
                region.gaps.release(start, length)
                return allocate(sizes, strides, dtype) if spare is None else spare
            leftovers.release_for(self.nbytes + growth)
        region.recent = max(region.recent, start + length)
        region.touched = max(region.touched, region.recent)
        piece = region.memory[start : start + nbytes]
        watch = weakref.ref(piece, self._returned.append)
        self._lent[id(watch)] = watch, region, start, length
        return reinterpret(torch.frombuffer(piece, dtype=dtype), sizes, strides, 0)

    def _recover(self) -> None:
        """Finds the gaps anew from the live pieces, since an interrupt can leave them half updated."""
        self._lent = {key: loan for key, loan in self._lent.items() if loan[0]() is not None}
        for region in self._regions:
            gaps, free = Gaps(0), 0
            pieces = sorted((start, length) for _, owner, start, length in self._lent.values() if owner is region)
            for start, length in (*pieces, (region.size, 0)):
                if start > free:
                    gaps.release(free, start - free)
                free = start + length
            region.gaps = gaps

    def _collect(self) -> None:
        while self._returned:
            if loan := self._lent.pop(id(self._returned.popleft()), None):
                _, region, start, length = loan
                region.gaps.release(start, length)
        if (now := time.monotonic()) - self._trimmed > IDLE_SECONDS:
            self._trimmed = now
            for region in self._regions:
                region.trim()

    def _take(self, length: int) -> tuple[_Region, int] | None:
        """None if there is no gap, and no address space to spare for another region."""
        for region in self._regions:
            if (start := region.gaps.take(length)) is not None:
                return region, start
        size = max(_REGION, _round_up(length, HUGE_PAGE))
        if system.address_space_left() is not None:  # Then even pages that are never touched count.
            mapped = sum(region.size for region in self._regions)
            size = min(size, self.capacity(mapped) - mapped)
        if size < length:
            return None
        try:
            self._regions.append(_Region(size))
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            return None
        return self._take(length)


ARENA = Arena(POOL)
