"""Runs that launch their kernels one at a time, for `torch.profiler` and for reports."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core import events, graphs


def observed_run(launches: Sequence[tuple[Callable[..., int], graphs.Kernel]], device: str) -> Callable[..., int]:
    def clock() -> float:
        if events.listeners and device.startswith("cuda") and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def run(*arguments: Any) -> int:
        for launch, kernel in launches:
            with torch.profiler.record_function(f"firesteel::{kernel.name}"):
                start = clock()
                error = launch(*arguments)
                seconds = clock() - start
            events.emit(events.Launched(kernel, seconds))
            if error:
                return error
        return 0

    return run
