"""The back end that leaves every operator to PyTorch."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core.graphs import CompiledGraph
from firesteel.runtime.support import run_scan, run_while_loop_backward

_COPY = torch.ops.aten.copy_.default
_RANDOM_FROM = getattr(torch.ops.aten.random, "from")


def run_in_pytorch(module: fx.GraphModule) -> CompiledGraph:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    names = {str(node.target) for graph in graphs for node in graph.nodes if _is_operator(node)}
    return CompiledGraph(runnable(module).forward, library_ops=frozenset(names))


def runnable(module: fx.GraphModule) -> fx.GraphModule:
    """A graph that means the same when its nodes are simply called in order.

    PyTorch's own `cond` and `while_loop` may start its compiler, and a write may overwrite what a later one copies.
    """
    graph = copy.deepcopy(module.graph)
    attributes = {node.target: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    for name, value in attributes.items():
        if isinstance(value, fx.GraphModule):
            attributes[name] = runnable(value)
    writes = graph.find_nodes(op="call_function", target=_COPY)
    written = {node.args[0] for node in writes}
    for node in writes:
        if _root(node.args[1]) in written:
            with graph.inserting_before(writes[0]):
                node.update_arg(1, graph.call_function(torch.ops.aten.clone.default, (node.args[1],)))
    for node in graph.nodes:
        if node.op == "call_function" and getattr(node.target, "namespace", "") == "higher_order":
            node.target = _CONTROL_FLOW[node.target.name()]
        elif node.target is _RANDOM_FROM:
            node.target = _random_from
    return fx.GraphModule(attributes, graph)


def _is_operator(node: fx.Node) -> bool:
    return node.op == "call_function" and hasattr(node.target, "overloadpacket")


def _root(node: Any) -> Any:
    """The node whose memory a node may share."""
    while node.target is operator.getitem or (_is_operator(node) and node.target.is_view):
        node = node.args[0]
    return node


def _random_from(*args: Any, **kwargs: Any) -> Any:
    """The name of this overload is a keyword, so the code that `torch.fx` writes for it does not parse."""
    return _RANDOM_FROM(*args, **kwargs)


def _cond(predicate: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (true_fn if predicate else false_fn)(*operands)


def _while_loop(test: Callable[..., Any], step: Callable[..., Any], carried: Any, extra: Sequence[Any]) -> Any:
    carried = [value.clone() if isinstance(value, torch.Tensor) else value for value in carried]
    while _only(test(*carried, *extra)):
        carried = step(*carried, *extra)
    return carried


def _only(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": run_scan,
    "while_loop_backward": run_while_loop_backward,
}
