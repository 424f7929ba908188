"""Runs one program under one compiler in a process of its own, so that imports, caches and memory are not shared."""

import importlib
import multiprocessing
import os
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks import runtimes
from benchmarks.workloads import Workload

EAGER, OURS, PEER, FROZEN_PEER = "eager", "firesteel", "torch.compile", "torch.compile, frozen"
FROZEN_OURS, RUNTIMES = "firesteel, frozen", (runtimes.ONNX_RUNTIME, runtimes.OPENVINO)
REUSING_OURS = "firesteel, reuse_blocks"


def compile_with(compiler: str, subject: Callable) -> Callable:
    if compiler == EAGER:
        return subject
    if compiler in (OURS, FROZEN_OURS, REUSING_OURS):
        options = {"freeze": compiler == FROZEN_OURS, "reuse_blocks": compiler == REUSING_OURS}
        return importlib.import_module("firesteel").compile(subject, fullgraph=True, options=options)
    return runtimes.exported(compiler, subject) if compiler in RUNTIMES else torch.compile(subject)


def peak_resident_bytes() -> int:
    """On Linux `getrusage` would also count what the parent process held when it started this one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Session:
    """The state of a worker process: a program and its compiled form."""

    current: "Session"

    def __init__(self, compiler: str, workload: Workload) -> None:
        self.compiler, self.workload = compiler, workload
        library = "firesteel.float8" if compiler == OURS else "torchao.float8"
        self.program = workload.instantiate(
            importlib.import_module(library) if workload.precision == "float8" else None
        )

    def first_call(self, check: bool = True) -> float:
        """Seconds to import the compiler, compile and run one step. With `check`, a wrong result is an error."""
        expected = [tensor.clone() for tensor in self.program.step(self.program.subject)] if check else None
        start = time.perf_counter()
        self.compiled = compile_with(self.compiler, self.program.subject)
        results = self.program.step(self.compiled)
        seconds = time.perf_counter() - start
        for result, reference in zip(results, expected, strict=True) if expected else ():
            distance = float(torch.dist(result.double(), reference.double()) / reference.double().norm())
            if not distance <= self.workload.tolerance:
                raise ValueError(f"{self.compiler} differs from eager by {distance:.2g} of the result's norm")
        return seconds

    def step_time(self, seconds: float) -> float:
        """The mean time of as many steps as fit in `seconds`, and of one at least."""
        steps, start = 0, time.perf_counter()
        while not steps or time.perf_counter() - start < seconds:
            self.program.step(self.compiled)
            steps += 1
        return (time.perf_counter() - start) / steps

    def peak_memory(self) -> int:
        return peak_resident_bytes()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def _open_session(compiler: str, workload: Workload, cache: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(
        FIRESTEEL_CACHE_DIR=str(cache / "firesteel"),
        TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"),
        TORCHINDUCTOR_FREEZING="1" if compiler == FROZEN_PEER else "0",
    )
    Session.current = Session(compiler, workload)


def _dispatch(method: Callable, *args: object) -> float:
    return method(Session.current, *args)


@contextmanager
def worker(compiler: str, workload: Workload, cache: Path) -> Iterator[Callable[..., float]]:
    """Starts a process, and gives a function that calls a method of `Session` there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_open_session, compiler, workload, cache).result()
        yield lambda method, *args: pool.submit(_dispatch, method, *args).result()
