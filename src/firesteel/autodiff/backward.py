"""The autograd node of a compiled program, and the backward graphs behind it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.autodiff import code, support
from firesteel.autodiff.code import listed
from firesteel.autodiff.joint import Joint
from firesteel.autodiff.tracing import BackwardTrace, Request, tangent_order
from firesteel.recording import Unsupported
from firesteel.recording.gradients import edge_of, holders, reachable
from firesteel.recording.inputs import Inputs, TensorInput, overlaps
from firesteel.torch_private import autograd
from firesteel.torch_private.distributed import is_dtensor, likely_gradient

_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


class Call:
    """What one run of the forward leaves for its backward passes, besides the tensors that autograd saves."""

    saved: Sequence[Any] | None = None  # those tensors, once autograd can no longer be asked for them
    bound: tuple[Sequence[Any], ...] = ()  # the inputs of the backward passes that this node differentiates
    spent: frozenset[Any] = frozenset()
    released = False

    def __init__(
        self,
        context: Any,
        args: Sequence[Any],
        old: dict[int, torch.Tensor],
        anchors: Sequence[torch.Tensor],
        versions: Sequence[int],
        numbers: Sequence[Any],
        edges: Sequence[torch.Tensor],
    ) -> None:
        self.context, self.args, self.old, self.anchors = context, args, old, anchors
        self.versions, self.numbers, self.edges = versions, numbers, edges

    def release(self) -> None:
        self.context, self.saved, self.released, self.old = None, None, True, {}
        self.args = self.anchors = self.edges = self.bound = ()


class CompiledFunction(torch.autograd.Function):
    """Gives results that a graph has already computed their place in autograd."""

    @staticmethod
    def forward(ctx: Any, parts: tuple["Derivative", Call, Sequence[Any], Sequence[Any]], *edges: torch.Tensor) -> Any:
        ctx.derivative, ctx.call, outputs, saved = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # Autograd forbids writes to a view that comes out of a Function.
        return tuple([output.detach() if output._is_view() else output for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.derivative.backward(ctx, grads)


_apply = autograd.raw_apply(CompiledFunction)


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
            self._root_nodes = [edge_of(root).node for root in roots]
        self.nodes = reachable(self._root_nodes, {edge.node for edge in edges})
        self._has_python = self._reaches_python(self.nodes)

    def _reaches_python(self, nodes: set[Any]) -> bool:
        inner = nodes - {edge.node for edge in self.edges}
        return any(isinstance(node, autograd.FunctionNode) or node in self.joint.rec.hooked for node in inner)

    def attach(self, call: Call, outputs: Sequence[Any], saved: Sequence[Any]) -> Any:
        """Makes `outputs` differentiable. With no input to lead to, a throwaway leaf still makes them require grad."""
        return _apply((self, call, outputs, saved), *(call.edges or [torch.empty(0, requires_grad=True)]))

    def expected(self) -> Request:
        """A loss usually gets the only gradient, and then what it saves serves the outputs that lead to it too."""
        freed = self.joint.rec.freed
        usable = [not (freed and self._reached_from(i)[0] & freed) for i in range(len(self.roots))]
        losses = [can and root.dim() == 0 for can, root in zip(usable, self.roots)]
        behind = reachable(node for node, loss in zip(self._root_nodes, losses) if loss)
        covered = all(node in behind for node, can in zip(self._root_nodes, usable) if can)
        given = zip(losses if covered else usable, self.roots, self.likely_gradients)
        return Request(tuple(_likely_kind(root, grad) if wanted else None for wanted, root, grad in given))

    def _reached_from(self, index: int) -> tuple[frozenset[Any], bool]:
        if index not in self._reach:
            nodes = reachable([self._root_nodes[index]], {edge.node for edge in self.edges})
            self._reach[index] = holders(nodes) | (nodes & self.joint.rec.freed), self._reaches_python(nodes)
        return self._reach[index]

    def add(self, trace: BackwardTrace, graph: fx.GraphModule | None = None) -> "Plan":
        plan, request = Plan(self, trace, graph), trace.request
        self._plans.setdefault((request.kinds, request.tracked, request.wanted, request.autocast), []).append(plan)
        return plan

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        call: Call = ctx.call
        kinds = tuple([support.kind_of(grad) for grad in grads])
        tracked = wanted = None
        if torch.is_grad_enabled():
            tracked = tuple([grad is not None and grad.requires_grad for grad in grads])
        if self.edges and (self._has_python or tracked is not None):
            wanted = tuple([node is not None and autograd.will_run(node) for node, _ in ctx.next_functions])
            wanted = None if all(wanted) else wanted
        key = kinds, tracked, wanted, support.autocast_state()
        tangents = [
            support.conform(grad, order) if kind is torch.Tensor else grad
            for grad, kind, order in zip(grads, kinds, self._orders)
            if kind is not None
        ]
        for plan in self._plans.get(key, ()):
            if loaded := plan.load(call, tangents):
                break
        else:
            plan = self._trace(Request(*key), call, grads)
            if not (loaded := plan.load(call, tangents)):
                raise RuntimeError("this backward pass assumes sizes or aliasing that its forward did not have")
        if not plan.holders.isdisjoint(call.spent):
            raise RuntimeError(_FREED)
        saved = list(call.saved if call.saved is not None else ctx.saved_tensors if plan.reads_saved else ())
        last = False
        if not autograd.graph_is_retained() and not call.released:
            call.spent |= plan.holders
            if last := not self._outlives(call.spent):
                ctx.maybe_clear_saved_tensors()
            elif call.saved is None:
                call.saved = tuple(saved or ctx.saved_tensors)
        gradients = plan.run(call, saved, *loaded)
        if last:
            call.release()
        return gradients if self.edges else [None]

    def _outlives(self, spent: frozenset[Any]) -> bool:
        """Whether eager could still run a backward that needs this call's state, from one output or another."""
        reaches = map(self._reached_from, range(len(self.roots)))
        return any((held or python) and held.isdisjoint(spent) for held, python in reaches)

    def _trace(self, request: Request, call: Call, grads: Sequence[Any]) -> "Plan":
        joint = self.joint
        with joint.lock:
            if call.released and any(self._reached_from(i) != (set(), False) for i, k in enumerate(request.kinds) if k):
                raise RuntimeError(_FREED)
            trace = BackwardTrace(joint.rec, len(self.earlier), request, call.context)
            try:
                trace.run(self.roots, grads, self.edges, joint.outside, {} if call.released else self._known(call))
                return self.add(trace)
            except Unsupported as error:
                raise RuntimeError(f"firesteel cannot compile this backward pass: {error.reason}") from None

    def _known(self, call: Call) -> dict[int, tuple[Any, TensorInput]]:
        rec = self.joint.rec
        lines = [f"return ({listed(tensor.original for tensor in rec.inputs.tensors)})"]
        reals = code.define("inputs", ["call"], lines, self.variables(), rec.names)(call)
        return {id(real): (real, tensor) for real, tensor in zip(reals, rec.inputs.tensors)}

    def variables(self, *latest: Inputs) -> dict[str, str]:
        """Where the generated code of a backward finds each input."""
        found = {name: f"call.args[{i}]" for i, name in enumerate(self.joint.rec.inputs.variables)}
        for level, inputs in enumerate((*self.earlier, *latest)):
            found |= {name: f"bound[{level}][{i}]" for i, name in enumerate(inputs.variables)}
        return found


def _likely_kind(root: torch.Tensor, grad: Any) -> Any:
    """Only a DTensor's gradient is sure to be a wrapper. With no guess at it, its backward is traced when it comes."""
    return support.kind_of(grad) if is_dtensor(type(root)) else torch.Tensor


class Plan:
    """One backward graph, compiled on first use, with the conditions under which it is right."""

    def __init__(self, derivative: Derivative, trace: BackwardTrace, graph: fx.GraphModule | None) -> None:
        self._derivative, self._joint, self._trace = derivative, derivative.joint, trace
        self.holders = trace.holders
        self._variables = derivative.variables(trace.inputs)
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
            raise RuntimeError(_FREED)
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
        return code.define("fits", ["call", "bound"], [*lines, "return True"], self._variables, rec.names)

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
        lines = [
            f"{names.of(support.check_version)}({place.path}, call.versions[{i}])"
            for i, place in enumerate(joint.outside)
            if place in trace.checked or place.storage in inputs
        ]
        with autograd.no_autocast(), torch.no_grad():
            compiled = joint.compile("backward", self._graph)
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
        roots = [fake for fake, _ in trace.results.roots]
        following = Derivative(self._joint, roots, edges, (*derivative.earlier, trace.inputs))

        def attach(call: Call, saved: Sequence[Any], bound: Any, outputs: Any, more_edges: Any) -> Any:
            later = copy.copy(call)
            later.saved, later.bound, later.spent, later.edges = saved, bound, frozenset(), (*call.edges, *more_edges)
            return following.attach(later, outputs, ())

        return attach


def _drop_unused_tensors(module: fx.GraphModule) -> list[bool]:
    """Removes the tensor inputs that a graph ignores, and says of each input whether it is still there."""
    used = []
    for node in module.graph.find_nodes(op="placeholder"):
        used.append(bool(node.users) or not isinstance(node.meta["val"], torch.Tensor))
        if not used[-1]:
            module.graph.erase_node(node)
    return used
