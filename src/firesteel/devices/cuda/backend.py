"""The device that the scheduler talks to."""

from collections.abc import Callable, Sequence

from torch import fx

from firesteel.core import ir
from firesteel.core.code import GpuRun, LibraryCall
from firesteel.devices.cuda import attention, scaled_mm
from firesteel.devices.cuda.launching import GpuMachine, Launcher, attention_plan, make_plan
from firesteel.devices.cuda.source import IMPORTS
from firesteel.devices.cuda.tiling import Tiler
from firesteel.loops.device import Match, Run

_EXAMPLE_SIZE = 1024


class CudaDevice:
    math = ir.MATH
    dtypes = frozenset(ir.ITEM_SIZES)
    host = False

    def __init__(self, machine: GpuMachine, tune: bool = False) -> None:
        self._machine, self._tune = machine, tune

    def match(self, node: fx.Node) -> Match | None:
        return attention.match(node) or scaled_mm.match(node, self._machine.target)

    def generate(self, runs: Sequence[Run], check_bounds: bool = False) -> list[GpuRun]:
        generated = []
        for run in runs:
            (launch,) = run.launches
            places = (*(place for place, _ in launch.buffers), *(run.tensors + place for place in launch.scalars))
            generated.append(GpuRun(run.device, launch.code, places, run.tensors, len(run.scalars)))
        return generated

    def link(self, runs: Sequence[GpuRun]) -> list[Callable[..., int]]:
        """Callables that build Triton code for each new case of sizes. What is already known is built now, at once."""
        launchers = {run.kernel: Launcher(run.kernel, self._machine, self._tune) for run in runs}
        self._machine.load(source for launcher in launchers.values() for source in launcher.likely_sources())
        return [_permuted(launchers[run.kernel], run.places, run.tensors + run.scalars) for run in runs]

    def function(self, routine: ir.Routine) -> LibraryCall:
        return scaled_mm.function(routine, self._machine.target)

    def source(self, code: ir.Kernel | ir.Routine) -> str:
        scalars, target = [_EXAMPLE_SIZE] * len(code.scalars), self._machine.target
        if isinstance(code, ir.Routine):
            plan = attention_plan(code, scalars, target)
        else:
            plan = make_plan(code, Tiler(code, scalars, target).default(), scalars, target)
        return IMPORTS + "\n\n".join(source.text for source in plan.sources)


def _permuted(launcher: Launcher, places: Sequence[int], count: int) -> Callable[..., int]:
    if list(places) == list(range(count)):
        return launcher

    def call(*arguments: object) -> int:
        return launcher(*[arguments[place] for place in places])

    return call
