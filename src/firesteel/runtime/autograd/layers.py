"""Outputs that were computed from other outputs, such as a loss from logits.

In eager the loss's gradient passes through the logits, where a hook, `retain_grad` or `autograd.grad` can see it. So
the outputs are sorted into layers, each with an autograd node that leads to the next. These nodes normally only collect
gradients, and the last runs one backward graph for them all. One whose next layer is being watched also works out the
gradients there, and those then replace the ones that the last graph would compute.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from firesteel.runtime.autograd.calls import Collected, Gradients
from firesteel.torch_private import autograd


def collect(last: Any, layer: Sequence[int], grads: Gradients) -> Collected:
    """Adds one layer's gradients to those kept on `last`, the context of the last layer's node."""
    passes = last.call.collected
    if (found := passes.get(task := autograd.running_pass())) is None:
        found = passes[task] = Collected([None] * len(last.derivative.spec.reach))
    for index, grad in zip(layer, grads):
        found.grads[index] = grad
    return found


class CompiledLayer(torch.autograd.Function):
    """The node of a layer other than the last."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Node, int, Sequence[Tensor]], *following: Tensor) -> Gradients:
        ctx.last, ctx.depth, outputs = parts
        ctx.following = following
        ctx.set_materialize_grads(False)
        # The last node may have saved one of these, and must not come to point at this node through it.
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        derivative = ctx.last.derivative
        layer, next_layer = ctx.last.group.layers[ctx.depth : ctx.depth + 2]
        collected = collect(ctx.last, layer, grads)
        asked = autograd.requested_inputs()
        watched = tuple([index for index, tensor in zip(next_layer, ctx.following) if _is_watched(tensor, asked)])
        if not autograd.graph_is_retained():
            ctx.following = ()
        gradients = watched and derivative.gradients_at(ctx.last, collected.grads, collected.complete, watched)
        found = dict(zip(watched, gradients))
        collected.complete |= {index for index, grad in found.items() if grad is not None}
        return None, *map(found.get, next_layer)


def _is_watched(tensor: Tensor, asked: Sequence[Tensor | GradientEdge]) -> bool:
    if autograd.hooks_of(tensor) or tensor.retains_grad:
        return True
    return any(item is tensor or (type(item) is GradientEdge and item.node is tensor.grad_fn) for item in asked)


_apply = autograd.raw_apply(CompiledLayer)


def attach_layers(
    layers: Sequence[Sequence[int]], outputs: list[Tensor], following: Sequence[Tensor], finish: Callable[[int], None]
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
