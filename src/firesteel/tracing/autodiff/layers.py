"""Outputs that were computed from other outputs, such as a loss from logits.

In eager the loss's gradient passes through the logits, where a hook, `retain_grad` or `autograd.grad` can see it. So
the outputs are sorted into layers, each with an autograd node that leads to the next. These nodes normally only collect
gradients, and the last runs one backward graph for them all. One whose next layer is being watched also works out the
gradients there, and those then replace the ones that the last graph would compute.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from firesteel.torch_private import autograd

_MOST_GROUPS = 8


class Group(NamedTuple):
    """Outputs that share autograd nodes, by layer, and the program's edges that they lead to; all by position."""

    layers: list[list[int]]
    edges: list[int]


def group_outputs(root_edges: Sequence[Any], edges: Sequence[Any], nodes: set[Any]) -> list[Group]:
    """Keeps apart outputs that have no history in common, since a backward from one must not use up the other's."""
    ends = {edge.node for edge in edges}
    leader = {node: node for node in nodes}

    def find(node: Any) -> Any:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    links = [(node, link) for node in nodes - ends for link in node.next_functions if link[0] in leader]
    for node, (following, _) in links:
        if following not in ends:
            leader[find(node)] = find(following)
    reached: dict[Any, set[Any]] = {find(edge.node): set() for edge in root_edges}
    for node, (following, _) in links:
        if following in ends:
            reached[find(node)].add(following)
    # Leaves have no history to use up, so outputs that differ only in those may share a backward graph.
    histories = {top: frozenset(n for n in found if autograd.creation_order(n) >= 0) for top, found in reached.items()}
    depths = _depths(root_edges, nodes)
    kinds = [histories[find(edge.node)] for edge in root_edges]
    if len(set(kinds)) > _MOST_GROUPS:
        kinds = [frozenset()] * len(kinds)
    groups = []
    for kind in dict.fromkeys(kinds):
        members = [index for index, own in enumerate(kinds) if own == kind]
        wanted = set().union(*(reached[find(root_edges[index].node)] for index in members))
        layers = [[i for i in members if depths[i] == depth] for depth in sorted({depths[i] for i in members})]
        groups.append(Group(layers, [position for position, edge in enumerate(edges) if edge.node in wanted]))
    return groups


def _depths(root_edges: Sequence[Any], nodes: set[Any]) -> list[int]:
    """An output is deeper than every output that was computed from it."""
    at_node: dict[Any, list[int]] = {}
    for index, edge in enumerate(root_edges):
        at_node.setdefault(edge.node, []).append(index)
    depths = [0] * len(root_edges)
    below = dict.fromkeys(nodes, 0)  # the least depth of an output that a node was computed from
    for node in sorted(nodes, key=autograd.creation_order, reverse=True):
        depth = max([below[node], *(depths[index] + 1 for index in at_node.get(node, ()))])
        for following, number in node.next_functions:
            if following in below:
                below[following] = max(below[following], depth)
                for index in at_node.get(following, ()):
                    if root_edges[index].output_nr == number:
                        depths[index] = max(depths[index], depth)
    return depths


@dataclass
class Collected:
    """The gradients that one backward pass has brought so far."""

    grads: list[Any]
    complete: set[int] = field(default_factory=set)  # outputs whose gradient includes what earlier layers give them


def collect(last: Any, layer: Sequence[int], grads: Sequence[Any]) -> Collected:
    """Adds one layer's gradients to those kept on `last`, the context of the last layer's node."""
    passes = last.call.collected
    if (found := passes.get(task := autograd.running_pass())) is None:
        found = passes[task] = Collected([None] * len(last.derivative.roots))
    for index, grad in zip(layer, grads):
        found.grads[index] = grad
    return found


class CompiledLayer(torch.autograd.Function):
    """The node of a layer other than the last."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, int, Sequence[Any]], *following: torch.Tensor) -> Any:
        ctx.last, ctx.depth, outputs = parts
        ctx.following = following
        ctx.set_materialize_grads(False)
        # The last node may have saved one of these, and must not come to point at this node through it.
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        derivative = ctx.last.derivative
        layer, next_layer = ctx.last.group.layers[ctx.depth : ctx.depth + 2]
        collected = collect(ctx.last, layer, grads)
        asked = autograd.requested_inputs()
        watched = [index for index, tensor in zip(next_layer, ctx.following) if _is_watched(tensor, asked)]
        if not autograd.graph_is_retained():
            ctx.following = ()
        found = dict(zip(watched, derivative.gradients_at(ctx.last, collected, tuple(watched)))) if watched else {}
        collected.complete.update(index for index, grad in found.items() if grad is not None)
        return None, *map(found.get, next_layer)


def _is_watched(tensor: torch.Tensor, asked: Sequence[Any]) -> bool:
    if tensor._backward_hooks or tensor.retains_grad:
        return True
    return any(item is tensor or (type(item) is _Edge and item.node is tensor.grad_fn) for item in asked)


_Edge = torch.autograd.graph.GradientEdge
_apply = autograd.raw_apply(CompiledLayer)


def attach_layers(
    layers: Sequence[Sequence[int]], outputs: list[Any], following: Sequence[Any], finish: Callable[[int], None]
) -> None:
    """Replaces the outputs in `layers` by differentiable ones, given those of the last layer.

    `finish(depth)` may replace those of one layer again, before the layer above is attached to them.
    """
    last = following[0].grad_fn
    for depth in reversed(range(len(layers))):
        if depth < len(layers) - 1:
            following = _apply((last, depth, [outputs[index] for index in layers[depth]]), *following)
        for index, result in zip(layers[depth], following):
            outputs[index] = result
        finish(depth)
        following = [outputs[index] for index in layers[depth]]
