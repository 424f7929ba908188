"""The autograd node of a compiled program, which picks a backward graph for the gradients that it is given."""

import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core.collection import without_collection
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.torch_private import autograd, global_state
from firesteel.torch_private.distributed import is_dtensor, likely_gradient
from firesteel.tracing.autodiff import code, layouts, support
from firesteel.tracing.autodiff.calls import Call, Witness, witnessed
from firesteel.tracing.autodiff.code import listed
from firesteel.tracing.autodiff.joint import Joint
from firesteel.tracing.autodiff.layers import Collected, Group, attach_layers, collect, group_outputs
from firesteel.tracing.autodiff.plans import FREED, Plan
from firesteel.tracing.autodiff.tracing import BackwardTrace, Request, tangent_order
from firesteel.tracing.recording.gradients import edge_of, holders, reachable
from firesteel.tracing.recording.inputs import Inputs, TensorInput, is_wrapper


class CompiledFunction(torch.autograd.Function):
    """Gives results that a graph has already computed their place in autograd."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *edges: torch.Tensor) -> Any:
        ctx.derivative, ctx.group, ctx.call, outputs, saved = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # Autograd forbids writes to a view that comes out of a Function.
        return tuple([output.detach() if output._is_view() else output for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.derivative.backward(ctx, grads)


_apply = autograd.raw_apply(CompiledFunction)
_MOST_WITNESSES = 8


def _note_layouts(ctx: Any) -> None:
    if ctx.call.layouts is None and not ctx.call.used:
        ctx.call.layouts = ctx.derivative.layouts_of(ctx.saved_tensors)


autograd.before_hooks_on_saved(CompiledFunction, _note_layouts)


class Derivative:
    """The backward of one node: of the forward, or of a backward that ran under `create_graph`."""

    def __init__(
        self, joint: Joint, roots: Sequence[torch.Tensor], edges: Sequence[Any], earlier: tuple[Inputs, ...] = ()
    ) -> None:
        self.joint, self.roots, self.edges, self.earlier = joint, roots, edges, earlier
        self._plans: dict[Any, list[Plan]] = {}
        self._reach: dict[int, tuple[frozenset[Any], bool]] = {}
        self.likely_gradients = [likely_gradient(root) if is_dtensor(type(root)) else None for root in roots]
        self._orders = [*map(tangent_order, roots)]
        with joint.rec.recording():
            self._root_edges = [*map(edge_of, roots)]
        self._root_nodes = [edge.node for edge in self._root_edges]
        self.nodes = reachable(self._root_nodes, {edge.node for edge in edges})
        layered = len(roots) > 1 and not earlier and not any(map(is_wrapper, roots))
        self._groups = group_outputs(self._root_edges, edges, self.nodes) if layered else []
        if len(self._groups) <= 1:
            layers = self._groups[0].layers if layered else [list(range(len(roots)))]
            self._groups = [Group(layers, list(range(len(edges))))]
        self.has_python = self._reaches_python(self.nodes)
        self._witnessed = [self._independent_outputs(group) for group in self._groups]
        self._is_simple = len(self._groups) == len(self._groups[0].layers) == 1 and not self._witnessed[0][0]

    def _independent_outputs(self, group: Group) -> list[list[list[int]]]:
        """By layer, sets of outputs that can still be differentiated after a backward from some other output.

        The call's tensors must stay for them, but only while they exist, so each set gets a node that reports its end.
        """
        members = [index for layer in group.layers for index in layer]
        reaches = {self._reached_from(index) for index in members} if len(members) > 1 else set()
        apart = {
            reach
            for reach in reaches
            if any(reach) and any(other != reach and other[0].isdisjoint(reach[0]) for other in reaches)
        }
        found = []
        for layer in group.layers:
            sets: dict[Any, list[int]] = {}
            for index in layer if apart else ():
                if (reach := self._reached_from(index)) in apart:
                    sets.setdefault(reach if reach in sets or len(sets) < _MOST_WITNESSES else None, []).append(index)
            found.append([*sets.values()])
        return found

    def layouts_of(self, saved: Sequence[torch.Tensor]) -> list[layouts.Layout]:
        return [layouts.layout_of(tensor, self.joint.with_offsets) for tensor in saved]

    def _reaches_python(self, nodes: set[Any]) -> bool:
        inner = nodes - {edge.node for edge in self.edges}
        return any(isinstance(node, autograd.FunctionNode) or node in self.joint.rec.hooked for node in inner)

    def attach(self, call: Call, outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
        """Makes `outputs` differentiable. With no input to lead to, a throwaway leaf still makes them require grad."""
        if not self.earlier and autograd.has_saved_tensors_hooks():
            saved = saved if self.joint.reads_live else call.pack(self.joint.packable, saved)
            call.layouts = self.layouts_of(saved)
        if self._is_simple:
            parts = self, self._groups[0], call, outputs, saved
            return _apply(parts, *(call.edges or [torch.empty(0, requires_grad=True)]))
        if len(self._groups) > 1:
            saved = [tensor.data for tensor in saved]  # each backward checks the versions that concern it
        results = list(outputs)
        for group, sets in zip(self._groups, self._witnessed):
            own = call if len(self._groups) == 1 else copy.copy(call)
            edges = [call.edges[position] for position in group.edges] or [torch.empty(0, requires_grad=True)]
            own.collected = {}
            last = _apply((self, group, own, [outputs[index] for index in group.layers[-1]], saved), *edges)
            attach_layers(group.layers, results, last, functools.partial(self._witness, group, own, sets, results))
        return results

    def _witness(self, group: Group, call: Call, sets: list[list[list[int]]], results: list[Any], depth: int) -> None:
        for indices in sets[depth]:
            witness = Witness(functools.partial(self._drop, group, weakref.ref(call), indices))
            for index, result in zip(indices, witnessed(witness, *[results[index] for index in indices])):
                results[index] = result

    def _drop(self, group: Group, reference: "weakref.ref[Call]", indices: list[int]) -> None:
        if (call := reference()) is not None:
            call.dropped = call.dropped.union(indices)
            if call.used and not self._outlives(group, call):
                call.release()

    def expected(self) -> Request:
        """A loss usually gets the only gradient, and then what it saves serves the outputs that lead to it too."""
        freed = self.joint.rec.freed
        usable = [not (freed and self._reached_from(i)[0] & freed) for i in range(len(self.roots))]
        losses = [can and root.dim() == 0 for can, root in zip(usable, self.roots)]
        behind = reachable(node for node, loss in zip(self._root_nodes, losses) if loss)
        covered = all(node in behind for node, can in zip(self._root_nodes, usable) if can)
        given = zip(losses if covered else usable, self.roots, self.likely_gradients)
        kinds = tuple(_likely_kind(root, grad) if wanted else None for wanted, root, grad in given)
        return Request(kinds, precisions=global_state.float32_precisions(), finds_nan=global_state.checks_for_nan())

    def _reached_from(self, index: int) -> tuple[frozenset[Any], bool]:
        if index not in self._reach:
            nodes = reachable([self._root_nodes[index]], {edge.node for edge in self.edges})
            self._reach[index] = holders(nodes) | (nodes & self.joint.rec.freed), self._reaches_python(nodes)
        return self._reach[index]

    def add(self, trace: BackwardTrace, graph: fx.GraphModule | None = None) -> Plan:
        plan = Plan(self, trace, graph)
        self._plans.setdefault(trace.request, []).append(plan)
        return plan

    def _choose(
        self, call: Call, collected: Collected, wanted: Any = None, targets: tuple[int, ...] = ()
    ) -> tuple[Plan, Any, Any]:
        """The plan for these gradients, traced now if none fits, and what it has loaded."""
        grads = collected.grads
        kinds = tuple([support.kind_of(grad) for grad in grads])
        tracked = (
            tuple([grad is not None and grad.requires_grad for grad in grads]) if torch.is_grad_enabled() else None
        )
        batched = any([grad is not None and autograd.is_batched(grad) for grad in grads])
        complete, swapped = frozenset(collected.complete), call.swapped() if call.originals else ()
        settings = global_state.float32_precisions(), global_state.checks_for_nan()
        request = Request(
            kinds, tracked, wanted, support.autocast_state(), batched, complete, targets, swapped, *settings
        )
        tangents = [
            support.conform(grad, order) if kind is torch.Tensor else grad
            for grad, kind, order in zip(grads, kinds, self._orders)
            if kind is not None
        ]
        for plan in self._plans.get(request, ()):
            if loaded := plan.load(call, tangents):
                break
        else:
            plan = self._trace(request, call, grads)
            if not (loaded := plan.load(call, tangents)):
                raise RuntimeError("this backward pass assumes sizes or aliasing that its forward did not have")
        if not plan.holders.isdisjoint(call.spent):
            raise RuntimeError(FREED)
        return plan, *loaded

    def gradients_at(self, ctx: Any, collected: Collected, targets: tuple[int, ...]) -> Sequence[Any]:
        """The gradients of some outputs, from those of the outputs computed from them."""
        if ctx.call.packed:
            ctx.call.unpack(_unpacked(ctx))
        plan, bound, _ = self._choose(ctx.call, collected, targets=targets)
        return plan.run(ctx.call, _saved(ctx, plan), bound, None)

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        call, group = ctx.call, ctx.group
        if call.packed:
            call.unpack(_unpacked(ctx))
        if len(grads) == len(self.roots):
            collected = Collected(list(grads))
        else:
            collected = collect(ctx, group.layers[-1], grads)
            del call.collected[autograd.running_pass()]
        wanted = None
        if self.edges and (self.has_python or torch.is_grad_enabled()):
            nodes = dict(zip(group.edges, [node for node, _ in ctx.next_functions]))
            wanted = tuple([nodes.get(i) is not None and autograd.will_run(nodes[i]) for i in range(len(self.edges))])
        plan, *loaded = self._choose(call, collected, None if wanted is None or all(wanted) else wanted)
        saved = _saved(ctx, plan)
        if last := not autograd.graph_is_retained() and not call.released:
            call.spent |= plan.holders
            if final := not self._outlives(group, call):
                ctx.maybe_clear_saved_tensors()
            elif call.saved is None:
                call.keep(saved or _unpacked(ctx))
        try:
            gradients = plan.run(call, saved, *loaded)
        finally:
            if last:
                call.used = True
                if final or not self._outlives(group, call):
                    call.release()
        return [gradients[position] for position in group.edges] or [None]

    def _outlives(self, group: Group, call: Call) -> bool:
        """Whether eager could still run a backward that needs this call's state, from one output or another."""
        for layer in group.layers:
            for index in layer:
                held, python = self._reached_from(index)
                if (held or python) and index not in call.dropped and held.isdisjoint(call.spent):
                    return True
        return False

    def _trace(self, request: Request, call: Call, grads: Sequence[Any]) -> Plan:
        joint = self.joint
        with joint.lock, without_collection(), signals_kept_from_pytorch():
            if call.released and any(self._reached_from(i) != (set(), False) for i, k in enumerate(request.kinds) if k):
                raise RuntimeError(FREED)
            trace = BackwardTrace(joint.rec, len(self.earlier), request, call.context)
            try:
                edges = [self._root_edges[index] for index in request.targets] or self.edges
                known = self._known(call) if self.has_python and not call.released else {}
                trace.run(self.roots, grads, edges, joint.outside, known, [*map(self._swap, request.swapped)])
                return self.add(trace)
            except BaseException as error:  # the host's refusals are no Exceptions, and like ours have a reason
                if isinstance(error, Exception) or not hasattr(error, "reason"):
                    raise
                raise RuntimeError(
                    f"this backward pass differs from the compiled one, and cannot be captured: {error.reason}. "
                    "Wrap the function that applies its autograd.Function or hook in firesteel.disable"
                ) from None

    def _swap(self, position: int) -> tuple[TensorInput, str]:
        """An input, and code for its new data. Python in the backward may write to that, so it cannot be a copy."""
        inputs = self.joint.rec.inputs
        tensor = next(tensor for tensor in inputs.tensors if tensor.original == f"{{{inputs.variables[position]}}}")
        return tensor, f"call.present({position}, {not self.has_python}, {self.joint.with_offsets})"

    def _known(self, call: Call) -> dict[int, tuple[Any, TensorInput]]:
        rec = self.joint.rec
        lines = [f"return ({listed(tensor.original for tensor in rec.inputs.tensors)})"]
        reals = code.define("inputs", ["call"], lines, self.originals(), rec.names)(call)
        return {id(real): (real, tensor) for real, tensor in zip(reals, rec.inputs.tensors)}

    def originals(self) -> dict[str, str]:
        """Where code that compares identities finds each input of the forward."""
        return {
            name: f"call.original({i})" for i, name in enumerate(self.joint.rec.inputs.variables) if self.has_python
        }

    def variables(self, *latest: Inputs) -> dict[str, str]:
        """Where the generated code of a backward finds each input."""
        found = {name: f"call.args[{i}]" for i, name in enumerate(self.joint.rec.inputs.variables)}
        for level, inputs in enumerate((*self.earlier, *latest)):
            found |= {name: f"bound[{level}][{i}]" for i, name in enumerate(inputs.variables)}
        return found


def _likely_kind(root: torch.Tensor, grad: Any) -> Any:
    """Only a DTensor's gradient is sure to be a wrapper. With no guess at it, its backward is traced when it comes."""
    return support.kind_of(grad) if is_dtensor(type(root)) else torch.Tensor


def _saved(ctx: Any, plan: Plan) -> list[Any]:
    return list(ctx.call.saved if ctx.call.saved is not None else _unpacked(ctx) if plan.reads_saved else ())


def _unpacked(ctx: Any) -> Sequence[torch.Tensor]:
    if (expected := ctx.call.layouts) is None:
        return ctx.saved_tensors
    return [*map(layouts.fit, ctx.saved_tensors, expected)]
