"""Computes only the position that is read, as where a classifier takes one token of a transformer's last layer."""

import math
import operator
from typing import NamedTuple

import torch
from torch import fx

from firesteel.core.nodes import argument, has_effect, item_index, node_argument
from firesteel.operators import lookup
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import GEMMS, RESHAPES, symbols, value

aten = torch.ops.aten

_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_LEAST_PERIOD = 8
_MOST_NODES = 200  # between the reader and what is computed whole


class _Picks(NamedTuple):
    """Every `period`th position along `dim`, from `first` on. A reshape may have merged outer dimensions into it."""

    dim: int
    period: int
    first: int


_Needs = dict[fx.Node, _Picks | None]
"""What a call reads of its operands. It reads the whole of any other, and of one with None."""


def _tensor(node: fx.Node) -> torch.Tensor:
    return value(node)[0] if node.target is _ATTENTION else value(node)


def _picked(node: fx.Node) -> _Picks | None:
    """The one position of its operand that a `select` or a `slice` takes."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or len(node.all_input_nodes) > 1:
        return None
    whole = value(node_argument(node))
    if symbols(whole):
        return None
    dim = argument(node, "dim") % whole.dim()
    positions = range(whole.shape[dim])
    if node.target is aten.select.int:
        taken = [positions[argument(node, "index")]]
    else:
        taken = [*positions[argument(node, "start") : argument(node, "end") : argument(node, "step")][:2]]
    return _Picks(dim, len(positions), taken[0]) if len(taken) == 1 and len(positions) >= _LEAST_PERIOD else None


def _broadcast(operand: fx.Node, rank: int, window: _Picks) -> _Picks | None:
    if not isinstance(value(operand), torch.Tensor):
        return None
    dim = window.dim - rank + value(operand).dim()
    return window._replace(dim=dim) if dim >= 0 and value(operand).shape[dim] != 1 else None


def _needs(node: fx.Node, window: _Picks) -> _Needs | None:
    """What a window of the result takes, or None if the call cannot compute one alone."""
    if node.op != "call_function" or has_effect(node) or symbols([*map(value, [node, *node.all_input_nodes])]):
        return None
    result, target, dim = _tensor(node), node.target, window.dim
    # Integer arithmetic can raise, at a position that nothing reads too.
    if not isinstance(result, torch.Tensor) or not result.is_floating_point() or not result.numel():
        return None
    if lookup(target).fuses_pointwise:
        return {each: _broadcast(each, result.dim(), window) for each in node.all_input_nodes}
    if target in RESHAPES:
        sizes, inner = value(node_argument(node)).shape, math.prod(result.shape[dim + 1 :])
        for own, size in enumerate(sizes):
            if math.prod(sizes[own + 1 :]) == inner and size % window.period == 0:
                return {node_argument(node): window._replace(dim=own)}
    elif target is aten.transpose.int:
        first, second = (argument(node, name) % result.dim() for name in ("dim0", "dim1"))
        return {node_argument(node): window._replace(dim={first: second, second: first}.get(dim, dim))}
    elif target is aten.permute.default:
        return {node_argument(node): window._replace(dim=argument(node, "dims")[dim] % result.dim())}
    elif target in _REDUCTIONS and argument(node, "keepdim"):
        return {node_argument(node): window}
    elif target is operator.getitem and node_argument(node).target is _ATTENTION and item_index(node) == 0:
        return {node_argument(node): window}
    elif len(node.all_input_nodes) < sum(isinstance(each, fx.Node) for each in (*node.args, *node.kwargs.values())):
        return None  # One tensor has two roles.
    elif target in GEMMS and dim == 0:
        return {each: _broadcast(each, 2, window) for each in node.all_input_nodes[:-1]}
    elif target is _ATTENTION and dim == 2 and not argument(node, "is_causal") and not argument(node, "dropout_p"):
        rows = filter(None, (node_argument(node), argument(node, "attn_mask")))
        return {each: _broadcast(each, 4, window) for each in rows}
    return None


def _plan(rewriter: Rewriter, root: fx.Node, window: _Picks) -> dict[fx.Node, tuple[_Picks, _Needs]]:
    """The calls of which all users need only the same window, last first."""
    plan: dict[fx.Node, tuple[_Picks, _Needs]] = {}
    wanted = {root: window}
    while wanted and len(plan) < _MOST_NODES:
        node = max(wanted)
        window = wanted.pop(node)
        shared = node is not root and any(user not in plan or plan[user][1].get(node) != window for user in node.users)
        if not shared and not rewriter.is_observed(node) and (needs := _needs(node, window)) is not None:
            plan[node] = window, needs
            wanted.update({operand: own for operand, own in needs.items() if own})
    return {node: step for node, step in plan.items() if node.target is not operator.getitem or node.args[0] in plan}


@rule(aten.select, aten.slice)
def narrow_to_what_is_read(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """The picked position is computed alone, and repeated to fill its tensor, so that no layout changes."""
    window, root = _picked(node), node_argument(node)
    if window is None or len(root.users) > 1 or not value(root).is_contiguous():
        return None
    plan = _plan(rewriter, root, window)
    if not any(each.target in GEMMS for each in plan):
        return None
    # Joint graphs for different sets of gradients must keep the same forward.
    if any(each.meta.get("backward") for each in rewriter.output.all_input_nodes):
        return None

    def dense(part: fx.Node) -> fx.Node:
        return rewriter.call(aten.clone.default, part, memory_format=torch.contiguous_format)

    parts: dict[fx.Node, fx.Node] = {}
    for whole, (own, needs) in reversed(plan.items()):
        operands = {each: parts.get(each, each) for each in whole.all_input_nodes}
        for each, need in needs.items():
            if need and each not in parts:
                operands[each] = dense(rewriter.call(aten.slice.Tensor, each, need.dim, need.first, None, need.period))
        args, kwargs = fx.map_arg((whole.args, whole.kwargs), operands.__getitem__)
        if whole.target in RESHAPES:
            sizes = [size // own.period if dim == own.dim else size for dim, size in enumerate(value(whole).shape)]
            args = dense(operands[node_argument(whole)]), sizes
        parts[whole] = rewriter.call(whole.target, *args, **kwargs)
    filled = dense(rewriter.call(aten.expand.default, parts[root], list(value(root).shape)))
    return rewriter.call(node.target, filled, *node.args[1:], **node.kwargs)
