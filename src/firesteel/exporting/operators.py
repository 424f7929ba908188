"""Restates the calls that only firesteel could run, or that rely on the example's strides, in PyTorch's own terms."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core.nodes import item_index
from firesteel.core.size import SYMBOLIC
from firesteel.operators import lookup
from firesteel.torch_private import exported as private
from firesteel.torch_private.rewriting import Operator, schema
from firesteel.tracing.recording.functional_twins import ORIGINALS

aten = torch.ops.aten
Emit = Callable[..., fx.Node]  # from a target, its result's value and its arguments
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ROUNDINGS: dict[object, tuple[Any, int]] = {math.floor: (operator.lt, -1), math.ceil: (operator.gt, 1)}  # from trunc


def restate_calls(module: fx.GraphModule, restate: private.Restater) -> None:
    for node in [node for node in module.graph.nodes if node.op == "call_function"]:

        def emit(target: Any, value: Any, *args: Any, node: fx.Node = node, **kwargs: Any) -> fx.Node:
            made = module.graph.call_function(target, args, kwargs)
            made.meta = {**node.meta, "val": value}
            return made

        with module.graph.inserting_before(node):
            if node.target is aten.view.default:
                node.target = aten.reshape.default
            elif node.target is torch.ops.higher_order.while_loop:
                test = getattr(module, _attribute(node.args[0]))
                test.graph.output_node().args = test.graph.output_node().args[0]  # a bare value, not a tuple of one
                test.recompile()
            elif node.target in _COMPARISONS and isinstance(node.meta["val"], torch.SymBool):
                node.meta["val"] = restate.result_of(node.target, *_values(node.args))
            elif node.target in ORIGINALS:
                _write_to_copies(node, ORIGINALS[node.target], emit)
            elif isinstance(node.meta.get("val"), SYMBOLIC) and not private.may_be_exported(node.target):
                node.replace_all_uses_with(_arithmetic(node, emit, restate))
                module.graph.erase_node(node)


def _values(args: Sequence[Any]) -> list[Any]:
    return [arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in args]


def _attribute(node: object) -> str:
    assert isinstance(node, fx.Node) and isinstance(node.target, str)
    return node.target


def _write_to_copies(node: fx.Node, op: Operator, emit: Emit) -> None:
    """Replaces a call of a functional twin by the operator itself, on copies of the arguments that it writes."""
    args, kwargs, copies = list(node.args), dict(node.kwargs), []
    for position, name in lookup(op).written:
        original: Any = lookup(op).argument(args, kwargs, name)
        copies.append(fx.map_arg(original, lambda tensor: emit(aten.clone.default, tensor.meta["val"], tensor)))
        if position < len(args):
            args[position] = copies[-1]
        elif name in kwargs:
            kwargs[name] = copies[-1]
    count, value = len(schema(op).returns), node.meta["val"]
    fresh = list(value[:count]) if count else []
    call = emit(op, fresh[0] if count == 1 else tuple(fresh) or None, *args, **kwargs)
    results = [call] if count == 1 else [emit(operator.getitem, part, call, i) for i, part in enumerate(fresh)]
    _forward(node, [*results, *copies] if count + len(copies) > 1 else copies[0])


def _forward(node: fx.Node, new: Any) -> None:
    """Gives the users of `node` the new node, or those of a nest of them that they pick."""
    if isinstance(new, list | tuple):
        for user in list(node.users):
            _forward(user, new[item_index(user)])
    else:
        node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _arithmetic(node: fx.Node, emit: Emit, restate: private.Restater) -> fx.Node:
    """A function of numbers that an exported graph may not call, by those that it may."""
    value, name = node.meta["val"], getattr(node.target, "__name__", "")

    def as_float(number: Any) -> Any:
        if not isinstance(number, fx.Node):
            return float(number)
        known = number.meta["val"]
        return number if isinstance(known, torch.SymFloat) else emit(torch.sym_float, torch.sym_float(known), number)

    def apply(function: Any, *args: Any) -> fx.Node:
        return emit(function, restate.result_of(function, *_values(args)), *args)

    def rounded(number: fx.Node, overshoots: Any, step: int) -> fx.Node:
        whole = apply(math.trunc, number)
        return apply(torch.sym_ite, apply(overshoots, number, whole), apply(operator.add, whole, step), whole)

    first: Any = node.args[0]
    if node.target in _ROUNDINGS:
        result = rounded(first, *_ROUNDINGS[node.target])
        result.meta["val"] = value
        return result
    if node.target is round and len(node.args) == 1:  # A half goes to the even neighbour.
        below = rounded(first, *_ROUNDINGS[math.floor])
        rest = apply(operator.sub, first, below)
        step = apply(torch.sym_ite, apply(operator.gt, rest, 0.5), 1, 0)
        step = apply(torch.sym_ite, apply(operator.eq, rest, 0.5), apply(operator.mod, below, 2), step)
        return emit(operator.add, value, below, step)
    if node.target is operator.abs:
        return emit(torch.sym_max, value, first, apply(operator.neg, first))
    if node.target in (math.sqrt, math.pow):
        return emit(torch.sym_sqrt if node.target is math.sqrt else operator.pow, value, *map(as_float, node.args))
    overload = getattr(getattr(aten, name, None), "default", None)
    if overload is None or not isinstance(value, torch.SymFloat) or len(schema(overload).arguments) != len(node.args):
        place = node.meta.get("stack_trace", "")
        raise ValueError(f"an exported program cannot compute {name} of a number that varies\n{place}".strip())
    scalar = restate(torch.empty((), dtype=torch.float64))
    tensors = [emit(aten.scalar_tensor.default, scalar, arg, dtype=torch.float64) for arg in node.args]
    return emit(aten.item.default, value, emit(overload, scalar, *tensors))
