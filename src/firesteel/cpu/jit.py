"""Compiles a module to machine code and loads it into this process."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from firesteel import logs
from firesteel.cpu.builder import Module
from firesteel.cpu.targets import Target
from firesteel.runtime import cache

_lock = threading.RLock()
_loaded: "weakref.WeakValueDictionary[str, Library]" = weakref.WeakValueDictionary()
_forked = ctypes.c_int8(0)


def _after_fork_in_child() -> None:
    _forked.value = 1
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)


class Library:
    """Object code, and the symbols that it imports. It is loaded on first use, and unmapped when this object dies."""

    def __init__(self, code: bytes, imports: Sequence[str]) -> None:
        self.code, self.imports = code, imports
        self._engine: Any = None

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
        # LLVM ends the process on a symbol that it cannot find, so each is found here first.
        for name in self.imports:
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


def compile_module(module: Module, *, optimise: bool = True) -> Library:
    """The module's code, from memory, the disk cache or LLVM. Without `optimise` it compiles faster and runs slower."""
    text, target = str(module), module.target
    key = cache.key("object", llvmlite.__version__, target.cpu, *sorted(target.features), str(optimise), text)
    with _lock:
        library = _loaded.get(key)
        if library is None:
            code = cache.get(key)
            if code is None:
                logs.topic("llvm").debug("%s", text)
                code = object_code(module, optimise=optimise)
                cache.put(key, code)
            library = _loaded[key] = Library(code, module.imports)
        return library


def object_code(module: Module, *, optimise: bool = True) -> bytes:
    """An object file for the module's target, which need not be this machine."""
    return _generate(module, optimise, "emit_object")


def assembly(module: Module, *, optimise: bool = True) -> str:
    return _generate(module, optimise, "emit_assembly")


def _generate(module: Module, optimise: bool, emit: str) -> Any:
    with _lock:
        machine = _machine(module.target, optimise)
        # A context keeps every constant that it has seen, so each module has its own.
        with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
            parsed.data_layout = str(machine.target_data)
            parsed.verify()
            if optimise:
                passes = llvm.create_new_module_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
            return getattr(machine, emit)(parsed)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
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
    """Where a C symbol of CPython, libc, libm or libtorch is, or one of the two variables that are ours."""
    if name == "firesteel_forked":
        return ctypes.addressof(_forked)
    if name == "firesteel_scratch_key":
        return ctypes.addressof(_scratch_key())
    for library in _libraries():
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(library, name))
        except ValueError:
            continue
    raise LookupError(f"generated code needs the symbol {name!r}, which this process does not have")
