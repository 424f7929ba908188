"""From a schedule to a graph's code: plans memory, writes the launch function, and asks the devices for the rest."""

import functools
import logging

import torch

from firesteel.core import graphs, logs
from firesteel.core.code import GraphCode
from firesteel.loops.device import Device, DeviceFinder
from firesteel.loops.launch_source import write_source
from firesteel.loops.memory import plan_memory
from firesteel.loops.schedule import NativeStep, Schedule


def generate(schedule: Schedule, find_device: DeviceFinder, check_bounds: bool = False) -> GraphCode:
    """With `check_bounds`, a debugging aid, CPU kernels test every access against the tensor it belongs to."""
    steps = [step for step in schedule.steps if isinstance(step, NativeStep)]
    names = [step.device for step in steps] + [storage.device for storage in schedule.storages]
    names += [name for name, _ in schedule.functions]
    devices = {name: _device(name, find_device) for name in dict.fromkeys(names)}
    hosts = [name for name, device in devices.items() if device.host]
    source, runs = write_source(schedule, plan_memory(schedule, hosts, use_scratch=not check_bounds), hosts)
    _log(source, steps)
    generated = {
        name: iter(devices[name].generate([run for run in runs if run.device == name], check_bounds))
        for name in dict.fromkeys(run.device for run in runs)
    }
    return GraphCode(
        source,
        runs=[next(generated[run.device]) for run in runs],
        functions=[devices[name].function(routine) for name, routine in schedule.functions],
        constants=schedule.constants,
        bound=schedule.bound,
        messages=schedule.messages,
        subgraphs=[generate(subgraph, find_device, check_bounds) for subgraph in schedule.subgraphs],
        kernels=[
            graphs.KernelInfo.of(step.name, step.operators, functools.partial(devices[step.device].source, step.code))
            for step in steps
        ],
        library_ops=schedule.library_ops,
        prepare=schedule.prepare and generate(schedule.prepare, find_device, check_bounds),
        frozen=schedule.frozen,
    )


def _device(name: str, find_device: DeviceFinder) -> Device:
    device = find_device(torch.device(name))
    assert device is not None, "the scheduler leaves to PyTorch all that is on a device without a code generator"
    return device


def _log(source: str, steps: list[NativeStep]) -> None:
    log = logs.topic("kernels")
    if log.isEnabledFor(logging.DEBUG):
        for step in steps:
            log.debug("%s(%s)\n%s", step.name, ", ".join(step.buffers + step.scalars), step.code.text)
        log.debug("%s", source)
