"""A whole compilation: capture, simplify, partition, schedule, generate, link and load.

Each stage takes data and returns data, and each of those values can be printed. A backward graph goes through the same
stages when it is first needed (`LazyBackwards`).
"""

import functools
from collections.abc import Callable, Hashable, Sequence

from torch import fx

from firesteel import passes
from firesteel.api import inlining  # noqa: F401
from firesteel.api.native import NativeBackend
from firesteel.api.options import Options
from firesteel.artifact.segment import LinkedForward, LinkedSegment
from firesteel.artifact.segment_form import Circumstances, signature
from firesteel.capture import modes
from firesteel.capture.history import History
from firesteel.capture.loops import Site
from firesteel.capture.segment import Trace, segment_function
from firesteel.capture.trace import capture
from firesteel.capture.weights import weight_positions
from firesteel.core import events, faults, overlap
from firesteel.core.breaks import BreakSite, Uncompilable
from firesteel.core.code import GraphCode
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.starts import Past, Start
from firesteel.core.wrappers import BackwardSpec, RealBackward
from firesteel.loops.growth import mark_growth
from firesteel.loops.schedule import Schedule
from firesteel.runtime.custom_operators import custom_calls
from firesteel.runtime.eager import run_in_pytorch
from firesteel.runtime.segment import LabelledGraph, Segment, load
from firesteel.store.backwards import BackwardShelf
from firesteel.tracing import autodiff

Keep = Callable[[LinkedSegment, Circumstances], BackwardShelf | None]
"""Stores a segment if it can, and then gives the place for its backward passes."""
BackwardBackend = Callable[[BackwardSpec, fx.GraphModule], CompiledGraph]


class Pipeline:
    """Compiles the segments of one callable. `store.compiler` asks for those that are not on the disk."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._histories: dict[object, History] = {}  # which sizes and numbers have varied, for each start
        self._long_loops: set[Site] = set()

    @without_collection()
    @signals_kept_from_pytorch()
    def compile(
        self,
        start: Start,
        title: str,
        tally: faults.Tally,
        report: Callable[[BreakSite], None],
        keep: Keep | None = None,
    ) -> Segment:
        options, backend = self._options, self._options.backend()
        history = self._history(start.shapes)

        trace = capture(start, history, self._long_loops, report)
        if trace.joint is None:
            linked = LinkedSegment(segment_function(trace), trace.trivial)
            self._store(linked, history, keep)
            return load(linked)
        with modes.set_aside(), autodiff.neutral_modes():
            graph, split = partition(trace.joint, options.optimise)
            if options.freeze and options.optimise and split is None:
                graph = passes.freeze(graph, weight_positions(trace))
            if options.grow_in_place and split is None:
                mark_growth(graph.graph)
            graph.meta["borrows_inputs"] = True  # Only a backward can free its own.
            plan = schedule(graph, backend)
            with overlap.overlapping():
                code = generate(plan, backend)
                linked = link(trace, graph, split, code)
                later = or_in_pytorch(backend, title, tally, options.fullgraph, self._store(linked, history, keep))
            backwards = LazyBackwards(trace.joint, split, linked, later) if split else None
            segment = load(linked, functools.partial(load_code, backend=backend), backwards)
        if backwards:
            backwards.compiled = segment.graphs
        return segment

    def _store(self, linked: LinkedSegment, history: History, keep: Keep | None) -> BackwardShelf | None:
        return keep and keep(linked, Circumstances(history.to_json(), [*self._long_loops], ()))

    def learn(self, shapes: Hashable, made: Circumstances) -> None:
        """Go on from a segment that was loaded, as if it had been compiled here."""
        self._history(shapes).learn(made.history)
        self._long_loops.update(made.cuts)

    @without_collection()
    @signals_kept_from_pytorch()
    def retrace(
        self, start: Start, past: Past, expected: str, title: str, tally: faults.Tally, stored: BackwardShelf
    ) -> "LazyBackwards | None":
        """The backward compiler of a loaded forward, whose `signature` is `expected`; None if the trace differs."""
        options, backend = self._options, self._options.backend()
        try:
            trace = capture(start, self._histories[start.shapes], self._long_loops, lambda site: None, past)
        except Uncompilable:
            return None
        if trace.joint is None or not trace.joint.differentiable:
            return None
        with modes.set_aside(), autodiff.neutral_modes():
            graph, split = partition(trace.joint, options.optimise)
            schedule(graph, backend)  # which may fix some sizes
            linked = link(trace, graph, split, CompiledGraph(graph))
        assert split is not None and linked.forward is not None
        if signature(linked.forward) != expected:
            return None
        return LazyBackwards(
            trace.joint, split, linked, or_in_pytorch(backend, title, tally, options.fullgraph, stored)
        )

    @without_collection()
    @signals_kept_from_pytorch()
    def rehearse(self, start: Start) -> None:
        history = self._history(start.shapes)
        capture(start, history, self._long_loops, lambda site: None)

    def _history(self, shapes: object) -> History:
        options = self._options
        return self._histories.setdefault(shapes, History(options.dynamic, options.fullgraph, options.reuse_blocks))


def partition(joint: autodiff.Joint, simplify: bool) -> tuple[fx.GraphModule, passes.Partition | None]:
    """The simplified forward graph, and how it was split from its backward, if it has one."""
    if not joint.differentiable:
        return passes.simplify(joint.graph) if simplify else joint.graph, None
    split = passes.partition(joint.graph, inputs=joint.inputs, outputs=joint.outputs, rewrite=simplify)
    return split.forward, split


@events.stage("code generation")
def schedule(graph: fx.GraphModule, backend: Backend) -> Schedule | fx.GraphModule:
    """Fuses a graph into loops. Any back end but the native one takes the graph as it is."""
    return backend.schedule(graph) if isinstance(backend, NativeBackend) else graph


@events.stage("code generation")
def generate(plan: Schedule | fx.GraphModule, backend: Backend) -> GraphCode | CompiledGraph:
    """Machine code as plain data, or the callable that another back end makes of a graph."""
    if isinstance(plan, fx.GraphModule):
        return backend(plan)
    assert isinstance(backend, NativeBackend)
    return backend.generate(plan)


@events.stage("autodiff")
def link(
    trace: Trace, graph: fx.GraphModule, split: passes.Partition | None, code: GraphCode | CompiledGraph
) -> LinkedSegment:
    """Writes the Python around a graph's code: its autograd wrapper, and the guards and effects around that."""
    assert trace.joint is not None
    wrapper = autodiff.describe(trace.joint, split.saved, split.backward) if split else autodiff.describe(trace.joint)
    forward = LinkedForward(wrapper, code, graph, custom_calls(graph))
    return LinkedSegment(segment_function(trace), trace.trivial, forward)


@events.stage("code generation")
def load_code(code: GraphCode | CompiledGraph, backend: Backend) -> CompiledGraph:
    if isinstance(code, CompiledGraph):
        return code
    assert isinstance(backend, NativeBackend)
    return backend.load(code)


class LazyBackwards:
    """The `BackwardCompiler` of one forward. It alone keeps the recorder and its fakes alive."""

    def __init__(
        self, joint: autodiff.Joint, split: passes.Partition, linked: LinkedSegment, backend: BackwardBackend
    ) -> None:
        self._joint, self._split, self._backend = joint, split, backend
        self.expected = linked.forward.wrapper.expected if linked.forward else None
        self._graphs = {self.expected: split.backward}
        self.compiled: list[LabelledGraph] = []

    def known(self, real: RealBackward) -> Sequence[BackwardSpec]:
        return ()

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
            self.compiled.append(("backward", graph, compiled := self._backend(backward, graph)))
        return compiled


def or_in_pytorch(
    backend: Backend, title: str, tally: faults.Tally, fullgraph: bool, stored: BackwardShelf | None
) -> BackwardBackend:
    """In a backward it is too late to run the call uncompiled, so a graph that fails to compile is left to PyTorch."""

    def compile_backward(backward: BackwardSpec, graph: fx.GraphModule) -> CompiledGraph:
        try:
            code = generate(schedule(graph, backend), backend)
            if stored is not None and isinstance(code, GraphCode):
                stored.put(backward, code)
            return load_code(code, backend)
        except Exception as error:
            faults.handle_fault(error, f"the backward of {title}", "PyTorch runs it", tally, fullgraph)
        uncompiled = run_in_pytorch(graph)

        def run(*inputs: object) -> Sequence[object]:
            tally.count_uncompiled()
            return uncompiled.run(*inputs)

        return CompiledGraph(run, library_ops=uncompiled.library_ops)

    return compile_backward
