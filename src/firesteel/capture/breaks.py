"""Why a trace ends early, and how that is told to the user."""

import os
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.capture.classes import module_of
from firesteel.interpreter import Frame, Suspend

# Each id has an entry in docs/graph-breaks.md.
REMEDIES = {
    "data-dependent-branch": "Use torch.where or torch.cond, or state what you know with torch._check.",
    "explicit-break": "Remove the call of graph_break.",
    "disabled-function": "Call the function outside the compiled code, or stop disabling it.",
    "native-call": "Make the call outside the compiled code, or wrap it as a torch.library operator.",
    "outside-iterator": "Pass a list or tuple in place of the iterator.",
    "unsupported-argument": "Convert the value to a tensor or a Python number first.",
    "unsupported-tensor": "Use a dense tensor, or a wrapper subclass that defines __tensor_flatten__.",
    "unsupported-operator": "Run the operator outside the compiled code, or give it a fake implementation.",
    "unsupported-mode": "Call the compiled code outside that mode.",
    "operator-error": "If the error is not expected, fix the arguments of the operator.",
    "autograd-state": "Use the autograd graph, or register the hook, outside the compiled code.",
    "repeated-side-effect": "Move the side effect out of the checkpointed function or the branch.",
    "escaping-object": "Do not return or store the object, or make it outside the compiled code.",
    "distributed-hook": "This is expected between sharded blocks. For whole graphs, compile each block.",
    "recompile-limit": "Keep that value steady, pass it as a tensor, or raise the option recompile_limit.",
    "export-side-effect": "Move the effect out of the model. If only the first call has it, call the model once first.",
    "too-large": "Compile the body of the loop in place of the whole loop.",
}


ASSERTED = "a condition on which the program raises an exception has come true"


@dataclass(frozen=True)
class GraphBreak:
    """One place where the graph ends."""

    id: str
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}\n{REMEDIES[self.id]} [{self.id}]"


class GraphBreakError(RuntimeError):
    """Under `fullgraph=True`, the program cannot be captured whole."""

    __module__ = "firesteel"


class Break(Suspend):
    """The instruction being traced must run for real.

    A *silent* break is part of how loops are compiled and is not reported. `step` is an earlier instruction to break
    at, in place of the current one. `uncompiled` gives up on the rest of the call.
    """

    def __init__(
        self, id: str, reason: str, *, silent: bool = False, step: int | None = None, uncompiled: bool = False
    ) -> None:
        super().__init__(reason)
        self.id = id if id in REMEDIES else "unsupported-operator"
        self.reason, self.silent, self.step, self.uncompiled = reason, silent, step, uncompiled
        self.stack: list[Frame] = []  # the frames, if it was found beneath native code


class Fault(Suspend):
    """A defect of the compiler, on its way past the program's handlers. Its `__cause__` is the error."""


class Raised(BaseException):
    """The program's own exception, on its way out of a hook."""

    def __init__(self, error: Exception) -> None:
        self.error = error


TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Library code that mostly calls the user's, and is therefore worth compiling on both sides of a break.
_SCAFFOLDING = (
    *(TORCH_FOLDER + os.path.join(*part.split("/")) for part in ("nn/modules", "nn/parallel", "optim")),
    TORCH_FOLDER + os.path.join("distributed", "fsdp", "fully_sharded_data_parallel.py"),
    TORCH_FOLDER + os.path.join("utils", "_contextlib.py"),
    _STANDARD_LIBRARY + "contextlib.py",
    _OWN_FOLDER,
)


def is_library(filename: str) -> bool:
    """Whether a file belongs to Python, PyTorch or firesteel."""
    if filename.startswith((TORCH_FOLDER, _OWN_FOLDER, "<frozen ")):
        return True
    return filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename


def user_stack(frames: Sequence[Frame]) -> list[tuple[str, int, str]]:
    return [(frame.code.co_filename, frame.line, frame.code.co_name) for frame in frames if not frame.is_twin]


def user_line(frames: Sequence[Frame]) -> tuple[str, int]:
    """The innermost line that is the user's own, or failing that anyone's."""
    fallback = None
    for frame in reversed(frames):
        if not frame.is_twin:
            if not is_library(frame.code.co_filename):
                return frame.code.co_filename, frame.line
            fallback = fallback or frame
    return (fallback.code.co_filename, fallback.line) if fallback else ("<call>", 0)


def outermost_library_call(frames: Sequence[Frame]) -> int | None:
    """The step that entered the library code now running. One break there replaces many inside it."""
    step = None
    for frame in reversed(frames):
        filename = frame.code.co_filename
        if frame.is_twin:
            continue
        if frame.entered_at is None or not is_library(filename) or filename.startswith(_SCAFFOLDING):
            break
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
