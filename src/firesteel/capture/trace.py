"""From a call, or the frames that a break left, to a `Trace`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from firesteel.capture import breaks
from firesteel.capture.breaks import Break, Fault, Retrace
from firesteel.capture.callbacks import Callbacks
from firesteel.capture.history import History
from firesteel.capture.loops import LoopBudget, Site
from firesteel.capture.natives.marks import retry_on_fakes
from firesteel.capture.replay import frames_of
from firesteel.capture.segment import Stopped, Trace, finish_trace
from firesteel.capture.tracer import Tracer
from firesteel.capture.values import Local, is_number_type, is_tensor
from firesteel.core import events
from firesteel.core.breaks import BreakSite, GraphBreak, Uncompilable
from firesteel.core.expressions import (
    Binding,
    Operation,
    call,
)
from firesteel.core.starts import Entry, Past, Paused, Start
from firesteel.interpreter import MISSING, Frame, Machine, Suspend
from firesteel.torch_private import capture as private
from firesteel.torch_private.controls import call_module

Result = TypeVar("Result")
SomeTracer = TypeVar("SomeTracer", bound=Tracer)


def _start_tracing(start: Start, tracer: Tracer) -> Machine:
    """The interpreter at `start`, with guards on the values that it starts from."""
    machine = _enter(start, tracer) if isinstance(start, Entry) else _resume(start, tracer)
    tracer.machines.append(machine)
    return machine


def _enter(entry: Entry, tracer: Tracer) -> Machine:
    guards = tracer.guards
    guards.pin(entry.function, "self" if not inspect.isroutine(entry.function) else "")
    positional, named, keys = Binding("args"), Binding("kwargs"), tuple(entry.kwargs)
    guards.require_length(positional, len(entry.args), "the number of arguments")
    found = call(tuple, named)
    guards.require(found.equals(keys) if keys else Operation("not", named), "the keyword arguments", str(keys), found)
    names = _parameter_names(entry.function, entry.args)
    args = [
        guards.adopt(arg, positional.item(index), names[index] if index < len(names) else f"argument_{index}")
        for index, arg in enumerate(entry.args)
    ]
    kwargs = {key: guards.adopt(arg, named.item(key), key) for key, arg in entry.kwargs.items()}
    return Machine.calling(tracer, entry.function, tuple(args), kwargs)


def _resume(paused: Paused, tracer: Tracer) -> Machine:
    guards, frames = tracer.guards, []
    tracer.resumed = True
    for depth, frame in enumerate(frames_of(paused)):
        held, names = frame.values(), frame.code.co_varnames
        for index, value in enumerate(held):
            read = Binding("frames").item(depth).item(index)
            if index < frame.local_count and value is not MISSING:
                guards.require(Operation("is not", read, MISSING), "a local", "bound", read)
                held[index] = Local(value, read, names[index] if index < len(names) else str(read))
            elif value is frame.globals and value is not None:
                guards.adopt(value, read, f"vars({dict.get(value, '__name__', 'globals')})")
            else:
                held[index] = guards.adopt(value, read, f"a value on the stack of {frame.code.co_name}#{depth}.{index}")
        frames.append(Frame.from_values(frame.shape, held))
    return Machine(tracer, frames)


def _site_of(found: Break, frames: list[Frame]) -> BreakSite:
    kind = "unsupported-operator" if found.id == "needs-static-sizes" else found.id  # static sizes did not help
    return BreakSite(GraphBreak(kind, *breaks.user_line(frames), found.reason), breaks.user_stack(frames))


@events.stage("capture")
def capture(
    start: Start, history: History, cuts: set[Site], report: Callable[[BreakSite], None], past: Past | None = None
) -> Trace:
    """Trace from `start` to the end of the call or to its next break, which is reported.

    With `past`, the trace is of a call that was made then, and its guards are of no use.
    """

    def prepare(tracer: Tracer) -> None:
        tracer.loops = LoopBudget(cuts)
        tracer.heap.past = past or tracer.heap.past

    return run_traces(start, history, Tracer, prepare, functools.partial(finish_trace, start.parameters), report)


def run_traces(
    start: Start,
    history: History,
    kind: type[SomeTracer],
    prepare: Callable[[SomeTracer], None],
    finish: Callable[[Callbacks, SomeTracer, object], Result],
    report: Callable[[BreakSite], None],
) -> Result:
    """What `finish` makes of the first trace that raises no `Break`, and of its result or the frames where it stopped.

    Tracing changes nothing, so a break needs no undoing: the trace is made again, and stopped short of the instruction.
    """
    stop: int | None = None
    unreported: Break | None = None
    may_foresee = True
    while True:
        history.begin()
        callbacks = Callbacks(history, kind)
        tracer = callbacks.forward
        assert isinstance(tracer, kind)
        with tracer.modes.traced():
            machine = _start_tracing(start, tracer)
            try:
                prepare(tracer)
                outcome = _run(machine, stop)
                if unreported is not None:
                    found, unreported = unreported, None
                    raise Break(found.id, found.reason)
                if may_foresee and _foresee(tracer):
                    stop, may_foresee = None, False
                    continue
                return finish(callbacks, tracer, outcome)
            except Break as found:
                is_mended = isinstance(found, Retrace) or (found.id == "needs-static-sizes" and history.make_static())
                if is_mended or (not found.silent and retry_on_fakes(history, found.stack or machine.frames)):
                    stop = unreported = None
                    continue
                silent = found.silent and not tracer.exporting
                earlier = found.step is not None and found.step != machine.steps
                if found.step is not None and stop is not None and found.step >= stop:
                    raise RuntimeError(f"the trace does not stop before its break: {found.reason}") from found
                if earlier and not found.uncompiled:
                    stop, unreported = found.step, None if silent else found
                    continue
                if not silent:
                    report(_site_of(found, found.stack or machine.frames))
                if found.uncompiled:
                    raise Uncompilable from None
                outer = (breaks.outermost_plain_iterator if silent else breaks.outermost_library_call)(machine.frames)
                stop = machine.steps if outer is None else outer
            finally:
                # Autograd's graph of fakes is out of the cycle collector's sight, so it must lead to no real object.
                callbacks.forward = None
                callbacks.recorder.inputs.release()


def _foresee(tracer: Tracer) -> bool:
    """Whether the trace has fixed a number or size that it also changes, as a counter or a growing cache does.

    The next call would find it changed and compile again. It is cheaper to trace again now, with that value varying.
    """
    history, found = tracer.guards.history, False
    for path, old, new in tracer.heap.replacements():
        if is_tensor(old) and is_tensor(new) and id(old) in tracer.guards.origins and tracer.tensors.is_fake(new):
            with private.without_torch_function():
                sizes = [size if type(size) is int else None for size in new.shape]
            found |= history.foresee_sizes(tracer.guards.origins[id(old)].path, sizes)
        elif is_number_type(type(old)) and tracer.type_of(new) is type(old):
            found |= history.foresee_value(path, new)
    return found


def _run(machine: Machine, stop: int | None) -> Any:
    try:
        result = machine.run(stop)
    except Break:
        raise
    except Fault as fault:
        raise fault.__cause__ or RuntimeError("a fault of the tracer") from None
    except Suspend as fault:
        raise RuntimeError(f"a fault of the interpreter: {fault.__cause__ or fault!r}") from fault
    except BaseException as error:
        if not machine.finished:  # it is not the program's, or it would have unwound the program's frames
            raise
        raise Uncompilable from error
    return result if machine.finished else Stopped(machine.frames)


def _parameter_names(function: Any, args: tuple[object, ...] = ()) -> tuple[str, ...]:
    """The names of the positional parameters, as far as they are plain to see. They only label messages."""
    if function is call_module:
        return "self", *_parameter_names(args[0])
    if inspect.ismethod(function) and function.__func__ is call_module:
        function = function.__self__
    if not inspect.isroutine(function):
        function, bound = inspect.getattr_static(type(function), "forward", None), 1
    else:
        function, bound = (function.__func__, 1) if inspect.ismethod(function) else (function, 0)
    while inspect.isfunction(function) and inspect.isfunction(vars(function).get("__wrapped__")):
        function = vars(function)["__wrapped__"]
    return function.__code__.co_varnames[bound : function.__code__.co_argcount] if inspect.isfunction(function) else ()
