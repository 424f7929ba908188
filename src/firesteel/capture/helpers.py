"""What a segment's Python calls. These stand apart, so that a process can load the segment without the tracer."""

import _thread
import contextvars
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firesteel.core.guards import attempt
from firesteel.interpreter import MISSING


def bind_native(receiver: Any, qualified_name: str) -> Any:
    name = qualified_name.rpartition(".")[2]
    found = (vars(cls).get(name) for cls in type(receiver).__mro__)
    return next(method for method in found if hasattr(method, "__objclass__")).__get__(receiver)  # type: ignore[union-attr]


def advance(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    next(itertools.islice(iterator, count, count), None)
    return iterator


def rewind(iterator: Any, position: tuple[int]) -> Iterator[Any]:
    iterator.__setstate__(*position)
    return iterator


def as_subclass(tensor: torch.Tensor, cls: type) -> torch.Tensor:
    if tensor.requires_grad and tensor.is_leaf:
        tensor.__class__ = cls  # the graph's backward already points at this very leaf
        return tensor
    with torch.enable_grad():
        return tensor.as_subclass(cls)


def relay(code: types.CodeType, line: int, namespace: dict[str, Any]) -> Callable[..., Any]:
    """A function that makes a call, and whose frame passes for the given one."""
    template = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    names = {"co_filename": code.co_filename, "co_name": code.co_name, "co_qualname": code.co_qualname}
    return types.FunctionType(template.replace(co_firstlineno=line, **names), namespace)  # type: ignore[arg-type]


def thread_state(local: Any) -> dict[str, Any]:
    return _thread._local.__getattribute__(local, "__dict__")


def default_of(variable: Any) -> Any:
    return attempt(contextvars.Context().run, LookupError, MISSING, variable.get)
