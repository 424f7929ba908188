"""The loop that runs instructions, makes calls and unwinds exceptions."""

import sys
import types
from typing import Any

from . import tracebacks
from .decoding import program_of
from .errors import InterpreterFault, Thrown
from .frames import Frame, binding_error, new_frame
from .generators import finish_generator
from .host import MISSING, Call, Host, Suspend
from .instructions import HANDLERS
from .lookup import ENTERED, NATIVE_METHODS, call_special, unbind
from .registry import RESOLVERS, TWINS, flatten
from .twins.primitives import EXHAUSTED
from .twins.protocols import start

_TWIN_FRAMES_PER_CALL = 4


class Machine:
    """Runs a stack of frames, outermost first. Equal frames and equal answers from the host give equal runs."""

    def __init__(self, host: Host, frames: list[Frame]) -> None:
        self.host = host
        self.frames = frames
        self.steps = 0
        self.inlines = host.inlines
        self.is_real = type(host).call_native is Host.call_native
        self.executes = self.is_real or host.executes
        self.result: Any = MISSING
        self.pending: Thrown | None = None
        self._handled_outside: BaseException | None = None

    @classmethod
    def calling(cls, host: Host, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> "Machine":
        slots = list(flatten(Call(function, args, kwargs)))
        return cls(host, [Frame(program_of(start.__code__), slots, None)])

    @property
    def finished(self) -> bool:
        return not self.frames

    def step(self) -> Any:
        """Run one instruction, and unwind to a handler if it raises."""
        try:
            return self.run(self.steps + 1)
        except BaseException as error:
            tracebacks.set_traceback(error, tracebacks.traceback_of(error).tb_next)
            raise

    def run(self, stop_at: int | None = None) -> Any:
        """The result, or MISSING once `steps` reaches `stop_at`. Raises what the program does not catch."""
        self._handled_outside = sys.exception()
        try:
            error = self.run_to_error(stop_at)
        except Exception as fault:
            if self.host.is_interruption(fault):
                raise
            raise InterpreterFault(f"{type(fault).__name__}: {fault}") from fault
        finally:
            self._handled_outside = None
        if error is None:
            return self.result
        traceback, context = tracebacks.traceback_of(error), tracebacks.context_of(error)
        try:
            raise error
        except BaseException:
            # A bare `raise` adds no entry for this frame, and leaves the context alone.
            tracebacks.set_traceback(error, traceback)
            tracebacks.set_context(error, context)
            del error, traceback, context
            raise

    def run_to_error(self, stop_at: int | None) -> BaseException | None:
        """Returns what the program does not catch. Whatever this raises is not the program's."""
        frames = self.frames
        while True:
            if self.pending is not None:
                error = self._unwind()
                self.steps += 1
                if error is not None:
                    return error
            try:
                while frames and self.steps != stop_at:
                    frame = frames[-1]
                    name, argument = frame.program.instructions[frame.pc]
                    if HANDLERS[name](self, frame, argument) is None:
                        frame.pc += 1
                    self.steps += 1
                return None
            except Thrown as thrown:
                self.pending = thrown.with_traceback(None)
                thrown.__context__ = None
            except BaseException as interruption:
                if not self.executes or not (
                    isinstance(interruption, RecursionError) or self.host.is_interruption(interruption)
                ):
                    raise
                tracebacks.hide_own_frames(interruption)
                self.pending = Thrown(interruption)

    def _unwind(self) -> BaseException | None:
        """Take the pending exception to its handler. Returns it if there is none."""
        thrown, self.pending = self.pending, None
        assert thrown is not None
        frames, before = self.frames, self.frames[:]
        try:
            error, trace = thrown.error, thrown.trace
            if thrown.fresh:
                self.host.made(error)
            self.host.raising(error)
            if thrown.chain:
                handled = self.handled()
                tracebacks.chain(error, self._handled_outside if handled is None else handled)
            while frames:
                frame = frames[-1]
                if trace and not frame.program.is_twin:
                    tracebacks.extend_traceback(error, frame)
                trace = True
                if frame.pc in frame.program.handlers:
                    frame.pc, depth, wants_position = frame.program.handlers[frame.pc]
                    frame.stack[depth:] = (None, error) if wants_position else (error,)
                    return None
                if frame.generator is not None:
                    error = finish_generator(self, frame, error)
                    if frame.in_loop and isinstance(error, StopIteration):
                        self.leave(EXHAUSTED)
                        return None
                frames.pop()
            return error
        except Suspend:
            frames[:] = before
            raise

    def handled(self) -> BaseException | None:
        """The exception that the innermost active `except` block of these frames is handling."""
        for frame in reversed(self.frames):
            if frame.handled is not None:
                return frame.handled
        return None

    def user_frame(self) -> Frame | None:
        for frame in reversed(self.frames):
            if not frame.program.is_twin:
                return frame
        return None

    def enter(self, frame: Frame) -> Any:
        frames, limit = self.frames, sys.getrecursionlimit()
        if len(frames) >= limit:
            is_too_deep = not frame.is_twin and sum(not outer.is_twin for outer in frames) >= limit
            if is_too_deep or len(frames) >= _TWIN_FRAMES_PER_CALL * limit:
                raise Thrown(RecursionError("maximum recursion depth exceeded"))
        frame.entered_at = self.steps
        frames.append(frame)
        return ENTERED

    def leave(self, result: object) -> Any:
        """Pop the top frame, and complete the instruction that waits for it."""
        self.frames.pop()
        if self.frames:
            caller = self.frames[-1]
            caller.stack.append(result)
            caller.pc += 1
        else:
            self.result = result
        return ENTERED

    def native(self, function: object, args: tuple[object, ...], kwargs: dict[str, Any] | None = None) -> Any:
        """Call through `Host.call_native`. The answer may be a `Call`."""
        try:
            if self.is_real:
                return tracebacks.call_from(self.user_frame(), self.handled(), function, args, kwargs or {})
            return self.host.call_native(function, args, kwargs or {})
        except Suspend:
            raise
        except BaseException as error:
            raise self._caught(error) from None

    def _caught(self, error: BaseException) -> BaseException:
        if not self.executes and (not isinstance(error, Exception) or self.host.is_interruption(error)):
            return error
        tracebacks.hide_own_frames(error)
        return Thrown(error, chain=not self.is_real and tracebacks.context_of(error) is None)

    def call(self, function: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call, or ENTERED if a frame was pushed to compute it."""
        while True:
            result = MISSING
            resolver = RESOLVERS.get(id(function))
            if resolver is not None and (self.inlines or resolver.needs_frame) and len(args) in resolver.counts:
                if resolver.takes_keywords or not kwargs:
                    result = resolver.resolve(self, *args, **kwargs)
            if result is MISSING:
                result = self.dispatch(function, args, kwargs)
            if type(result) is not Call:
                return result
            function, args, kwargs = result.function, result.args, result.kwargs

    def dispatch(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """One step of a call that no resolver took."""
        if not self.inlines:
            return self.native(self.host.callee(function), args, kwargs)
        host = self.host
        if id(function) in TWINS:
            _, twin, leading = TWINS[id(function)]
            frame = new_frame(host, twin, program_of(twin.__code__), (*leading, *args), kwargs)
            if frame is not None:
                return self.enter(frame)
        kind = type(function)
        if kind is types.FunctionType:
            return self._call_function(function, args, kwargs)
        if kind is types.MethodType:
            receiver = host.read_field(function, "__self__")
            return Call(host.read_field(function, "__func__"), (receiver, *args), kwargs)
        if kind in NATIVE_METHODS:
            return self.native(function, args, kwargs)
        if kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            method = unbind(function)
            if method is None:
                return self.native(function, args, kwargs)
            return Call(method, (host.read_field(function, "__self__"), *args), kwargs)
        return call_special(self, function, args, kwargs)

    def _call_function(self, function: types.FunctionType, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        host = self.host
        if function.__globals__.get("__package__") == start.__globals__["__package__"]:
            program = program_of(function.__code__)
        else:
            try:
                answer = host.intercept(function, args, kwargs)
            except Exception as error:
                raise self._caught(error) from None
            if answer is not MISSING:
                return answer
            program = program_of(host.read_field(function, "__code__"))
            if not program.runnable:
                return self.native(function, args, kwargs)
        frame = new_frame(host, function, program, args, kwargs)
        if frame is None:
            raise binding_error(host, function, args, kwargs)
        return self.enter(frame)
