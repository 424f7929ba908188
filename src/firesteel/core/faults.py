"""The fault policy: which exceptions are the compiler's own, and what becomes of those that are."""

import dis
import inspect
import os
import signal
import sys
import types
import warnings
from dataclasses import dataclass, field

import torch

from firesteel.core import logs, signals
from firesteel.core.breaks import OWN_FOLDER, TORCH_FOLDER, GraphBreak

# The instructions at which CPython delivers an exception that another thread has sent.
_DELIVERY_POINTS = ("RESUME", "JUMP_BACKWARD", "POP_JUMP_BACKWARD")
_CALLS = ("CALL", "PRECALL")

OPERATOR_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError)
"""What PyTorch's operators raise when they refuse their arguments."""


@dataclass(slots=True)
class Tally:
    """What has happened to one compiled callable since it was made or reset. `PROCESS` adds up all of them."""

    compilations: int = 0
    traces: int = 0  # A segment that is loaded from the disk is a compilation, and no trace.
    breaks: dict[GraphBreak, None] = field(default_factory=dict)  # an ordered set
    faults: int = 0
    uncompiled_calls: int = 0
    declined_calls: int = 0  # left to eager by choice, as it is faster
    warned: set[str] = field(default_factory=set)

    def count_compilations(self, count: int) -> None:
        self.compilations += count
        PROCESS.compilations += count

    def count_traces(self, count: int) -> None:
        self.traces += count
        PROCESS.traces += count

    def note_break(self, found: GraphBreak) -> None:
        self.breaks[found] = PROCESS.breaks[found] = None

    def count_uncompiled(self) -> None:
        self.uncompiled_calls += 1
        PROCESS.uncompiled_calls += 1

    def count_declined(self) -> None:
        self.declined_calls += 1
        PROCESS.declined_calls += 1

    def clear(self) -> None:
        self.compilations = self.traces = self.faults = self.uncompiled_calls = self.declined_calls = 0
        self.breaks.clear()

    def warn_once(self, kind: str, message: str) -> None:
        """Warn at the line of the first caller outside firesteel and PyTorch."""
        if kind in self.warned:
            return
        self.warned.add(kind)
        level, frame = 1, sys._getframe()
        while frame.f_back is not None and (_is_own(frame) or frame.f_code.co_filename.startswith(TORCH_FOLDER)):
            level, frame = level + 1, frame.f_back
        warnings.warn(f"firesteel: {message}", RuntimeWarning, level)


PROCESS = Tally()


def handle_fault(error: BaseException, subject: str, fallback: str, tally: Tally, fullgraph: bool) -> None:
    """Decide what an exception from compiling `subject` becomes. If this returns, the caller does `fallback`.

    An interruption is raised again. A fault is counted, and is then an error under `fullgraph` or with
    `FIRESTEEL_STRICT=1`, and otherwise a warning.
    """
    reraise_interruption(error)
    tally.faults += 1
    PROCESS.faults += 1
    logs.topic("faults").debug("%s", subject, exc_info=error)
    first_line = str(error).strip().partition("\n")[0]
    message = f"failed to compile {subject} ({type(error).__name__}: {first_line})"
    if fullgraph or os.environ.get("FIRESTEEL_STRICT") == "1":
        raise RuntimeError(f"firesteel {message}") from error
    tally.warn_once(fallback, f"{message}, so {fallback}")


def reraise_interruption(error: BaseException) -> None:
    """Call this first in a handler that would drop `error`, or draw a lasting conclusion from it.

    It raises what says nothing about the program or the compiler: an interruption or a lack of memory, also where
    that is only the `__cause__` of `error`.
    """
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if is_interruption(link) or is_out_of_memory(link):
            raise link from link.__cause__
        seen.add(id(link))
        link = link.__cause__


def is_interruption(error: BaseException) -> bool:
    """Whether an exception came from outside the running code, and so could have come at any other instruction.

    Its type does not tell: a signal handler may raise any. Its traceback does.
    """
    if isinstance(error, KeyboardInterrupt | MemoryError):
        return True
    entries = _entries(error)
    if not entries:
        return False
    frames = [entry.tb_frame for entry in entries[1:]]
    frames = [frame for frame in frames if not _is_own(frame) or frame.f_globals is vars(signals)]
    installed = _installed_handlers() if frames else []
    return any(frame.f_code in installed or _is_handler(frame) for frame in frames) or _was_sent(error, entries[-1])


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or (
        type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    )


def is_defect(error: BaseException) -> bool:
    """Whether an exception from a mixture of our code and PyTorch's is a slip in ours, and no operator's refusal."""
    innermost = _entries(error)[-1]
    if not _is_own(innermost.tb_frame) or isinstance(error, IndexError):  # a bad `dim` is an IndexError in eager too
        return False
    deliberate = _instruction(innermost).startswith((*_CALLS, "RAISE", "RERAISE"))
    return not (deliberate and (isinstance(error, OPERATOR_ERRORS) or type(error).__module__ != "builtins"))


def reraise_unless_refusal(error: BaseException) -> None:
    """Call this first in a handler that is meant for whatever PyTorch raises when it refuses a call."""
    reraise_interruption(error)
    if is_defect(error):
        raise error


def came_from_user_code(error: BaseException) -> bool:
    """Whether an exception has passed through Python that is neither ours nor PyTorch's, such as a custom operator."""
    frames = (entry.tb_frame for entry in _entries(error))
    return any(
        not (_is_own(frame) or frame.f_code.co_filename.startswith((TORCH_FOLDER, "<eval_with_key>")))
        for frame in frames
    )


def _entries(error: BaseException) -> list[types.TracebackType]:
    """The entries of a traceback, outermost first."""
    entries, entry = [], vars(BaseException)["__traceback__"].__get__(error)  # a subclass may override the attribute
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_own(frame: types.FrameType) -> bool:
    return frame.f_code.co_filename.startswith((OWN_FOLDER, "<firesteel"))


def _instruction(entry: types.TracebackType) -> str:
    code, place = entry.tb_frame.f_code.co_code, max(entry.tb_lasti, 0)
    while dis.opname[code[place]] == "CACHE":
        place -= 2
    return dis.opname[code[place]]


def _is_handler(frame: types.FrameType) -> bool:
    """CPython hands a signal handler, and a trace function, the frame that it interrupts."""
    interrupted = frame.f_back
    if interrupted is None:
        return False
    held = list(frame.f_locals.values()) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else []
    held += [item for value in held if type(value) is tuple for item in value]  # *args
    return any(value is interrupted for value in held)


def _installed_handlers() -> list[types.CodeType]:
    """These are known even if they have deleted their arguments."""
    handlers = (signal.getsignal(number) for number in signals.NUMBERS)
    return [
        handler.__code__
        for handler in handlers
        if isinstance(handler, types.FunctionType | types.MethodType) and hasattr(handler, "__code__")
    ]


def _was_sent(error: BaseException, innermost: types.TracebackType) -> bool:
    """`PyThreadState_SetAsyncExc` sends a bare class, and no `raise` statement is involved.

    After a call, it differs from the callee's own error in that native code gives its errors a message.
    """
    instruction = _instruction(innermost)
    if instruction.startswith(_DELIVERY_POINTS):
        return not isinstance(error, RecursionError)
    return (
        instruction.startswith(_CALLS) and not error.args and not isinstance(error, StopIteration | StopAsyncIteration)
    )
