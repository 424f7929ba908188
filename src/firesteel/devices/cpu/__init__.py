"""The CPU back end: fused loops become explicit vector LLVM IR, compiled and run in this process."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from firesteel.loops.device import Device


def device(_: "torch.device") -> "Device":
    from firesteel.devices.cpu import targets
    from firesteel.devices.cpu.linking import CpuDevice

    return CpuDevice(targets.host())
