"""The general rules: decomposition, no-op removal and common subexpressions."""

import functools
import operator

import torch
from torch import fx

from firesteel.core.nodes import argument, base, has_effect, is_view, node_argument, packet
from firesteel.operators import lookup
from firesteel.operators.decomposing import expand, find_decomposition
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.folding import uniform
from firesteel.passes.values import is_dense, key, layout, tensors, value

aten = torch.ops.aten


@rule()
def decompose(rewriter: Rewriter, node: fx.Node) -> Replacement:
    if find_decomposition(node.target) is None or any(t.is_complex() for t in tensors(value(node))):
        return None
    return rewriter.expand(node.target, functools.partial(expand, node.target), node.args, node.kwargs, value(node))


@rule()
def drop_idle_views(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A chain of views that ends in the layout it began with, such as `detach` or `x.t().t()`, is its start."""
    if not is_view(node) or has_effect(node) or not isinstance(value(node), torch.Tensor):
        return None
    wanted, source = layout(value(node)), node
    while is_view(source) and not lookup(source.target).reads_storage and not has_effect(source):
        source = node_argument(source)
        if isinstance(value(source), torch.Tensor) and layout(value(source)) == wanted:
            return source
    return None


@rule(aten.clone, aten._to_copy, aten.copy, aten.lift_fresh_copy, aten.cat)
def drop_idle_copies(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A copy that changes neither dtype nor layout is its source. The driver keeps it if its memory must be fresh."""
    source = node.args[1] if packet(node) is aten.copy else node.args[0]
    if isinstance(source, (list, tuple)) and len(source) == 1:
        source = source[0]
    if not isinstance(source, fx.Node) or node.kwargs.get("pin_memory") or not is_dense(value(node)):
        return None
    return source


def _number(operand: object) -> object:
    return uniform(operand) if isinstance(operand, fx.Node) else operand


@rule(aten.add, aten.sub, aten.mul, aten.div, aten.pow)
def drop_neutral_operands(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """`x * 1`, `x / 1`, `x ** 1` and `x - 0`. For floats, `x + 0` is not among them: it turns -0.0 into 0.0."""
    result = value(node)
    if not isinstance(result, torch.Tensor) or result.is_complex() or result.dtype == torch.bool:
        return None
    if argument(node, "rounding_mode") is not None or argument(node, "alpha") not in (None, 1):
        return None
    left, right = node.args[:2]
    orders = [(left, right), (right, left)] if packet(node) in (aten.add, aten.mul) else [(left, right)]
    for kept, other in orders:
        if isinstance(kept, fx.Node) and _is_neutral(packet(node), _number(other), result):
            return kept
    return None


def _is_neutral(op: object, number: object, result: torch.Tensor) -> bool:
    if type(number) is not int and type(number) is not float:
        return False
    if op not in (aten.add, aten.sub):
        return number == 1
    if result.is_floating_point():
        return repr(float(number)) == ("-0.0" if op is aten.add else "0.0")
    return number == 0


@rule(aten.add)
def scatter_onto_gemm(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """The gradient of a tied embedding: its rows are added onto the GEMM's share, not onto zeros and then to that.

    Only the order of the additions changes. A GEMM's result has no negative zeros for the zeros to have cleared.
    """
    if len(node.args) != 2 or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    operands = node.all_input_nodes
    for gemm, scatter in (operands, operands[::-1]):
        if scatter.target is not aten.index_put.default or base(gemm).target is not aten.mm.default:
            continue
        onto_zeros = (
            argument(scatter, "accumulate") and uniform(node_argument(scatter)) == 0 and len(scatter.users) == 1
        )
        alike = layout(value(gemm)) == layout(value(scatter)) == layout(value(node))
        if onto_zeros and alike and value(node).dtype in (torch.float32, torch.float64):
            return rewriter.emit(aten.index_put.default, (gemm, *scatter.args[1:3], True), value(node))
    return None


@rule()
def merge_equal_calls(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """The forward, the backward and each checkpointed region keep their own calls, for the partition to place."""
    if has_effect(node):
        return None
    place = node.meta.get("backward", False), node.meta.get("recompute")
    first = rewriter.memo.setdefault((node.target, place, key(node.args), key(node.kwargs)), node)
    if first is node:
        return None
    if isinstance(value(node), (tuple, list)) and not is_view(node):
        # Merged calls would hand the same memory to the `getitem` nodes of both.
        if any(user.target is not operator.getitem or rewriter.is_observed(user) for user in node.users):
            return None
    return first
