"""Finds the inputs of a traced graph that are parameters or buffers, for `freeze`."""

import torch

from firesteel.capture.segment import Trace
from firesteel.core.expressions import Binding, Expression, Literal, Operation
from firesteel.core.guards import Origin
from firesteel.torch_private.weights import BUFFERS


def weight_positions(trace: Trace) -> list[int]:
    """Among the graph's inputs. Of a tensor subclass, they are the tensors inside it."""
    assert trace.joint is not None
    inputs = trace.joint.rec.inputs
    weights = {name for name, (origin, _) in zip(inputs.variables, trace.inputs) if _is_weight(origin)}
    nodes = {
        tensor.node
        for tensor in inputs.plain_tensors()
        if not tensor.storage.writes and _holder(tensor.read) in weights
    }
    return [position for position, node in enumerate(inputs.placeholders) if node in nodes]


def _holder(read: Expression) -> str | None:
    """The input that is the tensor or has it as an attribute. None for an alias that is made anew in each call."""
    match read:
        case Operation("attribute", (owner, _)):
            return _holder(owner)
    return read.name if isinstance(read, Binding) else None


def _is_weight(origin: object) -> bool:
    if not isinstance(origin, Origin):
        return False
    return isinstance(origin.value, torch.nn.Parameter) or _is_among_buffers(origin.reached or origin.read)


def _is_among_buffers(read: Expression) -> bool:
    match read:
        case Binding(_, definition):
            return definition is not None and _is_among_buffers(definition)
        case Operation(_, operands):
            return any(map(_is_among_buffers, operands))
    return isinstance(read, Literal) and read.value == BUFFERS
