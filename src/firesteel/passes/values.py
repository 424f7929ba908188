"""Comparing the values of nodes without asking, and so without guarding on, anything about a symbolic size."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from firesteel.core import layout as layouts
from firesteel.core.layout import Layout
from firesteel.core.size import SYMBOLIC as SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.torch_private.fakes import FakeTensor
from firesteel.torch_private.rewriting import expression
from firesteel.torch_private.sizes import Expr

FLOW = ("source", "backward", "recompute")
"""The entries of `meta` that a node hands on to the nodes that replace it."""

GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)

_layouts: dict[int, tuple[Layout[Expr, torch.dtype], object]] = {}
"""Those of fixed size, by the id of the fake, with a weak reference to it. Each layer of a model has the same fakes."""


def value(node: fx.Node) -> Any:
    return node.meta.get("val")


def size_key(size: Any) -> Any:
    """An int, or a sympy expression that is not a constant."""
    if type(size) is int:
        return size
    expr = expression(size)
    return int(expr) if expr.is_Integer else expr


def layout(tensor: torch.Tensor) -> Layout[Expr, torch.dtype]:
    """Its sizes are ints or sympy expressions, which can be compared without a guard."""
    if known := _layouts.get(place := id(tensor)):
        return known[0]
    sizes = tuple(map(size_key, tensor.shape))
    if tensor.layout != torch.strided:
        return Layout(tensor.dtype, sizes, (), object(), tensor.device)  # Equal to no other.
    strides, offset = tuple(map(size_key, tensor.stride())), size_key(tensor.storage_offset())
    found = Layout(tensor.dtype, sizes, strides, offset, tensor.device, tensor.is_conj(), tensor.is_neg())
    if type(tensor) is FakeTensor and all(type(n) is int for n in (*sizes, *strides, offset)):
        _layouts[place] = found, weakref.ref(tensor, functools.partial(_layouts.pop, place))
    return found


def key(item: Any) -> Any:
    """Equal only for interchangeable arguments: 1, 1.0 and True differ, as do 0.0 and -0.0. A tensor is its layout."""
    if type(item) is int or isinstance(item, fx.Node):
        return item
    if isinstance(item, (list, tuple)):
        return tuple(map(key, item))
    if isinstance(item, dict):
        return tuple((name, key(item[name])) for name in sorted(item))
    if isinstance(item, torch.Tensor):
        return layout(item)
    if isinstance(item, SYMBOLIC):
        return type(item), expression(item)
    if isinstance(item, (float, complex, slice)):
        return repr(item)
    return type(item), item


def tensors(item: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(item) if isinstance(leaf, torch.Tensor))


def symbols(item: Any) -> set[Any]:
    """The symbols in a value's numbers, sizes, strides and offsets."""
    found: set[Any] = set()
    for leaf in leaves(item):
        if isinstance(leaf, SYMBOLIC):
            found |= expression(leaf).free_symbols
        elif isinstance(leaf, torch.Tensor):
            strided = (*leaf.stride(), leaf.storage_offset()) if leaf.layout == torch.strided else ()
            found |= symbols([size for size in (*leaf.shape, *strided) if type(size) is not int])
    return found


def is_dense(tensor: torch.Tensor) -> bool:
    found = layout(tensor)
    return tensor.layout == torch.strided and layouts.is_dense(found.sizes, found.strides)
