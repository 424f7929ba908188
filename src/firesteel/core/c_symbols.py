"""The C functions and variables that generated code may use: those of CPython, libc, libm and libtorch."""

import contextlib
import ctypes
import functools
from pathlib import Path

import torch


class MissingSymbol(LookupError):
    pass


def address_of(name: str) -> int:
    for library in _libraries():
        with contextlib.suppress(ValueError):
            return ctypes.addressof(ctypes.c_char.in_dll(library, name))
    raise MissingSymbol(f"generated code needs the symbol {name!r}, which this process does not have")


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    return [ctypes.pythonapi, *(ctypes.CDLL(str(p)) for p in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))]
