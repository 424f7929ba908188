"""Cuts a schedule into runs of native steps, and decides where each buffer lives.

Small temporaries that only kernels touch share one scratch block at fixed offsets, so they cost no Python at all. Every
other buffer is a tensor of its own, made just before the run that first uses it and dropped after the last.
"""

import sys
from collections.abc import Container
from typing import NamedTuple

from firesteel.core.gaps import Gaps
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage

_LARGE = 8 << 20
"""Bytes in a buffer that is worth a return to Python, which takes 0.2 ms once kernels have emptied the caches."""

_LARGE_IN_BACKWARD = 3 << 20
"""For a graph that frees its inputs as it goes. It starts at the peak of a training step's memory."""

_SMALL_BLOCK = 8 << 20
_ALIGNMENT = 64

Stage = PythonStep | list[NativeStep]


class MemoryPlan(NamedTuple):
    stages: list[Stage]
    offsets: dict[str, int]
    scratch_bytes: int


def tensors_of(step: PythonStep | NativeStep) -> tuple[str, ...]:
    return step.tensors if isinstance(step, PythonStep) else step.buffers


class _Scratch:
    """While the block is small, a place is reused only at the same size.

    Threads take equal shares of each buffer, so every cache line then stays with one core.
    """

    def __init__(self) -> None:
        self._gaps, self._idle, self._is_small = Gaps(sys.maxsize), dict[int, list[int]](), True

    def take(self, length: int) -> int:
        if self._idle.get(length):
            return self._idle[length].pop()
        if self._is_small and self._gaps.spans[-1][0] + length > _SMALL_BLOCK:
            self._is_small = False
            for size, offsets in self._idle.items():
                while offsets:
                    self._gaps.release(offsets.pop(), size)
        return self._gaps.take(length) or 0

    def release(self, offset: int, length: int) -> None:
        if self._is_small:
            self._idle.setdefault(length, []).append(offset)
        else:
            self._gaps.release(offset, length)


def _length(storage: Storage) -> int:
    return (storage.likely_bytes // _ALIGNMENT + 1) * _ALIGNMENT


def plan_memory(schedule: Schedule, hosts: Container[str], use_scratch: bool = True) -> MemoryPlan:
    """`hosts` are the devices with `Device.host` set."""
    storages = {storage.name: storage for storage in schedule.storages}
    sizes = {name: storage.likely_bytes for name, storage in storages.items()}
    sizes.update(zip(schedule.inputs, schedule.input_bytes))
    last_use = {name: place for place, step in enumerate(schedule.steps) for name in tensors_of(step)}
    visible = {name for step in schedule.steps if isinstance(step, PythonStep) for name in step.tensors}
    large, scratch = _LARGE_IN_BACKWARD if any(schedule.input_bytes) else _LARGE, _Scratch()
    offsets: dict[str, int] = {}
    stages: list[Stage] = []
    unplaced = dict(storages)
    freed = grown = 0  # bytes that ending the current run might release, and that were allocated once those were many
    for place, step in enumerate(schedule.steps):
        names = list(dict.fromkeys(tensors_of(step)))
        new = [unplaced.pop(name) for name in names if name in unplaced]
        if isinstance(step, PythonStep):
            stages.append(step)
            continue
        on_host = step.device in hosts
        for storage in new:
            small = isinstance(storage.nbytes, int) and storage.nbytes < large
            if use_scratch and on_host and small and storage.name not in visible:
                offsets[storage.name] = scratch.take(_length(storage))
        if freed >= large:
            grown += sum(storage.likely_bytes for storage in new if storage.name not in offsets)
        run = stages[-1] if stages else None
        if not isinstance(run, list) or run[0].device != step.device or not on_host or grown >= large:
            run, freed, grown = [], 0, 0
            stages.append(run)
        run.append(step)
        for name in names:
            if last_use[name] == place:
                if name in offsets:
                    scratch.release(offsets[name], _length(storages[name]))
                else:
                    freed += sizes.get(name, 0)
    return MemoryPlan(
        stages, offsets, max((offset + _length(storages[name]) for name, offset in offsets.items()), default=0)
    )
