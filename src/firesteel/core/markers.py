"""Calls that mean something only to a trace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
DYNAMIC_DIMS = "_firesteel_dynamic_dims"


def graph_break() -> None:
    """End the graph here. Uncompiled, this does nothing."""


def disable(fn: Function) -> Function:
    """A function that runs uncompiled, with all that it calls, also when compiled code calls it."""
    if not callable(fn):
        raise TypeError(f"disable takes a callable, and got a {type(fn).__name__}")

    @functools.wraps(fn, updated=() if isinstance(fn, torch.nn.Module | type) else functools.WRAPPER_UPDATES)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return disabled  # type: ignore[return-value]


def mark_dynamic(t: torch.Tensor, dim: int) -> None:
    """Make a size of an input symbolic from the first compilation on."""
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"mark_dynamic takes a tensor, and got a {type(t).__name__}")
    if type(dim) is not int or not -t.dim() <= dim < t.dim():
        raise IndexError(f"a tensor of size {list(t.shape)} has no dimension {dim!r}")
    vars(t)[DYNAMIC_DIMS] = {*vars(t).get(DYNAMIC_DIMS, ()), dim % t.dim()}
