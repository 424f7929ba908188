"""`export`: one trace by our own capture, as a `torch.export.ExportedProgram`."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export import ExportedProgram

from firesteel import interpreter
from firesteel.api.modules import original_of
from firesteel.exporting.modules import preserved_modules
from firesteel.exporting.program import assemble
from firesteel.exporting.tracing import trace_for_export

__all__ = ["export"]


def export(
    fn_or_module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = True,
    preserve_module_call_signature: tuple[str, ...] = (),
) -> ExportedProgram:
    """Capture the forward of a module, method or function as one graph that needs no firesteel to run.

    The options have `torch.export`'s form. What cannot be captured raises `GraphBreakError`. So does a Python side
    effect, unless `strict` is false: then it is left out, with a warning.
    """
    if not interpreter.SUPPORTED:
        raise RuntimeError(f"firesteel cannot export: {interpreter.WHY_UNSUPPORTED}")
    if not callable(fn_or_module):
        raise TypeError(f"export takes a module, a method or a function, not a {type(fn_or_module).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args is a {type(args).__name__}: use a tuple of example inputs, such as (x,)")
    function = original_of(fn_or_module)
    owner = original_of(function.__self__) if inspect.ismethod(function) else function
    root = owner if isinstance(owner, torch.nn.Module) else None
    example, preserved = (args, dict(kwargs or {})), preserved_modules(root, preserve_module_call_signature)
    with torch.no_grad():
        return assemble(trace_for_export(function, root, example, dynamic_shapes, preserved, drop_effects=not strict))
