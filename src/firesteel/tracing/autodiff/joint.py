"""What all the backward passes of one program share: its forward, and the split that says what the forward saves."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from firesteel import passes
from firesteel.core.forking import fork_safe_lock
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.passes.operators import base
from firesteel.tracing.autodiff.results import ForwardResults
from firesteel.tracing.autodiff.tracing import BackwardTrace, Outside
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.tape import Node


@dataclass(eq=False)
class Joint:
    rec: Recorder
    backend: Backend
    optimise: bool
    graphs: list[tuple[str, fx.GraphModule, CompiledGraph]]
    outside: list[Outside] = field(default_factory=list)
    copied: set[int] = field(default_factory=set)  # the graph's inputs whose old contents each call keeps
    packable: list[int] = field(default_factory=list)  # the kept inputs that saved-tensor hooks should get
    reads_live: bool = False  # whether a backward may reach an input or an output that it did not save
    with_offsets: bool = False  # whether a graph depends on where in its storage an input starts
    lock: threading.RLock = field(default_factory=fork_safe_lock)
    conditions: set[str] = field(default_factory=set)  # those on numbers that the forward already checks
    results: ForwardResults = field(init=False)
    partition: Any = field(init=False)

    def split(self, trace: BackwardTrace | None) -> fx.GraphModule:
        """Chooses what the forward saves, for the backward that is expected, and returns the forward."""
        inputs, outputs = len(self.rec.inputs.placeholders), len(self.results.graph_outputs)
        graph = self._graph(trace, trace.placeholders() if trace else [])
        self.partition = passes.partition(graph, inputs=inputs, outputs=outputs, rewrite=self.optimise)
        forward = self.partition.forward
        self.with_offsets = any(tensor.storage.offset_matters for tensor in self.rec.inputs.plain_tensors())
        forward.meta["private_outputs"] = range(outputs, outputs + self.partition.saved_tensors)
        return forward

    def saved_nodes(self) -> Sequence[fx.Node]:
        return self._returned()[len(self.results.graph_outputs) :][: self.partition.saved_tensors]

    def exposed(self) -> set[int]:
        """The saved tensors whose memory the user can reach, through an input or an output."""
        outputs = {base(node) for node in self._returned()[: len(self.results.graph_outputs)] if type(node) is fx.Node}
        return {i for i, node in enumerate(self.saved_nodes()) if node in outputs or node.op == "placeholder"}

    def _returned(self) -> Sequence[fx.Node]:
        return self.partition.forward.graph.find_nodes(op="output")[0].args[0]

    def backward_for(self, trace: BackwardTrace, placeholders: Sequence[Node]) -> tuple[fx.GraphModule, list[int]]:
        try:
            return self.partition.backward_for(self._graph(trace, placeholders))
        except passes.MissingValue as error:
            raise RuntimeError(
                f"this backward pass cannot be run from what the compiled forward saved: {error}"
            ) from None

    def _graph(self, trace: BackwardTrace | None, placeholders: Sequence[Node]) -> fx.GraphModule:
        tape, parts = self.rec.tape, [self.results, *([trace.results] if trace else [])]
        return emit(
            tape,
            [*self.rec.inputs.placeholders, *placeholders],
            [node for part in parts for node in part.graph_outputs],
            [*tape.top.effects, *(trace.effects if trace else ())],
            [write for part in parts for write in part.writes],
        )

    def compile(self, label: str, graph: fx.GraphModule) -> CompiledGraph:
        compiled = self.backend(graph)
        self.graphs.append((label, graph, compiled))
        return compiled
