"""Compiles modules of LLVM IR to object code, several at once, and keeps that in the disk cache."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite.binding import ffi

from firesteel import __version__
from firesteel.core import cache, logs, system
from firesteel.core.code import EntryPoint, NativeLaunch, ObjectFile
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.targets import Target

_MOST_THREADS = 8

_lock = threading.RLock()
_idle_machines: dict[tuple[Target, bool], list[llvm.TargetMachine]] = {}
_files: "weakref.WeakValueDictionary[str, ObjectFile]" = weakref.WeakValueDictionary()
pending: "weakref.WeakKeyDictionary[ObjectFile, tuple[str, _LlvmJob]]" = weakref.WeakKeyDictionary()
"""The files that LLVM has yet to fill, each with its cache key and what to compile."""

_first_process = os.getpid()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _LlvmJob(NamedTuple):
    text: str
    target: Target
    optimise: bool


def compile_module(module: Module, *, optimise: bool = True) -> ObjectFile:
    """The module's code, from memory or from the disk cache. If it is in neither, the file is empty until `finish`.

    Without `optimise` it compiles faster and runs slower.
    """
    source, target = _LlvmJob(str(module), module.target, optimise), module.target
    versions = __version__, llvmlite.__version__
    key = cache.key("object", *versions, target.cpu, *sorted(target.features), str(optimise), source.text)
    with _lock:
        file = _files.get(key)
        if file is None:
            file = _files[key] = ObjectFile(cache.get(key) or b"", tuple(module.imports))
            if not file.code:
                pending[file] = key, source
        return file


def finish(files: Iterable[ObjectFile]) -> None:
    """Runs LLVM on those that still need it, on as many threads as PyTorch may use."""
    with _lock:
        jobs = {file: pending[file] for file in files if file in pending}
        longest_first = sorted(jobs, key=lambda file: -len(jobs[file][1].text))
        for file, code in zip(longest_first, _in_threads(_object_code, [jobs[file][1] for file in longest_first])):
            cache.put(jobs[file][0], code)
            file.code = code
            del pending[file]


def finish_launches(launches: Iterable[NativeLaunch]) -> None:
    finish(item.file for each in launches for item in (each.routine, *each.table) if isinstance(item, EntryPoint))


def compile_routine(module: Module, name: str) -> EntryPoint:
    """One function of the module, compiled now."""
    finish([file := compile_module(module)])
    return file.routine(name)


def _in_threads(function: Callable[[_LlvmJob], bytes], sources: list[_LlvmJob]) -> list[bytes]:
    workers = min(torch.get_num_threads(), _MOST_THREADS, sum(source.optimise for source in sources))
    workers = min(workers, system.cpu_quota() or workers) if workers > 1 else workers
    if workers <= 1 or os.getpid() != _first_process or not threading.main_thread().is_alive():
        return list(map(function, sources))
    pool = ThreadPoolExecutor(workers, "firesteel-llvm")
    try:
        return list(pool.map(function, sources))
    finally:
        pool.shutdown(cancel_futures=True)


def assembly(module: Module, *, optimise: bool = True) -> str:
    """The assembly for the module's target, which need not be this machine."""
    with _lock, _prepared(_LlvmJob(str(module), module.target, optimise)) as (machine, parsed):
        return machine.emit_assembly(parsed)


def _object_code(source: _LlvmJob) -> bytes:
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
def _prepared(source: _LlvmJob) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    """A target machine that no other thread is using, and the module, parsed and ready for it."""
    idle = _idle_machines.setdefault((source.target, source.optimise), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _machine(source.target, source.optimise)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(source.text, context) as parsed:
        parsed.triple = machine.triple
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


def _machine(target: Target, optimise: bool) -> llvm.TargetMachine:
    _initialise()
    features = [f"+{name}" for name in sorted(target.features)]
    # Turning a feature on turns on what it builds on, so those that a virtual machine hides come last.
    features += [f"-{name}" for name in sorted(target.absent)]
    triple, addressing = system.code_options(target.triple)
    return llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, ",".join(features), opt=2 if optimise else 0, **addressing
    )
