"""Sorts a forward's outputs into groups and layers, with an autograd node each (see `runtime.autograd.layers`)."""

from collections.abc import Sequence

from torch.autograd.graph import GradientEdge, Node

from firesteel.core.wrappers import Group, Reach
from firesteel.torch_private import autograd

_MOST_GROUPS = 8
_MOST_WITNESSES = 8


def group_outputs(root_edges: Sequence[GradientEdge], edges: Sequence[GradientEdge], nodes: set[Node]) -> list[Group]:
    """Keeps apart outputs that have no history in common, since a backward from one must not use up the other's."""
    ends = {edge.node for edge in edges}
    leader = {node: node for node in nodes}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    links = [(node, link) for node in nodes - ends for link, _ in node.next_functions if link and link in leader]
    for node, following in links:
        if following not in ends:
            leader[find(node)] = find(following)
    reached: dict[Node, set[Node]] = {find(edge.node): set() for edge in root_edges}
    for node, following in links:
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


def _depths(root_edges: Sequence[GradientEdge], nodes: set[Node]) -> list[int]:
    """An output is deeper than every output that was computed from it."""
    at_node: dict[Node, list[int]] = {}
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


def independent_outputs(group: Group, reach: Sequence[Reach]) -> list[list[list[int]]]:
    """By layer, sets of outputs that can still be differentiated after a backward from some other output.

    The call's tensors must stay for them, but only while they exist, so each set gets a node that reports its end.
    """
    reaches = {reach[index] for layer in group.layers for index in layer}
    apart = {a for a in reaches if any(a) and any(b != a and not a.holders & b.holders for b in reaches)}
    found = []
    for layer in group.layers:
        sets: dict[Reach | None, list[int]] = {}
        for index in layer:
            if (own := reach[index]) in apart:
                sets.setdefault(own if own in sets or len(sets) < _MOST_WITNESSES else None, []).append(index)
        found.append([*sets.values()])
    return found
