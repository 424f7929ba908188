"""Under `grow_in_place`, a result that is an input with more appended is built behind that input, in its memory."""

import operator

import torch
from torch import fx

from firesteel.core.expressions import Binding
from firesteel.core.layout import dense_strides, same_strides
from firesteel.core.loop_body.tensors import View
from firesteel.core.nodes import argument, node_argument
from firesteel.core.size import hint, symbol
from firesteel.loops.state import GraphState
from firesteel.operators import lookup
from firesteel.operators.movement import paste
from firesteel.operators.site import Site

aten = torch.ops.aten
GROWS = "grows"  # The key of a node's `meta`.


def mark_growth(graph: fx.Graph) -> None:
    """Marks each result that appends to an input of varying length, unless the graph can notice their sharing."""
    written = {node_argument(node) for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        (first, *_), result = argument(node, "tensors"), node.meta["val"]
        if first.op != "placeholder" or first in written or graph.output_node() not in node.users:
            continue
        parts = [part.meta["val"] for part in argument(node, "tensors")]
        alike = all(part.dtype == result.dtype and part.dim() == result.dim() and part.is_cpu for part in parts)
        if alike and not isinstance(parts[0].shape[argument(node, "dim")], int) and not _shows_layout(node):
            node.meta[GROWS] = True


def _shows_layout(node: fx.Node) -> bool:
    """Whether a user, directly or through views, depends on the node's strides or returns its memory."""
    for user in node.users:
        entry = lookup(user.target)
        if entry.reads_storage or entry.query in ("stride", "storage_offset"):
            return True
        if entry.aliases and not entry.has_loops:
            return True
        is_view = entry.aliases or user.target is operator.getitem
        if is_view and (_shows_layout(user) or node.graph.output_node() in user.users):
            return True
    return False


def grow(state: GraphState, node: fx.Node, prologue: list[str]) -> bool:
    """Translates a marked node, or returns False if its memory cannot be had before the graph's first kernel."""
    result, (first, *rest) = node.meta["val"], [state.values[part] for part in argument(node, "tensors")]
    sizes, dim = state.symbols.sizes(result), argument(node, "dim") % result.dim()
    if any(part.buffer.opaque for part in (first, *rest)) or not state.symbols.are_inputs(sizes[dim]):
        return False
    if not same_strides(sizes, state.symbols.strides(result), dense_strides(sizes)):
        return False
    site, room = (
        Site(str(node.target), result.device, (), state.names, source=node.meta.get("source")),
        next(state.names),
    )
    whole = site.allocate(
        first.dtype, (*sizes[:dim], symbol(Binding(room), 2 * hint(sizes[dim]), 2), *sizes[dim + 1 :])
    )
    prologue.append(f"{whole.buffer.name}, {room} = grown({first.buffer.name}, {dim}, {sizes[dim]})")
    start = first.sizes[dim]
    for part in rest:
        paste(site, whole.narrow(dim, start, part.sizes[dim]), part)
        start = start + part.sizes[dim]
    state.items += site.loops
    state.grown.add(whole.buffer)
    state.values[node] = View(whole.buffer, sizes, whole.strides, 0)
    return True
