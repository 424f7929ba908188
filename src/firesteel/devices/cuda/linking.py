"""The device that the scheduler talks to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core import ir
from firesteel.devices.cuda import products
from firesteel.devices.cuda.launching import Launcher, Machine, make_plan
from firesteel.devices.cuda.source import IMPORTS
from firesteel.devices.cuda.tiling import Tiler
from firesteel.loops.device import Claim, Run

_EXAMPLE_SIZE = 1024


class CudaDevice:
    math = ir.MATH
    dtypes = frozenset(ir.ITEM_SIZES)
    host = False

    def __init__(self, machine: Machine, tune: bool = False) -> None:
        self._machine, self._tune = machine, tune

    def claim(self, node: fx.Node) -> Claim | None:
        return products.claim(node, self._machine.target)

    def link(self, runs: Sequence[Run]) -> list[Callable[..., int]]:
        launchers: dict[ir.Kernel, Launcher] = {}
        callables = []
        for run in runs:
            (launch,) = run.launches
            assert isinstance(launch.code, ir.Kernel)
            if launch.code not in launchers:
                launchers[launch.code] = Launcher(launch.code, self._machine, self._tune)
            places = [*(place for place, _ in launch.buffers), *(run.tensors + place for place in launch.scalars)]
            callables.append(_permuted(launchers[launch.code], places, run.tensors + len(run.scalars)))
        self._machine.load(source for launcher in launchers.values() for source in launcher.likely_sources())
        return callables

    def function(self, routine: ir.Routine) -> Callable[..., Sequence[torch.Tensor]]:
        return products.function(routine, self._machine.target)

    def source(self, code: ir.Kernel | ir.Routine) -> str:
        if isinstance(code, ir.Routine):
            return code.text
        scalars, target = [_EXAMPLE_SIZE] * len(code.scalars), self._machine.target
        plan = make_plan(code, Tiler(code, scalars, target).default(), scalars, target)
        return IMPORTS + "\n\n".join(source.text for source in plan.sources)


def _permuted(launcher: Launcher, places: Sequence[int], count: int) -> Callable[..., int]:
    if list(places) == list(range(count)):
        return launcher

    def call(*arguments: Any) -> int:
        return launcher(*[arguments[place] for place in places])

    return call
