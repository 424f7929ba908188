"""Runs hand-written kernels on a real GPU where there is one, and otherwise in the simulator."""

import contextlib
import os

import pytest
import torch

from firesteel.devices.cuda import building
from firesteel.devices.cuda.launching import Launcher
from firesteel.runtime.cuda import driver

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
THOROUGH = HAS_GPU or os.environ.get("FIRESTEEL_CUDA_TESTS") == "all"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")


def some(cases, *quick):
    """All the cases on a GPU and under `make check-cuda`; otherwise the quick ones."""
    return list(cases if THOROUGH else quick)


def simulator(**options):
    pytest.importorskip("triton")
    from devices.cuda.simulator import Simulator

    return Simulator(**options)


def run_kernel(writer, machine=None):
    """Runs a `cpu.kernel_support.Writer`, whose tensors are on the CPU. Returns the machine."""
    machine = machine or (driver.gpu(0, building.build) if HAS_GPU else simulator())
    memories = {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in writer.tensors}
    moved = {key: _guarded(memory, machine.device) for key, memory in memories.items()}
    tensors = [moved[id(t.untyped_storage())][_GUARD + t.storage_offset() * t.element_size() :] for t in writer.tensors]
    Launcher(writer.kernel(), machine)(*tensors, *writer.scalars)
    for key, memory in memories.items():
        result = moved[key].cpu()
        assert (result[:_GUARD] == _FILLER).all() and (result[-_GUARD:] == _FILLER).all(), "a write outside a buffer"
        _bytes(memory).copy_(result[_GUARD:-_GUARD])
    return machine


_GUARD, _FILLER = 4096, 0x7B


def _bytes(memory):
    return torch.empty(0, dtype=torch.uint8).set_(memory)


def _guarded(memory, device):
    return torch.nn.functional.pad(_bytes(memory), (_GUARD, _GUARD), value=_FILLER).to(device)


@contextlib.contextmanager
def cuda_back_end():
    """Within this, tensors on `DEVICE` compile through the CUDA back end."""
    with contextlib.nullcontext() if HAS_GPU else simulator().installed():
        yield
