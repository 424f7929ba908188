"""The CUDA back end: fused loops become Triton kernels, and float8 products go to the tensor cores."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from firesteel.core.graphs import Backend, CompiledGraph
    from firesteel.loops.device import Device

_OLDEST_CAPABILITY = 80  # Triton's own limit.


def device(place: torch.device, tune: bool = False) -> "Device | None":
    """None for a GPU that Triton's NVIDIA back end does not serve. Its operators then run in PyTorch."""
    if torch.version.hip or not torch.cuda.is_available():
        return None
    from firesteel.devices.cuda import building, driver, linking

    building.triton_identity()
    gpu = driver.gpu(torch.cuda.current_device() if place.index is None else place.index)
    return linking.CudaDevice(gpu, tune) if gpu.target.capability >= _OLDEST_CAPABILITY else None


def in_mode(backend: "Callable[..., CompiledGraph]", mode: str) -> "Backend":
    """`runtime.compile_native` under a `mode` of `compile`. Modes change nothing for a graph without CUDA tensors."""
    from firesteel.devices.cuda.replay import with_cuda_graphs

    if mode.startswith("max-autotune"):
        backend = functools.partial(backend, find_device=_tuning_device)
    return with_cuda_graphs(backend) if mode in ("reduce-overhead", "max-autotune") else backend


def _tuning_device(place: torch.device) -> "Device | None":
    from firesteel.loops.device import find_device

    found = find_device(place)
    return device(place, tune=True) if found is not None and place.type == "cuda" else found
