"""Outputs that were computed from other outputs, such as a loss from logits.

In eager the loss's gradient passes through the logits, where a hook, `retain_grad` or `autograd.grad` can see it. So
the outputs are sorted into layers, each with an autograd node that leads to the next. These nodes normally only collect
gradients, and the last runs one backward graph for them all. One whose next layer is being watched also works out the
gradients there, and those then replace the ones that the last graph would compute.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.torch_private import autograd


def sort_into_layers(root_edges: Sequence[Any], nodes: set[Any]) -> list[list[int]]:
    """The positions of the outputs, by layer. No output depends on one in the same layer or an earlier one."""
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
    return [[index for index, d in enumerate(depths) if d == depth] for depth in sorted(set(depths))]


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
        layer, next_layer = derivative.layers[ctx.depth : ctx.depth + 2]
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


def attach_layers(layers: Sequence[Sequence[int]], outputs: Sequence[Any], following: Sequence[Any]) -> list[Any]:
    """All the outputs, differentiable, given those of the last layer."""
    last, results = following[0].grad_fn, list(outputs)
    for depth in reversed(range(len(layers))):
        if depth < len(layers) - 1:
            following = _apply((last, depth, [outputs[index] for index in layers[depth]]), *following)
        for index, result in zip(layers[depth], following):
            results[index] = result
    return results
