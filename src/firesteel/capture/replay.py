"""Running a call on real values in the interpreter: across a graph break, or in place of a graph that failed."""

from __future__ import annotations

import inspect
import types
from typing import Any

from firesteel import interpreter
from firesteel.capture import breaks, twins
from firesteel.capture.modes import unsupported_mode
from firesteel.core import faults
from firesteel.core.breaks import calling_frame
from firesteel.core.starts import Entry, Paused, Start
from firesteel.interpreter import MISSING, Call, Host, NativeCalls
from firesteel.torch_private.controls import DYNAMO_WRAPPER, call_module

_CONTROL_FLOW = (StopIteration, AttributeError, KeyError)


class Uncompiled(NativeCalls):
    """Finishes paused frames as CPython would."""

    is_interruption = staticmethod(faults.is_interruption)

    def callee(self, function: object) -> object:
        if type(function) is types.FunctionType and _name(function) in twins.STARTING_DYNAMO:
            return lambda *args, **kwargs: interpreter.Machine.calling(Replay(), function, args, kwargs).run()
        return function


def _name(function: types.FunctionType) -> tuple[str, str]:
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname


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
        if function.__code__.co_qualname == DYNAMO_WRAPPER:  # Dynamo would take the interpreter for the program.
            return self.call_native(function, args, kwargs)
        twin = twins.EAGER_CONTROL_FLOW.get(_name(function))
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


_NATIVE = Uncompiled()


def frames_of(paused: Paused) -> list[interpreter.Frame]:
    return [interpreter.Frame.from_values(shape, list(held)) for shape, held in zip(paused.shapes, paused.values)]


class RealInterpreter:
    """The `Interpreter` of `runtime.dispatch`, which describes each method."""

    unsupported_mode = staticmethod(unsupported_mode)

    def step(self, paused: Paused) -> object:
        machine = interpreter.Machine(_NATIVE, frames_of(paused))
        result = machine.step()
        frames = machine.frames
        return result if machine.finished else Paused(tuple([f.shape for f in frames]), [f.values() for f in frames])

    def finish(self, paused: Paused) -> object:
        return interpreter.Machine(_NATIVE, frames_of(paused)).run()

    def replay(self, start: Start, error: Exception | None = None) -> tuple[object, bool]:
        from firesteel.tracing.recording import is_wrong_guess  # here, since a warm start needs no recorder

        host = Replay()
        if isinstance(start, Entry):
            result = interpreter.Machine.calling(host, start.function, start.args, start.kwargs).run()
        else:
            result = interpreter.Machine(host, frames_of(start)).run()
        return result, host.saw_error or error is not None and (is_wrong_guess(error) or breaks.ASSERTED in str(error))

    def line(self, start: Start) -> tuple[str, int]:
        if isinstance(start, Paused):
            return breaks.user_line(frames_of(start))
        frame = calling_frame()
        return frame.f_code.co_filename, frame.f_lineno

    def title(self, start: Start) -> str:
        if isinstance(start, Entry):
            function = start.function
            if isinstance(function, types.MethodType) and function.__func__ is call_module:
                return breaks.title(function.__self__)
            return breaks.title(start.args[0] if function is call_module else function)
        return "the code after {}:{}".format(*self.line(start))
