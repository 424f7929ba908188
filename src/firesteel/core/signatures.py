"""Binds a call through the callee's real signature, so that a handler can read each argument by its position."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch

from firesteel.torch_private.rewriting import schema

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# PyTorch's argument parser also takes NumPy's names.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
# The leading parameters of the functions that have no ATen schema.
_WITHOUT_SCHEMA = {
    "tensor": ("data",),
    "as_tensor": ("data",),
    "asarray": ("obj",),
    "new_tensor": ("input", "data"),
    "as_subclass": ("input", "cls"),
    "_make_subclass": ("cls", "data"),
}


def bind(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """The same call with keywords only where they must be. Defaults fill the gaps. A misfit raises TypeError."""
    signature.bind(*args, **kwargs)
    values, keywords = list(args), dict(kwargs)
    rest = [each for each in signature.parameters.values() if each.kind in _POSITIONAL][len(values) :]
    while any(each.name in keywords and each.kind is Parameter.POSITIONAL_OR_KEYWORD for each in rest):
        parameter = rest.pop(0)
        values.append(keywords.pop(parameter.name, parameter.default))
    return tuple(values), keywords


def signature_of(function: Callable[..., Any]) -> Signature | None:
    """None for a native function that declares none."""
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def of_code(function: types.FunctionType) -> Signature:
    """What the function's own code takes, whatever `__wrapped__` or `__signature__` claim."""
    bare = types.FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def bind_torch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """`bind` for the native torch function or tensor method `name`, through the overload that takes most keywords.

    A call that fits none is left as it is, for PyTorch to refuse.
    """
    best = tuple(args), dict(kwargs)
    renamed = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
    if kwargs and len(renamed) == len(kwargs):
        for signature in torch_signatures(name):
            try:
                found = bind(signature, args, renamed)
            except TypeError:
                continue
            if len(found[1]) < len(best[1]):
                best = found
    return best


@functools.cache
def torch_signatures(name: str) -> tuple[Signature, ...]:
    """The positional parameters of each overload. Other keywords pass through."""
    options = Parameter("keywords", Parameter.VAR_KEYWORD)
    more = Parameter("arguments", Parameter.VAR_POSITIONAL)
    return tuple(Signature([*parameters, more, options]) for parameters in _overloads(name))


def _overloads(name: str) -> Iterator[list[Parameter]]:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    if name in _WITHOUT_SCHEMA:
        yield [Parameter(each, kind) for each in _WITHOUT_SCHEMA[name]]
    elif hasattr(torch.ops.aten, name) and hasattr(packet := getattr(torch.ops.aten, name), "overloads"):
        for overload in packet.overloads():
            yield [
                Parameter(
                    "input" if each.name == "self" else each.name,
                    kind,
                    default=each.default_value if each.has_default_value() else Parameter.empty,
                )
                for each in schema(getattr(packet, overload)).arguments
                if not each.kwarg_only
            ]
