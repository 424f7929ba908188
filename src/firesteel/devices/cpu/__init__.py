"""The CPU back end: fused loops become explicit vector LLVM IR, and then object code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firesteel.core.code import RunLoader
    from firesteel.loops.device import Device


def device(load: "RunLoader") -> "Device | None":
    from firesteel.core import system
    from firesteel.devices.cpu import targets
    from firesteel.devices.cpu.backend import CpuDevice

    return CpuDevice(targets.host(), load) if system.may_execute_code() else None
