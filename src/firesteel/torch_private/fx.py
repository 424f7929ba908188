"""Graph modules that generate their Python code only when they are first called or printed."""

from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule


def graph_module(attributes: torch.nn.Module | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A module that runs `graph`; `attributes` holds the targets of its `get_attr` nodes."""
    return _LazyGraphModule(attributes, graph)
