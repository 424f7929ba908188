"""Makes a graph's generated code callable, whether it was just compiled or was read from a file."""

import functools
import time
from collections.abc import Callable, Sequence

import torch

# Three of these only define the operators that a graph may leave to PyTorch.
from firesteel.core import collectives, dropout_attention, events, flex_attention, graphs  # noqa: F401
from firesteel.core.code import GpuRun, GraphCode, NativeRun
from firesteel.core.emitter import PythonFunction, define
from firesteel.runtime import library, support
from firesteel.runtime.driver import load_run
from firesteel.runtime.frozen import PreparedWeights

LoadedRun = Callable[..., int]
GpuLinker = Callable[[Sequence[GpuRun]], list[LoadedRun]]
"""Takes the runs of one GPU. It is the compiler's, since a call at new sizes may need new Triton code."""


def load_graph(code: GraphCode, link_gpu: GpuLinker | None = None) -> graphs.CompiledGraph:
    subgraphs = [load_graph(subgraph, link_gpu) for subgraph in code.subgraphs]
    linked = _link(code.runs, link_gpu)
    run = define(
        PythonFunction("run", code.source, support.namespace(code.messages)),
        **{name: code.constants[place] for name, place in code.bound},
        constants=code.constants,
        subgraphs=[subgraph.run for subgraph in subgraphs],
        functions=list(map(library.load_call, code.functions)),
        linked=linked,
        observed=functools.cache(lambda: _observed(code, linked) if code.kernels else linked),
        spares=[],
    )
    vars(run)["source"] = code.source
    kernels = (*code.kernels, *[kernel for subgraph in subgraphs for kernel in subgraph.kernels])
    if code.prepare is None:
        return graphs.CompiledGraph(run, kernels, frozenset(code.library_ops), lambda inputs: run(consumed=inputs))
    prepared = PreparedWeights(load_graph(code.prepare, link_gpu).run, code.frozen)

    def run_frozen(*inputs: torch.Tensor) -> Sequence[object]:
        return run(*inputs, *prepared(inputs))

    vars(run_frozen)["source"] = code.source
    return graphs.CompiledGraph(run_frozen, kernels, frozenset(code.library_ops))


def _link(runs: Sequence[NativeRun | GpuRun], link_gpu: GpuLinker | None) -> list[LoadedRun]:
    on_gpus, linked = [run for run in runs if isinstance(run, GpuRun)], {}
    for device in dict.fromkeys(run.device for run in on_gpus):
        assert link_gpu is not None, "code for a GPU needs a linker"
        linked[device] = iter(link_gpu([run for run in on_gpus if run.device == device]))
    return [next(linked[run.device]) if isinstance(run, GpuRun) else load_run(run) for run in runs]


def _observed(code: GraphCode, linked: Sequence[LoadedRun]) -> list[LoadedRun]:
    """Runs that launch their kernels one at a time, for `torch.profiler` and for reports."""
    kernels, runs = iter(code.kernels), list[LoadedRun]()
    for run, whole in zip(code.runs, linked):
        launches = [whole] if isinstance(run, GpuRun) else map(load_run, run.split())
        device = run.device if isinstance(run, GpuRun) else "cpu"
        runs.append(functools.partial(_run_observed, list(zip(launches, kernels)), device))
    return runs


def _run_observed(launches: Sequence[tuple[LoadedRun, graphs.KernelInfo]], device: str, *arguments: object) -> int:
    for launch, kernel in launches:
        with torch.profiler.record_function(f"firesteel::{kernel.name}"):
            start = _clock(device)
            error = launch(*arguments)
            seconds = _clock(device) - start
        events.emit(events.Launched(kernel, seconds))
        if error:
            return error
    return 0


def _clock(device: str) -> float:
    if events.listeners and device.startswith("cuda") and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)
    return time.perf_counter()
