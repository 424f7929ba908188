"""Writes the Python function that runs a schedule."""

from collections.abc import Container, Sequence

from firesteel.core.code import SMALLEST_KEPT
from firesteel.loops.device import Launch, Run
from firesteel.loops.memory import MemoryPlan, Stage, tensors_of
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage

_SCRATCH = "scratch"
_SMALLEST_VARYING_POOLED = 1 << 20  # The pool reuses memory only at the same size, which a growing cache never has.


def write_source(schedule: Schedule, plan: MemoryPlan, hosts: Container[str]) -> tuple[str, list[Run]]:
    """The text that defines `run`, and the runs that it calls as `linked[k]`, or as `observed()[k]`.

    `run` takes the inputs, or else `consumed`: a list of them, which it empties so that it can free them early.
    """
    lines: list[str] = []
    runs: list[Run] = []
    if schedule.inputs:
        lines.append(f"if consumed: {', '.join(schedule.inputs)}, = consumed; consumed.clear()")
    if any(isinstance(stage, list) for stage in plan.stages):
        lines.append("runs = observed() if listeners or is_profiling() else linked")
    keeps_scratch = 0 < plan.scratch_bytes < SMALLEST_KEPT
    if plan.scratch_bytes:
        made = _on_host(Storage(_SCRATCH, "uint8", "", f"({plan.scratch_bytes},)", "(1,)", plan.scratch_bytes, 0))
        if keeps_scratch:
            lines += [f"try: {_SCRATCH} = spares.pop()", f"except IndexError: {_SCRATCH} = {made}"]
        else:
            lines.append(f"{_SCRATCH} = {made}")
    waiting = {storage.name: storage for storage in schedule.storages}
    tensors = [[name for name in _tensors(stage) if name not in plan.offsets] for stage in plan.stages]
    last_use = {name: place for place, names in enumerate(tensors) for name in names}
    for name, _ in schedule.bound:
        last_use.pop(name, None)
    final = len(plan.stages) - 1
    for place, (stage, names) in enumerate(zip(plan.stages, tensors)):
        lines += [_allocation(waiting.pop(name), hosts) for name in names if name in waiting]
        if place == final and keeps_scratch:
            lines.append(f"spares.append({_SCRATCH})")
        if isinstance(stage, PythonStep):
            lines += stage.lines
        else:
            run, arguments = _native_run(stage, plan)
            lines.append(f"if error := runs[{len(runs)}]({', '.join(arguments)}): fail(error)")
            runs.append(run)
        dead = [name for name in names if last_use.get(name) == place]
        if dead and place < final - 1:
            lines.append(f"del {', '.join(dead)}")
    if schedule.journalled:
        lines = ["with Journal() as journal:", *[f"    {line}" for line in lines]]
    parameters = ", ".join([f"{name}=None" for name in (*schedule.inputs, "consumed")])
    return "\n    ".join([f"def run({parameters}):", *lines]) + "\n", runs


def _tensors(stage: Stage) -> dict[str, None]:
    steps: Sequence[PythonStep | NativeStep] = [stage] if isinstance(stage, PythonStep) else stage
    return {name: None for step in steps for name in tensors_of(step)}


def _allocation(storage: Storage, hosts: Container[str]) -> str:
    if storage.device in hosts:
        return f"{storage.name} = {_on_host(storage)}"
    options = f"dtype=torch.{storage.dtype}, device={storage.device!r}"
    return f"{storage.name} = torch.empty_strided({storage.sizes}, {storage.strides}, {options})"


def _on_host(storage: Storage) -> str:
    layout = f"{storage.sizes}, {storage.strides}, torch.{storage.dtype}"
    if isinstance(storage.nbytes, int) and storage.nbytes < SMALLEST_KEPT:
        return f"empty({layout})"
    kept = f"{'pooled' if storage.escapes else 'private'}({layout}, {storage.nbytes})"
    if isinstance(storage.nbytes, int) or not storage.escapes:
        return kept
    return f"empty({layout}) if {storage.nbytes} < {_SMALLEST_VARYING_POOLED} else {kept}"


def _native_run(steps: Sequence[NativeStep], plan: MemoryPlan) -> tuple[Run, list[str]]:
    tensors: dict[str, int] = {}
    scalars: dict[tuple[str, str], int] = {}
    launches = []
    for step in steps:
        buffers = tuple(
            (
                tensors.setdefault(_SCRATCH if name in plan.offsets else name, len(tensors)),
                plan.offsets.get(name, 0) + offset,
            )
            for name, offset in zip(step.buffers, step.offsets)
        )
        positions = tuple(scalars.setdefault(key, len(scalars)) for key in zip(step.scalars, step.code.scalars))
        launches.append(Launch(step.name, step.code, buffers, positions))
    run = Run(steps[0].device, len(tensors), tuple(dtype for _, dtype in scalars), tuple(launches))
    return run, [*tensors, *(text for text, _ in scalars)]
