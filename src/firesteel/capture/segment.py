"""A segment: the generated function that checks guards, runs one graph, commits effects and rebuilds live values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.backwards import build
from firesteel.capture import abandoned, locks, values
from firesteel.capture.breaks import Break
from firesteel.capture.callbacks import Callbacks, needs_backward
from firesteel.capture.rebuild import Builder
from firesteel.capture.source import tuple_text
from firesteel.capture.tracer import Tracer
from firesteel.core import events
from firesteel.core.graphs import Backend
from firesteel.core.starts import Paused
from firesteel.interpreter import MISSING, Frame
from firesteel.runtime import generators
from firesteel.runtime.segment import Failed, Segment
from firesteel.torch_private import capture as private
from firesteel.tracing.recording import Unsupported


def assemble(
    callbacks: Callbacks, parameters: Sequence[str], outcome: Any, backend: Backend, optimise: bool
) -> Segment:
    """Turn a finished trace into a segment. `outcome` is its result, or the frames at which it stopped."""
    tracer = callbacks.forward
    assert tracer is not None
    guards, source, recorder = tracer.guards, tracer.guards.source, tracer.recorder
    tracer.tensors.require_late_changes_hold()
    builder = Builder(tracer)
    builder.commit()
    result = _paused(builder, tracer, outcome) if type(outcome) is Stopped else builder.value(outcome)
    for change in tracer.modes.changes():
        builder.lines.append(builder.call(change))
    tracer.modes.restore()
    has_context = bool(tracer.backward_roots) and needs_backward(builder.outputs)
    if has_context:
        builder.lines.append(f"context += {callbacks.emit_context(builder)}")
    abandoned.require_none_left(tracer.heap, builder.is_rebuilt)
    guards.finish()

    program, run = None, []
    if tracer.tensors.inputs or recorder.node_count or builder.outputs:
        drawn_on = recorder.tape.generator_devices()
        program = _build(callbacks, builder.outputs, backend, optimise)
        source.namespace.update(program.namespace)
        names = [origin.name for origin in tracer.tensors.inputs]
        first = len(guards.lines)
        for index, condition, description in program.conditions(names):
            if index is None:
                guards.require(condition, "the inputs", f"such that {description}", "Ellipsis")
            else:
                path, line = tracer.tensors.inputs[index].path, tracer.tensors.first_uses[index]
                guards.require(condition, path, f"such that {description}", names[index], line)
        run = guards.lines[first:]
        del guards.lines[first:]
        run += [f"generators = {source.name(generators.save)}({source.name(drawn_on)})"] * bool(drawn_on)
        run += [
            f"context = {'[]' if has_context else 'None'}",
            "try:",
            f"    out = {source.name(program.run)}({', '.join(['context', *names])})",
            "except Exception as error:",
            *[f"    {source.name(generators.restore)}(generators)"] * bool(drawn_on),
            f"    return {source.name(Failed)}(error)",
        ]
        if _has_overrides(tracer):
            run = [f"with {source.name(private.without_torch_function)}():", *(f"    {line}" for line in run)]
    body = [*guards.lines, *run, *builder.lines, f"return {result}"]
    function, text = source.define(parameters, locks.under_locks(tracer.locks or {}, guards, body))
    trivial = type(outcome) is Stopped and program is None and not tracer.heap.effects
    callbacks.forward = None  # the recorder lives on for later backwards, and must not keep this call's objects
    return Segment(function, text, guards.checks, program, trivial)


@dataclass(slots=True)
class Stopped:
    """The outcome of a trace that ended at a break."""

    frames: list[Frame]


def _paused(builder: Builder, tracer: Tracer, stopped: Stopped) -> str:
    texts = []
    for frame in stopped.frames:
        held = frame.values()
        for index in frame.dead_locals():
            # Other dead locals stay: the end of their lives may be visible.
            if tracer.is_placeholder(held[index]) or type(held[index]) in values.VARYING:
                held[index] = MISSING
        texts.append(tuple_text(map(builder.value, held)))
    shapes = tuple(frame.shape for frame in stopped.frames)
    source = tracer.guards.source
    return f"{source.name(Paused)}({source.name(shapes)}, {tuple_text(texts)})"


def _has_overrides(tracer: Tracer) -> bool:
    """Whether `__torch_function__`, which the trace has already followed, could run again inside the graph."""
    ordinary = (torch.Tensor, torch.nn.Parameter, values.Number)
    inputs = [getattr(origin, "value", origin) for origin in tracer.tensors.inputs]
    return bool(tracer.modes.modes_on_entry) or any(type(value) not in ordinary for value in inputs)


@events.stage("autodiff")
def _build(callbacks: Callbacks, outputs: list[Any], backend: Backend, optimise: bool) -> Any:
    tracer = callbacks.forward
    assert tracer is not None
    try:
        return build(callbacks.recorder, outputs, backend, optimise)
    except (Break, Unsupported) as found:
        # The backward cannot be traced, so the call that gave it to autograd has to run for real.
        steps = [step for _, step in tracer.backward_roots.values()]
        step = tracer.backward_roots.get(callbacks.last_root, (None, min(steps, default=None)))[1]
        stack = found.stack if isinstance(found, Break) else []
        reason = f"in backward, {found.reason}" if steps or stack else found.reason
        moved = Break(found.id, reason, step=step, uncompiled=step is None)
        moved.stack = stack
        raise moved from found
