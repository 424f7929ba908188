"""What the inputs of a forward or a backward graph must meet."""

import string
from collections.abc import Collection

from firesteel.tracing.autodiff.backward_trace import BackwardTrace
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.inputs import overlap_condition, overlaps
from firesteel.tracing.recording.names import Condition


def overlap_conditions(rec: Recorder) -> list[Condition]:
    """That the inputs which the forward writes overlap the others as they did, if there are both."""
    tensors = list(rec.inputs.plain_tensors())
    written = [tensor for tensor in tensors if tensor.storage.writes]
    others = [tensor for tensor in tensors if not tensor.storage.writes]
    return [overlap_condition(written, others, rec.names)] if written and len(tensors) > 1 else []


def backward_conditions(trace: BackwardTrace, variables: Collection[str], checked: Collection[str]) -> list[str]:
    """Templates. `checked` are the conditions on sizes that the forward has seen to."""
    templates = [condition.template for _, condition in trace.inputs.final_conditions()]
    templates += [template for template in size_conditions(trace.rec, variables) if template not in checked]
    extras = [tensor.path for tensor in trace.inputs.plain_tensors() if tensor.span != (0, 0)]
    if trace.written and extras and not any(tensor.storage.peers for tensor in trace.inputs.plain_tensors()):
        others = [path for path in (*extras, *(place.path for place in trace.touched)) if path not in trace.written]
        templates.append(
            f"not {trace.rec.names.name(overlaps)}({len(trace.written)}, {', '.join(trace.written + others)})"
        )
    return templates


def size_conditions(rec: Recorder, variables: Collection[str]) -> dict[str, Condition]:
    """By their templates, those on symbolic numbers that need no other inputs than `variables`."""
    found = rec.tape.symbols.conditions(rec.names) if rec.tape.symbolic else ()
    parse = string.Formatter().parse
    return {
        c.template: c for c in found if all(name is None or name in variables for _, name, _, _ in parse(c.template))
    }
