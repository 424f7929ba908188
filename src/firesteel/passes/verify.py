"""Checks that a graph is in functional form (see `firesteel.core.graphs`). The tests run it after every rewrite."""

import operator
from typing import Any

import torch
from torch import fx

from firesteel.core.nodes import has_effect, is_control_flow, item_index, node_argument
from firesteel.operators import lookup
from firesteel.passes.values import key, layout, symbols, tensors, value
from firesteel.torch_private.rewriting import Operator, on_fake_tensors, schema


class MalformedGraph(Exception):
    """A stage has produced a graph that breaks the contract."""


def verify(graph: fx.Graph, after: str, sound: set[object] | None = None) -> None:
    """Raises `MalformedGraph`, naming the stage `after` which it ran, at the first node that breaks a rule.

    `sound` remembers, from one call to the next, the calls whose results have been checked on fake tensors.
    """
    sound = set() if sound is None else sound
    defined: set[fx.Node] = set()
    writing = False
    for node in graph.nodes:
        writes = node.target is torch.ops.aten.copy_.default
        call = node, key(node.args), key(node.kwargs)
        problem = None if call in sound else _problem(node)
        if not defined.issuperset(node.all_input_nodes):
            problem = "uses a value before it is defined"
        elif node.op == "placeholder" and node.prev.op not in ("root", "placeholder"):
            problem = "is an input that follows a call"
        elif writes and node_argument(node).op != "placeholder":
            problem = "writes to something that is no input"
        elif writing and not writes and node.op != "output":
            problem = "follows a write"
        if problem:
            raise MalformedGraph(f"after {after}: {node.format_node()} {problem}")
        defined.add(node)
        sound.add(call)
        writing |= writes


def _problem(node: fx.Node) -> str | None:
    if node.op != "call_function" or is_control_flow(node):
        return None
    if node.target is operator.getitem:
        return _difference(value(node_argument(node))[item_index(node)], value(node))
    if not isinstance(node.target, Operator) or node.target is torch.ops.aten.copy_.default:
        return None
    if schema(node.target).is_mutable:
        return "mutates"
    if "val" not in node.meta and schema(node.target).returns:
        return "has no value"
    results: list[Any] = list(tensors(value(node)))  # fake tensors
    if not results or has_effect(node) or lookup(node.target).reads_storage:
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    if not symbols(results) <= symbols([args, list(kwargs.values())]):
        return None  # It would make new symbols for sizes that depend on data.
    with on_fake_tensors(results[0].fake_mode, symbolic=bool(symbols(args))):
        return _difference(node.target(*args, **kwargs), value(node))


def _difference(actual: object, noted: object) -> str | None:
    shapes = [[(layout(t).sizes, t.dtype) for t in tensors(val)] for val in (actual, noted)]
    return None if shapes[0] == shapes[1] else f"yields {shapes[0]} but is noted as {shapes[1]}"
