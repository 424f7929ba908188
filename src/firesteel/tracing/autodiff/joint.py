"""The joint graph: a forward, and the backward that is expected of it. Other backwards are traced when they come."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.autograd.graph import GradientEdge

from firesteel.core.emitter import define, tuple_text
from firesteel.core.expressions import Expression
from firesteel.core.guards import Condition
from firesteel.core.wrappers import RealBackward
from firesteel.torch_private import autograd
from firesteel.tracing.autodiff.backward_trace import BackwardTrace, Outside
from firesteel.tracing.autodiff.conditions import overlap_conditions, size_conditions
from firesteel.tracing.autodiff.keeping import Kept
from firesteel.tracing.autodiff.nodes import TracedNode
from firesteel.tracing.autodiff.results import ForwardResults, gained_history, was_rebound
from firesteel.tracing.recording import Recorder, Unsupported
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.gradients import edge_of, reachable
from firesteel.tracing.recording.inputs import TensorInput

# Eager reports these when backward runs, if it ever does, and so must the program.
_ERRORS_OF_BACKWARD = ("modified by an inplace operation", "a second time", "is not implemented", "no autograd formula")


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """What a finished trace is worked on under, whatever modes the user's call is in."""
    with autograd.no_autocast(), torch.inference_mode(False), torch.no_grad():
        yield


def trace_joint(rec: Recorder, outputs: Sequence[object]) -> "Joint":
    """Ends a trace. `outputs` are tensors and numbers of it."""
    try:
        with neutral_modes():
            return Joint(rec, outputs)
    except RuntimeError as error:
        if "its base or another view of its base has been modified" not in str(error):
            raise
        raise Unsupported("unsupported-tensor", "a view outlives the graph that autograd no longer allows") from None
    finally:
        rec.tape.sealed = True
        rec.inputs.release()


class Joint:
    """The first `inputs` inputs and `outputs` outputs of `graph` are the forward's: all, unless `differentiable`."""

    def __init__(self, rec: Recorder, outputs: Sequence[object]) -> None:
        self.rec = rec
        self.nodes: list[TracedNode] = []  # by their numbers
        self.expected: BackwardTrace | None = None
        self.outside: list[Outside] = []
        self.anchors: list[str | None] = []  # code for each output's memory, if the expected backward touches it
        self.copied: set[int] = set()  # the graph's inputs whose old contents each call keeps
        self.checked_sizes: set[Expression] = set()  # the conditions on numbers that the forward checks
        with rec.recording():
            self.results = ForwardResults(rec, outputs)
        self.differentiable = bool(self.results.roots)
        if self.differentiable:
            self._differentiate(outputs)
        self.graph = self.graph_with(self.expected)
        self.inputs, self.outputs = len(rec.inputs.placeholders), len(self.results.graph_outputs)
        self.with_offsets = any(tensor.storage.offset_matters for tensor in rec.inputs.plain_tensors())
        self._overlaps = overlap_conditions(rec)

    def __str__(self) -> str:
        return str(self.graph.graph)

    def conditions(self) -> list[tuple[int | None, Condition]]:
        """What the inputs must meet, in order, each with its input. Code generation may add some, so ask after it."""
        of_several = *self._overlaps, *size_conditions(self.rec, self.rec.inputs.variables).values()
        return [*self.rec.inputs.final_conditions(), *((None, condition) for condition in of_several)]

    def _differentiate(self, outputs: Sequence[object]) -> None:
        rec = self.rec
        self.nodes.append(node := TracedNode(rec, 0, [fake for fake, _ in self.results.roots], [*self.edges()]))
        self.kept = kept = Kept(rec, node.inner, node.has_python)
        inputs = [t for t in rec.inputs.plain_tensors() if t in kept.read and not (gained_history(t) or was_rebound(t))]
        self.outside = [Outside(tensor.storage, tensor.path) for tensor in inputs]
        storages = [storage for storage in self.results.sharers if not storage.is_input]
        made = [Outside(storage, f"call.anchors[{position}]") for position, storage in enumerate(storages)]
        trace = BackwardTrace(rec, 0, node.expected(), None)
        try:
            if any(trace.request.kinds):
                trace.run(node.roots, node.likely_gradients, node.edges, self.outside + made, rec.inputs.by_identity)
                self.expected = trace
        except RuntimeError as error:
            if not any(text in str(error) for text in _ERRORS_OF_BACKWARD):
                raise
        anchored = [place for place in made if self.expected and place in trace.touched]
        self.outside += anchored
        with rec.recording():
            self.results = ForwardResults(rec, outputs, [place.storage for place in anchored])
        self.anchors = [*map(dict(zip(anchored, self.results.anchors)).get, made)]

    def edges(self) -> dict[GradientEdge, str]:
        """Where gradients leave the program, and code for the real tensor there."""
        found = {}
        with self.rec.recording():
            for tensor in self.rec.inputs.tensors:
                if tensor.grad_fn is not None:
                    found[GradientEdge(tensor.grad_fn, 0)] = tensor.original
                elif tensor.fake.requires_grad and tensor.fake.grad_fn is None:
                    found[edge_of(tensor.fake)] = tensor.original
            found |= {edge_of(fake): variable for fake, variable in self.results.leaves}
            nodes = reachable(edge_of(root).node for root, _ in self.results.roots)
        return {edge: path for edge, path in found.items() if edge.node in nodes}

    def graph_with(self, trace: BackwardTrace | None) -> fx.GraphModule:
        """The forward, followed by one backward."""
        tape, parts = self.rec.tape, [self.results, *([trace.results] if trace else [])]
        return emit(
            tape,
            [*self.rec.inputs.placeholders, *(trace.placeholders if trace else ())],
            [node for part in parts for node in part.graph_outputs],
            [*tape.top.effects, *(trace.effects if trace else ())],
            [write for part in parts for write in part.writes],
        )

    def trace_backward(self, real: RealBackward) -> BackwardTrace:
        node, request = self.nodes[real.node], real.request
        trace = BackwardTrace(self.rec, len(node.earlier), request, real.context)
        edges = [node.root_edges[index] for index in request.targets] or node.edges
        swapped = [self._swap(node, position) for position in request.swapped]
        known = self._by_identity(real.inputs) if real.inputs else {}
        try:
            trace.run(node.roots, real.grads, edges, self.outside, known, swapped)
        except BaseException as error:  # the host's refusals are no Exceptions, and like ours have a reason
            if isinstance(error, Exception) or not hasattr(error, "reason"):
                raise
            raise RuntimeError(
                f"this backward pass differs from the compiled one, and cannot be captured: {error.reason}. "
                "Wrap the function that applies its autograd.Function or hook in firesteel.disable"
            ) from None
        return trace

    def _swap(self, node: TracedNode, position: int) -> tuple[TensorInput, str]:
        """An input, and code for its new data. Python in the backward may write to that, so it cannot be a copy."""
        inputs = self.rec.inputs
        tensor = next(tensor for tensor in inputs.tensors if tensor.original == f"{{{inputs.variables[position]}}}")
        return tensor, f"call.present({position}, {not node.has_python}, {self.with_offsets})"

    def _by_identity(self, given: Sequence[object]) -> dict[int, tuple[torch.Tensor, TensorInput]]:
        """The real tensors among a call's inputs, and inside them."""
        inputs = self.rec.inputs
        line = f"return {tuple_text(tensor.original for tensor in inputs.tensors)}"
        body = [line.format_map({name: name for name in inputs.variables})]
        reals = define(self.rec.names.function("inputs", inputs.variables, body))(*given)
        return {id(real): (real, tensor) for real, tensor in zip(reals, inputs.tensors)}
