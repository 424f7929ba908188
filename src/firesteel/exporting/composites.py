"""Keeps composite operators, such as `linear` and `lstm`, whole in an exported graph.

PyTorch takes a composite apart by the device, the strides and the sizes at hand. An exported graph must hold no such
decision, and the tools that read one look for the operators that the model called.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.capture.tensors import Tensors
from firesteel.core.layout import Spec
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.torch_private import exported as private
from firesteel.torch_private.rewriting import Operator
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.memory import has_value, value_of

aten = torch.ops.aten
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


class ExportedTensors(Tensors):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher = self.recorder.dispatcher
        dispatcher.on_composite = _record_whole
        with contextlib.nullcontext() if private.differentiates() else private.below_autograd():
            result = super().call(function, args, kwargs)
        for part in filter(has_value, leaves(result)):
            dispatcher.read(part)  # A view is recorded when it is first read, and belongs to the module that made it.
        return result


def _record_whole(dispatcher: OperatorDispatcher, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The parts are recorded too, to learn the result. They are used if they write, draw, assert or give a view."""
    tape, entry = dispatcher.tape, lookup(op)
    if not entry.builtin or entry.written or entry.aliases or entry.returns != "tensors" or private.differentiates():
        return dispatcher.decompose(op, args, kwargs)
    if not all(has_value(arg) for arg in leaves((args, kwargs)) if isinstance(arg, torch.Tensor)):
        return dispatcher.decompose(op, args, kwargs)
    operands, options = mapped(lambda arg: tape.operand(dispatcher.read(arg)), (tuple(args), kwargs))
    if op in _RECURRENT:  # Its parts would be a loop over the example's length.
        layouts = _recurrent_results(*mapped(lambda arg: value_of(arg).spec if has_value(arg) else arg, args))
        draws = bool(entry.argument(args, kwargs, "train") and entry.argument(args, kwargs, "dropout"))
        return dispatcher.fakes_for(tape.append(op, operands, options, layouts, effect=draws))

    first, writes, effects = tape.count, len(dispatcher.memory.journal), len(tape.block.effects)
    symbols = len(tape.symbols.bindings) if tape.symbolic else 0
    result = dispatcher.decompose(op, args, kwargs)
    storages = [value_of(part).storage for part in leaves(result) if has_value(part)]
    touched = [*storages, *(storage for storage, *_ in dispatcher.memory.journal[writes:])]
    if (
        len(set(storages)) != len(leaves(result))
        or any(storage.root_serial < first for storage in touched)
        or len(tape.block.effects) != effects
        or (len(tape.symbols.bindings) if tape.symbolic else 0) != symbols
    ):
        return result
    return dispatcher.fakes_for(tape.append(op, operands, options, mapped(lambda t: value_of(t).spec, result)))


def _recurrent_results(x: Spec, hidden: Spec | list[Spec], *settings: Any) -> tuple[Spec, ...]:
    """The output of a recurrent layer, which has time outermost in memory, and its last states."""
    *_, bidirectional, batch_first = settings
    states = hidden if isinstance(hidden, list) else [hidden]
    output = x.viewed([*x.sizes[:2], states[0].sizes[2] * (1 + bidirectional)], x.strides, 0)
    return output.dense([1, 0, 2] if batch_first else [0, 1, 2]), *(state.dense([0, 1, 2]) for state in states)
