"""Chooses which values of the forward to save: a minimum cut by bytes. The backward recomputes the rest."""

import math
import operator
from collections.abc import Collection, Iterable

import torch
from torch import fx

from firesteel.core.collectives import REGATHERED
from firesteel.core.nodes import base, has_effect, is_view, node_argument, readers
from firesteel.operators import lookup
from firesteel.passes.min_cut import SINK, SOURCE, Network
from firesteel.passes.values import value
from firesteel.torch_private.rewriting import size_hint

_CHECKPOINTED = 1 << 20
"""How much dearer it is to save a value that the user has asked to recompute."""

_LARGE = 1 << 20
"""The bytes from which it is worth a loop in the backward not to hold a value."""


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("backward"))


def is_number(node: fx.Node) -> bool:
    return isinstance(value(node), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))


def choose(graph: fx.Graph, needed: Iterable[fx.Node], volatile: Collection[fx.Node], fusing: bool) -> set[fx.Node]:
    """The tensors to save so that the backward can have those in `needed`. None of them is a view.

    A `volatile` tensor may change before the backward runs, so saving it takes a copy. Unless the back end is `fusing`,
    only views and checkpointed regions are recomputed.
    """
    model = _CostModel(graph, volatile, fusing)
    network = Network()
    pending = [node for node in needed if not is_number(node)]
    seen = set(pending)
    for node in pending:
        network.connect((node, "used"), SINK, math.inf)
    while pending:
        node = pending.pop()
        network.connect((node, "made"), (node, "used"), model.cost(node))
        if not model.may_recompute(node):
            network.connect(SOURCE, (node, "made"), math.inf)
            continue
        for operand in node.all_input_nodes:
            if not is_number(operand):
                network.connect((operand, "used"), (node, "made"), math.inf)
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
    backward = network.sink_side()
    return {node for node in seen if (node, "used") in backward and (node, "made") not in backward}


def _fuses(node: fx.Node) -> bool:
    return lookup(node.target).is_primitive


def _elements(node: fx.Node) -> int:
    return math.prod(map(size_hint, value(node).shape))


def _repays_a_loop(node: fx.Node) -> bool:
    """On a CPU a pass over memory costs little beside the float32 GEMM that it feeds. Narrower ones are faster."""
    tensor = value(node)
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
        return False
    return tensor.dtype.itemsize >= 4 and _elements(node) * tensor.dtype.itemsize >= _LARGE


class _CostModel:
    def __init__(self, graph: fx.Graph, volatile: Collection[fx.Node], fusing: bool) -> None:
        self._volatile, self._fusing = volatile, fusing
        self._stage: dict[fx.Node, int] = {}
        """The most unfusable calls on any path to a node. Nodes of different stages are seldom in one kernel."""

        self._epilogues: set[fx.Node] = set()
        """Pointwise results that a GEMM can store in place of its own, since nothing else reads that."""

        self._gathered: set[fx.Node] = set()
        """Sharded parameters once they are whole, and their views and casts. Saving them would undo the sharding."""

        for node in graph.nodes:
            if self._is_gathered(node):
                self._gathered.add(node)
            if lookup(node.target).fuses_pointwise and any(
                self._only_feeds(base(arg), node) for arg in node.all_input_nodes
            ):
                self._epilogues.add(node)
            before = max((self._stage[operand] for operand in node.all_input_nodes), default=0)
            free = node.op != "call_function" or _fuses(node) or is_view(node) or node.target is operator.getitem
            self._stage[node] = before if free or is_number(node) else before + 1

    def _is_gathered(self, node: fx.Node) -> bool:
        entry, sources = lookup(node.target), [each for each in node.all_input_nodes if not is_number(each)]
        if node.meta.get("recompute") == REGATHERED and entry.collective == "gather":
            return True
        if self._gathered.isdisjoint(sources) or has_effect(node):
            return False
        if not (entry.is_cheap or entry.collective == "wait" or is_view(node) or node.target is operator.getitem):
            return False
        return all(each in self._gathered or _elements(each) == 1 for each in sources)

    def _only_feeds(self, source: fx.Node, node: fx.Node) -> bool:
        stored = source in self._epilogues or (source.op == "call_function" and not _fuses(source))
        if not stored or not isinstance(value(source), torch.Tensor) or _elements(source) != _elements(node):
            return False
        return all(reader is node for reader in readers(source))

    def may_recompute(self, node: fx.Node) -> bool:
        if node.op == "get_attr" or is_view(node):
            return True
        if node.op == "placeholder" or has_effect(node):
            return False
        if node in self._gathered:
            return True
        if node.meta.get("recompute") == REGATHERED:  # A scale is kept, since it may take a collective of its own.
            return not isinstance(value(node), torch.Tensor) or _elements(node) > 1
        if node.target is operator.getitem:
            return self._is_checkpointed(node) and self.may_recompute(node_argument(node))
        if node.meta.get("recompute"):
            return not isinstance(value(node), torch.Tensor) or self._is_checkpointed(node)
        if not lookup(node.target).is_cheap:
            return False
        if all(map(is_number, node.all_input_nodes)):
            return True
        # Recomputing is free only inside a loop that the backward runs anyway.
        needed_whole = any(is_backward(reader) and not _fuses(reader) for reader in readers(node))
        return self._fusing and (not needed_whole or _repays_a_loop(node)) and not self._outlives_its_kernel(node)

    @staticmethod
    def _is_checkpointed(node: fx.Node) -> bool:
        """Inside a region. What leaves a region is where the recomputation of the next one starts."""
        region = node.meta.get("recompute")
        others = (reader for reader in readers(node) if not is_backward(reader) and not is_number(reader))
        return bool(region) and all(
            reader.meta.get("recompute") == region or reader.op == "output" for reader in others
        )

    def _outlives_its_kernel(self, node: fx.Node) -> bool:
        """As a residual stream does. Recomputing such values would chain through every layer."""
        forward = (reader for reader in readers(node) if not is_backward(reader) and _fuses(reader))
        return len({self._stage[reader] for reader in forward}) > 1

    def cost(self, node: fx.Node) -> float:
        """The bytes that saving moves: one read in the backward, and one write if the forward has not made it."""
        tensor = value(node)
        if node.op == "get_attr" or is_view(node) or not isinstance(tensor, torch.Tensor) or node in self._gathered:
            return math.inf
        size = max(1, _elements(node) * tensor.dtype.itemsize)
        if node in self._volatile:
            return 2 * size + 1
        if node.op == "placeholder":
            return size
        if self._is_checkpointed(node) and self.may_recompute(node):
            return size * _CHECKPOINTED
        written = not _fuses(node) or node in self._epilogues or self._outlives_its_kernel(node)
        written = written or any(not is_backward(r) and not _fuses(r) and not is_number(r) for r in readers(node))
        return size if written else 2 * size
