"""What the inputs of a forward or a backward graph must meet."""

from collections.abc import Collection, Mapping

from firesteel.core.expressions import Expression, dependencies
from firesteel.core.guards import Condition, Guard, guard_lines, with_definitions
from firesteel.core.tensor_checks import overlaps
from firesteel.tracing.autodiff.backward_trace import BackwardTrace
from firesteel.tracing.recording import Recorder
from firesteel.tracing.recording.inputs import overlap_condition


def overlap_conditions(rec: Recorder) -> list[Condition]:
    """That the inputs which the forward writes overlap the others as they did, if there are both."""
    tensors = list(rec.inputs.plain_tensors())
    written = [tensor for tensor in tensors if tensor.storage.writes]
    others = [tensor for tensor in tensors if not tensor.storage.writes]
    return [overlap_condition(written, others)] if written and len(tensors) > 1 else []


def backward_checks(trace: BackwardTrace, variables: Mapping[str, str], checked: Collection[Expression]) -> list[str]:
    """Lines that return something false unless a backward fits. The forward has made the size tests in `checked`."""
    tests = [condition.test for _, condition in trace.inputs.final_conditions()]
    tests += [test for test in size_conditions(trace.rec, variables) if test not in checked]
    lines = guard_lines(with_definitions(map(Guard, tests)), trace.rec.names, variables)
    extras = [tensor.path for tensor in trace.inputs.plain_tensors() if tensor.span != (0, 0)]
    if trace.written and extras and not any(tensor.storage.peers for tensor in trace.inputs.plain_tensors()):
        others = [path for path in (*extras, *(place.path for place in trace.touched)) if path not in trace.written]
        tensors = ", ".join(trace.written + others).format_map(variables)
        lines.append(f"if {trace.rec.names.name(overlaps)}({len(trace.written)}, {tensors}): return False")
    return lines


def size_conditions(rec: Recorder, variables: Collection[str]) -> dict[Expression, Condition]:
    """By their tests, those on symbolic numbers that need no other inputs than `variables`."""
    return {
        condition.test: condition
        for condition in (rec.tape.symbols.conditions() if rec.tape.symbolic else ())
        if all(needed.definition or needed.name in variables for needed in dependencies(condition.test, set()))
    }
