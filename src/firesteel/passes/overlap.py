"""Moves collectives apart from their waits, so that communication runs beside computation.

A gather is issued as soon as the one before it has arrived, and a reduce-scatter is waited for when the next is due.
So at most one of each kind is in flight, which bounds their memory.
"""

import operator
from collections.abc import Callable, Iterable

from torch import fx

from firesteel.core.nodes import has_effect, is_view
from firesteel.operators import lookup
from firesteel.passes.saving import is_number


def overlap_collectives(graph: fx.Graph) -> None:
    gathers, scatters = (_waited_for(graph, kind) for kind in ("gather", "reduce_scatter"))
    start = [node for node in graph.nodes if node.op == "placeholder"][-1:]
    for gather, arrived in zip(gathers, [*start, *(next(iter(each.users)) for each in gathers)]):
        for node in reversed(_movable(gather, lambda node: node.all_input_nodes, lambda node, at=arrived: node > at)):
            arrived.append(node)
    for scatter, due in zip(scatters, [*scatters[1:], graph.output_node()]):
        for node in _movable(next(iter(scatter.users)), lambda node: node.users, lambda node, at=due: node < at):
            due.prepend(node)


def _waited_for(graph: fx.Graph, kind: str) -> list[fx.Node]:
    issued = (node for node in graph.nodes if lookup(node.target).collective == kind)
    return [node for node in issued if [lookup(user.target).collective for user in node.users] == ["wait"]]


def _movable(
    first: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]], in_the_way: Callable[..., bool]
) -> list[fx.Node]:
    """A node and those that must move with it, in order. None of them, if one is the work that it should overlap."""
    found, pending = {first}, [first]
    while pending:
        node = pending.pop()
        entry = lookup(node.target)
        is_light = entry.is_primitive or entry.collective or node.op == "get_attr" or node.target is operator.getitem
        if has_effect(node) or not in_the_way(node) or not (is_light or is_view(node) or is_number(node)):
            return []
        fresh = [other for other in neighbours(node) if other not in found and in_the_way(other)]
        found.update(fresh)
        pending += fresh
    return sorted(found)
