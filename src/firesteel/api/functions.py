"""`compile` and `reset`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from firesteel import interpreter
from firesteel.api.compiled import compile_function
from firesteel.api.modules import compile_module
from firesteel.api.options import Options
from firesteel.runtime import dispatch


def compile(
    fn_or_module: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = "native",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
    name: str | None = None,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    shapes_spec: object = None,
    model: Callable[..., object] | None = None,
) -> Any:
    """Compile a function or module on its first call. With no function, return a decorator that does.

    `fullgraph=True` makes a graph break an error. `dynamic=None` makes a size symbolic once it has changed, `True`
    from the start, and `False` never. `backend` is "native", "eager", "aot_eager", or a callable that takes an
    `fx.GraphModule` and example inputs and returns a callable. `disable=True` returns the argument as it is.
    `name` is what messages call the code. `recompile_limit` bounds the compilations of one resume point; each result
    counts its own, as `isolate_recompiles` asks. A `shapes_spec` is met by making all sizes symbolic.
    `model` is `torch.compile`'s name for the first argument.
    """
    if model is not None:
        if fn_or_module is not None:
            raise TypeError("compile was given two things to compile: leave out model=")
        fn_or_module = model
    if dynamic is None and shapes_spec is not None:
        dynamic = True
    checked = Options.checked(fullgraph, dynamic, backend, mode, options, name, recompile_limit)

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(f"compile takes a function, a module or another callable, not a {type(target).__name__}")
        if disable:
            return target
        if not interpreter.SUPPORTED:
            _warn_of_version()
            return target
        return compile_module(target, checked) if isinstance(target, nn.Module) else compile_function(target, checked)

    return decorate if fn_or_module is None else decorate(fn_or_module)


def reset() -> None:
    """Forget every compiled segment and all statistics. The disk cache stays."""
    dispatch.reset()


@functools.cache
def _warn_of_version() -> None:
    warnings.warn(f"firesteel: {interpreter.WHY_UNSUPPORTED}, so programs run uncompiled", RuntimeWarning, 4)
