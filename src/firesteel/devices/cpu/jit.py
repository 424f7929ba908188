"""Compiles a module to machine code and loads it into this process."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite.binding import ffi

from firesteel import __version__
from firesteel.artifact import cache
from firesteel.core import logs
from firesteel.devices.cpu import bounds, elf
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.targets import Target

_MOST_THREADS = 8

_lock = threading.RLock()
_idle_machines: dict[tuple[Target, bool], list[Any]] = {}
_loaded: "weakref.WeakValueDictionary[str, Library]" = weakref.WeakValueDictionary()
_forked = ctypes.c_int8(0)


def _after_fork_in_child() -> None:
    _forked.value = 1
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)


class MissingSymbol(LookupError):
    pass


class Library:
    """Object code, and the symbols that it imports. It is loaded on first use, and unmapped when this object dies."""

    def __init__(self, code: bytes, imports: Sequence[str]) -> None:
        self.imports = imports
        self.pending: tuple[str, _Source] | None = None  # Until LLVM has run: the cache key, and what to compile.
        self._code = code
        self._engine: Any = None

    @property
    def code(self) -> bytes:
        finish([self])
        return self._code

    def finished(self, code: bytes) -> None:
        self._code, self.pending = code, None

    def routine(self, name: str) -> "Routine":
        return Routine(self, name)

    def address(self, name: str) -> int:
        with _lock:
            self._engine = self._engine or self._load()
            address = self._engine.get_function_address(name)
        if not address:
            raise LookupError(f"the module exports no function named {name!r}")
        return address

    def _load(self) -> Any:
        # LLVM leaves a null address for a symbol that it cannot find, so each is found here first.
        for name in (*self.imports, *elf.undefined_symbols(self.code)):
            _supply(name)
        _initialise()
        placeholder = llvm.parse_assembly("")
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        # llvmlite's own memory manager keeps code and constants close enough for relative addressing.
        engine = llvm.create_mcjit_compiler(placeholder, machine, use_lmm=True)
        engine.remove_module(placeholder)
        engine.add_object_file(llvm.ObjectFileRef.from_data(self.code))
        engine.finalize_object()
        return engine


@dataclass(frozen=True)
class Routine:
    """A function of a library. Its address is valid for as long as this object lives."""

    library: Library
    name: str

    @functools.cached_property
    def address(self) -> int:
        return self.library.address(self.name)


class _Source(NamedTuple):
    text: str
    target: Target
    optimise: bool


def compile_module(module: Module, *, optimise: bool = True) -> Library:
    """The module's code: from memory, from the disk cache, or from LLVM when it is first needed.

    Without `optimise` it compiles faster and runs slower.
    """
    source, target = _Source(str(module), module.target, optimise), module.target
    versions = __version__, llvmlite.__version__
    key = cache.key("object", *versions, target.cpu, *sorted(target.features), str(optimise), source.text)
    with _lock:
        library = _loaded.get(key)
        if library is None:
            code = cache.get(key)
            library = _loaded[key] = Library(code or b"", module.imports)
            if code is None:
                library.pending = key, source
        return library


def finish(libraries: Iterable[Library]) -> None:
    """Runs LLVM on those that still need it, on as many threads as PyTorch may use."""
    with _lock:
        jobs = {library: library.pending for library in libraries if library.pending}
        longest_first = sorted(jobs, key=lambda library: -len(jobs[library][1].text))
        sources = [jobs[library][1] for library in longest_first]
        for library, code in zip(longest_first, _in_threads(_object_code, sources)):
            cache.put(jobs[library][0], code)
            library.finished(code)


def _in_threads(function: Callable[[_Source], bytes], sources: list[_Source]) -> list[bytes]:
    workers = min(torch.get_num_threads(), _MOST_THREADS, sum(source.optimise for source in sources))
    if workers <= 1 or _forked.value or not threading.main_thread().is_alive():
        return list(map(function, sources))
    pool = ThreadPoolExecutor(workers, "firesteel-llvm")
    try:
        return list(pool.map(function, sources))
    finally:
        pool.shutdown(cancel_futures=True)


def assembly(module: Module, *, optimise: bool = True) -> str:
    """The assembly for the module's target, which need not be this machine."""
    with _lock, _prepared(_Source(str(module), module.target, optimise)) as (machine, parsed):
        return machine.emit_assembly(parsed)


def _object_code(source: _Source) -> bytes:
    logs.topic("llvm").debug("%s", source.text)
    with _prepared(source) as (machine, parsed):
        # llvmlite puts one lock around all of LLVM. Code generation needs none, given its own context and machine.
        emit = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
        if emit is None:
            return machine.emit_object(parsed)
        with ffi.OutputString() as message:
            buffer = emit(machine, parsed, 1, message)
            if not buffer:
                raise RuntimeError(str(message))
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


@contextmanager
def _prepared(source: _Source) -> Iterator[tuple[Any, Any]]:
    """A target machine that no other thread is using, and the module, parsed and ready for it."""
    idle = _idle_machines.setdefault((source.target, source.optimise), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _machine(source.target, source.optimise)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(source.text, context) as parsed:
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        if source.optimise:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as pipeline, passes:
                passes.run(parsed, pipeline)
        yield machine, parsed
    idle.append(machine)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target, optimise: bool) -> Any:
    _initialise()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86:
        # A processor's name implies features that a virtual machine may have turned off.
        features = [f"-{name}" for name in ("avx", "avx2", "avx512f", "gfni") if name not in target.features] + features
    addressing = {"reloc": "pic", "codemodel": "small"} if target.is_x86 else {"jit": True}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(features), opt=2 if optimise else 0, **addressing
    )


@functools.cache
def _supply(name: str) -> None:
    llvm.add_symbol(name, address_of(name))


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    return [ctypes.pythonapi, *(ctypes.CDLL(str(p)) for p in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))]


@functools.cache
def _scratch_key() -> ctypes.c_uint64:
    """The POSIX thread key under which a thread keeps its working memory, freed when the thread ends."""
    libc, key = ctypes.CDLL(None), ctypes.c_uint64()
    if error := libc.pthread_key_create(ctypes.byref(key), libc.free):
        raise OSError(error, "no thread key is left for the working memory of generated code")
    return key


def address_of(name: str) -> int:
    """Where a C symbol of CPython, libc, libm or libtorch is, or one of the variables that are ours."""
    if name == "firesteel_bounds":
        return ctypes.addressof(bounds.TABLE)
    if name == "firesteel_forked":
        return ctypes.addressof(_forked)
    if name == "firesteel_scratch_key":
        return ctypes.addressof(_scratch_key())
    for library in _libraries():
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(library, name))
        except ValueError:
            continue
    raise MissingSymbol(f"generated code needs the symbol {name!r}, which this process does not have")
