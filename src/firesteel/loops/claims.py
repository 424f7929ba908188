"""Gives a step that a device claimed its operands and results in the layouts that it asked for."""

from firesteel.loops.device import Claim, Operand
from firesteel.loops.indexing import counters
from firesteel.loops.ir import ITEM_SIZES, NARROW_FLOATS
from firesteel.loops.lowering.site import Site
from firesteel.loops.sizes import dense_strides, is_nonnegative, same_strides, stride_order
from firesteel.loops.tensors import View, bind


def prepare_operand(site: Site, operand: Operand, view: View) -> View:
    if operand.widen:
        view = _before_widening(view) or view
    if operand.order is not None:
        strides = dense_strides(view.sizes, operand.order)
        if same_strides(view.sizes, view.strides, strides):
            return view._replace(strides=strides)
    elif operand.unit is not None and view.sizes[operand.unit] != 1 and view.strides[operand.unit] != 1:
        unit = operand.unit % len(view.sizes)
        strides = dense_strides(view.sizes, [dim for dim in stride_order(view.strides) if dim != unit] + [unit])
    else:
        return view
    return site.copy(view, site.allocate(view.dtype, view.sizes, strides))


def allocate_results(site: Site, claim: Claim) -> list[View]:
    results = []
    for which, (dtype, sizes, eager_strides) in enumerate(site.results):
        order = claim.orders[which] if which < len(claim.orders) else None
        result = site.allocate(dtype, sizes, eager_strides if order is None else dense_strides(sizes, order))
        result.buffer.relaid = not same_strides(sizes, result.strides, eager_strides)
        results.append(result)
    return results


def _before_widening(view: View) -> View | None:
    """If the buffer is only a narrow float tensor made wider, the same elements of that tensor."""
    buffer = view.buffer
    if not buffer.simple:
        return None
    load, *casts, _ = buffer.writers[0].instructions
    if load.op != "load" or load.dtype not in NARROW_FLOATS or not casts or any(cast.op != "cast" for cast in casts):
        return None
    lossless = ("float32", "bfloat16") if ITEM_SIZES[load.dtype] == 1 else ("float32",)
    if any(cast.dtype not in lossless for cast in casts):
        return None
    source, position = load.attr
    _, own = counters(view.sizes)
    address = source.address(position).substitute(bind(buffer.position, view.locate(own)))
    strides = tuple(address.terms.get(next(iter(index.terms)), 0) if index.terms else 0 for index in own)
    if not address.is_affine() or not all(map(is_nonnegative, strides)):
        return None
    return View(source.buffer, view.sizes, strides, address.offset)
