"""Writes the function that runs one backward graph on what a call of the forward left."""

from collections.abc import Sequence

import torch
from torch import fx

from firesteel.core.emitter import tuple_text
from firesteel.core.layout import Spec
from firesteel.core.wrappers import BackwardSpec, NodeSpec, SavedValues
from firesteel.torch_private import autograd
from firesteel.tracing.autodiff.backward_trace import BackwardTrace
from firesteel.tracing.autodiff.conditions import backward_checks
from firesteel.tracing.autodiff.joint import Joint
from firesteel.tracing.autodiff.nodes import TracedNode
from firesteel.tracing.recording.gradients import edge_of
from firesteel.tracing.recording.inputs import TensorInput


def describe_backward(
    joint: Joint,
    number: int,
    trace: BackwardTrace,
    saved: SavedValues,
    graph: fx.GraphModule,
    recomputed: Sequence[int],
) -> BackwardSpec:
    """`graph` takes the saved values, the forward's inputs at `recomputed`, and its own. It loses the unused ones."""
    rec, node, results = joint.rec, joint.nodes[number], trace.results
    variables = {name: f"call.args[{i}]" for i, name in enumerate(rec.inputs.variables)}
    for level, inputs in enumerate((*node.earlier, trace.inputs)):
        variables |= {name: f"bound[{level}][{i}]" for i, name in enumerate(inputs.variables)}
    # Python may compare identities, and so needs the user's own objects.
    originals = {name: f"call.original({i})" for i, name in enumerate(rec.inputs.variables) if node.has_python}
    checks = backward_checks(trace, variables | originals, joint.checked_sizes)
    fits = rec.names.function("fits", ["call", "bound"], [*checks, "return True"]) if checks else None

    used = _drop_unused_tensors(graph)
    lines, following = _graph_call(joint, node, trace, saved, used, recomputed), None
    lines += results.before
    if trace.bumped:
        lines.append(f"{rec.names.name(autograd.bump_versions)}({tuple_text(trace.bumped)})")
    if results.roots:
        tracked = [tensor for tensor in trace.inputs.tensors if tensor.requires_grad]
        following = _next_node(joint, node, trace, tracked)
        edges, outputs = tuple_text(t.path for t in tracked), tuple_text(data for _, data in results.roots)
        lines.append(f"bound = (*bound[:-1], (*bound[-1], {', '.join(trace.drawn.values())}))")
        lines.append(f"d = derivative.attach(call.continued(saved, bound, {edges}), {outputs}, ())")
    lines += [*results.after, f"return {tuple_text(trace.gradients)}, {tuple_text(trace.extras)}"]
    run = rec.names.function("backward", ["call", "saved", "bound"], [line.format_map(variables) for line in lines])
    reads_saved = any(used[: saved.tensors]) or trace.request.tracked is not None
    reads_call = bool(trace.holders or trace.plan or reads_saved or recomputed or trace.touched)
    python = trace.plan.function if trace.plan else None
    return BackwardSpec(trace.request, node.bits(trace.holders), reads_saved, reads_call, python, fits, run, following)


def _graph_call(
    joint: Joint,
    node: TracedNode,
    trace: BackwardTrace,
    saved: SavedValues,
    used: list[bool],
    recomputed: Sequence[int],
) -> list[str]:
    """Lines that check what the user may have changed since the forward, and leave the graph's results in `r`."""
    forward = joint.rec.inputs.placeholders
    count = len(used) - len(recomputed) - len(trace.placeholders)
    arguments = [f"saved[{i}]" if i < saved.tensors else f"call.numbers[{i - saved.tensors}]" for i in range(count)]
    arguments += [f"call.old[{i}]" if i in joint.copied else forward[i].path for i in recomputed]
    arguments += [own.path + ".data" * (own in trace.unversioned) for own in trace.placeholders]

    read = {forward[i] for i in recomputed if i not in joint.copied}
    inputs = {tensor.storage for tensor in joint.rec.inputs.plain_tensors() if tensor.node in read}
    if any(storage.writes for storage in inputs):
        raise RuntimeError("this backward pass needs the old contents of a tensor that the compiled forward wrote")
    checked = trace.checked if node.has_python else trace.touched
    lines = [
        f"check_version({place.path}, call.versions[{i}])"
        for i, place in enumerate(joint.outside)
        if place in checked or place.storage in inputs
    ]
    exposed = [arguments[i] for i in saved.exposed if used[i]]
    exposed += [source.path for source in forward if source in read and type(source.result) is Spec]
    exposed += [place.path for place, live in trace.live.items() if live in trace.placeholders]
    if exposed:
        lines.append(f"check_memory({', '.join(exposed)})")
    lines.append(f"inputs = [{', '.join(argument for argument, is_used in zip(arguments, used) if is_used)}]")
    if not trace.results.roots:
        lines.append("saved.clear()")
    return lines + trace.results.graph_call(["inputs"])


def _next_node(joint: Joint, node: TracedNode, trace: BackwardTrace, tracked: Sequence[TensorInput]) -> NodeSpec:
    """Under `create_graph`, gradients depend on the forward's inputs and on the incoming gradients."""
    rec = joint.rec
    with rec.recording():
        edges = [*node.edges, *(edge_of(tensor.fake) for tensor in tracked)]
    with rec.tape.inside(backward=True):
        for position, drawn in enumerate(trace.drawn, -len(trace.drawn)):
            drawn.same_as = rec.tape.placeholder(drawn.result, f"bound[{len(node.earlier)}][{position}]")
    roots = [fake for fake, _ in trace.results.roots]
    joint.nodes.append(TracedNode(rec, len(joint.nodes), roots, edges, (*node.earlier, trace.inputs)))
    return joint.nodes[-1].spec


def _drop_unused_tensors(module: fx.GraphModule) -> list[bool]:
    """Removes the tensor inputs that a graph ignores, and says of each input whether it is still there."""
    used = []
    for node in module.graph.find_nodes(op="placeholder"):
        used.append(bool(node.users) or not isinstance(node.meta["val"], torch.Tensor))
        if not used[-1]:
            module.graph.erase_node(node)
    return used
