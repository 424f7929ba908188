"""Running a call on real values in the interpreter, after its graph has raised or could not be built."""

import contextlib
import inspect
import types
from typing import Any

from torch import fx

from firesteel.capture import twins
from firesteel.capture.segment import Segment
from firesteel.core import faults
from firesteel.interpreter import MISSING, Call, Host, NativeCalls
from firesteel.torch_private.rewriting import Interceptor

_PYTORCH_NAMESPACES = ("aten", "prim", "prims", "higher_order", "profiler")
_CONTROL_FLOW = (StopIteration, AttributeError, KeyError)


class Uncompiled(NativeCalls):
    """Finishes paused frames as CPython would."""

    is_interruption = staticmethod(faults.is_interruption)


class Replay(Host):
    """Eager execution that notes whether an operator or an assertion failed, and keeps clear of PyTorch's compiler."""

    executes = True
    is_interruption = staticmethod(faults.is_interruption)

    def __init__(self) -> None:
        self.saw_error = False
        self._in_native_call = False

    def intercept(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__code__.co_qualname == "compile_function.<locals>.compiled":
            return Call(inspect.getclosurevars(function).nonlocals["dispatcher"].function, args, kwargs)
        twin = twins.EAGER_CONTROL_FLOW.get((function.__globals__.get("__name__", ""), function.__code__.co_qualname))
        return MISSING if twin is None else Call(twin, args, kwargs)

    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._in_native_call = True
        result = function(*args, **kwargs)
        self._in_native_call = False
        self.saw_error |= isinstance(result, AssertionError | RuntimeError)
        return result

    def raising(self, error: BaseException) -> None:
        self.saw_error |= self._in_native_call and not isinstance(error, _CONTROL_FLOW)
        self._in_native_call = False


def custom_calls(segment: Segment | None) -> list[str]:
    """The operator of each call in a segment's forward that is not one of PyTorch's own, and so may have effects."""
    forwards = [module for kind, module, _ in segment.program.graphs if kind == "forward"] if segment else []
    graphs = [part.graph for module in forwards for part in module.modules() if isinstance(part, fx.GraphModule)]
    return [str(node.target) for graph in graphs for node in graph.nodes if _is_custom(node.target)]


def failing_again(error: Exception) -> contextlib.AbstractContextManager[object]:
    """Within this, the first call of a custom operator does not run, and raises what it raised in the graph."""
    pending = [error]

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if pending and _is_custom(op):
            raise pending.pop()
        return op(*args, **kwargs)

    return Interceptor(handle)


def _is_custom(target: object) -> bool:
    return getattr(target, "namespace", "aten") not in _PYTORCH_NAMESPACES
