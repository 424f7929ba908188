"""Subgraphs, each traced in a block of its own, and `torch.cond`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from firesteel.core import faults
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC, identity
from firesteel.operators import lookup
from firesteel.torch_private import autograd, fakes
from firesteel.torch_private.fakes import pytree
from firesteel.torch_private.sizes import expression_of
from firesteel.tracing.recording.emission import needed
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import has_value, value_of
from firesteel.tracing.recording.tape import CONSTANT, PLACEHOLDER, Node, Subgraph, TapeBlock, result_of

if TYPE_CHECKING:
    # A circle of types only: the recorder calls this module, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

aten = torch.ops.aten
INTEGERS = (int, torch.SymInt)


@dataclass(eq=False)
class TracedBody:
    """One traced branch or loop body. Outer tensors that require grad are seen in it through leaves of its own."""

    block: TapeBlock
    leaves: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    parameters: dict[Node, Any] = field(default_factory=dict)  # of a loop, each with its fake or number
    results: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    structure: Any = None
    earlier: "TracedBody | None" = None  # the forward branch that a backward branch recomputes

    def localised(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(self.localised, arg))
        if type(arg) is dict:
            return {name: self.localised(item) for name, item in arg.items()}
        if not isinstance(arg, torch.Tensor) or not arg.requires_grad or not has_value(arg):
            return arg
        if arg not in self.leaves:
            if value_of(arg).storage.block is self.block or arg.__dict__.get("_firesteel_body") is self.block:
                return arg
            self.leaves[arg] = self.claim(arg.detach().requires_grad_())
        return self.leaves[arg]

    def claim(self, result: Any) -> Any:
        """Notes that a tensor was made in this body, though its memory may be older."""
        if isinstance(result, torch.Tensor):
            result.__dict__["_firesteel_body"] = self.block
        return result

    def owns(self, node: Node) -> bool:
        if node.op == PLACEHOLDER and node.path:
            return False
        return node.block is self.block or node.op == CONSTANT or bool(self.earlier and self.earlier.owns(node))


def trace_body(rec: "Recorder", function: Callable[..., Any], arguments: Callable[[], Sequence[Any]]) -> TracedBody:
    with rec.tape.inside(branch=True) as block:
        body = TracedBody(block)
        rec.bodies.append(body)
        try:
            args = pytree.tree_map(lambda arg: rec.call(_same, (arg,), {}), tuple(arguments()))
            results, body.structure = pytree.tree_flatten(function(*args))
            body.results = [rec.call(_same, (result,), {}) for result in results]
        finally:
            rec.bodies.pop()
        with rec.recording():
            body.outputs = [output_of(rec, result) for result in body.results]
    return body


def _same(value: Any) -> Any:
    return value


def output_of(rec: "Recorder", result: Any) -> Any:
    """Tensors leave a body dense and in memory of their own."""
    if not isinstance(result, torch.Tensor):
        return rec.tape.operand(result)
    if not has_value(result):
        raise Unsupported("unsupported-tensor", "a tensor subclass leaves a branch or loop body")
    return rec.tape.call(aten.clone.default, rec.dispatcher.read(result), memory_format=torch.contiguous_format)


class _Outside:
    def __init__(self, body: TracedBody, given: Sequence[Node]) -> None:
        self._body, self._given = body, set(given)

    def __contains__(self, node: object) -> bool:
        return node in self._given or not (isinstance(node, Node) and self._body.owns(node))


def captured(rec: "Recorder", bodies: Sequence[TracedBody], given: Sequence[Node] = ()) -> list[Node]:
    """The outer nodes that the bodies use, if they are `given` the values of some of their own."""
    found: set[Node] = set()
    for body in bodies:
        nodes = needed(rec.tape, [*body.outputs, *body.block.effects], _Outside(body, given))
        found |= {node for node in nodes if not body.owns(node)}
        for node in nodes:
            if body.earlier and body.earlier.owns(node) and node in rec.tape.drawing and node not in given:
                if not isinstance(node.op, fakes.OpOverload) or lookup(node.op).draws_random(node.args, node.kwargs):
                    raise Unsupported("unsupported-operator", "a gradient needs a random number drawn in a branch")
    return sorted(found, key=lambda node: node.serial)


def has_inner_size(rec: "Recorder", bodies: Sequence[TracedBody], result: Any) -> bool:
    """Whether a Spec or a number has a symbol that means nothing outside the bodies."""
    numbers = result.sizes if type(result) is Spec else [result]
    symbols = {s for number in numbers if isinstance(number, SYMBOLIC) for s in expression_of(number).free_symbols}
    return any(body.owns(rec.tape.symbols.bindings[s]) for s in symbols for body in bodies)


def append(rec: "Recorder", op: object, args: object, results: Sequence[Any], bodies: Sequence[TracedBody]) -> Node:
    """Records a control-flow operator, which has the effects of its bodies."""
    tape, effects = rec.tape, [effect for body in bodies for effect in body.block.effects]
    node = tape.append(op, args, {}, tuple(results), effect=bool(effects))
    if any(effect in tape.drawing for effect in effects):
        tape.drawing[node] = []
    if tape.symbolic:
        tape.symbols.bind_results(node, always=True)
    return node


def _merged(rec: "Recorder", bodies: Sequence[TracedBody], a: Any, b: Any) -> Any:
    """What is known of a result that is `a` in one branch and `b` in the other."""

    def size(m: Any, n: Any, least: int | None = 0) -> Any:
        if identity(m) == identity(n) and not has_inner_size(rec, bodies, m):
            return m
        return rec.tape.symbols.env.unbacked(int, least)

    if type(a) is Spec and type(b) is Spec:
        if (len(a.sizes), a.dtype, a.device) != (len(b.sizes), b.dtype, b.device):
            raise Unsupported("unsupported-operator", f"the branches of torch.cond return unlike tensors: {a}, {b}")
        return a.viewed([*map(size, a.sizes, b.sizes)], a.strides, 0).dense()
    if type(a) in INTEGERS and type(b) in INTEGERS:
        symbols = rec.tape.symbols
        return size(a, b, 0 if symbols.known(a >= 0) and symbols.known(b >= 0) else None)
    if type(a) is type(b) and type(a) is not Spec and not isinstance(a, SYMBOLIC) and a == b:
        return a
    raise Unsupported("unsupported-operator", "the branches of torch.cond return values that cannot be merged")


def _record_cond(rec: "Recorder", predicate: Any, bodies: Sequence[TracedBody]) -> list[Any]:
    merged = [_merged(rec, bodies, result_of(a), result_of(b)) for a, b in zip(bodies[0].outputs, bodies[1].outputs)]
    varying = [i for i, m in enumerate(merged) if type(m) is Spec or isinstance(m, SYMBOLIC)]
    others = captured(rec, bodies)
    graphs = [Subgraph(others, [body.outputs[i] for i in varying], body.block.effects) for body in bodies]
    args = (predicate, *graphs, tuple(others))
    node = append(rec, torch.ops.higher_order.cond, args, [merged[i] for i in varying], bodies)
    for i, result in zip(varying, rec.dispatcher.fakes_for(node)):
        merged[i] = result
    return merged


def cond(
    rec: "Recorder", predicate: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    if isinstance(predicate, torch.Tensor):
        if rec.decide(predicate.numel() != 1):
            raise RuntimeError("the predicate of torch.cond must have exactly one element")
        chooser = rec.call(lambda t: rec.dispatcher.read(t if t.dtype == torch.bool else t != 0), (predicate,), {})
    elif isinstance(predicate, SYMBOLIC):
        chooser = rec.tape.operand(rec.arithmetic(bool, predicate))
    else:
        chooser = bool(predicate)
    if type(chooser) is not Node:
        return (true_fn if chooser else false_fn)(*operands)
    try:
        bodies = [trace_body(rec, function, lambda: operands) for function in (true_fn, false_fn)]
    except Exception as error:
        faults.reraise_unless_refusal(error)
        # A branch may make sense only for the sizes that take it.
        if isinstance(predicate, torch.Tensor) or not rec.tape.symbols.is_backed(predicate):
            raise
        return (true_fn if rec.decide(predicate) else false_fn)(*operands)
    if bodies[0].structure != bodies[1].structure:
        raise Unsupported("unsupported-operator", "the branches of torch.cond return different structures")
    outer = list({**bodies[0].leaves, **bodies[1].leaves})
    results = rec.call(_Cond.apply, (_Branches(rec, chooser, bodies, outer), *outer), {})
    return pytree.tree_unflatten(results, bodies[0].structure)


@dataclass
class _Branches:
    rec: "Recorder"
    chooser: Node
    bodies: Sequence[TracedBody]
    outer: list[torch.Tensor]


def requires_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Cond(torch.autograd.Function):
    """Its backward is another `cond`, whose branches recompute what they need of the forward ones."""

    @staticmethod
    def forward(ctx: Any, branches: _Branches, *outer: torch.Tensor) -> tuple[Any, ...]:
        ctx.branches = branches
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outer)
        results = _record_cond(branches.rec, branches.chooser, branches.bodies)
        flows = [any(map(requires_grad, pair)) for pair in zip(*(body.results for body in branches.bodies))]
        ctx.mark_non_differentiable(*[r for r, flow in zip(results, flows) if isinstance(r, torch.Tensor) and not flow])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        branches, rec = ctx.branches, ctx.branches.rec
        if torch.is_grad_enabled():
            raise Unsupported("unsupported-operator", "the gradient of torch.cond cannot be differentiated again")
        bodies = []
        for forward in branches.bodies:
            with rec.tape.inside(branch=True) as block:
                block.backward = True
                found = _branch_gradients(forward, grads)
                totals = [torch.zeros_like(t) if found.get(t) is None else found[t] for t in branches.outer]
                bodies.append(TracedBody(block, outputs=[output_of(rec, total) for total in totals], earlier=forward))
                for total, tensor in zip(bodies[-1].outputs, branches.outer):
                    total.result = value_of(tensor).spec.dense()
                block.backward = block.parent is not None and block.parent.backward
        return None, *_record_cond(rec, branches.chooser, bodies)


def _branch_gradients(body: TracedBody, grads: Sequence[Any]) -> dict[torch.Tensor, Any]:
    pairs = [(root, grad) for root, grad in zip(body.results, grads) if grad is not None and requires_grad(root)]
    if not pairs or not body.leaves:
        return {}
    roots = [root for root, _ in pairs]
    seeds = [
        grad if value_of(grad).spec.key[0] == value_of(root).spec.key[0] else _resized(grad, root)
        for root, grad in pairs
    ]
    return dict(zip(body.leaves, autograd.run_engine(roots, seeds, [*body.leaves.values()], True, False, True)))


def _resized(grad: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
    """In its own branch, a merged size is the size that the branch made."""
    spec = value_of(root).spec.dense()
    return aten.as_strided.default(grad.contiguous(), spec.sizes, spec.strides)
