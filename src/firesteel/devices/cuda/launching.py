"""Turns a kernel or a routine into a callable, which picks or builds the binaries that suit its arguments."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from firesteel.core import ir
from firesteel.core.code import GpuFunction, GpuTarget, TritonSource
from firesteel.devices.cuda import attention, tuning
from firesteel.devices.cuda.attention_source import AttentionWriter
from firesteel.devices.cuda.source import program_count, write_source
from firesteel.devices.cuda.splitting import split
from firesteel.devices.cuda.tiling import GpuTiling, Tiler, value_of

_MOST_PLANS = 512


class GpuMachine(Protocol):
    """What runs sources: the runtime's `Gpu`, or a stand-in for one."""

    device: torch.device
    name: str
    target: GpuTarget

    def load(self, sources: Iterable[TritonSource]) -> list[GpuFunction]: ...


class LaunchPlan(NamedTuple):
    """One or two launches. They take scratch tensors of `partials` after the buffers, and `extra` after the scalars."""

    sources: tuple[TritonSource, ...]
    programs: tuple[int, ...]
    partials: tuple[tuple[int, torch.dtype], ...] = ()
    extra: tuple[int, ...] = ()


def make_plan(
    kernel: ir.Kernel, tiling: GpuTiling, scalars: Sequence[float], target: GpuTarget, misaligned: Sequence[int] = ()
) -> LaunchPlan:
    stages, partials, extra = [(kernel, tiling)], [], []
    if tiling.shares > 1:
        first, second, dtypes = split(kernel)
        extents = [value_of(size, scalars) for size in kernel.outer]
        rank = len(extents)
        extra = [tiling.shares, *(math.prod(extents[loop:]) for loop in range(rank))]
        scalars = [*scalars, *extra]
        partials = [(tiling.shares * math.prod(extents), getattr(torch, dtype)) for dtype in dtypes]
        stages = [(first, tiling._replace(blocks=(*tiling.blocks[:rank], 1, *tiling.blocks[rank:])))]
        if second is not None:
            stages.append((second, Tiler(second, scalars, target).whole_rows()))
    stages = [stage for stage in stages if program_count(*stage, scalars)]
    sources = tuple(write_source(*stage, scalars, target, misaligned) for stage in stages)
    return LaunchPlan(sources, tuple(program_count(*stage, scalars) for stage in stages), tuple(partials), tuple(extra))


def attention_plan(
    routine: ir.Routine, scalars: Sequence[float], target: GpuTarget, misaligned: Sequence[int] = ()
) -> LaunchPlan:
    writer = AttentionWriter(routine, scalars, target, misaligned)
    kernels = {source: programs for source, programs in writer.kernels() if programs}
    partials = ((writer.scratch, torch.float32),) if routine.name == attention.BACKWARD else ()
    return LaunchPlan(tuple(kernels), tuple(kernels.values()), partials)


class Launcher:
    """Called with the code's tensors and then its scalars. With `tune`, a kernel's first large call times tilings."""

    def __init__(self, kernel: ir.Kernel | ir.Routine, machine: GpuMachine, tune: bool = False) -> None:
        self._kernel, self._machine, self._tune = kernel, machine, tune
        self._count = len(kernel.buffers) if isinstance(kernel, ir.Kernel) else kernel.buffer_count
        self._ordered = isinstance(kernel, ir.Kernel) and kernel.ordered
        self._integers = [self._count + place for place, dtype in enumerate(kernel.scalars) if dtype == "int64"]
        self._plans: dict[tuple[Any, ...], tuple[LaunchPlan, list[tuple[GpuFunction, int]]]] = {}

    def likely_sources(self) -> Sequence[TritonSource]:
        """What a call will need if its tensors are aligned; nothing if that depends on sizes not yet known."""
        return () if self._integers else self._plan([0.0] * len(self._kernel.scalars), ()).sources

    def __call__(self, *arguments: Any) -> int:
        count = self._count
        pointers = [tensor.data_ptr() for tensor in arguments[:count]]
        key: tuple[Any, ...] = tuple([arguments[place] for place in self._integers]) if self._integers else ()
        if functools.reduce(operator.or_, pointers, 0) & 15 or self._ordered:
            key = (key, _misaligned(pointers), torch.are_deterministic_algorithms_enabled())
        self._start(*(self._plans.get(key) or self._prepare(key, pointers, arguments)), pointers, arguments[count:])
        return 0

    def _start(
        self,
        plan: LaunchPlan,
        launches: Sequence[tuple[GpuFunction, int]],
        pointers: list[int],
        scalars: Sequence[float],
    ) -> None:
        if plan.partials:
            scratch = [torch.empty(size, dtype=dtype, device=self._machine.device) for size, dtype in plan.partials]
            pointers = pointers + [tensor.data_ptr() for tensor in scratch]
        arguments = (*pointers, *scalars, *plan.extra)
        for function, programs in launches:
            function(programs, arguments)

    def _plan(self, scalars: Sequence[float], misaligned: Sequence[int]) -> LaunchPlan:
        kernel, machine = self._kernel, self._machine
        if isinstance(kernel, ir.Routine):
            return attention_plan(kernel, scalars, machine.target, misaligned)
        tiler = Tiler(kernel, scalars, machine.target, torch.are_deterministic_algorithms_enabled())
        return make_plan(kernel, tuning.best_known(tiler, machine.name), scalars, machine.target, misaligned)

    def _load(self, plan: LaunchPlan) -> tuple[LaunchPlan, list[tuple[GpuFunction, int]]]:
        return plan, list(zip(self._machine.load(plan.sources), plan.programs))

    def _prepare(
        self, key: tuple[Any, ...], pointers: Sequence[int], arguments: Sequence[Any]
    ) -> tuple[LaunchPlan, list[tuple[GpuFunction, int]]]:
        tensors, scalars = arguments[: self._count], arguments[self._count :]
        if self._tune and isinstance(self._kernel, ir.Kernel) and not _misaligned(pointers):
            self._search(self._kernel, tensors, scalars)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        prepared = self._plans[key] = self._load(self._plan(scalars, _misaligned(pointers)))
        return prepared

    def _search(self, kernel: ir.Kernel, tensors: Sequence[torch.Tensor], scalars: Sequence[float]) -> None:
        machine = self._machine
        tiler = Tiler(kernel, scalars, machine.target)
        if not tuning.is_due(tiler, machine.name):
            return
        plans = {tiling: make_plan(kernel, tiling, scalars, machine.target) for tiling in tiler.candidates()}
        machine.load(source for plan in plans.values() for source in plan.sources)
        written = {step.attr.buffer for step in kernel.instructions if step.op in ("store", "accumulate")}
        copies = {place: tensors[place].untyped_storage().clone() for place in written}
        pointers = [tensor.data_ptr() for tensor in tensors]
        for place, copy in copies.items():
            pointers[place] += copy.data_ptr() - tensors[place].untyped_storage().data_ptr()
        trials = {
            tiling: functools.partial(self._start, *self._load(plan), pointers, scalars)
            for tiling, plan in plans.items()
        }
        tuning.record_best(tiler, machine.name, tuning.measure(trials, machine.device))


def _misaligned(pointers: Sequence[int]) -> tuple[int, ...]:
    return tuple(place for place, pointer in enumerate(pointers) if pointer & 15)
