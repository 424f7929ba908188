"""Decides by measurement where PyTorch's libraries beat our GEMM, and whether bfloat16 dot products pay.

Each question is asked once for a machine, takes some tens of milliseconds, and has its answer kept in the disk cache.
"""

import functools
import time
from collections.abc import Callable, Sequence

import torch

from firesteel.core import cache
from firesteel.core.code import NativeLaunch, NativeRun, RunLoader
from firesteel.devices.cpu import jit, targets
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.microkernels import multiply_add
from firesteel.devices.cpu.gemm.tiling import Tiling, tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import F32, PTR

Trials = dict[str, Callable[[], object]]

_TURNS = 5
_STEADY = 1.25
_MARGIN = 1.12
"""How much faster than the default another way must be. Less could be noise, and the answer lasts."""


def time_in_turns(trials: Sequence[Callable[[], object]], turns: int) -> list[list[float]]:
    """Each trial's times, shortest first. They take turns, so that a change in the machine's speed falls on all."""
    times: list[list[float]] = [[] for _ in trials]
    for _ in range(turns):
        for trial, own in zip(trials, times):
            start = time.perf_counter()
            trial()
            own.append(time.perf_counter() - start)
    return [sorted(own) for own in times]


def _measure(trials: Trials) -> str | None:
    """The winner, or None if the times are too uneven to tell, as on a busy machine."""
    default = next(iter(trials))
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        # Two turns, of which the first may pay for setting up, mostly show that nothing beats the default.
        best = {name: own[0] for name, own in zip(trials, time_in_turns(list(trials.values()), 2))}
        rival = min(best, key=best.__getitem__)
        if best[rival] * _MARGIN >= best[default]:
            return default
        ours, theirs = time_in_turns([trials[default], trials[rival]], _TURNS)
    if theirs[1] * _MARGIN >= ours[0]:
        return default
    return rival if all(own[-2] < _STEADY * own[0] for own in (ours, theirs)) else None


_answers: dict[str, str | None] = {}


def fastest(target: Target, question: str, prepare: Callable[[], Trials]) -> str | None:
    """The name of the fastest of the trials that `prepare` returns, whose first is the default.

    None means that it is not known, as for another machine. That is remembered only by this process.
    """
    if target != targets.host():
        return None
    machine = target.cpu, *sorted(target.features), torch.__version__, str(torch.get_num_threads())
    key = cache.key("fastest", question, *machine)
    if key not in _answers:
        stored = cache.get(key)
        _answers[key] = stored.decode() if stored else _measure(prepare())
        if not stored and (answer := _answers[key]):
            cache.put(key, answer.encode())
    return _answers[key]


def runner(load: RunLoader, launch: NativeLaunch, *values: object) -> Callable[[], object]:
    jit.finish_launches([launch])
    arguments = [(position, 0) for position in range(len(values))]
    return functools.partial(load(NativeRun([NativeLaunch(launch.routine, arguments, launch.table)])), *values)


def _emit_arithmetic(module: Module, tiling: Tiling) -> None:
    vector, chains = F32[tiling.lanes], tiling.rows * tiling.vectors
    with module.function(native.ENTRY, [PTR], native.STATUS) as builder:
        memory, rounds = builder.slot(0, PTR), builder.slot(1)
        with builder.parallel(builder.slot(2)):
            factor = builder.load(vector, memory)
            totals = [builder.variable(builder.load(vector, memory, chain * tiling.lanes)) for chain in range(chains)]
            with builder.loop(0, rounds):
                for total in totals:
                    total.set(multiply_add(tiling, factor, factor, total.get()))
            for chain, total in enumerate(totals):
                builder.store(total.get(), memory, (chains + chain) * tiling.lanes)


def arithmetic(tiling: Tiling, rounds: int, threads: int, load: RunLoader) -> tuple[Callable[[], object], int]:
    """A tile's multiply-adds with no memory traffic, which run at the machine's peak, and how many there are."""
    sums = tiling.rows * tiling.columns
    routine = native.compiled(_emit_arithmetic, tiling.target, tiling)
    memory = torch.ones(2 * sums, dtype=torch.float32, device="cpu")
    return runner(load, NativeLaunch(routine), memory, rounds, threads), threads * rounds * sums * tiling.pack_factor


def pairs_pay(target: Target, load: RunLoader) -> bool:
    """Some processors take more than twice as long over a dot product of pairs as over a multiply-add."""

    def prepare() -> Trials:
        ways = {"pairs": (True, 1 << 14), "floats": (False, 1 << 15)}
        return {
            name: arithmetic(tiling_for(target, pairs), rounds, 1, load)[0] for name, (pairs, rounds) in ways.items()
        }

    return target.has_bfloat16_dot and fastest(target, "pairs or floats", prepare) != "floats"
