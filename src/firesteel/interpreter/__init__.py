"""An interpreter of CPython bytecode that runs on real objects and reaches them only through a `Host`."""

from . import attributes, builtin_calls, classes, generators, operators, scopes  # noqa: F401  (they register resolvers)
from .cleanup import has_cleanup
from .decoding import SUPPORTED, WHY_UNSUPPORTED
from .errors import InterpreterFault
from .frames import Frame
from .host import MISSING, Call, Deferred, Host, NativeCalls, Suspend
from .machine import Machine
from .twins import containers, copying, iterators, library, streams, text  # noqa: F401  (they register twins)
from .twins.generator import Generator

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
