"""A finished `Trace`, and the Python function of the segment that does again what it did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from firesteel.capture import abandoned, locks, values
from firesteel.capture.breaks import Break
from firesteel.capture.callbacks import Callbacks, needs_backward
from firesteel.capture.conditions import ConditionGuards
from firesteel.capture.guards import Guards
from firesteel.capture.rebuild import Rebuilder
from firesteel.capture.tracer import Tracer
from firesteel.core import events
from firesteel.core.emitter import indented, tuple_text
from firesteel.core.expressions import Binding, Expression, call
from firesteel.core.guards import GuardedFunction, Origin, SourceLine
from firesteel.core.starts import Paused
from firesteel.interpreter import MISSING, Frame
from firesteel.torch_private import capture as private
from firesteel.tracing.autodiff import Joint, trace_joint
from firesteel.tracing.recording import Unsupported


@dataclass(frozen=True)
class Trace:
    """What one run of the program did, from a start to the end of the call or to a break."""

    parameters: Sequence[str]  # of the segment's function
    guards: Guards  # every read of outside state, and the names that the other fields use
    joint: Joint | None  # the tensor operations with their expected backward, if there are any
    inputs: Sequence[tuple[Origin | values.Number, SourceLine | None]]  # of the graph, with the line of each first use
    epilogue: Sequence[str]  # Python that commits the effects and returns the result, given the graph's outputs `out`
    generators: tuple[torch.device, ...]  # the devices on which the graph draws random numbers
    locks: Sequence[Expression]  # that the program takes
    has_context: bool  # whether the epilogue keeps objects for the Python of a backward
    has_overrides: bool  # whether `__torch_function__`, which the trace has followed, could run again in the graph
    trivial: bool  # whether it does nothing but reach a break

    def __str__(self) -> str:
        parts = {"guards": map(str, self.guards.checks), "graph": str(self.joint).splitlines(), "then": self.epilogue}
        return "\n".join(line for title, lines in parts.items() for line in (f"{title}:", *indented(lines)))


def finish_trace(parameters: Sequence[str], callbacks: Callbacks, tracer: Tracer, outcome: object) -> Trace:
    """`outcome` is the result of the traced code, or the frames at which it stopped."""
    guards, recorder = tracer.guards, tracer.recorder
    tracer.tensors.require_late_changes_hold()
    changes = tracer.modes.changes()
    builder = Rebuilder(tracer)
    builder.commit()
    result = _paused(builder, tracer, outcome) if type(outcome) is Stopped else builder.value(outcome)
    for change in changes:
        builder.lines.append(builder.call(change))
    tracer.modes.restore()
    has_context = bool(tracer.backward_roots) and needs_backward(builder.outputs)
    if has_context:
        builder.lines.append(f"context += {callbacks.emit_context(builder)}")
    tracer.sharing.require_unnoticed(builder.outputs)
    abandoned.require_none_left(tracer.heap, builder.is_rebuilt)
    guards.finish()

    generators, joint = recorder.tape.generator_devices(), None
    if tracer.tensors.inputs or recorder.node_count or builder.outputs:
        joint = _differentiate(callbacks, tracer, builder.outputs)
    trace = Trace(
        parameters,
        guards,
        joint,
        [*zip(tracer.tensors.inputs, tracer.tensors.first_uses)],
        [*builder.lines, f"return {result}"],
        generators,
        locks.released(tracer.locks or {}),
        has_context,
        _has_overrides(tracer),
        trivial=type(outcome) is Stopped and joint is None and not tracer.heap.effects,
    )
    guards.history.advance()
    return trace


def segment_function(trace: Trace) -> GuardedFunction:
    """The function that checks the guards, runs the graph and then the epilogue. `runtime.segment` defines its helpers.

    This follows code generation, which may rely on more of the sizes than the trace did.
    """
    guards, emitter, first = trace.guards, trace.guards.emitter, None
    run: list[str] = []
    if joint := trace.joint:
        reads = [origin.read for origin, _ in trace.inputs]
        worded = ConditionGuards(joint.rec.inputs.variables, trace.inputs, guards.where())
        conditions = (worded.guard(*each) for each in joint.conditions())
        first = guards.require_of_graph(map(Binding, joint.rec.inputs.variables, reads), conditions)
        run += [f"generators = save_generators({emitter.name(trace.generators)})"] * bool(trace.generators)
        run += [
            f"context = {'[]' if trace.has_context else 'None'}",
            "try:",
            f"    out = program({', '.join(['context', *map(guards.text, reads)])})",
            "except Exception as error:",
            *["    restore_generators(generators)"] * bool(trace.generators),
            "    return failed(error)",
        ]
    if not trace.locks and not (joint and trace.has_overrides):
        return guards.function(trace.parameters, [*run, *trace.epilogue])
    # The graph's conditions belong inside these contexts, and so move into the body.
    lines = guards.lines()
    first = len(lines) if first is None else first
    run = [*lines[first:], *run]
    if joint and trace.has_overrides:
        run = [f"with {emitter.name(private.without_torch_function)}():", *indented(run)]
    body = [*run, *trace.epilogue]
    if trace.locks:  # The guards run once to learn that the program takes the locks, and again beneath them.
        body = [f"with {guards.text(call(locks.holding, *trace.locks))}:", *indented([*lines[:first], *body])]
    return guards.function(trace.parameters, body, first)


@dataclass(slots=True)
class Stopped:
    """The outcome of a trace that ended at a break."""

    frames: list[Frame]


def _paused(builder: Rebuilder, tracer: Tracer, stopped: Stopped) -> str:
    texts = []
    for frame in stopped.frames:
        held = frame.values()
        for index in frame.dead_locals():
            # Other dead locals stay: the end of their lives may be visible.
            if tracer.is_placeholder(held[index]) or type(held[index]) in values.VARYING:
                held[index] = MISSING
        texts.append(tuple_text(map(builder.value, held)))
    shapes = tuple(frame.shape for frame in stopped.frames)
    emitter = tracer.guards.emitter
    return f"{emitter.name(Paused)}({emitter.name(shapes)}, {tuple_text(texts)})"


def _has_overrides(tracer: Tracer) -> bool:
    """Whether `__torch_function__`, which the trace has already followed, could run again inside the graph."""
    ordinary = (torch.Tensor, torch.nn.Parameter, values.Number)
    inputs = [getattr(origin, "value", origin) for origin in tracer.tensors.inputs]
    return bool(tracer.modes.modes_on_entry) or any(type(value) not in ordinary for value in inputs)


@events.stage("autodiff")
def _differentiate(callbacks: Callbacks, tracer: Tracer, outputs: Sequence[object]) -> Joint:
    try:
        return trace_joint(callbacks.recorder, outputs)
    except (Break, Unsupported) as found:
        # The backward cannot be traced, so the call that gave it to autograd has to run for real.
        steps = [step for _, step in tracer.backward_roots.values()]
        step = tracer.backward_roots.get(callbacks.last_root, (None, min(steps, default=None)))[1]
        stack = found.stack if isinstance(found, Break) else []
        reason = f"in backward, {found.reason}" if steps or stack else found.reason
        moved = Break(found.id, reason, step=step, uncompiled=step is None)
        moved.stack = stack
        raise moved from found
