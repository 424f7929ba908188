"""Prepares convolutions on the CPU for routines that compute one result each, and that want channels last."""

import operator
from typing import Any

import torch
from torch import fx

from firesteel.core.layout import dense_strides, same_strides
from firesteel.core.nodes import argument, is_view, node_argument
from firesteel.operators import lookup
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import layout, symbols, tensors, value
from firesteel.torch_private.rewriting import on_fake_tensors

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _may_have_routine(node: fx.Node) -> bool:
    return all(each.device.type == "cpu" and each.dtype in _FLOATS for each in tensors(value(node)))


@rule(aten.convolution_backward)
def split_convolution_gradients(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """Each gradient gets a call of its own, and the bias's is a sum that can join the loop which makes its operand."""
    wanted, values, grad = argument(node, "output_mask"), value(node), node_argument(node)
    if node.kwargs or not _may_have_routine(node) or any(wish and val is None for wish, val in zip(wanted, values)):
        return None
    gradients: list[fx.Node | None] = [None] * 3
    # The weight's comes first, so that the image is dead by the time that its gradient needs memory.
    for which in (1, 0):
        if wanted[which]:
            mask, own = (
                [n == which for n in range(3)],
                tuple(val if n == which else None for n, val in enumerate(values)),
            )
            call = rewriter.emit(node.target, (*node.args[:-1], mask), own)
            gradients[which] = rewriter.emit(operator.getitem, (call, which), values[which])
    if wanted[2]:
        gradients[2] = rewriter.emit(aten.sum.dim_IntList, (grad, [0, *range(2, value(grad).dim())]), values[2])
    return tuple(gradients)


def made_channels_last(graph: fx.Graph) -> set[fx.Node]:
    """The row-major tensors that compiled code is likely to hold channels-last, since they follow from a convolution.

    A wrong guess costs time, and nothing else.
    """
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or is_view(node):
            continue
        if node.target is aten.convolution.default:
            follows = _may_have_routine(node)
        else:
            in_loops = node.target is operator.getitem or lookup(node.target).has_loops
            follows = in_loops and any(each in found and _rank(each) == _rank(node) for each in node.all_input_nodes)
        if follows and all(map(_can_be_reordered, tensors(value(node)))):
            found.add(node)
    return found


def _moved(rank: int, source: int, destination: int) -> list[int]:
    dims = [dim for dim in range(rank) if dim != source % rank]
    dims.insert(destination % rank, source % rank)
    return dims


def reordered_value(tensor: Any, source: int, destination: int) -> torch.Tensor:
    """A row-major fake tensor with one dimension moved."""
    with on_fake_tensors(tensor.fake_mode, symbolic=bool(symbols(tensor))):
        return tensor.new_empty([tensor.shape[dim] for dim in _moved(tensor.dim(), source, destination)])


def reorder(graph: fx.Graph, node: fx.Node, source: int, destination: int, val: torch.Tensor | None = None) -> fx.Node:
    """Adds a row-major copy with one dimension moved. Compiled code copies nothing if the memory is in that order."""
    moved = graph.call_function(aten.permute_copy.default, (node, _moved(_rank(node), source, destination)))
    moved.meta.update(val=reordered_value(value(node), source, destination) if val is None else val, reordering=True)
    return moved


def _rank(node: fx.Node) -> int:
    return next((tensor.dim() for tensor in tensors(value(node))), 0)


def _can_be_reordered(tensor: torch.Tensor) -> bool:
    sizes, strides = layout(tensor).sizes, layout(tensor).strides
    if len(sizes) < 3 or sizes[1] == 1 or all(size == 1 for size in sizes[2:]) or tensor.layout != torch.strided:
        return False
    return same_strides(sizes, strides, dense_strides(sizes))
