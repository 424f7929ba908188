"""Results that eager shares with another tensor, or gives memory in ways of its own: copies, `max` and `min`."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.capture.undecided import TensorOrNumber
from firesteel.core.size import identity
from firesteel.interpreter import MISSING, Call
from firesteel.tracing.recording.inputs import overlap_condition
from firesteel.tracing.recording.memory import has_value, value_of

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_COPIED = "tensors that firesteel has copied"  # a key of `deepcopy`'s memo, whose own keys are ints


def _is_plain(tracer: Tracer, value: object) -> bool:
    return tracer.type_of(value) is torch.Tensor and has_value(tracer.tensors.fake(value))


@python("torch._tensor", "Tensor.__deepcopy__")
def _deepcopy(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Eager copies each storage once, so that the copies of overlapping tensors overlap too. Those are a break."""
    tensor, memo = args
    if not _is_plain(tracer, tensor) or tracer.heap.is_old(memo) or not tracer.tensors.fake(tensor).is_leaf:
        return MISSING
    value = value_of(tracer.tensors.fake(tensor))
    earlier = memo.setdefault(_COPIED, tracer.heap.make([]))
    storages = {value_of(tracer.tensors.fake(each)).storage for each in earlier}
    if value.spec.may_overlap or not storages.isdisjoint([value.storage, *dict(value.storage.peers)]):
        raise Break("unsupported-tensor", "a deep copy is made of tensors that share memory")
    inputs = {each.storage: each for each in tracer.recorder.inputs.plain_tensors()}
    if value.storage in inputs and (others := [each for storage, each in inputs.items() if storage in storages]):
        tracer.recorder.inputs.conditions.append((None, overlap_condition([inputs[value.storage]], others)))
    earlier.append(tensor)
    return Call(_copy_deeply, args)


def _copy_deeply(tensor: torch.Tensor, memo: dict[int, object]) -> torch.Tensor:
    made = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    made.requires_grad_(tensor.requires_grad)
    if tensor.grad is not None:
        made.grad = copy.deepcopy(tensor.grad, memo)
    for name, value in vars(tensor).items():
        setattr(made, name, copy.deepcopy(value, memo))
    return made


@python("copy", "copy")
def _shallow_copy(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(_share_memory, args) if values.is_tensor(args[0]) and _is_plain(tracer, args[0]) else MISSING


def _share_memory(tensor: torch.Tensor) -> torch.Tensor:
    made = tensor.data.requires_grad_(tensor.requires_grad)
    for name, value in vars(tensor).items():
        setattr(made, name, value)
    return made


@python("firesteel.interpreter.host", "select")
def _select(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`max` and `min` choose between two like tensors by `where`, with no branch."""
    if values.is_tensor(args[0]) and any(type(arg) in (int, float) for arg in args[1:]):
        return _select_with_number(tracer, *args)
    if not all(values.is_tensor(arg) for arg in args) or tracer.tensors.overriding(args):
        return None
    wins, *fakes = map(tracer.tensors.fake, args)
    kinds = {(each.dtype, each.device, each.requires_grad, *map(identity, each.shape)) for each in fakes}
    if len(kinds) > 1 or not all(map(has_value, fakes)) or any(identity(n) != 1 for n in wins.shape):
        return None
    if tracer.recorder.dispatcher.evaluate(tracer.recorder.dispatcher.read(wins)) is not None:
        return None
    chosen = tracer.tensors.call(torch.where, args, {})
    tracer.sharing.note(chosen, fakes, "the result of max or min")
    tracer.sharing.note_choice(chosen, *args)
    return chosen


def _select_with_number(tracer: Tracer, wins: torch.Tensor, *choices: Any) -> TensorOrNumber | None:
    tensor, number = choices if values.is_tensor(choices[0]) else choices[::-1]
    if not (values.is_tensor(tensor) and _is_plain(tracer, tensor)):
        return None
    fake, dispatcher = tracer.tensors.fake(tensor), tracer.recorder.dispatcher
    holds_number = fake.is_floating_point() or (fake.dtype == torch.int64 and type(number) is int)
    if fake.dim() or not holds_number or dispatcher.evaluate(dispatcher.read(wins)) is not None:
        return None
    chosen = tracer.tensors.call(torch.where, (wins, *choices), {})
    tracer.sharing.note(chosen, [fake], "the result of max or min")
    made: TensorOrNumber = tracer.heap.make(TensorOrNumber(chosen, number, tracer.step()))
    tracer.sharing.note_choice(made, wins, *choices)
    return made


@python("firesteel.capture.undecided", "derived")
def _derive(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    (origin, tensor, number), made = args, tracer.heap.make(function(*args))
    choice = tracer.sharing.choice(origin)
    assert choice is not None
    wins, if_true, _ = choice.args
    tracer.sharing.note_choice(made, wins, *((tensor, number) if values.is_tensor(if_true) else (number, tensor)))
    return made


@python("firesteel.capture.undecided", "refuse")
def _refuse(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return function(*args)
