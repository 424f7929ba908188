"""Which of a trace's effects an exported program can do without, and which it can do as writes to buffers."""

import contextvars
import warnings
from typing import Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import Break, title
from firesteel.capture.heap import Effect
from firesteel.capture.tracer import Tracer
from firesteel.core.guards import identical
from firesteel.torch_private import exported as private


def rebound_buffers(tracer: Tracer, root: torch.nn.Module | None, drop_others: bool) -> dict[str, torch.Tensor]:
    """The new tensor for each buffer that the program assigns to. Any other lasting effect raises, or is dropped."""
    modules = root.named_modules() if root is not None else ()
    prefixes = {id(private.buffers_of(module)): f"{name}." if name else "" for name, module in modules}
    rebound: dict[str, torch.Tensor] = {}
    others: dict[str, Effect] = {}
    for effect in tracer.heap.effects:
        target = effect.call.args[0] if effect.call.args else None
        if not effect.writes:
            if effect.call.function is print:
                others.setdefault("prints", effect)
        elif id(target) in prefixes and effect.call.function is dict.__setitem__:
            name, new = effect.call.args[1:]
            if not _fits(tracer, target.get(name), new):  # type: ignore[union-attr]
                raise _refusal(effect, f"gives the buffer {name} another size or dtype")
            rebound[prefixes[id(target)] + name] = new
            if new is target[name]:  # type: ignore[index]
                del rebound[prefixes[id(target)] + name]
        elif not _leaves_no_trace(tracer, effect, target):
            others.setdefault(f"changes {_subject(tracer, effect, target)}", effect)
    for what, effect in others.items():
        if not drop_others:
            raise _refusal(effect, what)
        warnings.warn(f"the program {what}, which the exported program will not do", stacklevel=1)
    return rebound


def _refusal(effect: Effect, what: str) -> Break:
    return Break("export-side-effect", f"the program {what}, which an exported program cannot do", step=effect.step)


def _subject(tracer: Tracer, effect: Effect, target: Any) -> str:
    if isinstance(target, dict) and len(effect.call.args) > 1:
        return tracer.heap.item_path(tracer.guards.origin(target), effect.call.args[1])
    return tracer.heap.path(target) if effect.call.args else title(effect.call.function)


def _fits(tracer: Tracer, old: Any, new: Any) -> bool:
    if not (values.is_tensor(old) and values.is_tensor(new)):
        return False
    new = tracer.tensors.fake(new)
    return (old.dtype, old.device, old.shape) == (new.dtype, new.device, new.shape)


def _leaves_no_trace(tracer: Tracer, effect: Effect, target: Any) -> bool:
    """Whether what an effect writes to ends the call as it began."""
    if type(target) is contextvars.ContextVar:
        return effect.result is None or effect.result.used
    base = values.container_base(type(target))
    if base is None:
        return False
    now = tracer.heap.contents(target)
    if base is set:
        return set.__eq__(now, target)
    entries = (
        [[part for pair in base.items(side) for part in pair] for side in (now, target)]
        if issubclass(base, dict)
        else [list(base.__iter__(side)) for side in (now, target)]
    )
    return len(entries[0]) == len(entries[1]) and all(map(_same, *entries))


def _same(left: Any, right: Any) -> bool:
    return left is right or (values.is_constant(left) and identical(left, right))
