"""The trace behind an export: one graph, with the declared sizes symbolic and no lasting effect."""

from __future__ import annotations

import copy
import itertools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.api import inlining  # noqa: F401
from firesteel.capture import breaks, values
from firesteel.capture.callbacks import Callbacks
from firesteel.capture.history import History
from firesteel.capture.loops import LoopBudget
from firesteel.capture.trace import run_traces
from firesteel.capture.tracer import Tracer
from firesteel.core.breaks import BreakSite, Uncompilable
from firesteel.core.starts import Entry
from firesteel.exporting import dims, effects
from firesteel.exporting.composites import ExportedTensors
from firesteel.exporting.modules import CallSite, ModuleCall
from firesteel.interpreter import Frame
from firesteel.torch_private import exported as private
from firesteel.torch_private.sizes import expression_of
from firesteel.tracing.recording import Unsupported
from firesteel.tracing.recording.inputs import TensorInput
from firesteel.tracing.recording.memory import has_value

CONSTANTS = (int, float, bool, str, type(None))


class ExportTracer(Tracer):
    exporting = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tensors = ExportedTensors(self, self.recorder, self.recorder.add_tensor, self.recorder.add_number)
        self.loops = LoopBudget(set(), unroll=True)
        self.sizes: list[tuple[dims.Declared, Any]] = []
        self.fixed_at: dict[int, tuple[str, int]] = {}
        self.preserved: list[torch.nn.Module] = []
        self._calls: dict[int, tuple[Frame, ModuleCall]] = {}  # by the id of the frame of `Module.__call__`

    def note_source(self) -> None:
        frames = self.frames()
        place = CallSite(breaks.user_line(frames))
        place.stack = breaks.user_stack(frames)
        place.calls = [self._call_in(frame) for frame in frames if frame.code is private.MODULE_CALL]
        self.recorder.source = place

    def _call_in(self, frame: Frame) -> ModuleCall:
        return self._calls.setdefault(id(frame), (frame, ModuleCall(frame.values()[0])))[1]

    def preserved_calls(self) -> list[ModuleCall]:
        return [call for _, call in self._calls.values() if call.outputs is not None]

    def intercept(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Notes what goes into and comes out of a module whose signature is preserved."""
        if function is torch.backends.mha.get_fastpath_enabled:  # The fused layers run only on some devices.
            return False
        if private.tags_new_modules(function):
            return None
        frames = self.frames() if function.__code__ is private.MODULE_CALL_BODY else []
        if not frames or frames[-1].code is not private.MODULE_CALL:
            return super().intercept(function, args, kwargs)
        call = self._call_in(frames[-1])
        if call.inputs is not None or not any(call.module is module for module in self.preserved):
            return super().intercept(function, args, kwargs)
        call.inputs = self.recorded((args[1:], kwargs))
        result = self.run(function, args, kwargs)
        self.note_source()
        call.outputs = self.recorded(result)
        return result

    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().call_native(function, args, kwargs)
        for index, (_, size) in enumerate(self.sizes):
            if index not in self.fixed_at and expression_of(size).is_number:
                self.fixed_at[index] = breaks.user_line(self.frames())
        return result

    def recorded(self, tree: object) -> tuple[list[Any], Any]:
        """The tape's node, or the constant, for each leaf of a pytree, and its spec."""
        leaves, spec = private.pytree.tree_flatten(tree)
        return [self._node(self.tensors.fake(leaf)) for leaf in leaves], spec

    def _node(self, value: Any) -> Any:
        if type(value) in values.SYMBOLS:
            return self.recorder.tape.operand(value)
        if has_value(value):
            return self.recorder.dispatcher.read(value)
        if type(value) not in CONSTANTS:
            raise TypeError(f"an output is a {type(value).__name__}: export returns pytrees of tensors and constants")
        return value


class _DeclaredOnly(History):
    def __init__(self, declared: list[dims.Declared]) -> None:
        super().__init__(dynamic=False)
        self._declared = declared

    def varying_dims(self, path: str, tensor: torch.Tensor) -> frozenset[int]:
        return frozenset(entry.dim for entry in self._declared if entry.value is tensor and entry.dim is not None)


@dataclass
class ExportTrace:
    tracer: ExportTracer
    root: torch.nn.Module | None
    example: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: list[Any]  # the leaves of the example as they were traced: a varying int is a symbol
    argument_names: list[str]
    result: Any
    rebound: dict[str, torch.Tensor]  # the new value of each buffer that the program assigns to
    used: dict[int, tuple[torch.Tensor, TensorInput]]  # each real tensor that was read, by its id


class _Flattened:
    """An argument that the trace builds from its leaves, so that it is the call's own to change."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self.leaves: list[Any] = []


def _call_with_built_arguments(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    def built(arg: Any) -> Any:
        return arg.spec.unflatten(arg.leaves) if type(arg) is _Flattened else arg

    return function(*map(built, args), **{name: built(arg) for name, arg in kwargs.items()})


def trace_for_export(
    function: Callable[..., object],
    root: torch.nn.Module | None,
    example: tuple[tuple[Any, ...], dict[str, Any]],
    shapes: Any,
    preserved: list[torch.nn.Module],
    drop_effects: bool,
) -> ExportTrace:
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(function, *example)
    leaves, structure = private.pytree.tree_flatten(example)
    leaves = [*map(_distinct, leaves)]
    example = structure.unflatten([leaf.value if type(leaf) is dims.Integer else leaf for leaf in leaves])
    args, kwargs = private.outline(structure, iter(leaves))
    named = dims.named_arguments(function, args, kwargs)
    positional = [name for name in named if name not in kwargs]
    names = positional if len(positional) == len(args) else [f"args_{index}" for index in range(len(args))]
    leaves, declared = dims.with_general_sizes(leaves, dims.declarations(named, shapes))
    varying = {id(entry.value) for entry in declared}
    flattened: list[tuple[_Flattened, list[Any]]] = []
    remaining = iter(leaves)

    def given(spec: Any) -> Any:
        parts = list(itertools.islice(remaining, spec.num_leaves))
        if private.has_only_builtins(spec) and not any(type(p) is dims.Integer and id(p) in varying for p in parts):
            return spec.unflatten([part.value if type(part) is dims.Integer else part for part in parts])
        flattened.append((_Flattened(spec), parts))
        return flattened[-1][0]

    by_position, by_name = (tuple(map(given, spec.children())) for spec in structure.children())
    args, kwargs = by_position, dict(zip(kwargs, by_name))
    start = Entry(_call_with_built_arguments, (function, *args), kwargs) if flattened else Entry(function, args, kwargs)
    traced: dict[int, Any] = {}

    def prepare(tracer: ExportTracer) -> None:
        tracer.preserved = preserved
        traced.update({id(leaf): _add_input(tracer, leaf, id(leaf) in varying) for leaf in leaves})
        for argument, parts in flattened:
            argument.leaves = [traced[id(part)] for part in parts]
        tracer.sizes = [(entry, entry.size_in(tracer.tensors.fake(traced[id(entry.value)]))) for entry in declared]
        dims.constrain(tracer.recorder, tracer.sizes)

    def finish(_: Callbacks, tracer: ExportTracer, result: object) -> ExportTrace:
        dims.require_still_varying(tracer.sizes, tracer.fixed_at)
        rebound = effects.rebound_buffers(tracer, root, drop_effects)
        inputs, used = [traced[id(leaf)] for leaf in leaves], dict(tracer.recorder.inputs.by_identity)
        return ExportTrace(tracer, root, example, inputs, [*names, *kwargs], result, rebound, used)

    try:
        return run_traces(start, _DeclaredOnly(declared), ExportTracer, prepare, finish, _refuse)
    except Uncompilable as raised:
        raise raised.__cause__ or raised from None


def _refuse(site: BreakSite) -> None:
    raise site.error() from getattr(sys.exception(), "__cause__", None)


def _distinct(leaf: object) -> object:
    """Each input gets a placeholder of its own, even if the example passes one tensor or int twice."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().clone()
    if type(leaf) not in CONSTANTS:
        raise TypeError(f"an input is a {type(leaf).__name__}: export takes pytrees of tensors and constants")
    return dims.Integer(leaf) if type(leaf) is int else copy.copy(leaf)


def _add_input(tracer: ExportTracer, leaf: Any, varies: bool) -> Any:
    """What the program is given for a leaf of the example."""
    if type(leaf) is dims.Integer:
        return tracer.recorder.add_number(leaf.value) if varies else leaf.value
    try:
        tracer.tensors.fake(leaf)
    except Unsupported as unsupported:
        raise TypeError(f"an input cannot be exported: {unsupported.reason}") from None
    return leaf
