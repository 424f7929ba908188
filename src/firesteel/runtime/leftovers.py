"""Gives back the memory that compiling left resident, at the moment when tensors need more.

That is LLVM's own code, and the heap that it and the tracer have freed: about 100 MB together. The next compilation
pays some milliseconds to touch those pages again, so a program with small tensors leaves them where they are.
"""

from pathlib import Path

from firesteel.core import system

_WORTHWHILE = 8 << 20

_are_resident = False


def note_compilation() -> None:
    global _are_resident
    _are_resident = True


def release_for(nbytes: int) -> None:
    """To be called before the arena or the pool grows to this size."""
    global _are_resident
    if _are_resident and nbytes >= _WORTHWHILE:
        _are_resident = False
        system.trim_heap()
        system.unmap_library_pages(llvm_library(), "LLVMPY_GetVersionInfo")


def llvm_library() -> Path:
    from llvmlite import binding, utils

    return Path(binding.__file__).with_name(utils.get_library_name())
