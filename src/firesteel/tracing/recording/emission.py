"""From nodes of the tape to a `torch.fx` graph in the functional form that back ends take."""

from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core.layout import Spec
from firesteel.core.trees import mapped
from firesteel.torch_private.fx import add_node, graph_module
from firesteel.tracing.recording.tape import CONSTANT, PLACEHOLDER, Node, Subgraph, Tape, ancestors

aten = torch.ops.aten


def needed(tape: Tape, roots: Sequence[object], given: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, down to those `given`, with the nodes that define the symbols in their sizes."""
    roots = list(roots)
    while True:
        nodes = ancestors(roots, stop=given.__contains__)
        if not tape.symbolic:
            return nodes
        from firesteel.tracing.recording.symbols import symbols_in

        bindings = tape.symbols.bindings
        definitions = {bindings[s] for s in symbols_in([n.result for n in nodes]) if s in bindings}
        if definitions <= set(nodes):
            return nodes
        roots += definitions


def emit(
    tape: Tape,
    placeholders: Sequence[Node],
    outputs: Sequence[Any],
    effects: Sequence[Node],
    writes: Sequence[tuple[Node, Node]] = (),
) -> fx.GraphModule:
    """`writes` pairs a placeholder with its new contents."""
    graph = fx.Graph()
    attributes: dict[str, object] = {}
    made: dict[Node, fx.Node] = {}
    fakes: dict[Hashable, torch.Tensor] = {}

    def shared_fake(result: object) -> object:
        """Results with one layout have one fake: it is only a description, and costly to make."""
        if type(result) is not Spec:
            return result
        if (fake := fakes.get(result.key)) is None:
            fake = fakes[result.key] = tape.inference.fake(result)
        return fake

    def annotate(target: fx.Node, node: Node) -> fx.Node:
        target.meta["val"] = mapped(tape.inference.fake if node.op == PLACEHOLDER else shared_fake, node.result)
        if node.source is not None:
            target.meta["source"] = node.source
        if node.block.backward:
            target.meta["backward"] = True
        elif node.recompute:
            target.meta["recompute"] = node.recompute
        return target

    def attribute(value: object, stem: str) -> fx.Node:
        name = f"{stem}{len(attributes)}"
        attributes[name] = value
        return graph.create_node("get_attr", name)

    def operand(arg: Any) -> Any:
        if type(arg) is Subgraph:
            return attribute(emit(tape, arg.parameters, arg.outputs, arg.effects), "subgraph")
        return made[arg] if type(arg) is Node else arg

    with torch.inference_mode(False):
        for index, node in enumerate(placeholders):
            made[node] = annotate(graph.placeholder(f"arg{index}"), node)
        for node in needed(tape, [*outputs, *effects, *(new for _, new in writes)], made):
            if node in made:
                continue
            if node.same_as is not None:
                made[node] = made[node.same_as]
            elif node.op == CONSTANT:
                made[node] = annotate(attribute(node.args[0], "constant"), node)
            else:
                assert node.op != PLACEHOLDER, f"the graph needs {node.path}, which it is not given"
                args, kwargs = mapped(operand, node.args), mapped(operand, node.kwargs)
                name = getattr(node.op, "overloadpacket", node.op).__name__
                made[node] = annotate(add_node(graph, "call_function", node.op, args, kwargs, name), node)
        for target, new in writes:
            annotate(graph.call_function(aten.copy_.default, (made[target], made[new])), target)
    graph.output(tuple(map(operand, outputs)))
    return graph_module(attributes, graph)
