"""The trace behind an export: one graph, with the declared sizes symbolic and no lasting effect."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.capture import breaks, values
from firesteel.capture.callbacks import Callbacks
from firesteel.capture.history import History
from firesteel.capture.loops import LoopBudget
from firesteel.capture.trace import run_traces
from firesteel.capture.tracer import Tracer
from firesteel.core.breaks import BreakSite, Uncompilable
from firesteel.core.starts import Entry
from firesteel.exporting import dims, effects
from firesteel.torch_private import exported as private
from firesteel.torch_private.sizes import expression_of
from firesteel.tracing.recording import Unsupported
from firesteel.tracing.recording.inputs import TensorInput


class CallSite(tuple[str, int]):
    """The user's file and line, with the frames and modules that were running there."""

    stack: list[tuple[str, int, str]]
    modules: list[torch.nn.Module]


class ExportTracer(Tracer):
    exporting = True
    sizes: list[tuple[dims.Declared, Any]]
    fixed_at: dict[int, tuple[str, int]]

    def note_source(self) -> None:
        frames = self.frames()
        place = CallSite(breaks.user_line(frames))
        place.stack = breaks.user_stack(frames)
        place.modules = [frame.values()[0] for frame in frames if frame.code is private.MODULE_CALL]
        place.modules = [getattr(module, "cell_contents", module) for module in place.modules]
        self.recorder.source = place

    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().call_native(function, args, kwargs)
        for index, (_, size) in enumerate(self.sizes):
            if index not in self.fixed_at and expression_of(size).is_number:
                self.fixed_at[index] = breaks.user_line(self.frames())
        return result


class _DeclaredOnly(History):
    def __init__(self, declared: list[dims.Declared]) -> None:
        super().__init__(dynamic=False)
        self._declared = declared

    def varying_dims(self, path: str, tensor: torch.Tensor) -> frozenset[int]:
        return frozenset(entry.dim for entry in self._declared if entry.tensor is tensor)


@dataclass
class ExportTrace:
    tracer: ExportTracer
    root: torch.nn.Module | None
    example: tuple[tuple[Any, ...], dict[str, Any]]
    argument_names: list[str]
    result: Any
    rebound: dict[str, torch.Tensor]  # the new value of each buffer that the program assigns to
    used: dict[int, tuple[torch.Tensor, TensorInput]]  # each real tensor that was read, by its id


def trace_for_export(
    function: Callable[..., object],
    root: torch.nn.Module | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    shapes: Any,
) -> ExportTrace:
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(function, args, kwargs)
    args, kwargs = _distinct_leaves((args, kwargs))
    named = dims.named_arguments(function, args, kwargs)
    declared = dims.declarations(named, shapes)
    positional = [name for name in named if name not in kwargs]
    names = positional if len(positional) == len(args) else [f"args_{index}" for index in range(len(args))]

    def prepare(tracer: ExportTracer) -> None:
        tracer.sizes, tracer.fixed_at, tracer.loops = [], {}, LoopBudget(set(), unroll=True)
        _add_inputs(tracer, (args, kwargs), declared)

    def finish(_: Callbacks, tracer: ExportTracer, result: object) -> ExportTrace:
        dims.require_still_varying(tracer.sizes, tracer.fixed_at)
        rebound, used = effects.rebound_buffers(tracer, root), dict(tracer.recorder.inputs.by_identity)
        return ExportTrace(tracer, root, (args, kwargs), [*names, *kwargs], result, rebound, used)

    try:
        start = Entry(function, args, kwargs)
        return run_traces(start, _DeclaredOnly(declared), ExportTracer, prepare, finish, _refuse)
    except Uncompilable as raised:
        raise raised.__cause__ or raised from None


def _refuse(site: BreakSite) -> None:
    raise site.error() from getattr(sys.exception(), "__cause__", None)


def _distinct_leaves(example: Any) -> Any:
    """Each input gets a placeholder of its own, even if the example passes one tensor twice."""
    leaves, structure = private.pytree.tree_flatten(example)
    for leaf in leaves:
        if not values.is_tensor(leaf) and type(leaf) not in (int, float, bool, str, type(None)):
            raise TypeError(f"an input is a {type(leaf).__name__}: export takes pytrees of tensors and constants")
    return structure.unflatten(
        [leaf.detach().clone() if values.is_tensor(leaf) else copy.copy(leaf) for leaf in leaves]
    )


def _add_inputs(tracer: ExportTracer, example: Any, declared: list[dims.Declared]) -> None:
    try:
        for leaf in private.pytree.tree_leaves(example):
            tracer.tensors.fake(leaf)
    except Unsupported as unsupported:
        raise TypeError(f"an input cannot be exported: {unsupported.reason}") from None
    tracer.sizes = [(entry, tracer.tensors.fake(entry.tensor).shape[entry.dim]) for entry in declared]
    dims.constrain(tracer.recorder, tracer.sizes)
