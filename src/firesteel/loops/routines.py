"""Gives a routine its operands and results in the layouts that it asked for."""

from torch import fx

from firesteel.core.layout import dense_strides, same_strides, stride_order
from firesteel.core.loop_body.tensors import View
from firesteel.core.nodes import is_frozen
from firesteel.loops.calls import RoutineStep
from firesteel.loops.device import Device, Match, Operand
from firesteel.loops.state import GraphState, Item
from firesteel.operators import lookup
from firesteel.operators.site import Site


def note_relaid_operands(state: GraphState, node: fx.Node) -> None:
    """Tells `Device.match`, in `meta["strides"]`, of the operands that do not lie as eager's would."""
    for source in node.all_input_nodes:
        if isinstance(view := state.values.get(source), View) and view.buffer.relaid:
            source.meta["strides"] = view.strides


def order_for_readers(node: fx.Node, device: Device) -> tuple[int, ...] | None:
    """The layout to make a tensor in, if it is only the image of convolutions. They would copy it otherwise."""
    if not node.users or not all(lookup(user.target).routine == "convolution" for user in node.users):
        return None
    match = device.match(next(iter(node.users)))
    return match.operands[0].order if match and match.operands[0].node is node else None


def prepare_operand(state: GraphState, site: Site, operand: Operand) -> View:
    """Whatever this takes is done only once for a frozen operand, however many routines read it so."""
    if not is_frozen(operand.node):
        return _laid_out(site, operand, state.values[operand.node])
    if operand in state.prepared:
        return state.prepared[operand]
    own = Site(site.operator, site.device, (), state.names, source=site.use.source)
    view = _laid_out(own, operand, state.values[operand.node])
    items: list[Item] = [*own.loops]
    if prepack := operand.prepack:
        source, view = view, own.allocate(prepack.dtype, (prepack.elements,))
        items.append(RoutineStep(Match(prepack.name, (), prepack.options), site.device, [source], [view], site.use))
    state.items += items
    state.once.update(items)
    state.prepared[operand] = view
    return view


def _laid_out(site: Site, operand: Operand, view: View) -> View:
    if operand.order is not None:
        strides = dense_strides(view.sizes, operand.order)
        if same_strides(view.sizes, view.strides, strides) and operand.dtype in (None, view.dtype):
            return view._replace(strides=strides)
    elif operand.unit is not None and view.sizes[operand.unit] != 1 and view.strides[operand.unit] != 1:
        unit = operand.unit % len(view.sizes)
        strides = dense_strides(view.sizes, [dim for dim in stride_order(view.strides) if dim != unit] + [unit])
    else:
        return view
    return site.copy(view, site.allocate(operand.dtype or view.dtype, view.sizes, strides))


def allocate_results(site: Site, match: Match) -> list[View]:
    results = []
    for which, eager in enumerate(site.results):
        dtype, sizes, eager_strides = match.dtype or eager.dtype, eager.sizes, eager.strides
        order = match.orders[which] if which < len(match.orders) else None
        result = site.allocate(dtype, sizes, eager_strides if order is None else dense_strides(sizes, order))
        result.buffer.relaid = not same_strides(sizes, result.strides, eager_strides)
        results.append(result)
    return results


def hand_over(state: GraphState, site: Site, results: list[View]) -> list[View]:
    """The results in eager's types, and with eager's strides if those can be seen."""
    after, final = Site(site.operator, site.device, (), state.names, source=site.use.source), []
    for view, eager in zip(results, site.results):
        if view.dtype != eager.dtype or (site.pinned and view.buffer.relaid):
            copy = after.allocate(eager.dtype, view.sizes, eager.strides if site.pinned else view.strides)
            copy.buffer.relaid = view.buffer.relaid and not site.pinned
            view = after.copy(view, copy)
        final.append(view)
    state.items += after.loops
    return final
