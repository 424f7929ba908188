"""`torch.compile(model, backend="firesteel")`: Dynamo's capture, with our autodiff and kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.api.functions import compile


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph is ordinary Python, so it is compiled like any other."""
    for part in graph.modules():
        getattr(part, "code", None)  # a lazy graph writes its `forward` when asked for it
    is_dynamic = any(isinstance(value, torch.SymInt) for value in example_inputs)
    return compile(graph.forward, dynamic=is_dynamic or None, mode=mode, options=options)
