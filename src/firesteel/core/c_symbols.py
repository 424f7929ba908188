"""The C functions and variables that generated code may use: those of CPython, libc, libm and libtorch."""

import contextlib
import ctypes
import functools
import itertools
from pathlib import Path

import torch

from firesteel.core import system


class MissingSymbol(LookupError):
    pass


def address_of(name: str) -> int:
    for spelling, library in itertools.product(system.c_names(name), _libraries()):
        with contextlib.suppress(ValueError):
            return ctypes.addressof(ctypes.c_char.in_dll(library, spelling))
    raise MissingSymbol(f"generated code needs the symbol {name!r}, which this process does not have")


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    return system.c_libraries(Path(torch.__file__).parent)
