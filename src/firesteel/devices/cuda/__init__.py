"""The CUDA back end: fused loops become Triton kernels, and float8 products go to the tensor cores."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from firesteel.devices.cuda.launching import GpuMachine
    from firesteel.loops.device import Device

_OLDEST_CAPABILITY = 80  # Triton's own limit.


def device(place: torch.device, open_gpu: "Callable[..., GpuMachine]", tune: bool = False) -> "Device | None":
    """None for a GPU that Triton's NVIDIA back end does not serve. Its operators then run in PyTorch."""
    if torch.version.hip or not torch.cuda.is_available():
        return None
    from firesteel.devices.cuda import backend, building

    building.triton_identity()
    gpu = open_gpu(torch.cuda.current_device() if place.index is None else place.index, building.build)
    return backend.CudaDevice(gpu, tune) if gpu.target.capability >= _OLDEST_CAPABILITY else None
