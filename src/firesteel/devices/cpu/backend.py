"""The CPU as the scheduler sees it: runs of kernels and GEMMs become object code and tables of launches."""

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from firesteel.core import ir, overlap
from firesteel.core.code import LibraryCall, NativeLaunch, NativeRun, RunLoader
from firesteel.core.registry import lookup
from firesteel.devices.cpu import bernoulli, gemm, jit, kernels, sorting
from firesteel.devices.cpu.kernels import plan
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Launch, Match, Run

_BRIEF_WORK = 2**16


class CpuDevice:
    math = ir.MATH
    dtypes = frozenset(ir.ITEM_SIZES)
    host = True

    def __init__(self, target: Target, load: RunLoader) -> None:
        """`load` makes code callable, for the choices that are made by timing it."""
        self.target, self._load = target, load

    def match(self, node: fx.Node) -> Match | None:
        if lookup(node.target).routine == "dropout_mask":
            return bernoulli.match(node)
        if lookup(node.target).routine == sorting.NAME:
            return sorting.match(node, self._load)
        return gemm.match(node, self.target, self._load)

    def function(self, routine: ir.Routine) -> LibraryCall:
        if routine.name == bernoulli.NAME:
            return bernoulli.function(routine, self.target)
        return LibraryCall("linear", (len(routine.operands) > 2,))

    def source(self, code: ir.Kernel | ir.Routine) -> str:
        if isinstance(code, ir.Routine):
            return code.text
        return str(kernels.kernel_module(code, self.target))

    def generate(self, runs: Sequence[Run], check_bounds: bool = False) -> list[NativeRun]:
        """With `check_bounds`, an access outside a tensor is skipped, and the call raises."""
        known: dict[str, tuple[ir.Kernel | ir.Routine, NativeLaunch]] = {}  # Each layer of a model has the same code.
        with overlap.left_running(jit.compiling()) as start:

            def bound(code: ir.Kernel | ir.Routine) -> NativeLaunch:
                earlier, launch = known.get(code.text, (None, None))
                if launch is None or earlier != code:
                    known[code.text] = code, (launch := self._bind(code, check_bounds))
                    start(jit.files_of(launch))
                return launch

            return [
                NativeRun(
                    [replace(bound(each.code), args=_arguments(each, run, check_bounds)) for each in run.launches],
                    release_gil=not all(_is_brief(launch.code) for launch in run.launches),
                    checks=list(map(_check, run.launches)) if check_bounds else (),
                )
                for run in runs
            ]

    def _bind(self, code: ir.Kernel | ir.Routine, check_bounds: bool) -> NativeLaunch:
        """A launch that lacks only its arguments."""
        if isinstance(code, ir.Kernel):
            return NativeLaunch(kernels.compile_kernel(code, self.target, check_bounds=check_bounds))
        if code.name == sorting.NAME:
            return sorting.bind(code, replace(self.target, checked=check_bounds))
        return gemm.bind(code, self.target, self._load, check_bounds)


def _arguments(launch: Launch, run: Run, check_bounds: bool) -> list[tuple[int, int]]:
    args = [*launch.buffers, *((run.tensors + position, 0) for position in launch.scalars)]
    if check_bounds and isinstance(launch.code, ir.Kernel):
        first = run.tensors + len(run.scalars)
        args += [(first + 2 * tensor + side, 0) for tensor, _ in launch.buffers for side in (0, 1)]
    return args


def _check(launch: Launch) -> tuple[list[int], str]:
    return [tensor for tensor, _ in launch.buffers], f"kernel {launch.name} went outside a buffer:\n{launch.code.text}"


def _is_brief(code: ir.Kernel | ir.Routine) -> bool:
    """Whether it surely takes microseconds: less than it costs to hand the GIL to another thread and get it back."""
    if isinstance(code, ir.Kernel):
        return all(isinstance(n, int) for n in code.outer + code.inner) and plan.work(code) <= _BRIEF_WORK
    shapes = [layout.sizes for layout in code.operands + code.results]
    return all(isinstance(n, int) for sizes in shapes for n in sizes) and sum(map(plan.estimate, shapes)) <= 2**12
