"""Times a kernel's candidate tilings, and remembers the best, on disk too, for each model of GPU."""

import json
import statistics
from collections.abc import Callable, Mapping

import torch

from firesteel.core import cache, logs
from firesteel.devices.cuda.tiling import GpuTiling, Tiler

_FEWEST_ITERATIONS = 1 << 20  # Below this, the launch costs more than the kernel.
_ROUNDS = 7
_CACHE_BYTES = 128 << 20
_NOISE = 0.98
_winners: dict[str, bytes] = {}  # by their keys, in case the disk cache is off or full


def _key(tiler: Tiler, gpu: str) -> str:
    return cache.key("tiling 1", gpu, tiler.kernel.text, repr(tiler.size_class))


def _winner(tiler: Tiler, gpu: str) -> bytes | None:
    return _winners.get(key := _key(tiler, gpu)) or cache.get(key)


def _is_tunable(tiler: Tiler) -> bool:
    """A kernel with checks is not, since repeated trials could change what it checks."""
    kernel = tiler.kernel
    checks = any(step.op == "check" for step in kernel.instructions)
    return tiler.iterations >= _FEWEST_ITERATIONS and not kernel.ordered and not checks


def is_due(tiler: Tiler, gpu: str) -> bool:
    return _is_tunable(tiler) and _winner(tiler, gpu) is None and not torch.cuda.is_current_stream_capturing()


def best_known(tiler: Tiler, gpu: str) -> GpuTiling:
    stored = _winner(tiler, gpu) if _is_tunable(tiler) else None
    return tiler.default() if stored is None else tiler.with_tile(*json.loads(stored))


def measure(trials: Mapping[GpuTiling, Callable[[], None]], device: torch.device) -> dict[GpuTiling, float]:
    """Median milliseconds, each time from a cold L2 cache."""
    events: dict[GpuTiling, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {tiling: [] for tiling in trials}
    with torch.cuda.device(device):
        filler = torch.zeros(_CACHE_BYTES // 4, device=device)
        for _ in range(_ROUNDS):
            for tiling, trial in trials.items():
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                filler.sum()
                start.record()
                trial()
                end.record()
                events[tiling].append((start, end))
        torch.cuda.current_stream().synchronize()
    return {
        tiling: statistics.median(start.elapsed_time(end) for start, end in pairs) for tiling, pairs in events.items()
    }


def record_best(tiler: Tiler, gpu: str, times: Mapping[GpuTiling, float]) -> None:
    best, default = min(times, key=times.__getitem__), tiler.default()
    if times[best] > _NOISE * times[default]:
        best = default
    table = "".join(f"\n  {1000 * time:8.1f} us  {tiling}" for tiling, time in times.items())
    logs.topic("tuning").debug("%s%s", tiler.kernel.text, table)
    _winners[key := _key(tiler, gpu)] = json.dumps([best.blocks, best.warps]).encode()
    cache.put(key, _winners[key])
