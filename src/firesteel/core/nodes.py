"""Questions about the nodes of a graph in functional form, answered by the operator registry."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from firesteel.core.registry import lookup


def packet(node: fx.Node) -> object:
    """The operator that a node calls, whichever the overload: `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", None)


def argument(node: fx.Node, name: str) -> Any:
    return lookup(node.target).argument(node.args, node.kwargs, name)


def node_argument(node: fx.Node, position: int = 0) -> fx.Node:
    """The argument at a position, which is known to be a node."""
    found = node.args[position]
    assert isinstance(found, fx.Node)
    return found


def item_index(node: fx.Node) -> int:
    """Which result a `getitem` node picks."""
    index = node.args[1]
    assert isinstance(index, int)
    return index


def run(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """Calls the node's target, with `value_of` each node among its arguments."""
    assert callable(node.target)
    return node.target(*fx.map_arg(node.args, value_of), **fx.map_arg(node.kwargs, value_of))


def is_view(node: fx.Node) -> bool:
    """Whether the result shares memory with the first argument. The result of `copy_` is that argument."""
    return lookup((node_argument(node) if node.target is operator.getitem else node).target).aliases


def base(node: fx.Node) -> fx.Node:
    """The node that made the memory in which `node` lies."""
    while is_view(node):
        node = node_argument(node)
    return node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users of a node and of all its views, other than those views."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if is_view(user) and user.target is not torch.ops.aten.copy_.default:
                pending.append(user)
            else:
                yield user


def is_frozen(node: fx.Node) -> bool:
    """Whether its value follows from frozen weights alone, and so is computed once for all calls."""
    return bool(node.meta.get("frozen"))


def is_reordering(node: fx.Node) -> bool:
    """Whether it is a `permute_copy` around a saved tensor. Nothing writes to either side, so it may be a view."""
    return bool(node.meta.get("reordering"))


def is_control_flow(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "higher_order"


def has_effect(node: fx.Node) -> bool:
    """Whether the node asserts, writes, draws random numbers or is not known, and so runs once and in its turn.

    Control flow counts too: its subgraphs may do any of these, and a loop may never end.
    """
    entry = lookup(node.target)
    return entry.has_effects or entry.draws_random(node.args, node.kwargs) or is_control_flow(node)
