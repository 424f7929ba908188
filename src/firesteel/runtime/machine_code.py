"""Maps object code into this process, and supplies the C symbols that it imports."""

import ctypes
import functools
import re
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from firesteel.core import c_symbols, cache, overlap, system
from firesteel.core.code import BOUNDS_LENGTH, EntryPoint, ObjectFile
from firesteel.runtime import leftovers, object_formats, threads

if TYPE_CHECKING:  # Each function imports it for itself, since code for a GPU runs without it.
    import llvmlite.binding as llvm

_METH_FASTCALL = 0x80
_SCHEDULER = {
    "firesteel_run_steps": "firesteel_run_steps",
    "firesteel_parallel_for": "firesteel_parallel_for",
    "torch_parallel_for": "firesteel_parallel_for",  # Older packages call it, and within a run it would be serial.
}

BOUNDS = (ctypes.c_int64 * BOUNDS_LENGTH)()
_forked = ctypes.c_int8(0)
_engines: "weakref.WeakKeyDictionary[ObjectFile, llvm.ExecutionEngine]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _after_fork_in_child() -> None:
    _forked.value = 1
    _lock.release()


system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)


def address(entry: EntryPoint) -> int:
    """Valid for as long as the entry's object file lives."""
    if not entry.file.code:  # LLVM may still be at work on it.
        overlap.catch_up()
    with _lock:
        if entry.file not in _engines:
            _engines[entry.file] = _load(entry.file)
        found = _engines[entry.file].get_function_address(entry.name)
    if not found:
        raise LookupError(f"the module exports no function named {entry.name!r}")
    return found


def assemble(text: str, triple: str | None = None) -> ObjectFile:
    """For LLVM IR of the runtime's own, which any processor of this architecture, or of `triple`, can run."""
    import llvmlite
    import llvmlite.binding as llvm

    triple = triple or _triple()
    key = cache.key("assembled", llvmlite.__version__, triple, text)
    with _lock:
        if (code := cache.get(key)) is None:
            cache.put(key, code := _machine(triple).emit_object(llvm.parse_assembly(text)))
    return ObjectFile(code, tuple(re.findall(r"^(?:declare \w+ )?@(\w+)(?:\(| = external)", text, re.MULTILINE)))


def _triple() -> str:
    import llvmlite.binding as llvm

    return llvm.get_process_triple()


def _machine(triple: str) -> "llvm.TargetMachine":
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(system.code_options(triple)[0]).create_target_machine(opt=1, jit=True)


def _load(file: ObjectFile) -> "llvm.ExecutionEngine":
    import llvmlite.binding as llvm

    assert file.code, "LLVM would end the process if it were given no code"
    if not system.may_execute_code():  # LLVM would go on, and the first call would end the process.
        raise PermissionError("machine code cannot be loaded, since this system forbids executable memory")
    # LLVM leaves a null address for a symbol that it cannot find, so each is found here first.
    symbols = {name: address_of(name) for name in (*file.imports, *object_formats.undefined_symbols(file.code))}
    placeholder = llvm.parse_assembly("".join(f'@"{name}" = external global i8\n' for name in symbols))
    # llvmlite's own memory manager keeps code and constants close enough for relative addressing.
    engine = llvm.create_mcjit_compiler(placeholder, _machine(_triple()), use_lmm=True)
    for name, found in symbols.items():  # for this engine alone, since Numba may use the same LLVM
        engine.add_global_mapping(placeholder.get_global_variable(name), found)
    engine.remove_module(placeholder)
    engine.add_object_file(llvm.ObjectFileRef.from_data(file.code))
    engine.finalize_object()
    leftovers.note_compilation()
    return engine


@functools.cache
def _scratch_key() -> ctypes.c_uint64:
    """The POSIX thread key under which a thread keeps its working memory, freed when the thread ends."""
    create = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address_of("pthread_key_create"))
    if error := create(ctypes.byref(key := ctypes.c_uint64()), address_of("free")):
        raise OSError(error, "no thread key is left for the working memory of generated code")
    return key


@functools.cache
def _scheduler() -> ObjectFile:
    """Never freed, since its threads may outlive this module."""
    file = assemble(threads.source(_triple()))
    if error := ctypes.CFUNCTYPE(ctypes.c_int)(address(file.routine("start")))():
        raise OSError(error, "no thread key is left for the threads of generated code")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((file, _engines, threads.allowed())))
    return file


@functools.cache
def _stand_ins() -> dict[str, EntryPoint]:
    """The POSIX functions that this system lacks. They are never freed, as threads call some when they end."""
    if not (text := threads.posix_source(_triple())):
        return {}
    file = assemble(text)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((file, _engines)))
    return {name: file.routine(f"posix_{name}") for name in re.findall(r"^define \w+ @posix_(\w+)", text, re.MULTILINE)}


@functools.cache
def address_of(name: str) -> int:
    """Where a C symbol of CPython, libc, libm or libtorch is, or one of the variables that are ours."""
    if name == "firesteel_bounds":
        return ctypes.addressof(BOUNDS)
    if name == "firesteel_forked":
        return ctypes.addressof(_forked)
    if name == "firesteel_allowed_threads":
        return ctypes.addressof(threads.allowed())
    if name == "firesteel_scratch_key":
        return ctypes.addressof(_scratch_key())
    if name in _SCHEDULER:
        with _lock:
            return address(_scheduler().routine(_SCHEDULER[name]))
    if name == "pytorchs_parallel_for":
        return c_symbols.address_of("torch_parallel_for")
    with _lock:
        return address(_stand_ins()[name]) if name in _stand_ins() else c_symbols.address_of(name)


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


@functools.cache
def _definition(entry: EntryPoint) -> _MethodDef:
    definition = _MethodDef(b"run", address(entry), _METH_FASTCALL, None)
    # Builtins point at their definition until they are freed, which at exit may be after this module is.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, entry, _engines)))
    return definition


def builtin(entry: EntryPoint, state: tuple[object, ...]) -> Callable[..., Any]:
    """A Python function around `ptr entry(ptr state, ptr arguments, i64 count)`. The entry's code is never freed."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition(entry)), state, None)
