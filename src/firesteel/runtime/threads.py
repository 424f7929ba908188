"""The source of the thread scheduler, `threads.ll` and `teams.ll`, with its settings filled in.

Each thread that calls compiled code leads a team. A parallel loop is dealt out to the team's members in equal ranges,
so that the same data meets the same core in kernel after kernel. A member that runs out takes from the others' ranges,
and the loop is over when its pieces are, whoever ran them. Nobody waits for a thread that has not turned up.

The members are PyTorch's threads, borrowed once for a whole run of kernels: they spin for milliseconds after each
eager operator, and would compete with any others. But OpenMP waits for every thread at both ends of a region, which
takes a time slice if one is descheduled. So after such stalls a team uses threads of its own for a while.
"""

import ctypes
import functools
import os
import string
from pathlib import Path

from firesteel.core import system

_MICROSECOND, _MILLISECOND = 10**3, 10**6

SETTINGS = {
    "MOST": 256,  # threads in a team
    "YIELD_AFTER": 20 * _MICROSECOND,
    # An idle core draws a descheduled thread from a busy one, so a long wait is better spent asleep.
    "SLEEP_AFTER": 200 * _MICROSECOND,
    # Opening and closing a region is a stall if it takes longer than this. Each stall earns PENALTY times its length
    # on our own threads, less an ALLOWANCE for rare ones. So stalls take about 1 / PENALTY of the time at most.
    "STALL": 250 * _MICROSECOND,
    "LONGEST_STALL": 10 * _MILLISECOND,
    "PENALTY": 128,
    "ALLOWANCE": 200 * _MILLISECOND,
}


@functools.cache
def allowed() -> ctypes.c_int64:
    """The most threads in a team, unless `OMP_NUM_THREADS` shows that the user chose PyTorch's number.

    PyTorch counts the machine's cores. More threads than a container's quota would use up its time by spinning.
    """
    quota = None if os.environ.get("OMP_NUM_THREADS") else system.cpu_quota()
    return ctypes.c_int64(min(SETTINGS["MOST"], quota or SETTINGS["MOST"]))


def source(triple: str) -> str:
    pause = "@llvm.x86.sse2.pause()" if triple.startswith("x86_64") else "@llvm.aarch64.hint(i32 1)"
    clock = 6 if system.system_of(triple) == "darwin" else 1  # CLOCK_MONOTONIC
    return string.Template(_text("threads", "teams")).substitute(SETTINGS, PAUSE=pause, CLOCK=clock)


def posix_source(triple: str) -> str:
    """It defines `posix_f` for each POSIX function `f` that our code calls and that system lacks."""
    name = system.system_of(triple)
    return _text(name, "semaphores") if name in ("windows", "darwin") else ""


def _text(*names: str) -> str:
    return "".join(Path(__file__).with_name(f"{name}.ll").read_text(encoding="utf-8") for name in names)
