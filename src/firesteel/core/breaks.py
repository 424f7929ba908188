"""Graph breaks, as they are told to the user."""

import functools
import os
import sys
import sysconfig
import traceback
import types
from dataclasses import dataclass

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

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
    "distributed-hook": "This is expected between sharded blocks. For one graph, pass fullgraph=True.",
    "recompile-limit": "Keep that value steady, pass it as a tensor, or raise the option recompile_limit.",
    "export-side-effect": "Move the effect out of the model. If only the first call has it, call the model once first.",
    "too-large": "Compile the body of the loop in place of the whole loop.",
}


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


@dataclass(frozen=True)
class BreakSite:
    """A break with the stack that reached it: the (file, line, function) of each frame, outermost first."""

    record: GraphBreak
    stack: list[tuple[str, int, str]]

    def error(self) -> GraphBreakError:
        stack = "".join(traceback.StackSummary.from_list([(*frame, None) for frame in self.stack]).format())
        return GraphBreakError(f"{self.record}\n\nThe graph was traced through:\n{stack.rstrip()}")


class Uncompilable(Exception):
    """This call has to run uncompiled: it ends in the exception `__cause__`, or its break says so."""


@functools.lru_cache(1024)
def is_library(filename: str) -> bool:
    """Whether a file belongs to Python, PyTorch or firesteel."""
    if filename.startswith((TORCH_FOLDER, OWN_FOLDER, "<frozen ")):
        return True
    return filename.startswith(STANDARD_LIBRARY) and "-packages" not in filename


def calling_frame() -> types.FrameType:
    """The innermost frame of this thread that runs the user's own code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
