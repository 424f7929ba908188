"""Matches the operators of `flex_attention`, and names the tensors of their routines."""

import math

import torch
from torch import fx

from firesteel.core import flex_attention as flex
from firesteel.core import ir
from firesteel.loops.device import Match, Operand
from firesteel.loops.formulas import check_formula
from firesteel.torch_private.schemas import positional

_MOST_ROW_BYTES = 512
"""A program holds whole rows of a head, and wider ones would not fit the shared memory of every GPU."""

FORWARD, BACKWARD, TABLE_BACKWARD = "flex_attention", "flex_attention_backward", "flex_attention_table_backward"
_NAMES = {flex.FORWARD: FORWARD, flex.BACKWARD: BACKWARD, flex.TABLE_BACKWARD: TABLE_BACKWARD}
_INPUTS = ("query", "key", "value", "visible")
_SAVED = ("output", "logsumexp", "grad_output", "grad_logsumexp")
_TENSORS = {
    FORWARD: (_INPUTS, ("output", "logsumexp")),
    BACKWARD: (_INPUTS + _SAVED, ("grad_query", "grad_key", "grad_value")),
    TABLE_BACKWARD: (_INPUTS + _SAVED, ("grad_table",)),
}


def match(node: fx.Node) -> Match | None:
    """The trace that made the node has checked that its sizes agree."""
    if node.target not in _NAMES:
        return None
    name = _NAMES[node.target]
    query, key, value, visible, tables, formula, scale, *saved = positional(node.target, node.args, node.kwargs)[0]
    row_bytes = query.meta["val"].shape[3] * query.meta["val"].element_size()
    if not isinstance(row_bytes, int) or row_bytes > _MOST_ROW_BYTES or not math.isfinite(scale):
        return None
    check_formula(
        formula, [table.meta["val"] for table in tables], node.meta["val"] if name == TABLE_BACKWARD else None
    )
    given = zip(_TENSORS[name][0], (query, key, value, visible, *saved))
    rows = ("query", "key", "value", "output", "grad_output")
    operands = (*(Operand(tensor, unit=3 if role in rows else None) for role, tensor in given), *map(Operand, tables))
    if name != TABLE_BACKWARD:
        return Match(name, operands, (formula, scale))
    if torch.are_deterministic_algorithms_enabled():  # The kernel adds atomically, in no fixed order.
        return None
    return Match(name, operands, (formula, scale), (tuple(range(node.meta["val"].dim())),), dtype="float32")


def tensor_names(routine: ir.Routine) -> tuple[list[str], list[str]]:
    """The names of all its buffers, in order, and of the tables among them."""
    operands, results = _TENSORS[routine.name]
    tables = [f"table{number}" for number in range(len(routine.operands) - len(operands))]
    return [*operands, *tables, *results], tables
