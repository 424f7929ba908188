"""Writes the Python function that runs a schedule, and links it to the devices' code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from firesteel import graphs
from firesteel.loops.device import Device, Launch, Run, find_device
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage
from firesteel.runtime import support
from firesteel.runtime.plan import Plan, make_plan, tensors_of
from firesteel.runtime.pool import SMALLEST_POOLED

_SCRATCH = "scratch"


class _Writer:
    """`lines` are the function's body, and `runs` what it calls as `run0`, `run1`, ..., with their devices."""

    def __init__(self, schedule: Schedule, plan: Plan, hosts: Sequence[str]) -> None:
        self.lines: list[str] = []
        self.runs: list[tuple[str, Run]] = []
        self._offsets = plan.offsets
        self._hosts = hosts
        waiting = {storage.name: storage for storage in schedule.storages if storage.name not in plan.offsets}
        names = [
            list(dict.fromkeys(name for step in _steps(stage) for name in tensors_of(step) if name not in plan.offsets))
            for stage in plan.stages
        ]
        last_use = {name: place for place, used in enumerate(names) for name in used}
        kept = {*schedule.inputs, *dict(schedule.bound)}
        small_scratch = 0 < plan.scratch_bytes < SMALLEST_POOLED
        if plan.scratch_bytes:
            block = Storage(_SCRATCH, "uint8", "", f"({plan.scratch_bytes},)", "(1,)", plan.scratch_bytes, 0)
            made = self._on_host(block)
            self.lines.append(
                f"{_SCRATCH} = spares.pop() if spares else {made}" if small_scratch else f"{_SCRATCH} = {made}"
            )
        for place, (stage, used) in enumerate(zip(plan.stages, names)):
            self.lines += [self._allocation(waiting.pop(name)) for name in used if name in waiting]
            if place == len(plan.stages) - 1 and small_scratch:
                self.lines.append(f"spares.append({_SCRATCH})")
            self.lines += stage.lines if isinstance(stage, PythonStep) else [self._call(stage)]
            dead = [name for name in used if last_use[name] == place and name not in kept]
            if dead and place < len(plan.stages) - 2:
                self.lines.append(f"del {', '.join(dead)}")

    def _allocation(self, storage: Storage) -> str:
        if storage.device in self._hosts:
            return f"{storage.name} = {self._on_host(storage)}"
        options = f"dtype=torch.{storage.dtype}, device={storage.device!r}"
        return f"{storage.name} = torch.empty_strided({storage.sizes}, {storage.strides}, {options})"

    @staticmethod
    def _on_host(storage: Storage) -> str:
        layout = f"{storage.sizes}, {storage.strides}, torch.{storage.dtype}"
        if isinstance(storage.nbytes, int) and storage.nbytes < SMALLEST_POOLED:
            return f"empty({layout})"
        return f"pooled({layout}, {storage.nbytes})"

    def _call(self, steps: Sequence[NativeStep]) -> str:
        tensors: dict[str, int] = {}
        scalars: dict[tuple[str, str], int] = {}
        launches = []
        for step in steps:
            buffers = tuple(
                (
                    tensors.setdefault(_SCRATCH if name in self._offsets else name, len(tensors)),
                    self._offsets.get(name, 0),
                )
                for name in step.buffers
            )
            positions = tuple(scalars.setdefault(key, len(scalars)) for key in zip(step.scalars, step.code.scalars))
            launches.append(Launch(step.name, step.code, buffers, positions))
        self.runs.append((steps[0].device, Run(len(tensors), tuple(dtype for _, dtype in scalars), tuple(launches))))
        arguments = ", ".join([*tensors, *(text for text, _ in scalars)])
        return f"if error := run{len(self.runs) - 1}({arguments}): fail(error)"


def _steps(stage: PythonStep | list[NativeStep]) -> Sequence[PythonStep | NativeStep]:
    return [stage] if isinstance(stage, PythonStep) else stage


def _device(name: str) -> Device:
    device = find_device(torch.device(name))
    if device is None:
        raise RuntimeError(f"this schedule has kernels for {name}, for which no code can be generated here")
    return device


def python_source(schedule: Schedule, devices: Mapping[str, Device], check_bounds: bool) -> tuple[str, _Writer]:
    hosts = [name for name, device in devices.items() if device.host]
    writer = _Writer(schedule, make_plan(schedule, hosts, use_scratch=not check_bounds), hosts)
    return "\n    ".join([f"def run({', '.join(schedule.inputs)}):", *writer.lines]) + "\n", writer


def load_schedule(schedule: Schedule, check_bounds: bool = False) -> graphs.CompiledGraph:
    """With `check_bounds`, a debugging aid, CPU kernels test every access against the tensor it belongs to."""
    steps = [step for step in schedule.steps if isinstance(step, NativeStep)]
    names = [*(each.device for each in (*steps, *schedule.storages)), *(name for name, _ in schedule.functions)]
    devices = {name: _device(name) for name in dict.fromkeys(names)}
    source, writer = python_source(schedule, devices, check_bounds)
    subgraphs = [load_schedule(subgraph, check_bounds) for subgraph in schedule.subgraphs]
    scope = support.namespace()
    scope.update({name: schedule.constants[place] for name, place in schedule.bound})
    scope.update(constants=schedule.constants, subgraphs=[subgraph.run for subgraph in subgraphs], spares=[])
    scope["functions"] = [devices[name].function(routine) for name, routine in schedule.functions]
    for name, device in devices.items():
        own = {f"run{number}": run for number, (place, run) in enumerate(writer.runs) if place == name}
        link: Callable[..., Any] = device.link
        if own:
            scope.update(zip(own, link(list(own.values()), **({"check_bounds": True} if check_bounds else {}))))
    exec(compile(source, "<firesteel graph>", "exec"), scope)
    run = scope.pop("run")
    run.source = source
    kernels = [
        graphs.Kernel(step.name, step.operators, functools.partial(devices[step.device].source, step.code))
        for step in steps
    ]
    kernels += [kernel for subgraph in subgraphs for kernel in subgraph.kernels]
    return graphs.CompiledGraph(run, tuple(kernels), frozenset(schedule.library_ops))
