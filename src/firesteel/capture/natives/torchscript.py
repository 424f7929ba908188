"""Functions and modules made by `torch.jit.script` or `torch.jit.trace`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import modes, script_programs, values
from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.capture.natives.torch_state import enum_method
from firesteel.torch_private import capture as private
from firesteel.torch_private import torchscript

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_ACCEPTED: dict[str, tuple[type, ...]] = {
    **{"IntType": (int,), "FloatType": (float, int), "NumberType": (float, int), "BoolType": (bool,)},
    **{"StringType": (str,), "DeviceObjType": (torch.device,)},
}


@native("instancemethod.__get__")
def _bind(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[1]) not in torchscript.CALLABLES:
        return enum_method(tracer, function, args, kwargs)
    return tracer.real(function, *args)


@native("torch._C.__call__")
def _call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A break inside, or an exception, is taken at this call, which TorchScript then makes itself."""
    if not args or type(script := args[0]) not in torchscript.CALLABLES:
        return enum_method(tracer, function, args, kwargs)
    tracer.guards.pin(script)
    tracer.modes.depend_on(modes.AUTOCAST)
    if private.any_autocast() or tracer.tensors.function_mode_is_on():
        raise Break("unsupported-mode", "TorchScript has its own rules under autocast and function modes")
    arguments = _arguments(tracer, script, args[1:], dict(kwargs))
    block, _ = script_programs.translate(script)
    given = block, tracer.heap.make({}), arguments
    return tracer.run_whole("a TorchScript function", script_programs.run, given, {})[0]


def _arguments(tracer: Tracer, script: Any, args: Args, kwargs: Kwargs) -> Args:
    declared = script.schema.arguments[isinstance(script, torch.ScriptMethod) :]
    given = [*args]
    for parameter in declared[len(args) :]:
        if parameter.name not in kwargs and not parameter.has_default_value():
            break
        given.append(kwargs.pop(parameter.name, tracer.heap.fresh(parameter.default_value)))
    if kwargs or len(given) != len(declared):
        raise Break("operator-error", "a TorchScript function is given the wrong arguments")
    return tuple(_converted(tracer, parameter.type, value) for parameter, value in zip(declared, given))


def _converted(tracer: Tracer, declared: Any, value: Any) -> Any:
    """An argument as TorchScript takes it: an int becomes a float where one is declared, and a container is copied."""
    kind, cls = declared.kind(), tracer.type_of(value)
    if kind == "OptionalType":
        return None if value is None else _converted(tracer, declared.getElementType(), value)
    if kind == "TensorType" and values.is_tensor(value) and not tracer.tensors.overriding((value,)):
        return value
    if cls in _ACCEPTED.get(kind, ()):
        return tracer.run(float, (value,)) if kind == "FloatType" and cls is int else value
    if kind == "ListType" and cls in (list, tuple, torch.Size):
        return tracer.heap.make([_converted(tracer, declared.getElementType(), x) for x in tracer.heap.contents(value)])
    if kind == "DictType" and cls is dict and declared.getKeyType().kind() in ("StringType", "IntType"):
        keys, items = declared.getKeyType(), declared.getValueType()
        pairs = tracer.heap.contents(value).items()
        return tracer.heap.make({_converted(tracer, keys, k): _converted(tracer, items, x) for k, x in pairs})
    if kind == "TupleType" and cls is tuple and str(declared).startswith("Tuple["):
        if len(value) == len(parts := declared.elements()):
            return tuple(_converted(tracer, part, item) for part, item in zip(parts, value))
    raise Break("unsupported-argument", f"a TorchScript function takes a {declared}, and is given a {cls.__name__}")


@python("firesteel.torch_private.torchscript", "attribute")
def _attribute(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.observe(function, *args, path=f"{tracer.heap.path(args[0])}: {'.'.join(args[1])}")


@python("torch.jit._script", "RecursiveScriptModule.__getattr__")
def _member(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """It keeps a method in the module's `__dict__` once it has found it."""
    tracer.heap.forget_absence(tracer.dict_of(args[0]), args[1])
    return tracer.observe(getattr, *args)
