"""One backward graph, and the generated code that runs it on what a call of the forward left."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from firesteel.core.collection import without_collection
from firesteel.core.graphs import CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.torch_private import autograd
from firesteel.tracing.autodiff import code, layouts, support
from firesteel.tracing.autodiff.calls import Call
from firesteel.tracing.autodiff.code import listed
from firesteel.tracing.autodiff.tracing import BackwardTrace
from firesteel.tracing.recording.gradients import edge_of
from firesteel.tracing.recording.inputs import TensorInput, overlaps
from firesteel.tracing.recording.specs import Spec
from firesteel.tracing.recording.tape import Node

if TYPE_CHECKING:
    from firesteel.tracing.autodiff.backward import Derivative

FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Plan:
    """One backward graph, compiled on first use, with the conditions under which it is right."""

    def __init__(self, derivative: "Derivative", trace: BackwardTrace, graph: fx.GraphModule | None) -> None:
        self._derivative, self._joint, self._trace = derivative, derivative.joint, trace
        self.holders = trace.holders
        self._variables = derivative.variables(trace.inputs)
        self._drawn = _keep_draws(trace) if trace.results.roots else {}
        self._placeholders = trace.placeholders()
        self._recomputed: list[int] = []
        if graph is None:
            graph, self._recomputed = self._joint.backward_for(trace, self._placeholders)
        self._graph, self._used = graph, _drop_unused_tensors(graph)
        self.reads_saved = any(self._used[: self._joint.partition.saved_tensors]) or trace.request.tracked is not None
        self._fits = self._conditions()
        self._run: Callable[..., Any] | None = None

    def load(self, call: Call, tangents: list[Any]) -> tuple[Any, Any] | None:
        """The inputs of every level and the commit of the Python's effects, or None if a condition fails."""
        trace, extras, commit = self._trace, (), None
        if call.released and (trace.holders or trace.plan or self.reads_saved or self._recomputed or trace.touched):
            raise RuntimeError(FREED)
        if trace.plan is not None:
            if (loaded := trace.plan.load(call.context)) is None:
                return None
            extras, commit = loaded  # type: ignore[assignment]
        bound = (*(call.bound or [()] * len(self._derivative.earlier)), (*tangents, *extras))
        return (bound, commit) if self._fits is None or self._fits(call, bound) else None

    def run(self, call: Call, saved: list[Any], bound: Any, commit: Any) -> Sequence[Any]:
        """It may empty `saved`, so that each tensor is freed after its last use."""
        if self._run is None:
            with self._joint.lock:
                self._run = self._run or self._generate()
        gradients, extras = self._run(call, saved, bound)
        if commit is not None:
            commit(extras)
        return gradients

    def _conditions(self) -> Callable[..., Any] | None:
        rec, trace = self._joint.rec, self._trace
        templates = [condition.template for _, condition in trace.inputs.final_conditions()]
        if rec.tape.symbolic:
            fresh = [
                c.template for c in rec.tape.symbols.conditions(rec.names) if c.template not in self._joint.conditions
            ]
            templates += [template for template in fresh if code.mentions_only(template, self._variables)]
        extras = [tensor.path for tensor in trace.inputs.plain_tensors() if tensor.span != (0, 0)]
        if trace.written and extras:
            others = [path for path in (*extras, *(place.path for place in trace.touched)) if path not in trace.written]
            if not any(tensor.storage.peers for tensor in trace.inputs.plain_tensors()):
                templates.append(
                    f"not {rec.names.of(overlaps)}({len(trace.written)}, {listed(trace.written + others)})"
                )
        if not templates:
            return None
        lines = [f"if not ({template}): return False" for template in templates]
        variables = self._variables | self._derivative.originals()
        return code.define("fits", ["call", "bound"], [*lines, "return True"], variables, rec.names)

    def _generate(self) -> Callable[..., Any]:
        joint, trace, results = self._joint, self._trace, self._trace.results
        names, forward = joint.rec.names, joint.rec.inputs.placeholders
        count = joint.partition.saved_tensors
        saved = len(self._used) - len(self._recomputed) - len(self._placeholders)
        arguments = [f"saved[{i}]" if i < count else f"call.numbers[{i - count}]" for i in range(saved)]
        arguments += [f"call.old[{i}]" if i in joint.copied else forward[i].path for i in self._recomputed]
        arguments += [node.path + ".data" * (node in trace.unversioned) for node in self._placeholders]

        read = {forward[i] for i in self._recomputed if i not in joint.copied}
        inputs = {tensor.storage for tensor in joint.rec.inputs.plain_tensors() if tensor.node in read}
        if any(storage.writes for storage in inputs):
            raise RuntimeError("this backward pass needs the old contents of a tensor that the compiled forward wrote")
        checked = trace.checked if self._derivative.has_python else trace.touched
        lines = [
            f"{names.of(support.check_version)}({place.path}, call.versions[{i}])"
            for i, place in enumerate(joint.outside)
            if place in checked or place.storage in inputs
        ]
        exposed = [arguments[i] for i in sorted(joint.exposed()) if self._used[i]]
        exposed += [node.path for node in forward if node in read and type(node.result) is Spec]
        exposed += [place.path for place, node in trace.live.items() if node in self._placeholders]
        if exposed:
            lines.append(f"{names.of(layouts.check_memory)}({listed(exposed)})")
        with autograd.no_autocast(), torch.no_grad(), without_collection(), signals_kept_from_pytorch():
            compiled = CompiledGraph(self._graph) if trace.request.batched else joint.compile("backward", self._graph)
        graph, arguments = compiled.run, [argument for argument, used in zip(arguments, self._used) if used]
        if compiled.consume is not None and not results.roots:
            lines += [f"inputs = [{listed(arguments)}]", "saved.clear()"]
            graph, arguments = compiled.consume, ["inputs"]
        lines += code.call_graph(names, "graph", arguments)
        lines += results.before
        if trace.bumped:
            lines.append(f"{names.of(autograd.bump_versions)}(({listed(trace.bumped)}))")
        attach = None
        if results.roots:
            tracked = [tensor for tensor in trace.inputs.tensors if tensor.requires_grad]
            attach = self._next_level(tracked)
            outputs, edges = listed(data for _, data in results.roots), listed(tensor.path for tensor in tracked)
            lines.append(f"bound = (*bound[:-1], (*bound[-1], {listed(self._drawn.values())}))")
            lines.append(f"d = attach(call, saved, bound, ({outputs}), ({edges}))")
        lines += [*results.after, f"return ({listed(trace.gradients)}), ({listed(trace.extras)})"]
        return code.define(
            "backward", ["call", "saved", "bound"], lines, self._variables, names, graph=graph, attach=attach
        )

    def _next_level(self, tracked: Sequence[TensorInput]) -> Callable[..., Any]:
        """Under `create_graph`, gradients depend on the forward's inputs and on the incoming gradients."""
        derivative, trace = self._derivative, self._trace
        with self._joint.rec.recording():
            edges = [*derivative.edges, *(edge_of(tensor.fake) for tensor in tracked)]
        with (tape := self._joint.rec.tape).inside(backward=True):
            for position, node in enumerate(self._drawn, -len(self._drawn)):
                node.same_as = tape.placeholder(node.result, f"bound[{len(derivative.earlier)}][{position}]")
        roots = [fake for fake, _ in trace.results.roots]
        following = type(derivative)(self._joint, roots, edges, (*derivative.earlier, trace.inputs))

        def attach(call: Call, saved: Sequence[Any], bound: Any, outputs: Any, more_edges: Any) -> Any:
            later = copy.copy(call)
            later.saved, later.bound, later.spent, later.edges = saved, bound, frozenset(), (*call.edges, *more_edges)
            later.collected, later.dropped, later.used = {}, frozenset(), False
            return following.attach(later, outputs, ())

        return attach


def _keep_draws(trace: BackwardTrace) -> dict[Node, str]:
    """Code for each random tensor of a backward pass. A pass that differentiates it must not draw them anew."""
    rec = trace.rec
    nodes = [node for effect in trace.effects for node in rec.tape.drawing.get(effect, ())]
    with rec.recording():
        return {node: trace.results.expression(rec.dispatcher.fakes_for(node)) for node in nodes}


def _drop_unused_tensors(module: fx.GraphModule) -> list[bool]:
    """Removes the tensor inputs that a graph ignores, and says of each input whether it is still there."""
    used = []
    for node in module.graph.find_nodes(op="placeholder"):
        used.append(bool(node.users) or not isinstance(node.meta["val"], torch.Tensor))
        if not used[-1]:
            module.graph.erase_node(node)
    return used
