"""The native back end. It hands the devices what they need of the runtime, and the runtime what it needs of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import fx

from firesteel.core.code import GpuRun, GraphCode
from firesteel.core.graphs import CompiledGraph
from firesteel.runtime import driver, loader

if TYPE_CHECKING:  # Each method imports its stage for itself, since loading stored code needs none.
    from firesteel.loops.device import Device
    from firesteel.loops.schedule import Schedule


@dataclass(frozen=True)
class NativeBackend:
    check_bounds: bool = False  # a debugging aid: CPU kernels test every access to memory
    fused_random: bool = False  # dropout masks are drawn inside loops, from another stream than eager's
    tune: bool = False  # a GPU kernel's first large call times several tilings

    def __call__(self, module: fx.GraphModule) -> CompiledGraph:
        return self.load(self.generate(self.schedule(module)))

    def schedule(self, module: fx.GraphModule) -> Schedule:
        from firesteel.loops import scheduler

        return scheduler.schedule_graph(module, self.find_device, fused_random=self.fused_random)

    def generate(self, schedule: Schedule) -> GraphCode:
        from firesteel.loops import generation

        return generation.generate(schedule, self.find_device, self.check_bounds)

    def load(self, code: GraphCode) -> CompiledGraph:
        return loader.load_graph(code, self._link_gpu)

    def find_device(self, place: torch.device) -> Device | None:
        """The code generator for a device; None if there is none, or if its library is not installed."""
        from firesteel.devices import cpu, cuda
        from firesteel.runtime.cuda.driver import gpu

        try:
            if place.type == "cuda":
                return cuda.device(place, gpu, self.tune)
            return cpu.device(driver.load_run) if place.type == "cpu" else None
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("llvmlite", "triton"):
                raise
            return None

    def _link_gpu(self, runs: Sequence[GpuRun]) -> list[loader.LoadedRun]:
        from firesteel.devices.cuda.backend import CudaDevice

        device = self.find_device(torch.device(runs[0].device))
        assert isinstance(device, CudaDevice)
        return device.link(runs)


compile_native = NativeBackend()
