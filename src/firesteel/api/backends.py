"""The back ends that `compile` takes by name, and the adapter for a user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from firesteel.api.native import NativeBackend
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.layout import span
from firesteel.runtime.eager import run_in_pytorch, runnable
from firesteel.torch_private.sizes import hint_of, python_type_of

NATIVE = ("native", "inductor", "firesteel")
NAMES = (*NATIVE, "cudagraphs", "eager", "aot_eager", "debug")
REPLAYING_MODES = ("reduce-overhead", "max-autotune")


def resolve(backend: str | Callable[..., Any], mode: str, check_bounds: bool, fused_random: bool) -> Backend:
    if callable(backend):
        return functools.partial(_through, backend)
    if backend in ("eager", "aot_eager"):
        return run_in_pytorch
    if backend == "debug":
        from firesteel.debugging import compare_with_eager

        return compare_with_eager
    native = NativeBackend(check_bounds, fused_random, tune=mode.startswith("max-autotune"))
    if mode in REPLAYING_MODES:
        from firesteel.runtime.cuda.replay import with_cuda_graphs

        return with_cuda_graphs(native)
    return native


def _through(backend: Callable[..., Any], graph: fx.GraphModule) -> CompiledGraph:
    examples = [_example(node.meta["val"]) for node in graph.graph.find_nodes(op="placeholder")]
    compiled = backend(runnable(graph), examples)
    if not callable(compiled):
        raise TypeError(f"the backend returned {compiled!r}, which is not callable")
    return CompiledGraph(compiled)


def _example(value: Any) -> Any:
    """A real input of zeros, at the sizes that the trace saw. Real ones do not exist yet for a backward."""
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    sizes, strides = [_hint(size) for size in value.shape], [_hint(stride) for stride in value.stride()]
    return torch.zeros(span(sizes, strides), dtype=value.dtype, device=value.device).as_strided(sizes, strides)


def _hint(number: Any) -> Any:
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return python_type_of(number)(1) if hint_of(number) is None else hint_of(number)
    return number
