"""Running a call on real values in the interpreter, after its graph has raised or could not be built."""

import inspect
import types
from typing import Any

from firesteel.capture import twins
from firesteel.interpreter import MISSING, Call, Host


class Replay(Host):
    """Eager execution that notes whether an operator or an assertion failed, and keeps clear of PyTorch's compiler."""

    def __init__(self) -> None:
        self.saw_error = False

    def intercept(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__code__.co_qualname == "compile_function.<locals>.compiled":
            return Call(inspect.getclosurevars(function).nonlocals["dispatcher"].function, args, kwargs)
        twin = twins.EAGER_CONTROL_FLOW.get((function.__globals__.get("__name__", ""), function.__code__.co_qualname))
        return MISSING if twin is None else Call(twin, args, kwargs)

    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = function(*args, **kwargs)
        except (StopIteration, AttributeError, KeyError):
            raise
        except Exception:
            self.saw_error = True
            raise
        self.saw_error |= isinstance(result, AssertionError | RuntimeError)
        return result
