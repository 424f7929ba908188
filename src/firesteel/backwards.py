"""The part of the pipeline that runs during a backward pass, to trace and compile its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from firesteel import passes
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.wrappers import BackwardSpec, Request, WrapperSpec
from firesteel.runtime.autograd import load_wrapper
from firesteel.tracing import autodiff
from firesteel.tracing.recording import Recorder


class LazyBackwards:
    """The `BackwardCompiler` of one forward. It alone keeps the recorder and its fakes alive."""

    def __init__(self, joint: autodiff.Joint, split: passes.Partition, wrapper: WrapperSpec, backend: Backend) -> None:
        self._joint, self._split, self._backend = joint, split, backend
        self._graphs: dict[BackwardSpec | None, fx.GraphModule] = {wrapper.expected: split.backward}

    def trace(
        self,
        node: int,
        request: Request,
        context: object,
        inputs: Sequence[object] | None,
        grads: Sequence[torch.Tensor | None],
    ) -> BackwardSpec:
        with without_collection(), signals_kept_from_pytorch():
            trace = self._joint.trace_backward(node, request, context, inputs, grads)
            try:
                graph, recomputed = self._split.backward_for(self._joint.graph_with(trace))
            except passes.MissingValue as error:
                reason = f"this backward pass cannot be run from what the compiled forward saved: {error}"
                raise RuntimeError(reason) from None
            backward = autodiff.describe_backward(self._joint, node, trace, self._split.saved, graph, recomputed)
        self._graphs[backward] = graph
        return backward

    def compile(self, backward: BackwardSpec) -> CompiledGraph:
        graph = self._graphs[backward]
        with autodiff.neutral_modes(), without_collection(), signals_kept_from_pytorch():
            return CompiledGraph(graph) if backward.request.batched else self._backend(graph)


@dataclass
class Program:
    """`run(context, *inputs)` returns the outputs. `graphs` grows as backward graphs are compiled."""

    run: Callable[..., Sequence[object]]
    namespace: dict[str, object]
    graphs: list[tuple[str, fx.GraphModule, CompiledGraph]]
    conditions: Callable[[Sequence[str]], list[tuple[int | None, str, str]]]


def build(rec: Recorder, outputs: Sequence[object], backend: Backend, optimise: bool) -> Program:
    """`outputs` are tensors and numbers of the trace. Without `optimise`, the graph stays as it was recorded."""
    graphs = []

    def compile_graph(graph: fx.GraphModule, label: str = "backward") -> CompiledGraph:
        graphs.append((label, graph, compiled := backend(graph)))
        return compiled

    def conditions(names: Sequence[str]) -> list[tuple[int | None, str, str]]:
        variables = dict(zip(rec.inputs.variables, names))
        return [(index, c.template.format_map(variables), c.description) for index, c in found]

    joint = autodiff.trace_joint(rec, outputs)
    with autodiff.neutral_modes():
        if joint.differentiable:
            split = passes.partition(joint.graph, inputs=joint.inputs, outputs=joint.outputs, rewrite=optimise)
            forward = compile_graph(split.forward, "forward")
            wrapper = autodiff.describe(joint, split.saved, split.backward)
            backwards = LazyBackwards(joint, split, wrapper, compile_graph)
        else:
            forward = compile_graph(passes.optimise(joint.graph) if optimise else joint.graph, "forward")
            wrapper, backwards = autodiff.describe(joint), None
        found = joint.conditions()
    return Program(load_wrapper(wrapper, forward, backwards), dict(rec.names.constants), graphs, conditions)
