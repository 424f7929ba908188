"""Cuts a schedule into runs of native steps, and decides where each buffer lives.

Small temporaries that only kernels touch share one scratch block at fixed offsets, so they cost no Python at all. Every
other buffer is a tensor of its own, made just before the run that first uses it and dropped after the last.
"""

from collections.abc import Container
from typing import NamedTuple

from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage

_LARGE = 1 << 20  # bytes; for a buffer this size, a return to Python costs nothing beside the kernel
_ALIGNMENT = 64

Stage = PythonStep | list[NativeStep]


class Plan(NamedTuple):
    stages: list[Stage]
    offsets: dict[str, int]
    scratch_bytes: int


def tensors_of(step: PythonStep | NativeStep) -> tuple[str, ...]:
    return step.tensors if isinstance(step, PythonStep) else step.buffers


def make_plan(schedule: Schedule, hosts: Container[str], use_scratch: bool = True) -> Plan:
    """`hosts` are the devices with `Device.host` set."""
    storages = {storage.name: storage for storage in schedule.storages}
    last_use = {name: place for place, step in enumerate(schedule.steps) for name in tensors_of(step)}
    visible = {name for step in schedule.steps if isinstance(step, PythonStep) for name in step.tensors}
    scratch = _Scratch()
    stages: list[Stage] = []
    seen: set[str] = set()
    freed = 0  # bytes that ending the current run would release
    for place, step in enumerate(schedule.steps):
        names = list(dict.fromkeys(tensors_of(step)))
        new = [storages[name] for name in names if name in storages and name not in seen]
        seen.update(names)
        if isinstance(step, PythonStep):
            stages.append(step)
            continue
        for storage in new:
            if use_scratch and step.device in hosts and storage.name not in visible and _is_small(storage):
                scratch.take(storage)
        needs_memory = any(storage.name not in scratch.offsets for storage in new)
        run = stages[-1] if stages else None
        if isinstance(run, list) and run[0].device == step.device and step.device in hosts:
            if needs_memory and freed >= _LARGE:
                run = None
        else:
            run = None
        if run is None:
            run, freed = [], 0
            stages.append(run)
        run.append(step)
        for name in names:
            if last_use[name] == place:
                if name in scratch.offsets:
                    scratch.release(storages[name])
                elif name in storages:
                    freed += storages[name].likely_bytes
    return Plan(stages, scratch.offsets, scratch.size)


def _is_small(storage: Storage) -> bool:
    return isinstance(storage.nbytes, int) and storage.nbytes < _LARGE


class _Scratch:
    """First fit, which keeps the block small and the memory in use recently used."""

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order

    @staticmethod
    def _length(storage: Storage) -> int:
        return -(-max(storage.likely_bytes, 1) // _ALIGNMENT) * _ALIGNMENT

    def take(self, storage: Storage) -> None:
        length = self._length(storage)
        for place, (start, end) in enumerate(self._gaps):
            if end - start >= length or end == self.size:
                self._gaps[place : place + 1] = [(start + length, end)] if end - start > length else []
                break
        else:
            start = self.size
        self.offsets[storage.name] = start
        self.size = max(self.size, start + length)

    def release(self, storage: Storage) -> None:
        start = self.offsets[storage.name]
        end = start + self._length(storage)
        before = [gap for gap in self._gaps if gap[1] <= start]
        after = self._gaps[len(before) :]
        if before and before[-1][1] == start:
            start = before.pop()[0]
        if after and after[0][0] == end:
            end = after.pop(0)[1]
        self._gaps = [*before, (start, end), *after]
