"""A whole compilation, from a call to the segment that runs it. Each stage takes data and returns data."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx

from firesteel import passes
from firesteel.artifact.segment import LinkedSegment
from firesteel.backwards import LazyBackwards
from firesteel.capture import modes
from firesteel.capture.history import History
from firesteel.capture.loops import Site
from firesteel.capture.segment import Trace, segment_function
from firesteel.capture.trace import capture
from firesteel.core import events, faults
from firesteel.core.breaks import BreakSite
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.starts import Start
from firesteel.runtime.custom_operators import custom_calls
from firesteel.runtime.eager import run_in_pytorch
from firesteel.runtime.segment import Segment, load
from firesteel.tracing import autodiff


def compile_trace(trace: Trace, compiler: "GraphCompiler", simplify: bool) -> Segment:
    """The stages after `capture`."""
    joint = trace.joint
    if joint is None:
        return load(LinkedSegment(segment_function(trace), trace.guards.checks, trace.trivial))
    if joint.differentiable:
        split = passes.partition(joint.graph, inputs=joint.inputs, outputs=joint.outputs, rewrite=simplify)
        graph = split.forward
    else:
        split, graph = None, passes.optimise(joint.graph) if simplify else joint.graph
    code = compiler.forward(graph)
    wrapper = autodiff.describe(joint, split.saved, split.backward) if split else autodiff.describe(joint)
    linked = LinkedSegment(segment_function(trace), trace.guards.checks, False, wrapper, code, custom_calls(graph))
    segment = load(linked, split and LazyBackwards(joint, split, wrapper, compiler.backward))
    segment.graphs = compiler.graphs
    return segment


class Pipeline:
    """The `Compiler` of `runtime.dispatch`, for one callable."""

    def __init__(self, backend: Callable[[], Backend], optimise: bool, dynamic: bool | None, fullgraph: bool) -> None:
        self._backend, self._optimise, self._dynamic, self._fullgraph = backend, optimise, dynamic, fullgraph
        self.forget()

    def forget(self) -> None:
        self._histories: dict[object, History] = {}
        self._cuts: set[Site] = set()

    def compile(self, start: Start, title: str, tally: faults.Tally, report: Callable[[BreakSite], None]) -> Segment:
        history = self._histories.setdefault(start.shapes, History(self._dynamic))
        compiler = GraphCompiler(self._backend(), title, tally, self._fullgraph)
        with without_collection(), signals_kept_from_pytorch():
            trace = capture(start, history, self._cuts, report)
            with modes.set_aside(), autodiff.neutral_modes():
                segment = compile_trace(trace, compiler, self._optimise)
            del trace
        return segment

    def accelerate(self, run: Callable[..., object], text: str) -> Callable[..., object]:
        if importlib.util.find_spec("llvmlite") is None:
            return run
        from firesteel.devices.cpu.checks import accelerate

        return accelerate(run, text)


@dataclass
class GraphCompiler:
    backend: Backend
    title: str
    tally: faults.Tally
    fullgraph: bool
    graphs: list[tuple[str, fx.GraphModule, CompiledGraph]] = field(default_factory=list)

    @events.stage("code generation")
    def forward(self, graph: fx.GraphModule) -> CompiledGraph:
        self.graphs.append(("forward", graph, compiled := self.backend(graph)))
        return compiled

    @events.stage("code generation")
    def backward(self, graph: fx.GraphModule) -> CompiledGraph:
        """By now it is too late to run the call uncompiled, so a graph that fails to compile is left to PyTorch."""
        tally = self.tally
        try:
            compiled = self.backend(graph)
        except Exception as error:
            faults.handle_fault(error, f"the backward of {self.title}", "PyTorch runs it", tally, self.fullgraph)
            uncompiled = run_in_pytorch(graph)

            def run(*inputs: object) -> Sequence[object]:
                tally.count_uncompiled()
                return uncompiled.run(*inputs)

            compiled = CompiledGraph(run, library_ops=uncompiled.library_ops)
        self.graphs.append(("backward", graph, compiled))
        return compiled
