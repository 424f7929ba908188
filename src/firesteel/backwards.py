"""The part of the pipeline that runs during a backward pass, to trace and compile its graph."""

from torch import fx

from firesteel import passes
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.wrappers import BackwardSpec, RealBackward, WrapperSpec
from firesteel.tracing import autodiff


class LazyBackwards:
    """The `BackwardCompiler` of one forward. It alone keeps the recorder and its fakes alive."""

    def __init__(self, joint: autodiff.Joint, split: passes.Partition, wrapper: WrapperSpec, backend: Backend) -> None:
        self._joint, self._split, self._backend = joint, split, backend
        self._graphs: dict[BackwardSpec | None, fx.GraphModule] = {wrapper.expected: split.backward}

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
            return CompiledGraph(graph) if backward.request.batched else self._backend(graph)
