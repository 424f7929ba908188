"""Gives the attention kernel back what a model took apart for a compiler's sake: causality and grouped queries."""

import operator

import torch
from torch import fx

from firesteel.core.nodes import argument, item_index, node_argument, packet, run
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.masks import classify
from firesteel.passes.values import RESHAPES, layout, value
from firesteel.torch_private.rewriting import Operator, on_fake_tensors, schema

aten = torch.ops.aten

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


def _call_with(rewriter: Rewriter, node: fx.Node, val: object, **changes: object) -> fx.Node:
    """A call like `node`, with some of its arguments changed."""
    assert isinstance(node.target, Operator)
    parameters = schema(node.target).arguments
    given = {p.name: changes.get(p.name, argument(node, p.name)) for p in parameters}
    args = tuple(given[p.name] for p in parameters if not p.kwarg_only)
    return rewriter.emit(node.target, args, val, {p.name: given[p.name] for p in parameters if p.kwarg_only})


@rule(_FORWARD, _BACKWARD)
def fold_attention_mask(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A mask that hides exactly the future becomes `is_causal`, and one that hides nothing goes."""
    mask = argument(node, "attn_mask")
    if mask is None or argument(node, "is_causal") or argument(node, "dropout_p") != 0:
        return None
    queries, keys = (layout(value(argument(node, name))).sizes[2] for name in ("query", "key"))
    kind = classify(rewriter, mask, queries, keys)
    return None if kind is None else _call_with(rewriter, node, value(node), attn_mask=None, is_causal=kind == "causal")


def _unrepeated(node: fx.Node) -> fx.Node | None:
    """`x`, if the node is `x[:, :, None].expand(batch, heads, n, length, width).reshape(batch, heads * n, ...)`."""
    chain = [node]
    for targets in (RESHAPES, (aten.clone.default,), (aten.expand.default,), (aten.unsqueeze.default,)):
        if chain[-1].target not in targets:
            return None
        chain.append(node_argument(chain[-1]))
    merged, _, expanded, spread, source = (layout(value(link)) for link in chain)
    if len(source.sizes) != 4 or len(expanded.sizes) != 5 or source.strides[3] != 1:
        return None
    batch, heads, length, width = source.sizes
    copies = expanded.sizes[2]
    expected = [(batch, heads, 1, length, width), (batch, heads, copies, length, width)]
    matches = [spread.sizes, expanded.sizes] == expected and merged.sizes == (batch, heads * copies, length, width)
    return chain[-1] if matches else None


def _sum_over_copies(gradient: fx.Node, source: fx.Node) -> fx.Node | None:
    """The node that adds up the gradients of a head's copies, if nothing else reads them."""
    if len(gradient.users) != 1 or (split := next(iter(gradient.users))).target not in RESHAPES:
        return None
    if len(split.users) != 1 or (total := next(iter(split.users))).target is not aten.sum.dim_IntList:
        return None
    batch, heads, length, width = layout(value(source)).sizes
    sums_copies = list(argument(total, "dim") or ()) == [2] and argument(total, "dtype") is None
    return total if sums_copies and layout(value(total)).sizes == (batch, heads, 1, length, width) else None


@rule(_FORWARD, _BACKWARD)
def group_queries(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """Keys and values that were copied for each query head are read in place."""
    keys, values = (_unrepeated(argument(node, name)) for name in ("key", "value"))
    if keys is None or values is None or argument(node, "dropout_p") != 0:
        return None
    if layout(value(keys)).sizes[1] != layout(value(values)).sizes[1]:
        return None
    if packet(node) is _FORWARD:
        return _call_with(rewriter, node, value(node), key=keys, value=values)
    if any(
        user.target is not operator.getitem or rewriter.is_observed(user) and item_index(user) for user in node.users
    ):
        return None
    sources = {1: keys, 2: values}
    totals = {}
    for user in filter(item_index, node.users):
        if (total := _sum_over_copies(user, sources[item_index(user)])) is None:
            return None
        totals[user] = total
    return _group_backward(rewriter, node, keys, values, totals)


def _group_backward(
    rewriter: Rewriter, node: fx.Node, keys: fx.Node, values: fx.Node, totals: dict[fx.Node, fx.Node]
) -> Replacement:
    grouped = _call_with(rewriter, node, None, key=keys, value=values)
    mode = value(keys).fake_mode
    with on_fake_tensors(mode, symbolic=mode.shape_env is not None):
        results = grouped.meta["val"] = run(grouped, value)
    parts = [rewriter.emit(operator.getitem, (grouped, index), part) for index, part in enumerate(results)]
    for gradient, total in totals.items():
        split, part = node_argument(total), parts[item_index(gradient)]
        summed = rewriter.expand("one copy", lambda x: x.unsqueeze(2), (part,), {}, value(total))
        if isinstance(summed, fx.Node) and rewriter.replace(total, summed):
            rewriter.graph.erase_node(split)
            rewriter.graph.erase_node(gradient)
    return (parts[0], None, None)
