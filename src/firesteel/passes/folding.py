"""Constant folding: what depends on no input is computed once, by PyTorch, while compiling."""

import operator
from typing import Any

import torch
from torch import fx

from firesteel.core import faults
from firesteel.core.nodes import argument, has_effect, is_view, node_argument, readers, run
from firesteel.operators import lookup
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import layout, symbols, tensors, value
from firesteel.torch_private.rewriting import on_real_tensors

aten = torch.ops.aten

LIMIT = 1 << 22
"""The most elements in a tensor that is computed while compiling."""

_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)


def uniform(node: fx.Node) -> bool | int | float | None:
    """The number that every element of the tensor equals, if the graph plainly says so."""
    dtype = getattr(value(node), "dtype", None)
    while is_view(node) and not lookup(node.target).reads_storage and not has_effect(node):
        node = node_argument(node)
    fill = lookup(node.target).fills_with
    number: Any = argument(node, fill) if isinstance(fill, str) else fill
    if type(number) not in (bool, int, float) or dtype not in _PLAIN or value(node).dtype != dtype:
        return None
    try:
        with on_real_tensors():
            return torch.full((2,), number, dtype=dtype, device="cpu")[0].item()
    except RuntimeError as error:
        faults.reraise_interruption(error)
        return None


@rule()
def fold_uniform_operands(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A pointwise operator on tensors of one value each is a tensor of one value, whatever the sizes."""
    result = value(node)
    if (
        not lookup(node.target).fuses_pointwise
        or getattr(result, "dtype", None) not in _PLAIN
        or "device" in node.kwargs
    ):
        return None
    numbers = {}
    for operand in node.all_input_nodes:
        if (number := uniform(operand)) is None:
            return None
        numbers[operand] = number

    def sample(operand: fx.Node) -> torch.Tensor:
        return torch.full([1] * value(operand).dim(), numbers[operand], dtype=value(operand).dtype, device="cpu")

    def fill() -> torch.Tensor:
        return aten.full(result.shape, number, dtype=result.dtype, device=result.device)

    try:
        with on_real_tensors():
            number = run(node, sample).item()
    except (RuntimeError, TypeError) as error:
        faults.reraise_interruption(error)
        return None  # It raises when the program runs.
    return rewriter.expand(("full", repr(number)), fill, (), {}, result)


class Constants:
    """Finds and computes the nodes of a graph that depend on no input, have fixed sizes and are small enough."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._attributes = rewriter.attributes
        self._values: dict[fx.Node, Any] = {}
        self.nodes: set[fx.Node] = set()
        self.costly: set[fx.Node] = set()
        """Those that a loop could not compute on the fly, element by element."""

        for node in rewriter.graph.nodes:
            if self._is_constant(node):
                self.nodes.add(node)
                cheap = node.op == "get_attr" or is_view(node) or lookup(node.target).is_cheap
                if not cheap or any(operand in self.costly for operand in node.all_input_nodes):
                    self.costly.add(node)

    @classmethod
    def of(cls, rewriter: Rewriter) -> "Constants":
        if "constants" not in rewriter.memo:
            rewriter.memo["constants"] = cls(rewriter)
        return rewriter.memo["constants"]

    def _is_constant(self, node: fx.Node) -> bool:
        if node.op == "get_attr":
            return isinstance(self._attributes[str(node.target)], torch.Tensor)
        if node.op != "call_function" or not all(operand in self.nodes for operand in node.all_input_nodes):
            return False
        builtin = node.target is operator.getitem or getattr(node.target, "namespace", None) == "aten"
        if not builtin or has_effect(node) or lookup(node.target).uninitialised or symbols(value(node)):
            return False
        results = list(tensors(value(node)))
        return bool(results) and all(t.numel() <= LIMIT and t.device.type != "meta" for t in results)

    def add(self, node: fx.Node, tensor: torch.Tensor) -> None:
        """Takes in a node that has replaced a constant."""
        self.nodes.add(node)
        self._values[node] = tensor

    def compute(self, node: fx.Node) -> Any:
        """The real value of a constant node; None if it is no constant, or if computing it raises."""
        pending = [node]
        while pending:
            current = pending[-1]
            if current not in self.nodes:
                return None
            missing = [operand for operand in current.all_input_nodes if operand not in self._values]
            if missing:
                pending += missing
            elif pending.pop() not in self._values:
                try:
                    self._values[current] = self._run(current)
                except (RuntimeError, IndexError, ValueError) as error:
                    faults.reraise_interruption(error)
                    return None  # It raises when the program runs.
        return self._values[node]

    def _run(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return self._attributes[str(node.target)]
        with on_real_tensors():
            result = run(node, self._values.__getitem__)
        if [t.dtype for t in tensors(result)] != [t.dtype for t in tensors(value(node))]:
            raise ValueError("the default dtype has changed since the graph was recorded")
        return result


@rule()
def fold_constants(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A constant that is costly to make is stored in the graph, at the point where the rest of the graph reads it."""
    constants = Constants.of(rewriter)
    if node not in constants.costly or is_view(node) or not isinstance(value(node), torch.Tensor):
        return None
    if all(reader in constants.nodes for reader in readers(node)):
        return None
    tensor = constants.compute(node)
    if tensor is None or layout(tensor) != layout(value(node)):
        return None
    stored = rewriter.constant(tensor, value(node))
    constants.add(stored, tensor)
    if rewriter.is_observed(node):
        stored = rewriter.emit(aten.clone.default, (stored,), value(node))
        constants.add(stored, tensor)
    return stored
