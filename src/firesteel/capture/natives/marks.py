"""Functions that the user has marked with `torch.compiler.allow_in_graph` or `assume_constant_result`."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from firesteel.capture import values
from firesteel.capture.breaks import Break, Raised, title
from firesteel.capture.history import History
from firesteel.core.breaks import is_library
from firesteel.core.expressions import Reference
from firesteel.core.premises import premise
from firesteel.core.trees import mapped
from firesteel.interpreter import MISSING, Frame
from firesteel.torch_private import controls

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def handler_of(function: types.FunctionType) -> Callable[[Tracer, Any, _Args, _Kwargs], Any] | None:
    if getattr(function, controls.CONSTANT_MARK, False) is True:
        return _constant
    is_allowed = id(function) in controls.allowed_in_graph() and not is_library(function.__code__.co_filename)
    return _allowed if is_allowed else None


def _constant(tracer: Tracer, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """It is called now, for real. The result stands for as long as the arguments are the same."""

    def real(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(real, tracer.heap.contents(value)))
        if type(value) is dict:
            return {key: real(item) for key, item in tracer.heap.contents(value).items()}
        if tracer.tensors.is_fake(value):
            raise Break("native-call", f"{title(function)} has a constant result, and is given a computed tensor")
        if values.is_tensor(value):
            return value
        if values.is_constant(value) or id(value) not in tracer.guards.origins:
            return tracer.plain(value, function)
        return tracer.guards.pin(value).value

    if tracer.caller() is None:  # The mark concerns its callers, not a compilation of the function itself.
        return MISSING
    if tracer.heap.is_old(function):
        tracer.guards.pin(function)
    result = tracer.real(function, *real(args), **{name: real(value) for name, value in kwargs.items()})
    tracer.guards.require(*premise(f"it holds a result of {title(function)}, which is assumed to be constant"))
    return tracer.guards.adopt(result, Reference([result]).item(0), f"{function.__name__}()", exact=True)


def _allowed(tracer: Tracer, function: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """It is interpreted, and so guarded, unless that has led to a break. Then it runs natively, on fakes."""
    if not tracer.guards.history.runs_on_fakes.setdefault(function.__code__, False):
        return MISSING

    if function.__closure__ and not tracer.heap.is_old(function):
        raise Break("native-call", f"{title(function)} is allowed in the graph, and is a closure made in this call")
    tracer.guards.pin(function)
    tracer.guards.require(*premise(f"{title(function)} has run unguarded, as allow_in_graph lets it"))
    tracer.note_source()
    lowered = mapped(tracer.tensors.lower, tracer.tensors.lower_result((args, kwargs)))
    try:
        return tracer.tensors.lift(tracer.real(tracer.recorder.call, function, *lowered))
    except Raised as raised:
        cause = str(raised.error).strip().partition("\n")[0]
        raise Break("native-call", f"{title(function)} is allowed in the graph, and fails on fakes: {cause}") from None


def retry_on_fakes(history: History, frames: Sequence[Frame]) -> bool:
    """Whether a break lies within an allowed function, which the next trace will then not interpret."""
    for frame in reversed(frames):
        if history.runs_on_fakes.get(frame.code) is False:
            history.runs_on_fakes[frame.code] = True
            return True
    return False
