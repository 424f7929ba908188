"""Keeping a custom operator from running twice when a graph has raised and its call is run again uncompiled."""

import contextlib
from typing import Any

from torch import fx

from firesteel.core.registry import lookup
from firesteel.torch_private.rewriting import Interceptor

_PYTORCH_NAMESPACES = ("aten", "prim", "prims", "higher_order", "profiler")


def custom_calls(module: fx.GraphModule) -> tuple[str, ...]:
    """The operator of each call in a graph that is not one of PyTorch's own, and so may have effects."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    targets = [node.target for graph in graphs for node in graph.nodes if _is_custom(node.target)]
    return tuple(
        str(target) for target in targets if not (str(target).startswith("firesteel.") and lookup(target).pure)
    )


def failing_again(error: Exception) -> contextlib.AbstractContextManager[object]:
    """Within this, the first call of a custom operator does not run, and raises what it raised in the graph."""
    pending = [error]

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if pending and _is_custom(op):
            raise pending.pop()
        return op(*args, **kwargs)

    return Interceptor(handle)


def _is_custom(target: object) -> bool:
    return getattr(target, "namespace", "aten") not in _PYTORCH_NAMESPACES
