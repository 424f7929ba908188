"""An interpreter of CPython bytecode that runs on real objects and reaches them only through a `Host`."""

import importlib
from typing import TYPE_CHECKING

from .errors import InterpreterFault
from .host import MISSING, Call, Deferred, Host, NativeCalls, Suspend
from .versions import SUPPORTED, WHY_UNSUPPORTED

if TYPE_CHECKING:
    from .assembly import Frame, Generator, Machine, has_cleanup  # a circle: its modules import this package

__all__ = [
    "MISSING",
    "SUPPORTED",
    "WHY_UNSUPPORTED",
    "Call",
    "Deferred",
    "Frame",
    "Generator",
    "Host",
    "InterpreterFault",
    "Machine",
    "NativeCalls",
    "Suspend",
    "has_cleanup",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The machine is imported on first use, since a process that loads whole segments never needs it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(".assembly", __name__), name))
