"""A whole compilation: capture, simplify, partition, schedule, generate, link and load.

Each stage takes data and returns data, and each of those values can be printed. A backward graph goes through the same
stages when it is first needed (`backwards.py`).
"""

import importlib.util
from collections.abc import Callable

from torch import fx

from firesteel import passes
from firesteel.api.options import Options
from firesteel.artifact.segment import LinkedForward, LinkedSegment
from firesteel.backwards import LazyBackwards, or_in_pytorch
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
from firesteel.runtime.machine_code import builtin
from firesteel.runtime.segment import Segment, load
from firesteel.tracing import autodiff


class Pipeline:
    """Compiles the segments of one callable. It is the `Compiler` that `runtime.dispatch` is handed."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.forget()

    @without_collection()
    @signals_kept_from_pytorch()
    def compile(self, start: Start, title: str, tally: faults.Tally, report: Callable[[BreakSite], None]) -> Segment:
        options, backend = self._options, self._options.backend()
        history = self._histories.setdefault(start.shapes, History(options.dynamic))

        trace = capture(start, history, self._long_loops, report)
        if trace.joint is None:
            return load(LinkedSegment(segment_function(trace), trace.guards.checks, trace.trivial))
        with modes.set_aside(), autodiff.neutral_modes():
            graph, split = partition(trace.joint, options.optimise)
            code = generate(graph, backend)
            linked = link(trace, graph, split, code)
        if split is None:
            return load(linked)
        backwards = LazyBackwards(trace.joint, split, linked, or_in_pytorch(backend, title, tally, options.fullgraph))
        segment = load(linked, backwards)
        backwards.compiled = segment.graphs
        return segment

    def forget(self) -> None:
        self._histories: dict[object, History] = {}  # which sizes and numbers have varied, for each start
        self._long_loops: set[Site] = set()

    def accelerate(self, run: Callable[..., object], text: str) -> Callable[..., object]:
        if importlib.util.find_spec("llvmlite") is None:
            return run
        from firesteel.devices.cpu.checks import accelerate

        return accelerate(run, text, builtin)


def partition(joint: autodiff.Joint, simplify: bool) -> tuple[fx.GraphModule, passes.Partition | None]:
    """The simplified forward graph, and how it was split from its backward, if it has one."""
    if not joint.differentiable:
        return passes.simplify(joint.graph) if simplify else joint.graph, None
    split = passes.partition(joint.graph, inputs=joint.inputs, outputs=joint.outputs, rewrite=simplify)
    return split.forward, split


@events.stage("code generation")
def generate(graph: fx.GraphModule, backend: Backend) -> CompiledGraph:
    """Fuses a graph into loops, and those into machine code."""
    return backend(graph)


@events.stage("autodiff")
def link(trace: Trace, graph: fx.GraphModule, split: passes.Partition | None, code: CompiledGraph) -> LinkedSegment:
    """Writes the Python around a graph's code: its autograd wrapper, and the guards and effects around that."""
    assert trace.joint is not None
    wrapper = autodiff.describe(trace.joint, split.saved, split.backward) if split else autodiff.describe(trace.joint)
    forward = LinkedForward(wrapper, code, graph, custom_calls(graph))
    return LinkedSegment(segment_function(trace), trace.guards.checks, trace.trivial, forward)
