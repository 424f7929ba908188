"""Quicker ways to build graphs and their modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule


def graph_module(attributes: torch.nn.Module | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A module that runs `graph`, and writes its Python only when it is first called or printed.

    `attributes` holds the targets of its `get_attr` nodes.
    """
    return _LazyGraphModule(attributes, graph)


def add_node(
    graph: fx.Graph, op: str, target: fx.node.Target, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None
) -> fx.Node:
    """`Graph.create_node`, without the search of the arguments for bare symbols that is most of its time."""
    node = graph.create_node(op, target, name=name)
    node._update_args_kwargs(args, kwargs)
    return node


def copy_node(graph: fx.Graph, node: fx.Node, copies: Mapping[fx.Node, Any]) -> fx.Node:
    """`Graph.node_copy`, where `copies` has what stands for each operand."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
    copy = add_node(graph, node.op, node.target, args, kwargs, node.name)
    copy.meta.update(node.meta)
    return copy


def set_arguments(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    node._update_args_kwargs(args, kwargs)
