"""Times a training step (forward and backward) on a GPU, beside eager and torch.compile with torchao.

    python -m benchmarks.cuda [--models linears llama] [--only firesteel:delayed ...] [--side-by-side]

Each contender is a process with empty caches. They are timed in turn, for several rounds, and the median is reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.cuda_models import RECIPES, build

CONTENDERS = [
    *(f"{system}:bfloat16" for system in ("eager", "torch.compile", "firesteel")),
    *(f"torch.compile:{recipe}" for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp")),
    *(f"firesteel:{recipe}" for recipe in RECIPES),
]
_LEAST_SQNR = 15  # Against eager bfloat16. A wrong result, or NaN, would also run at another speed.
ROUNDS, WARM_STEPS, STEPS = 3, 3, 10


def prepare(name, contender, mode):
    """The step, as a function that returns the output and the input's gradient; and eager's values of these."""
    system, recipe = contender.split(":")
    torch.manual_seed(0)
    model, x, gradient = build(name, "cuda")

    def step(function):
        model.zero_grad()
        x.grad = None
        output = function(x)
        output.backward(gradient)
        if recipe == "delayed" and function is not model:
            sync(model)
        return output.detach(), x.grad

    reference = [tensor[0, :1024].float() for tensor in step(model)]
    if system == "firesteel":
        import firesteel
        from firesteel import float8

        sync = float8.sync_float8_amax_and_scale_history
    elif recipe != "bfloat16":
        from torchao import float8
    if recipe != "bfloat16":
        float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    if system == "eager":
        return lambda: step(model), reference
    compiled = (firesteel if system == "firesteel" else torch).compile(model, fullgraph=True, mode=mode)
    return lambda: step(compiled), reference


def serve(name, contender, mode):
    """Answers once when compiled, then once for each line of input."""
    replies, sys.stdout = sys.stdout, sys.stderr
    step, reference = prepare(name, contender, mode)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    start = time.perf_counter()
    for _ in range(2):  # Delayed scaling compiles again once it has a history.
        results = [tensor[0, :1024].float() for tensor in step()]
    torch.cuda.synchronize()
    reply = {"cold": time.perf_counter() - start}
    reply["sqnr"] = [20 * (want.norm() / (want - got).norm()).log10().item() for got, want in zip(results, reference)]
    while True:
        torch.cuda.empty_cache()
        print(json.dumps(reply), file=replies, flush=True)
        request = sys.stdin.readline().strip()
        if not request:
            return
        for _ in range(WARM_STEPS):
            step()
        reply = _kernel_times(step) if request == "profile" else _step_time(step)


def _step_time(step):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return {"ms": 1000 * (time.perf_counter() - start) / STEPS, "gib": torch.cuda.max_memory_allocated() / 2**30}


def _kernel_times(step):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    launches = [event for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA]
    return [
        (event.name[:100], event.device_time) for event in sorted(launches, key=lambda event: event.time_range.start)
    ]


class Worker:
    def __init__(self, name, contender, mode):
        self.contender, self._caches = contender, tempfile.TemporaryDirectory()
        places = ("FIRESTEEL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = os.environ | {place: os.path.join(self._caches.name, place) for place in places}
        command = [
            sys.executable,
            "-m",
            "benchmarks.cuda",
            "--serve",
            "--models",
            name,
            "--only",
            contender,
            "--mode",
            mode,
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self.first, self.times = None, []

    def ask(self, request=None):
        """None if the process has failed."""
        if request and self._process.poll() is None:
            print(request, file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        return json.loads(line) if line else None

    def close(self):
        self._process.stdin.close()
        self._process.wait()
        self._caches.cleanup()


def compare(name, arguments):
    """Prints a table. Returns whether every contender ran, with a sound result."""
    workers = []
    for place, contender in enumerate(arguments.only, 1):
        workers.append(Worker(name, contender, arguments.mode))
        if place % arguments.side_by_side == 0 or place == len(arguments.only):
            for worker in workers[(place - 1) // arguments.side_by_side * arguments.side_by_side :]:
                worker.first = worker.ask()
    for _ in range(ROUNDS):
        for worker in workers:
            worker.times.append(worker.ask("time"))
    medians = {w.contender: statistics.median(each["ms"] for each in w.times) for w in workers if all(w.times)}
    baseline = medians.get("torch.compile:bfloat16")
    print(f"\n{name:34} step ms  (spread)  speed-up  peak GiB  cold s  SQNR dB: output, gradient")
    for worker in workers:
        if worker.contender not in medians:
            print(f"{worker.contender:34} failed")
            continue
        median, times = medians[worker.contender], [each["ms"] for each in worker.times]
        ratio = f"{baseline / median:8.2f}x" if baseline else " " * 9
        quality = ", ".join(f"{each:.1f}" for each in worker.first["sqnr"])
        print(
            f"{worker.contender:34} {median:7.2f}  ({max(times) - min(times):6.2f}) {ratio} "
            f"{worker.times[-1]['gib']:9.2f} {worker.first['cold']:7.1f}  {quality}",
            flush=True,
        )
    for worker in workers:
        if arguments.profile and worker.contender in medians:
            with open(arguments.profile, "a") as file:
                print(
                    json.dumps({"model": name, "contender": worker.contender, "us": worker.ask("profile")}), file=file
                )
    for worker in workers:
        worker.close()
    return len(medians) == len(workers) and all(each > _LEAST_SQNR for w in workers for each in w.first["sqnr"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=("linears", "llama"), default=["linears", "llama"])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="SYSTEM:RECIPE")
    parser.add_argument("--mode", default="default", help="the mode of both compilers")
    parser.add_argument("--side-by-side", type=int, default=1, metavar="N", help="compile N at once, which slows each")
    parser.add_argument("--profile", metavar="FILE", help="append each step's kernels and their times, as JSON lines")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.models[0], arguments.only[0], arguments.mode)
    if not torch.cuda.is_available():
        return print("No CUDA GPU was found, so nothing was measured.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; speed-up is over torch.compile in bfloat16")
    return not all([compare(name, arguments) for name in arguments.models])


if __name__ == "__main__":
    sys.exit(main())
