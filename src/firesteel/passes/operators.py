"""What the passes know about operators: which are primitive, which are views, which have effects."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from firesteel.core import effects
from firesteel.loops import lowers
from firesteel.torch_private.rewriting import Operator, schema

aten = torch.ops.aten


def packets(names: str) -> frozenset[Any]:
    """The ATen operators of these names that this version of PyTorch has, each standing for all its overloads."""
    return frozenset(getattr(aten, name) for name in names.split() if hasattr(aten, name))


_UNTAGGED_POINTWISE = packets(
    "_to_copy copy lift_fresh_copy masked_fill threshold_backward gelu gelu_backward silu_backward"
)
_ELEMENT_BY_ELEMENT = packets("""
    full scalar_tensor arange empty empty_strided empty_like zeros ones zeros_like ones_like full_like new_zeros
    new_ones new_full fill zero cat constant_pad_nd flip repeat slice_scatter select_scatter tril triu
""")

SIZE_QUERIES = packets("sym_size sym_stride sym_numel sym_storage_offset")
STORAGE_READERS = packets("as_strided as_strided_copy as_strided_scatter _reshape_alias resize resize_as set")
"""Operators that address the memory under a tensor, and so notice more of it than its own elements."""

_UNDECLARED_VIEWS = packets("_unsafe_view unsafe_split unsafe_split_with_sizes")


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


@functools.cache
def makes_view(op: Any) -> bool:
    """Whether the result shares memory with the first argument. The result of `copy_` is that argument."""
    if not isinstance(op, Operator):
        return False
    return op.overloadpacket in _UNDECLARED_VIEWS or any(r.alias_info is not None for r in schema(op).returns)


@functools.cache
def is_primitive(op: Any) -> bool:
    """Whether the native back end generates code for the operator. Decompositions end in these."""
    return isinstance(op, Operator) and not schema(op).is_mutable and (makes_view(op) or lowers(op))


@functools.cache
def is_pointwise(op: Any) -> bool:
    return (
        is_primitive(op)
        and (torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED_POINTWISE)
        and not _may_draw(op)
    )


def is_cheap(op: Any) -> bool:
    """Whether the operator costs nothing but arithmetic when it is fused into the loop that reads its result."""
    return is_pointwise(op) or (is_primitive(op) and op.overloadpacket in _ELEMENT_BY_ELEMENT)


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        node = node.args[0]
    return makes_view(node.target)


def base(node: fx.Node) -> fx.Node:
    """The node that made the memory in which `node` lies."""
    while is_view(node):
        node = node.args[0]
    return node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users of a node and of all its views, other than those views."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if is_view(user) and user.target is not aten.copy_.default:
                pending.append(user)
            else:
                yield user


def argument(node: fx.Node, name: str) -> Any:
    """The argument of this name in an operator call, or its default; None if the operator has no such argument."""
    for position, parameter in enumerate(schema(node.target).arguments):
        if parameter.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, parameter.default_value)
    return None


@functools.cache
def _may_draw(op: Any) -> bool:
    return isinstance(op, Operator) and torch.Tag.nondeterministic_seeded in op.tags


@functools.cache
def _acts(op: Any) -> bool:
    return isinstance(op, Operator) and (schema(op).is_mutable or not schema(op).returns or effects.is_opaque(op))


def is_control_flow(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "higher_order"


def has_effect(node: fx.Node) -> bool:
    """Whether the node asserts, writes, draws random numbers or is not known, and so runs once and in its turn.

    Control flow counts too: its subgraphs may do any of these, and a loop may never end.
    """
    if node.op != "call_function":
        return False
    if _may_draw(node.target) and not _acts(node.target):
        return argument(node, "dropout_p") != 0
    return _acts(node.target) or is_control_flow(node)
