"""Treats some inputs as constants: moves work onto them, and marks all that follows from them alone."""

import operator
from collections.abc import Collection

import torch
from torch import fx

from firesteel.core import events
from firesteel.core.nodes import base, has_effect, is_frozen, is_view
from firesteel.operators import lookup
from firesteel.passes.driver import Rewriter
from firesteel.passes.values import symbols, tensors, value
from firesteel.passes.weight_folding import fold_into_weights, merge_gemms

_SMALL = 1 << 16  # bytes; a constant may be this much larger than what it is made from


@events.stage("passes")
def freeze(gm: fx.GraphModule, positions: Collection[int]) -> fx.GraphModule:
    """A simplified graph in which the inputs at `positions`, if they are on the CPU and not written, are frozen."""
    rewriter = Rewriter.of_copy(gm)
    graph = rewriter.graph
    written = {base(node) for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta["frozen"] = position in positions and node not in written and _is_fixed(node)
    for rule in (fold_into_weights, merge_gemms):
        _mark(graph)
        rewriter.sweep([rule])
    _mark(graph)
    return rewriter.module()


def _is_fixed(node: fx.Node) -> bool:
    results = list(tensors(value(node)))
    plain = all(tensor.device.type == "cpu" and tensor.layout == torch.strided for tensor in results)
    return bool(results) and plain and not symbols(value(node))


def _bytes(node: fx.Node) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors(value(node)))


def _mark(graph: fx.Graph) -> None:
    """Each call returns new memory, so an output is not frozen. Nor is what grows, such as a dequantised weight."""
    returned = {base(node) for node in graph.output_node().all_input_nodes}
    constant: set[fx.Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op == "placeholder":
            constant.update([node] if is_frozen(node) else [])
            continue
        builtin = node.target is operator.getitem or getattr(node.target, "namespace", None) in ("aten", "prims")
        computable = node.op == "get_attr" or (
            builtin and not has_effect(node) and not lookup(node.target).uninitialised
        )
        if computable and constant.issuperset(operands) and _is_fixed(node) and base(node) not in returned:
            held = sum(map(_bytes, set(map(base, operands))))
            if node.op == "get_attr" or is_view(node) or _bytes(node) <= held + _SMALL:
                constant.add(node)
        node.meta["frozen"] = node in constant and any(map(is_frozen, operands))
    # What needs no input at all is better left a formula in a loop, unless a frozen node reads it.
    for node in reversed(graph.nodes):
        if node in constant and any(map(is_frozen, node.users)):
            node.meta["frozen"] = True
    # Frozen nodes come first, where a rule can use them for any other.
    first = next(node for node in graph.nodes if node.op != "placeholder" and not is_frozen(node))
    for node in [node for node in graph.nodes if is_frozen(node) and node > first]:
        first.prepend(node)
