"""How a trace is ended early, and at which of the program's lines."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from firesteel.core.breaks import OWN_FOLDER, STANDARD_LIBRARY, TORCH_FOLDER, is_library
from firesteel.core.class_guards import module_of
from firesteel.interpreter import Suspend

if TYPE_CHECKING:
    from firesteel.interpreter import Frame

ASSERTED = "a condition on which the program raises an exception has come true"


class Break(Suspend):
    """The instruction being traced must run for real.

    A *silent* break is part of how loops are compiled and is not reported. `step` is an earlier instruction to break
    at, in place of the current one. `uncompiled` gives up on the rest of the call.
    """

    def __init__(
        self, id: str, reason: str, *, silent: bool = False, step: int | None = None, uncompiled: bool = False
    ) -> None:
        super().__init__(reason)
        self.id, self.reason, self.silent, self.step, self.uncompiled = id, reason, silent, step, uncompiled
        self.stack: list[Frame] = []  # the frames, if it was found beneath native code


class Retrace(Break):
    """The trace is made again from its start. The history has learnt how to avoid this break."""


class Fault(Suspend):
    """A defect of the compiler, on its way past the program's handlers. Its `__cause__` is the error."""


class Raised(BaseException):
    """The program's own exception, on its way out of a hook."""

    def __init__(self, error: Exception) -> None:
        self.error = error


# Library code that mostly calls the user's, and is therefore worth compiling on both sides of a break.
_SCAFFOLDING = (
    *(TORCH_FOLDER + os.path.join(*part.split("/")) for part in ("nn/modules", "nn/parallel", "optim")),
    TORCH_FOLDER + os.path.join("distributed", "fsdp", "fully_sharded_data_parallel.py"),
    TORCH_FOLDER + os.path.join("utils", "_contextlib.py"),
    STANDARD_LIBRARY + "contextlib.py",
    OWN_FOLDER,
)
_PLAIN_ITERATORS = ("Zip.__next__", "Enumerate.__next__")
_CALLING_ITERATORS = ("Map.__next__", "Filter.__next__")  # the functions that they call are worth compiling


def user_stack(frames: Sequence[Frame]) -> list[tuple[str, int, str]]:
    return [(frame.code.co_filename, frame.line, frame.code.co_name) for frame in frames if not frame.is_twin]


def user_line(frames: Sequence[Frame]) -> tuple[str, int]:
    """The innermost line that is the user's own, or failing that anyone's."""
    fallback = None
    for frame in reversed(frames):
        if not (program := frame.program).is_twin:
            if not is_library(file := program.code.co_filename):
                return file, frame.line
            fallback = fallback or frame
    return (fallback.code.co_filename, fallback.line) if fallback else ("<call>", 0)


def outermost_library_call(frames: Sequence[Frame], scaffolding: tuple[str, ...] = _SCAFFOLDING) -> int | None:
    """The step that entered the library code now running. One break there replaces many inside it."""
    step = None
    for frame in reversed(frames):
        filename = frame.code.co_filename
        if frame.is_twin:
            continue
        if frame.entered_at is None or not is_library(filename) or filename.startswith(scaffolding):
            break
        step = frame.entered_at
    return step


def outermost_plain_iterator(frames: Sequence[Frame]) -> int | None:
    """The step that asked the `zip` or `enumerate` now running for an item. It is cheaper to take that step whole."""
    step = None
    for frame in reversed(frames):
        if not frame.is_twin or frame.entered_at is None or frame.code.co_qualname in _CALLING_ITERATORS:
            break
        if frame.code.co_qualname in _PLAIN_ITERATORS:
            step = frame.entered_at
    return step


def title(value: Any) -> str:
    """A short name for a callable or class, found without running the user's code."""
    named = value if module_of(type(value)) == "builtins" or isinstance(value, type) else type(value)
    name = getattr(named, "__qualname__", type(named).__qualname__)
    module = getattr(named, "__module__", None)
    if "pybind11" in name or name.startswith("_VariableFunctionsClass"):
        name = named.__name__
    return f"{module}.{name}" if isinstance(module, str) and module != "builtins" else name


def unknown_native(function: Any) -> Break:
    return Break("native-call", f"{title(function)} is native code whose effects are not known")
