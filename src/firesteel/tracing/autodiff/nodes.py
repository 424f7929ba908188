"""Reduces the fakes' autograd graph to the numbers that a compiled node needs."""

from collections.abc import Sequence

import torch
from torch.autograd.graph import GradientEdge, Node

from firesteel.core.wrappers import Group, NodeSpec, Reach, Request
from firesteel.torch_private import autograd, global_state
from firesteel.torch_private.distributed import is_dtensor, likely_gradient
from firesteel.torch_private.subclasses import is_wrapper
from firesteel.tracing.autodiff.backward_trace import tangent_order
from firesteel.tracing.autodiff.grouping import group_outputs, independent_outputs
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.gradients import edge_of, holders, reachable
from firesteel.tracing.recording.inputs import Inputs


class TracedNode:
    """The part of eager's autograd graph between `roots` and `edges`, for which one compiled node stands.

    `earlier` are the inputs of the backward passes that it differentiates.
    """

    def __init__(
        self,
        rec: Recorder,
        number: int,
        roots: Sequence[torch.Tensor],
        edges: Sequence[GradientEdge],
        earlier: tuple[Inputs, ...] = (),
    ) -> None:
        self.rec, self.roots, self.edges, self.earlier = rec, roots, edges, earlier
        self.likely_gradients = [likely_gradient(root) if is_dtensor(type(root)) else None for root in roots]
        with rec.recording():
            self.root_edges = [*map(edge_of, roots)]
        ends = {edge.node for edge in edges}
        behind = {start: reachable([start], ends) for start in dict.fromkeys(edge.node for edge in self.root_edges)}
        nodes: set[Node] = set().union(*behind.values())
        self.inner = nodes - ends
        once = sorted(holders(nodes) | (nodes & rec.freed), key=autograd.creation_order)
        self._bits = {node: 1 << index for index, node in enumerate(once)}
        python = {node for node in self.inner if isinstance(node, autograd.FunctionNode) or node in rec.hooked}
        self.has_python = bool(python)
        reach = [Reach(self.bits(found := behind[edge.node]), not python.isdisjoint(found)) for edge in self.root_edges]
        layered = len(roots) > 1 and not earlier and not any(map(is_wrapper, roots))
        groups = group_outputs(self.root_edges, edges, nodes) if layered else []
        if len(groups) <= 1:
            groups = [Group(groups[0].layers if layered else [list(range(len(roots)))], list(range(len(edges))))]
        witnessed = [independent_outputs(group, reach) for group in groups]
        self.spec = NodeSpec(number, len(earlier), len(edges), groups, [*map(tangent_order, roots)], reach, witnessed)

    def bits(self, nodes: set[Node] | frozenset[Node]) -> int:
        """Those of `nodes` that can run only once, as a bit set."""
        return sum(self._bits[node] for node in self._bits.keys() & nodes)

    def expected(self) -> Request:
        """A loss usually gets the only gradient, and then what it saves serves the outputs that lead to it too."""
        freed = self.bits(self.rec.freed)
        usable = [not reach.holders & freed for reach in self.spec.reach]
        losses = [can and root.dim() == 0 for can, root in zip(usable, self.roots)]
        behind = reachable(edge.node for edge, loss in zip(self.root_edges, losses) if loss)
        covered = all(edge.node in behind for edge, can in zip(self.root_edges, usable) if can)
        # Only a DTensor's gradient is sure to be a wrapper. With no guess at it, its backward is traced when it comes.
        likely = [type(g) if is_dtensor(type(r)) else torch.Tensor for r, g in zip(self.roots, self.likely_gradients)]
        given = zip(losses if covered else usable, likely)
        kinds = tuple(kind if wanted and issubclass(kind, torch.Tensor) else None for wanted, kind in given)
        return Request(kinds, precisions=global_state.float32_precisions(), finds_nan=global_state.checks_for_nan())
