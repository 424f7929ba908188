"""Step time and first-call time of each workload under each compiler."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.report import duration, table
from benchmarks.worker import EAGER, FROZEN_PEER, OURS, PEER, Session, worker
from benchmarks.workloads import TYPICAL, WORKLOADS, Workload, training

TURNS, TURN_SECONDS = 5, 0.4
SPIN_DOWN_SECONDS = 0.1  # OpenMP workers spin for a while after their last task, and would slow the next process.

Figures = dict[str, dict[str, float]]  # compiler -> "step", "cold" or "warm" -> seconds


def _unrelated_program():
    return training(torch.nn.PReLU(), lambda run: run(torch.linspace(-1, 1, 77)).sum())


def prime(compilers: list[str], cache: Path) -> None:
    """Lets each compiler do its once-per-machine set-up, which is not part of any first call."""
    for compiler in compilers:
        with worker(compiler, Workload(_unrelated_program), cache) as call:
            call(Session.first_call)


def in_turns(workload: Workload, compilers: list[str], cache: Path) -> Figures:
    """Each compiler's first call, as "warm", and its best turn of steps."""
    figures: Figures = {compiler: {} for compiler in compilers}
    with ExitStack() as stack:
        calls = {}
        for compiler in figures:
            calls[compiler] = stack.enter_context(worker(compiler, workload, cache))
            figures[compiler]["warm"] = calls[compiler](Session.first_call)
        for _ in range(TURNS):
            for compiler, call in calls.items():
                time.sleep(SPIN_DOWN_SECONDS)
                seconds = call(Session.step_time, TURN_SECONDS)
                figures[compiler]["step"] = min(seconds, figures[compiler].get("step", seconds))
    return figures


def measure(workload: Workload, compilers: list[str], cache: Path) -> Figures:
    frozen, cold = [FROZEN_PEER] if workload.inference and PEER in compilers else [], {}
    for compiler in compilers:
        with worker(compiler, workload, cache) as call:
            cold[compiler] = call(Session.first_call)
    figures = in_turns(workload, [EAGER, *compilers, *frozen], cache)
    for compiler in compilers:
        figures[compiler]["cold"] = cold[compiler]
    if frozen:
        figures[PEER]["step"] = min(figures[PEER]["step"], figures.pop(FROZEN_PEER)["step"])
    return figures


def run(names: list[str], compilers: list[str], cache: Path) -> dict[str, Figures]:
    prime(compilers, cache)
    results = {}
    for name in names:
        results[name] = measure(WORKLOADS[name], compilers, cache)
        print(f"{name}:", ", ".join(f"{who} {duration(f['step'])}" for who, f in results[name].items()), flush=True)
    return results


def render(results: dict[str, Figures]) -> str:
    compilers = [compiler for compiler in next(iter(results.values())) if compiler != EAGER]
    header = ["workload", "eager step"]
    header += [f"{compiler} {what}" for compiler in compilers for what in ("step", "first call, cold / warm")]
    rows = []
    for name, figures in results.items():
        rows.append([name, duration(figures[EAGER]["step"])])
        for own in (figures[compiler] for compiler in compilers):
            rows[-1] += [duration(own["step"]), f"{own['cold']:.1f} / {own['warm']:.1f} s"]
    if PEER not in compilers:
        return table(header, rows)
    by_name = {name: [f[PEER][k] / f[OURS][k] for k in ("step", "cold", "warm")] for name, f in results.items()}
    leads = list(by_name.values())
    for title, names in {"the five float32 models": TYPICAL, "all": results}.items():
        if all(name in results for name in names):
            leads.append([statistics.geometric_mean(column) for column in zip(*(by_name[name] for name in names))])
            rows.append([f"geometric mean, {title}", *[""] * (len(header) - 1)])
    for row, lead in zip(rows, leads):
        row.append(" / ".join(f"{ratio:.2f}x" for ratio in lead))
    return table([*header, "lead: step / cold / warm"], rows)
