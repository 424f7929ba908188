"""The CPU as the scheduler sees it: runs of kernels and products become native callables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core import ir
from firesteel.devices.cpu import bounds, driver, gemm, kernels
from firesteel.devices.cpu.kernels import plan
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Claim, Launch, Run

_BRIEF_WORK = 2**16


class CpuDevice:
    math = ir.MATH
    dtypes = frozenset(ir.ITEM_SIZES)
    host = True

    def __init__(self, target: Target) -> None:
        self.target = target

    def claim(self, node: fx.Node) -> Claim | None:
        return gemm.claim(node, self.target)

    def function(self, routine: ir.Routine) -> Callable[..., Sequence[torch.Tensor]]:
        return gemm.function(routine)

    def source(self, code: ir.Kernel | ir.Routine) -> str:
        if isinstance(code, ir.Routine):
            return gemm.source(code)
        return str(kernels.kernel_module(code, self.target))

    def link(self, runs: Sequence[Run], *, check_bounds: bool = False) -> list[Callable[..., int]]:
        """With `check_bounds`, an access outside a tensor is skipped, and the call raises."""
        launches = [self.launches(run, check_bounds=check_bounds) for run in runs]
        driver.finish(launch for group in launches for launch in group)
        if check_bounds:
            return list(map(_checked, runs, launches))
        return [driver.sequence(group, release_gil=releases_gil(run)) for run, group in zip(runs, launches)]

    def _launch(self, launch: Launch, run: Run, check_bounds: bool) -> driver.Launch:
        args = [*launch.buffers, *((run.tensors + position, 0) for position in launch.scalars)]
        if isinstance(launch.code, ir.Routine):
            return dataclasses.replace(gemm.bind(launch.code, self.target, check_bounds), args=args)
        if check_bounds:
            first = run.tensors + len(run.scalars)
            args += [(first + 2 * tensor + side, 0) for tensor, _ in launch.buffers for side in (0, 1)]
        return driver.Launch(kernels.compile_kernel(launch.code, self.target, check_bounds=check_bounds), args)

    def launches(self, run: Run, *, check_bounds: bool = False) -> list[driver.Launch]:
        return [self._launch(launch, run, check_bounds) for launch in run.launches]


def _checked(run: Run, launches: Sequence[driver.Launch]) -> driver.Run:
    steps = [driver.sequence([launch]) for launch in launches]

    def call(*values: Any) -> int:
        extents = [_extent(tensor) for tensor in values[: run.tensors]]
        addresses = [address for extent in extents for address in extent]
        for launch, step in zip(run.launches, steps):
            if isinstance(launch.code, ir.Routine):
                own = [extents[tensor] for tensor, _ in launch.buffers]
                code = bounds.run_within(own, functools.partial(step, *values))
            else:
                code = step(*values, *addresses)
            if code == bounds.OUT_OF_BOUNDS:
                raise AssertionError(f"kernel {launch.name} went outside a buffer:\n{launch.code.text}")
            if code:
                return code
        return 0

    return call


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()


def releases_gil(run: Run) -> bool:
    return not all(_is_brief(launch.code) for launch in run.launches)


def _is_brief(code: ir.Kernel | ir.Routine) -> bool:
    """Whether it surely takes microseconds: less than it costs to hand the GIL to another thread and get it back."""
    if isinstance(code, ir.Kernel):
        return all(isinstance(n, int) for n in code.outer + code.inner) and plan.work(code) <= _BRIEF_WORK
    shapes = [layout.sizes for layout in code.operands + code.results]
    return all(isinstance(n, int) for sizes in shapes for n in sizes) and sum(map(plan.estimate, shapes)) <= 2**12
