"""Huge pages for stored weights. Decoding reads them all for each token, so small pages would often miss the TLB."""

import contextlib
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

_LINE = 64
_SMALLEST = 16 << 20  # bytes in all; fewer stay in the caches


class WeightPages:
    """One mapping with a byte for each value of the CPU's `weights`, which lasts as long as any tensor in it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._mapping: mmap.mmap | None = None
        self._used = 0
        size = sum(weight.numel() + _LINE for weight in weights if weight.is_cpu)
        if size >= _SMALLEST and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                mapping.madvise(mmap.MADV_HUGEPAGE)
                self._mapping = mapping

    def moved(self, data: Tensor) -> Tensor:
        """A copy of one weight's dense data, with a storage of its own in the mapping. With no mapping, the data."""
        if self._mapping is None or not data.is_cpu or type(data) is not Tensor:
            return data
        flat = torch.frombuffer(self._mapping, dtype=data.dtype, count=data.numel(), offset=self._used)
        self._used += data.numel() + -data.numel() % _LINE
        return data.new_empty(0).set_(flat.untyped_storage(), 0, data.shape, data.stride()).copy_(data)
