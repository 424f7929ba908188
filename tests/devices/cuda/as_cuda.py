"""A pytest plugin under which tests of CPU tensors get the CUDA back end's kernels: `-p devices.cuda.as_cuda`.

They run on a GPU where there is one, with the memory carried there and back, and otherwise in the simulator.
"""

import dis
import functools
from unittest import mock

import pytest
import torch
from devices.cuda.simulator import Simulator

from firesteel.devices.cuda import building
from firesteel.devices.cuda.backend import CudaDevice
from firesteel.runtime.cuda import driver


class CarryingDevice(CudaDevice):
    def link(self, runs):
        rehearsals = CudaDevice(Simulator()).link(runs)
        return [functools.partial(_carry, *each) for each in zip(runs, super().link(runs), rehearsals)]


def _carry(run, launch, rehearse, *arguments):
    tensors, scalars = arguments[: run.tensors], arguments[run.tensors :]
    memories = {id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}
    there = {key: torch.empty(0, dtype=torch.uint8).set_(memory).cuda() for key, memory in memories.items()}
    if any(step.op == "check" for step in run.kernel.instructions):
        rehearse(*arguments)  # A failed assertion on the GPU would end all later tests.
    launch(*(there[id(t.untyped_storage())][t.storage_offset() * t.element_size() :] for t in tensors), *scalars)
    for key, memory in memories.items():
        memory.copy_(there[key].untyped_storage())
    return 0


def pytest_collection_modifyitems(items):
    for item in items:
        if any(text == "BINARY_OP //" for text in _operations(item)):
            item.add_marker(
                pytest.mark.xfail(reason="on a GPU, PyTorch does not report a division by zero", strict=True)
            )


def _operations(item):
    if item.originalname != "test_bad_values_raise_and_the_next_call_works":
        return []
    return [f"{step.opname} {step.argrepr}" for step in dis.get_instructions(item.callspec.params["function"])]


@pytest.fixture(autouse=True)
def _as_cuda():
    with Simulator().installed() as machine:
        device = CarryingDevice(driver.gpu(0, building.build)) if torch.cuda.is_available() else CudaDevice(machine)
        with mock.patch("firesteel.devices.cpu.device", lambda _: device):
            yield
