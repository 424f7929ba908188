"""Links a schedule's Python to the devices' code."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from firesteel.core import graphs, logs
from firesteel.loops.device import Device, DeviceFinder, Run, find_device
from firesteel.loops.schedule import NativeStep, Schedule
from firesteel.runtime import support
from firesteel.runtime.observing import observed_run
from firesteel.runtime.plan import make_plan
from firesteel.runtime.source import write_source


def _device(name: str, find_device: DeviceFinder) -> Device:
    device = find_device(torch.device(name))
    if device is None:
        raise RuntimeError(f"this schedule has kernels for {name}, for which no code can be generated here")
    return device


def load_schedule(
    schedule: Schedule, check_bounds: bool = False, find_device: DeviceFinder = find_device
) -> graphs.CompiledGraph:
    """With `check_bounds`, a debugging aid, CPU kernels test every access against the tensor it belongs to."""
    steps = [step for step in schedule.steps if isinstance(step, NativeStep)]
    names = [step.device for step in steps] + [storage.device for storage in schedule.storages]
    devices = {
        name: _device(name, find_device) for name in dict.fromkeys(names + [name for name, _ in schedule.functions])
    }
    hosts = [name for name, device in devices.items() if device.host]
    source = write_source(schedule, make_plan(schedule, hosts, use_scratch=not check_bounds), hosts)
    _log(source.text, steps)
    subgraphs = [load_schedule(subgraph, check_bounds, find_device) for subgraph in schedule.subgraphs]
    scope = support.namespace(schedule.messages)
    scope.update({name: schedule.constants[place] for name, place in schedule.bound})
    scope.update(constants=schedule.constants, subgraphs=[subgraph.run for subgraph in subgraphs], spares=[])
    scope["functions"] = [devices[name].function(routine) for name, routine in schedule.functions]
    kernels = [
        graphs.Kernel(step.name, step.operators, functools.partial(devices[step.device].source, step.code))
        for step in steps
    ]

    @functools.cache
    def observed() -> list[Callable[..., int]]:
        apart = [(name, run._replace(launches=(launch,))) for name, run in source.runs for launch in run.launches]
        launches = zip(_link(apart, devices, check_bounds), kernels)
        return [observed_run([next(launches) for _ in run.launches], name) for name, run in source.runs]

    scope.update(linked=_link(source.runs, devices, check_bounds), observed=observed)
    exec(compile(source.text, "<firesteel graph>", "exec"), scope)
    run = scope.pop("run")
    run.source = source.text
    everything = (*kernels, *[kernel for subgraph in subgraphs for kernel in subgraph.kernels])
    return graphs.CompiledGraph(run, everything, frozenset(schedule.library_ops), lambda inputs: run(consumed=inputs))


def _link(
    runs: Sequence[tuple[str, Run]], devices: Mapping[str, Device], check_bounds: bool
) -> list[Callable[..., int]]:
    linked = {}
    for name in dict.fromkeys(name for name, _ in runs):
        link: Callable[..., Any] = devices[name].link
        options = {"check_bounds": True} if check_bounds and devices[name].host else {}
        linked[name] = iter(link([run for place, run in runs if place == name], **options))
    return [next(linked[name]) for name, _ in runs]


def _log(source: str, steps: list[NativeStep]) -> None:
    log = logs.topic("kernels")
    if log.isEnabledFor(logging.DEBUG):
        for step in steps:
            log.debug("%s(%s)\n%s", step.name, ", ".join(step.buffers + step.scalars), step.code.text)
        log.debug("%s", source)
