"""`scan`, `map` and `while_loop`. A body is traced once, whatever the number of rounds.

The backward of a loop is a loop too. Its body computes again what it needs of one round, from that round's state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firesteel.core.control_flow import while_loop_backward
from firesteel.core.layout import Spec
from firesteel.core.size import identity
from firesteel.torch_private import autograd
from firesteel.torch_private.fakes import pytree
from firesteel.tracing.recording import control
from firesteel.tracing.recording.control import INTEGERS, TracedBody, requires_grad
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import TracedStorage, has_value, value_of
from firesteel.tracing.recording.tape import Node, Subgraph, result_of

if TYPE_CHECKING:
    # A circle of types only: the recorder calls this module, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

aten = torch.ops.aten


def _is_inexact(value: object) -> bool:
    return isinstance(value, torch.Tensor | Spec) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _state(rec: "Recorder", item: object) -> Any:
    """What is known of a carried tensor or int in any round."""
    return value_of(item).spec.dense() if isinstance(item, torch.Tensor) else rec.tape.symbols.env.unbacked(int)


def _row(spec: Spec) -> Spec:
    return spec.viewed(spec.sizes[1:], spec.strides[1:], 0).dense()


def _parameter(rec: "Recorder", body: TracedBody, result: Any, differentiable: bool = False) -> Any:
    """Adds a parameter to a body, and returns the fake or the number that stands for it."""
    node = rec.tape.placeholder(result)
    if type(result) is Spec:
        storage = TracedStorage(node)
        storage.block = rec.tape.top  # so that a write to it is refused
        result = body.claim(rec.dispatcher.fake(storage.root).requires_grad_(differentiable))
    else:
        rec.tape.symbols.bind(result, node)
    body.parameters[node] = result
    return result


def _trace_round(
    rec: "Recorder", function: Callable[..., Any], carried: Sequence[Any], sliced: Sequence[torch.Tensor] = ()
) -> TracedBody:
    """A gradient may reach any carried float in a later round, so they all require one."""
    training = torch.is_grad_enabled()

    def arguments() -> list[Any]:
        body = rec.bodies[-1]
        state = [_parameter(rec, body, _state(rec, item), training and _is_inexact(item)) for item in carried]
        return state + [_parameter(rec, body, _row(value_of(x).spec), training and x.requires_grad) for x in sliced]

    return control.trace_body(rec, function, arguments)


def _require_steady(name: str, step: TracedBody, count: int) -> None:
    for before, after in zip([*step.parameters][:count], map(result_of, step.outputs)):
        if type(before.result) is Spec and type(after) is Spec:
            if before.result.key[0::2] == after.key[0::2]:
                continue
        elif type(before.result) is not Spec and type(after) in INTEGERS:
            continue
        raise Unsupported("unsupported-operator", f"the body of {name} changes a size or a dtype of what it carries")


@dataclass
class _TracedLoop:
    """`operands` are the `count` carried values, and then the tensors that a scan takes rows from."""

    rec: "Recorder"
    step: TracedBody
    operands: Sequence[Any]
    count: int
    test: TracedBody | None = None
    trains: bool = False
    first: Sequence[Any] = ()  # the nodes of the operands
    kept: Sequence[tuple[Node, Node]] = ()  # nodes of the body, each with a node that has its values in all rounds
    rounds: Node | None = None

    def record(self) -> Sequence[Any]:
        tensors = [*self.operands, *self.step.leaves]
        self.trains = torch.is_grad_enabled() and any(map(requires_grad, tensors))
        results: Sequence[Any] = self.rec.call(_LoopFunction.apply, (self, *tensors), {})
        return results


class _LoopFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: _TracedLoop, *operands: Any) -> tuple[Any, ...]:
        rec, ctx.loop = loop.rec, loop
        ctx.set_materialize_grads(False)
        loop.first = [control.output_of(rec, item) for item in loop.operands]
        results = _record_scan(loop) if loop.test is None else _record_while(loop, loop.test)
        used = set(control.captured(rec, [loop.step]))
        inputs = [tensor.fake for tensor in rec.inputs.plain_tensors() if tensor.node in used]
        computed = [rec.dispatcher.fakes_for(node) for node in used if type(node.result) is Spec and node.inputs]
        ctx.save_for_backward(*filter(has_value, operands), *inputs, *computed)
        ctx.mark_non_differentiable(*[r for r in results if has_value(r) and not _is_inexact(r)])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("unsupported-operator", "the gradient of a loop cannot be differentiated again")
        return None, *_record_backward(ctx.loop, grads, ctx.needs_input_grad[1:])


def _record_backward(loop: _TracedLoop, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The reversed loop carries the gradients of the state, and the sums so far for the tensors from outside."""
    rec, step, tape = loop.rec, loop.step, loop.rec.tape
    leaves = [*step.parameters.values(), *step.leaves.values()]
    state = [i for i in range(loop.count) if _is_inexact(leaves[i])]
    rows = [i for i in range(loop.count, len(loop.operands)) if wanted[i]]
    outer = [i for i in range(len(loop.operands), len(leaves)) if wanted[i]]
    stacked = [i for i in range(loop.count, len(grads)) if grads[i] is not None]

    def output(place: int, gradient: torch.Tensor | None) -> Node:
        spec = value_of(leaves[place]).spec
        given = torch.zeros(spec.sizes, dtype=spec.dtype, device=spec.device) if gradient is None else gradient
        node: Node = control.output_of(rec, given)
        node.result = spec.dense()
        return node

    with tape.inside(branch=True) as block:
        block.backward = True  # which may read what the forward body made
        back = TracedBody(block, earlier=step)
        sums = {i: _parameter(rec, back, value_of(leaves[i]).spec.dense()) for i in (*state, *outer)}
        seeds = {i: sums[i] for i in state} | {i: _parameter(rec, back, _state(rec, step.results[i])) for i in stacked}
        seeds = {i: seed for i, seed in seeds.items() if requires_grad(step.results[i])}
        places, found = [*state, *outer, *rows], {}
        if seeds and places:
            roots, targets = [step.results[i] for i in seeds], [leaves[i] for i in places]
            found = dict(zip(places, autograd.run_engine(roots, [*seeds.values()], targets, True, False, True)))
        found |= {i: sums[i] if found.get(i) is None else sums[i] + found[i] for i in outer}
        back.outputs = [output(i, found.get(i)) for i in places]
        block.backward = block.parent is not None and block.parent.backward
    last = [output(i, grads[i] if i in state else None) for i in (*state, *outer)]

    if loop.test is None:
        given = [(node, rec.dispatcher.read(grads[i])) for node, i in zip([*back.parameters][len(last) :], stacked)]
        given += [*zip([*step.parameters][loop.count :], loop.first[loop.count :]), *loop.kept]
        parameters = [*[*back.parameters][: len(last)], *(node for node, _ in given)]
        parts = _scan_node(rec, back, parameters, last, [_reversed(rec, whole) for _, whole in given])
        parts[len(last) :] = [_reversed(rec, part) for part in parts[len(last) :]]
    else:
        others = control.captured(rec, [step, back])
        graphs = (
            Subgraph([*step.parameters, *others], step.outputs, []),
            Subgraph([*back.parameters, *step.parameters, *others], back.outputs, back.block.effects),
        )
        args = (*graphs, loop.rounds, tuple(loop.first), tuple(last), tuple(others))
        node = control.append(rec, while_loop_backward, args, [each.result for each in last], [back])
        parts = [*tape.unpack(node)]
    gradients = dict(zip(places, map(rec.dispatcher.fakes_for, parts)))
    return [gradients.get(i) if wish else None for i, wish in enumerate(wanted)]


def _reversed(rec: "Recorder", node: Node) -> Node:
    flipped = rec.tape.call(aten.flip.default, node, [0])
    return rec.tape.call(aten.clone.default, flipped, memory_format=torch.contiguous_format)


def _scan_node(
    rec: "Recorder", body: TracedBody, parameters: Sequence[Node], first: Sequence[Node], sliced: Sequence[Node]
) -> list[Node]:
    """The nodes of the last state, and then of the body's other outputs with a row for each round."""
    length, others = sliced[0].result.sizes[0], control.captured(rec, [body], given=parameters)
    results = [node.result for node in first]
    for spec in (node.result for node in body.outputs[len(first) :]):
        if control.has_inner_size(rec, [body], spec):
            raise Unsupported("unsupported-operator", "the rounds of a loop give tensors whose sizes depend on data")
        results.append(spec.viewed([length, *spec.sizes], [0, *spec.strides], 0).dense())
    graph = Subgraph([*parameters, *others], body.outputs, body.block.effects)
    args = (graph, [*first], [*sliced], tuple(others))
    return [*rec.tape.unpack(control.append(rec, torch.ops.higher_order.scan, args, results, [body]))]


def _record_scan(loop: _TracedLoop) -> list[torch.Tensor]:
    """For the backward it also stacks each round's state, and what a round cannot compute twice: its random numbers."""
    rec, step, tape = loop.rec, loop.step, loop.rec.tape
    parameters, visible, kept = [*step.parameters], len(step.outputs), []
    if loop.trains:
        kept = parameters[: loop.count] + [node for each in step.block.effects for node in tape.drawing.get(each, ())]
        if not all(node.result.is_contiguous for node in kept):
            raise Unsupported("unsupported-operator", "a gradient needs random numbers that a loop draws out of order")
        with tape.reopened(step.block):
            step.outputs += [tape.call(aten.clone.default, node) for node in kept]
    parts = _scan_node(rec, step, parameters, loop.first[: loop.count], loop.first[loop.count :])
    loop.kept = [*zip(kept, parts[visible:])]
    return [rec.dispatcher.fakes_for(part) for part in parts[:visible]]


def scan(rec: "Recorder", function: Callable[..., Any], first: Sequence[Any], sliced: Sequence[Any]) -> Any:
    """`function(*state, *rows)` returns a tree: the next state, and then what is stacked. `map` has no state."""
    if not sliced or not all(map(has_value, (*first, *sliced))):
        raise Unsupported("unsupported-operator", "scan and map go over plain tensors only")
    length = sliced[0].shape[0]
    rec.check(length > 0, "scan and map need at least one row")
    for tensor in sliced[1:]:
        if identity(tensor.shape[0]) != identity(length):
            rec.check(tensor.shape[0] == length, "the tensors of scan and map must have as many rows")
    step = _trace_round(rec, function, first, sliced)
    given = step.results
    if len(given) < len(first) or not all(has_value(r) or (r is None and i >= len(first)) for i, r in enumerate(given)):
        raise Unsupported("unsupported-operator", "the body of scan or map returns something other than tensors")
    step.results, step.outputs = ([each for each in part if each is not None] for part in (given, step.outputs))
    _require_steady("scan", step, len(first))
    results = iter(_TracedLoop(rec, step, [*first, *sliced], len(first)).record())
    return pytree.tree_unflatten([None if each is None else next(results) for each in given], step.structure)


def _record_while(loop: _TracedLoop, test: TracedBody) -> list[Any]:
    """For the backward it also counts the rounds."""
    rec, step, tape = loop.rec, loop.step, loop.rec.tape
    first, outputs, counter = [*loop.first], [*step.outputs], []
    if loop.trains:
        if any(effect in tape.drawing for effect in step.block.effects):
            reason = "the gradient of torch.while_loop would repeat its random numbers or custom operators"
            raise Unsupported("unsupported-operator", reason)
        first.append(tape.call(aten.zeros.default, [], dtype=torch.int64, device=torch.device("cpu")))
        with tape.reopened(step.block):
            counter.append(tape.placeholder(first[-1].result))
            outputs.append(tape.call(aten.add.Tensor, counter[0], 1))
    others = control.captured(rec, [test, step])
    graphs = (
        Subgraph([*test.parameters, *counter, *others], test.outputs, test.block.effects),
        Subgraph([*step.parameters, *counter, *others], outputs, step.block.effects),
    )
    states = [*(_state(rec, item) for item in loop.operands), *(node.result for node in counter)]
    args = (*graphs, tuple(first), tuple(others))
    node = control.append(rec, torch.ops.higher_order.while_loop, args, states, [test, step])
    loop.rounds = tape.item(node, loop.count) if counter else None
    return [*rec.dispatcher.fakes_for(node)][: loop.count]


def while_loop(
    rec: "Recorder", cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Sequence[Any]
) -> Any:
    first, structure = pytree.tree_flatten(tuple(carried))
    if not all(has_value(item) or type(item) in INTEGERS for item in first):
        raise Unsupported("unsupported-operator", "torch.while_loop carries something other than tensors and ints")

    def traced(function: Callable[..., Any]) -> TracedBody:
        return _trace_round(rec, lambda *state: function(*pytree.tree_unflatten(state, structure)), first)

    test, step = traced(cond_fn), traced(body_fn)
    if len(step.outputs) != len(first) or len(test.outputs) != 1:
        raise RuntimeError("the body of torch.while_loop must return one value for each that is carried")
    _require_steady("torch.while_loop", step, len(first))
    return pytree.tree_unflatten(_TracedLoop(rec, step, first, len(first), test).record(), structure)
