"""One trace of a backward pass, by PyTorch's engine on the fakes that the forward left."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.autograd import graph

from firesteel.core.layout import Spec
from firesteel.core.wrappers import Request
from firesteel.torch_private import autograd
from firesteel.torch_private.subclasses import is_wrapper
from firesteel.tracing.autodiff.results import Results
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.emission import needed
from firesteel.tracing.recording.gradients import edge_of, finding_nan, holders, reachable
from firesteel.tracing.recording.inputs import Inputs, TensorInput
from firesteel.tracing.recording.memory import TracedStorage, has_value, set_value, value_of
from firesteel.tracing.recording.recorder import BackwardPlan, BackwardScope
from firesteel.tracing.recording.tape import PLACEHOLDER, Node


@dataclass(eq=False)
class Outside:
    """Memory that others can write between forward and backward: an input, or an output."""

    storage: TracedStorage
    path: str


def tangent_order(root: torch.Tensor) -> tuple[int, ...] | None:
    """Gradients are taken to be laid out like their outputs; None means contiguous."""
    spec = Spec.of(root)
    return spec.order if spec.is_dense() and not spec.is_contiguous else None


class BackwardTrace:
    """Its inputs are the gradients that exist, followed by whatever the backward's Python reads."""

    def __init__(self, rec: Recorder, level: int, request: Request, context: object) -> None:
        self.rec, self.request, self._context = rec, request, context
        self.inputs = Inputs(rec.dispatcher, rec.names, f"g{level}_")
        self.results = Results(rec, differentiable=request.tracked is not None)
        self.plan: BackwardPlan | None = None
        self._scope: BackwardScope | None = None
        self.checked: list[Outside] = []  # saved by eager, which would refuse to run had they been written since
        self.touched: list[Outside] = []
        self.written: list[str] = []
        self.bumped: list[str] = []
        self.unversioned: set[Node] = set()

    def run(
        self,
        roots: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor | None],
        edges: Sequence[graph.GradientEdge],
        outside: Sequence[Outside],
        known: dict[int, tuple[torch.Tensor, TensorInput]],
        swapped: Sequence[tuple[TensorInput, str]] = (),
    ) -> None:
        """`grads` are real, and needed only for wrappers. `known` has the forward's inputs by their identity.

        `swapped` has the inputs that now hold other data, each with code for that data.
        """
        rec, tape = self.rec, self.rec.tape
        self.inputs.by_identity.update(known)
        chosen = [i for i, kind in enumerate(self.request.kinds) if kind is not None]
        with rec.recording():
            nodes = reachable([edge_of(roots[i]).node for i in chosen], stops={edge.node for edge in edges})
        self.holders = holders(nodes)
        saved = {value_of(t).storage for node in self.holders for t in autograd.saved_tensors(node) if has_value(t)}
        versions = {tensor: autograd.version(tensor.fake) for tensor in rec.inputs.plain_tensors()}
        try:
            with tape.inside(backward=True) as block:
                outside = [*outside, *(self._swap(tensor, path) for tensor, path in swapped)]
                forward = {place: (place.storage.node, place.storage.writes) for place in outside}
                live = {place: tape.placeholder(place.storage.root.spec, place.path) for place in outside}
                for place, node in live.items():
                    rec.dispatcher.memory.replace(place.storage, node, counts=False)
                tangents = [self._tangent(i, roots[i], grads[i]) for i in chosen]
                for index, tangent in zip(chosen, tangents):
                    if index in self.request.complete:
                        block.undo.append(roots[index].register_hook(lambda _, given=tangent: given).remove)
                found = self._differentiate([roots[i] for i in chosen], tangents, edges, nodes)
                with rec.recording():
                    self.gradients = [*map(self.results.expression, found)]
                    self.extras = [*map(self.results.expression, self.plan.outputs if self.plan else ())]
                self.effects = block.effects
                unchanged = {t.storage for t, version in versions.items() if autograd.version(t.fake) == version}
                written = [place for place in outside if place.storage.writes > forward[place][1]]
                for place in written:
                    self._write(place.path, live[place], place.storage, place.storage not in unchanged)
                for tensor in self.inputs.plain_tensors():
                    if tensor.node is not None and tensor.storage.writes:
                        self._write(tensor.path, tensor.node, tensor.storage, autograd.version(tensor.fake) > 0)
        finally:
            self.inputs.release()
            self._context = None
        used = set(needed(tape, self.sinks))
        self.checked = [place for place in outside if place.storage in saved]
        self.touched = [place for place in outside if live[place] in used or place.storage in saved]
        for place in self.checked:
            node, writes = forward[place]
            if place not in written and not (writes and place.storage.is_input):
                live[place].same_as = node
        self.live = live
        # Code for each random tensor of this pass. A pass that differentiates it must not draw them anew.
        draws = [node for effect in self.effects if self.results.roots for node in tape.drawing.get(effect, ())]
        with rec.recording():
            self.drawn = {node: self.results.expression(rec.dispatcher.fakes_for(node)) for node in draws}
        # The graph's own inputs, those of the backward passes that it differentiates included.
        own = [node for node in needed(tape, self.sinks) if node.op == PLACEHOLDER and node.block.backward]
        self.placeholders = [node for node in own if node.same_as is None]

    @property
    def sinks(self) -> list[Node]:
        writes = [node for pair in self.results.writes for node in pair]
        return [*self.results.graph_outputs, *self.effects, *writes]

    def _swap(self, tensor: TensorInput, path: str) -> Outside:
        """As in eager, a node that saved the input itself reads the new data. Views of it and results keep the old."""
        tape, before = self.rec.tape, value_of(tensor.fake)
        storage = TracedStorage(tape.placeholder(before.spec, path))
        storage.is_input = True
        set_value(tensor.fake, storage.root)
        tape.block.undo.append(lambda: set_value(tensor.fake, before))
        return Outside(storage, path)

    def _tangent(self, index: int, root: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
        if self.request.kinds[index] is not torch.Tensor and grad is not None and is_wrapper(grad):
            return self.inputs.add_tensor(grad, frozenset(d for d, n in enumerate(root.shape) if type(n) is not int))
        spec = Spec.of(root).dense(tangent_order(root))
        return self.inputs.add_like(spec, bool(self.request.tracked and self.request.tracked[index]))

    def _differentiate(
        self,
        roots: list[torch.Tensor],
        tangents: list[torch.Tensor],
        edges: Sequence[graph.GradientEdge],
        nodes: set[graph.Node],
    ) -> list[torch.Tensor | None]:
        rec, wanted = self.rec, self.request.wanted or [True] * len(edges)
        targets = [edge for edge, wish in zip(edges, wanted) if wish]
        if self.request.wanted is None and not self.request.targets:
            others = {node for node in nodes if isinstance(node, autograd.AccumulateGrad)} - {e.node for e in edges}
            targets += [graph.GradientEdge(node, 0) for node in others]
        if not roots or not targets:
            return [None] * len(edges)
        rec.before_callback = self._begin_python
        try:
            options = True, self.request.tracked is not None, True
            with finding_nan(rec, nodes, self.request.finds_nan):
                found = iter(rec.call(autograd.run_engine, (roots, tangents, targets, *options), {}))
            if self._scope is not None:
                self.plan, self._scope = self._scope.finish(), None
        finally:
            rec.before_callback = None
            if self._scope is not None:
                self._scope.abandon()
                self._scope = None
        return [next(found) if wish else None for wish in wanted]

    def _begin_python(self) -> None:
        self.rec.before_callback = None
        self._scope = self.rec.python.begin_backward(self._context, self.inputs.add_tensor, self.inputs.add_number)

    def _write(self, path: str, placeholder: Node, storage: TracedStorage, bumps: bool) -> None:
        if self.request.targets:
            return
        self.written.append(path)
        if self.results.write(path, placeholder, storage) and not bumps:
            self.unversioned.add(placeholder)
        if bumps:
            self.bumped.append(path)
