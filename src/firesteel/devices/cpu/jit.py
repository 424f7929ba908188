"""Compiles modules of LLVM IR to object code, several at once, and keeps that in the disk cache."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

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

_running: "weakref.WeakSet[Future[bytes]]" = weakref.WeakSet()
_first_process = os.getpid()


def _wait_for_threads() -> None:
    """With `_lock` held, so that no more work is started."""
    for future in list(_running):
        with suppress(CancelledError):
            future.exception()


def _before_fork() -> None:
    """A thread within LLVM may hold locks, which the child would never see released."""
    _lock.acquire()
    _wait_for_threads()


system.at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)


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


@contextmanager
def compiling() -> Iterator[Callable[[Iterable[ObjectFile]], None]]:
    """Gives a function that sets LLVM to work on files, on as many threads as PyTorch may use. The exit fills them."""
    started: dict[ObjectFile, tuple[str, Callable[[], bytes]]] = {}
    with ExitStack() as modules:
        pool = _thread_pool()

        def start(files: Iterable[ObjectFile]) -> None:
            for file in files:
                with _lock:
                    if file in pending and file not in started:
                        key, job = pending[file]
                        started[file] = key, _start(job, modules.enter_context(_prepared(job)), pool)

        try:
            yield start
            for file, (key, result) in started.items():
                code = result()
                with _lock:
                    if pending.pop(file, None):  # or else another thread has been quicker
                        file.code = code
                        cache.put(key, code)
        finally:
            if pool is not None:
                pool.shutdown(cancel_futures=True)


def finish(files: Iterable[ObjectFile]) -> None:
    """Runs LLVM on those that still need it. Afterwards none of its threads is busy, so code can be timed."""
    with compiling() as start:
        start(files)
    with _lock:
        _wait_for_threads()


def files_of(launch: NativeLaunch) -> list[ObjectFile]:
    return [item.file for item in (launch.routine, *launch.table) if type(item) is EntryPoint]


def finish_launches(launches: Iterable[NativeLaunch]) -> None:
    finish(file for launch in launches for file in files_of(launch))


def compile_routine(module: Module, name: str) -> EntryPoint:
    """One function of the module, compiled now."""
    finish([file := compile_module(module)])
    return file.routine(name)


def assembly(module: Module, *, optimise: bool = True) -> str:
    """The assembly for the module's target, which need not be this machine."""
    job = _LlvmJob(str(module), module.target, optimise)
    with _lock, _prepared(job) as parsed, _idle_machine(job) as machine:
        return machine.emit_assembly(parsed)


def _thread_pool() -> ThreadPoolExecutor | None:
    workers = min(torch.get_num_threads(), _MOST_THREADS)
    workers = min(workers, system.cpu_quota() or workers) if workers > 1 else workers
    if workers <= 1 or os.getpid() != _first_process or not threading.main_thread().is_alive():
        return None
    return ThreadPoolExecutor(workers, "firesteel-llvm")


def _start(job: _LlvmJob, parsed: llvm.ModuleRef, pool: ThreadPoolExecutor | None) -> Callable[[], bytes]:
    """What it returns gives the object code."""
    if pool is None or not job.optimise:
        code = _object_code(job, parsed)
        return lambda: code
    _running.add(future := pool.submit(_object_code, job, parsed))
    return future.result


def _object_code(job: _LlvmJob, parsed: llvm.ModuleRef) -> bytes:
    """After each call of LLVM a thread has to wait for the GIL. So it lets go only for the one long call."""
    with _idle_machine(job) as machine:
        # Code generation needs no lock, given its own context and machine.
        emit = _unlocked("TargetMachineEmitToMemory")
        if emit is None:
            return machine.emit_object(parsed)
        with ffi.OutputString() as message:
            buffer = emit(machine, parsed, 1, message)
            if not buffer:
                raise RuntimeError(str(message))
    code = ctypes.string_at(_holding_the_gil("GetBufferStart")(buffer), _holding_the_gil("GetBufferSize")(buffer))
    _holding_the_gil("DisposeMemoryBuffer")(buffer)
    return code


def _unlocked(name: str) -> Any:
    """A function of llvmlite's library without the one lock that is put around them all; None if it cannot be had."""
    return getattr(getattr(ffi.lib, f"LLVMPY_{name}"), "_cfn", None)


@functools.cache
def _holding_the_gil(name: str) -> Callable[..., Any]:
    function = _unlocked(name)
    return ctypes.cast(function, ctypes.PYFUNCTYPE(function.restype, *function.argtypes))


@contextmanager
def _idle_machine(job: _LlvmJob) -> Iterator[llvm.TargetMachine]:
    """A target machine that no other thread is using."""
    idle = _idle_machines.setdefault((job.target, job.optimise), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _machine(job.target, job.optimise)
    yield machine
    idle.append(machine)


@contextmanager
def _prepared(job: _LlvmJob) -> Iterator[llvm.ModuleRef]:
    """The module, parsed and ready for code generation."""
    logs.topic("llvm").debug("%s", job.text)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(job.text, context) as parsed:
        with _idle_machine(job) as machine:
            parsed.triple = machine.triple
            parsed.data_layout = str(machine.target_data)
            parsed.verify()
            if job.optimise:
                passes = llvm.create_new_module_pass_manager()
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as pipeline, passes:
                    passes.run(parsed, pipeline)
        yield parsed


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
