"""Checks the CUDA back end with no GPU, and ends on a line of counts.

PYTHONPATH=tests python -m devices.cuda.check_without_gpu [--programs N] [--jobs N]
"""

import argparse
import collections
import functools
import glob
import itertools
import os
import sys
import tempfile
import traceback
from unittest import mock

import pytest
import torch
from devices.cuda.simulator import Simulator
from sweeps import fuzz
from sweeps.isolation import outcomes

import firesteel
from benchmarks import cuda_models
from firesteel import float8
from firesteel.core.code import GpuTarget, LibraryCall
from firesteel.devices.cuda.backend import CudaDevice
from firesteel.loops.device import Match, Operand
from firesteel.runtime import library

_COSTLY = ("mm", "attention")  # `firesteel::mx_mm` too
LOWERING_TESTS = "tests/operators/test_lowerings.py"


class IdleDevice(CudaDevice):
    """Leaves the results of PyTorch's own products unwritten too, so that a model of any size costs nothing to run."""

    def match(self, node):
        own = super().match(node) if self._machine.target.capability >= 89 else None  # Emulation would compute.
        if own or not any(word in str(node.target) for word in _COSTLY):
            return own
        return Match("idle", tuple(map(Operand, node.all_input_nodes)), native=False)

    def link(self, runs):
        return [functools.partial(_vouch, launch) for launch in super().link(runs)]

    def function(self, routine):
        return LibraryCall("idle", routine.results) if routine.name == "idle" else super().function(routine)


def _idle(*results):
    return lambda *_: [
        torch.empty_strided(each.sizes, each.strides, dtype=getattr(torch, each.dtype)) for each in results
    ]


def _vouch(launch, *arguments):
    """No kernel really runs, so the flags that the graph asserts are set here."""
    for argument in arguments:
        if torch.is_tensor(argument) and argument.dtype == torch.bool and argument.numel() == 1:
            argument.fill_(True)
    return launch(*arguments)


def dry_run(name, recipe, capability=90):
    """Compiles and launches a benchmark model at full size, forward and backward, on memory that nothing touches."""
    model, x, gradient = cuda_models.build(name, "meta")
    model.to_empty(device="cpu")
    x, gradient = (torch.empty_like(tensor, device="cpu") for tensor in (x, gradient))
    if recipe != "bfloat16":
        float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    machine = Simulator(GpuTarget(capability, 132), run=False)
    with (
        machine.installed(),
        mock.patch("firesteel.devices.cpu.device", lambda _: IdleDevice(machine)),
        mock.patch.dict(library.FUNCTIONS, idle=_idle),
    ):
        compiled = firesteel.compile(model, fullgraph=True)
        for _ in range(2):
            torch.autograd.grad(compiled(x.requires_grad_()), [x, *model.parameters()], gradient)
            if recipe == "delayed":
                float8.sync_float8_amax_and_scale_history(model)
    return machine


def build_model(case):
    """How many kernels were built and how many products checked."""
    machine = dry_run(*case)
    binaries = machine.build()
    assert machine.launches and all(binary.code.startswith(b"\x7fELF") for binary in binaries.values())
    without_unit = {90: ["mxfp8"], 89: ["mxfp8", "blockwise"], 100: ["mxfp8", "blockwise"]}.get(case[2], [case[1]])
    assert machine.products or case[1] in ("bfloat16", *without_unit), "no product reached the float8 unit"
    return {"cubins": len(binaries), "float8 products": len(machine.products)}


def run_program(seed):
    """Every tenth program's kernels are built too."""
    with Simulator().installed() as machine:
        report = fuzz.check(seed, shrink=False)
    broke = bool(report) and report.startswith("break:")  # It was compared with its graph breaks, and agreed.
    assert report is None or broke, report
    return {
        "fuzzed programs": 1,
        "of them with a graph break": int(broke),
        "interpreted launches": machine.launches,
        "cubins": 0 if seed % 10 else len(machine.build()),
    }


class _Tally:
    def __init__(self):
        self.passed = 0

    def pytest_runtest_logreport(self, report):
        self.passed += report.when == "call" and report.passed


def run_tests(arguments):
    tally = _Tally()
    assert pytest.main(arguments.split(), [tally]) == 0, "tests failed"
    return {"tests": tally.passed}


def _attempt(task):
    try:
        return task[0](task[1])
    except Exception:
        return traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[90], help="the GPUs to build the models for")
    arguments = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", FIRESTEEL_CUDA_TESTS="all")
    suites = [*sorted(glob.glob("tests/devices/cuda/test_*.py")), f"-p devices.cuda.as_cuda {LOWERING_TESTS}"]
    models = itertools.product(("linears", "llama"), ("bfloat16", *cuda_models.RECIPES), arguments.capabilities)
    stages = [
        *([(run_tests, suite)] for suite in suites),  # Each in a process of its own.
        [(build_model, model) for model in models],
        [(run_program, seed) for seed in range(arguments.programs)],
    ]
    counts, failures = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as os.environ["FIRESTEEL_CACHE_DIR"]:
        for tasks in stages:
            for (function, subject), outcome in outcomes(_attempt, tasks, arguments.jobs):
                if isinstance(outcome, str):
                    failures += 1
                    print(f"FAIL {function.__name__} {subject}: {outcome}", flush=True)
                else:
                    counts.update(outcome)
    print(", ".join(f"{count} {name}" for name, count in (*counts.items(), ("failures", failures))))
    return bool(failures) or counts["of them with a graph break"] > arguments.programs / 100


if __name__ == "__main__":
    sys.exit(main())
