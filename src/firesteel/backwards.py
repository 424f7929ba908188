"""The part of the pipeline that runs during a backward pass, to trace and compile its graph."""

from collections.abc import Sequence

from torch import fx

from firesteel import passes
from firesteel.artifact.segment import LinkedSegment
from firesteel.core import events, faults
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.wrappers import BackwardSpec, RealBackward
from firesteel.runtime.eager import run_in_pytorch
from firesteel.runtime.segment import LabelledGraph
from firesteel.tracing import autodiff


class LazyBackwards:
    """The `BackwardCompiler` of one forward. It alone keeps the recorder and its fakes alive."""

    def __init__(self, joint: autodiff.Joint, split: passes.Partition, linked: LinkedSegment, backend: Backend) -> None:
        self._joint, self._split, self._backend = joint, split, backend
        self._graphs = {linked.forward and linked.forward.wrapper.expected: split.backward}
        self.compiled: list[LabelledGraph] = []

    def trace(self, real: RealBackward) -> BackwardSpec:
        with without_collection(), signals_kept_from_pytorch():
            trace = self._joint.trace_backward(real)
            try:
                graph, recomputed = self._split.backward_for(self._joint.graph_with(trace))
            except passes.MissingValue as error:
                reason = f"this backward pass cannot be run from what the compiled forward saved: {error}"
                raise RuntimeError(reason) from None
            backward = autodiff.describe_backward(self._joint, real.node, trace, self._split.saved, graph, recomputed)
        self._graphs[backward] = graph
        return backward

    def compile(self, backward: BackwardSpec) -> CompiledGraph:
        graph = self._graphs[backward]
        with autodiff.neutral_modes(), without_collection(), signals_kept_from_pytorch():
            if backward.request.batched:
                return CompiledGraph(graph)
            self.compiled.append(("backward", graph, compiled := self._backend(graph)))
        return compiled


def or_in_pytorch(backend: Backend, title: str, tally: faults.Tally, fullgraph: bool) -> Backend:
    """In a backward it is too late to run the call uncompiled, so a graph that fails to compile is left to PyTorch."""

    @events.stage("code generation")
    def compile_backward(graph: fx.GraphModule) -> CompiledGraph:
        try:
            return backend(graph)
        except Exception as error:
            faults.handle_fault(error, f"the backward of {title}", "PyTorch runs it", tally, fullgraph)
        uncompiled = run_in_pytorch(graph)

        def run(*inputs: object) -> Sequence[object]:
            tally.count_uncompiled()
            return uncompiled.run(*inputs)

        return CompiledGraph(run, library_ops=uncompiled.library_ops)

    return compile_backward
