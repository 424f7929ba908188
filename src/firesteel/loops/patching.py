"""Finds the writes to a small part of a large input, such as a key-value cache, that can be made in place.

In functional form each such write makes a new tensor, and the last is copied back. In place, nothing is copied. The
runtime's `Journal` keeps what is overwritten, so a graph that raises has still written nothing.
"""

import math
from collections.abc import Callable, Container

import torch
from torch import fx

from firesteel.core.nodes import argument, node_argument
from firesteel.operators import lookup
from firesteel.torch_private.rewriting import size_hint

aten = torch.ops.aten


SMALLEST = 1 << 18
"""The bytes below which copying the input costs less than calling PyTorch."""

SHARE = 1 / 8
"""The most of an input that one write may cover."""

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8)


def find_patches(
    graph: fx.Graph, pinned: Container[fx.Node], is_view: Callable[[fx.Node], bool]
) -> dict[fx.Node, fx.Node | None]:
    """The nodes that can modify their first operand in place, instead of returning a changed copy.

    Each maps to None if it must make the write itself, or else to the node that has already made it through a view.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    patches: dict[fx.Node, fx.Node | None] = {}
    for final in graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, version = node_argument(final), node_argument(final, 1)
        tensor = destination.meta["val"]
        if tensor.dtype not in _DTYPES or tensor.device.type not in ("cpu", "cuda") or final.users:
            continue
        found: dict[fx.Node, fx.Node | None] = {}
        while version is not destination and _elements(destination) * tensor.element_size() >= SMALLEST:
            nest = _nest(version)
            if not nest or _written(nest[-1]) > SHARE * _elements(destination) or any(n in pinned for n in nest):
                break
            version = node_argument(version)
            if not _is_done_with(version, {*nest, final}, places[nest[-1]], places, is_view):
                break
            found.update(zip(nest, [*nest[1:], None]))
        else:
            patches.update({**found, final: node_argument(final, 1)} if found else {})
    return patches


def _elements(node: fx.Node) -> int:
    return math.prod(map(size_hint, node.meta["val"].shape))


def _nest(node: fx.Node) -> list[fx.Node]:
    """A write and those nested in it: `x[0][1] = y` is a scatter into `x` of a scatter into a view of `x`."""
    entry = lookup(node.target)
    if node.kwargs or not entry.patchable:
        return []
    whole, part, *where = node.args
    if entry.scatters_into and isinstance(part, fx.Node) and len(part.users) == 1 and (inner := _nest(part)):
        view = node_argument(inner[0])
        if view.target is entry.scatters_into and not view.kwargs and view.args == (whole, *where):
            return [node, *inner]
    return [node]


def _written(node: fx.Node) -> float:
    """About how many elements a write touches."""
    if lookup(node.target).scatters_into:
        return _elements(node_argument(node, 1))
    if node.target is not aten.index_put.default:
        return _elements(node_argument(node, 3))
    indices = {dim: index for dim, index in enumerate(argument(node, "indices")) if index is not None}
    if any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return math.inf
    others = (size for dim, size in enumerate(node.meta["val"].shape) if dim not in indices)
    return max(map(_elements, indices.values()), default=1) * math.prod(map(size_hint, others))


def _is_done_with(
    old: fx.Node, writers: set[fx.Node], place: int, places: dict[fx.Node, int], is_view: Callable[[fx.Node], bool]
) -> bool:
    """Whether all reads of `old` are sure to come before `place`. Fusion may delay a loop, so its users count too."""
    pending, seen = [old], set(writers)
    while pending:
        for user in pending.pop().users:
            if user in seen or lookup(user.target).query:
                continue
            seen.add(user)
            if places[user] > place or not user.users:
                return False
            if is_view(user) or lookup(user.target).lowering:
                pending.append(user)
    return True
