"""NumPy as a calculator: `np.sqrt(width)`, `np.float32(2) * gain`. `arrays.py` hands these calls on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import computed, values
from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def can_vary(tracer: Tracer, numbers: Sequence[object]) -> bool:
    """Whether these are numbers of which some vary, and the guards may compute with them. An export has no guards."""
    varying = (values.Number,) if tracer.exporting else (values.Number, torch.SymInt)
    fixed = [number for number in numbers if type(number) not in varying]
    return len(fixed) < len(numbers) and all(values.is_number_type(type(number)) for number in fixed)


def calculate(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_operator = hasattr(function, "__objclass__") and function.__name__.startswith("__")
    if is_operator and len(args) == 2 and values.is_tensor(args[1]):
        return NotImplemented  # as NumPy answers, since tensors have the higher priority
    loops = getattr(function, "types", ())
    if loops and all(set(loop) <= set("O->") for loop in loops):  # as `numpy.frompyfunc` makes them
        raise Break("native-call", f"the ufunc {function.__name__} calls Python")
    tracer.guards.pin(function)
    if not kwargs and can_vary(tracer, args):
        return computed.evaluate(tracer, function, args)
    kwargs = {name: tracer.plain(value, function) for name, value in kwargs.items()}
    result = tracer.real(function, *tracer.plain(args, function), **kwargs)
    if not (type(result) in values.SCALARS or values.is_value_type(type(result))):
        raise Break("native-call", f"numpy.{function.__name__} makes an array")
    return result
