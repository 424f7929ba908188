"""Peak memory of a training step, what float8 layers save for backward, and how compilation scales with depth."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.report import megabytes, table
from benchmarks.worker import EAGER, OURS, Session, worker
from benchmarks.workloads import WORKLOADS, Workload, llama

DEPTHS = (2, 20)


def peak(compilers: list[str], cache: Path) -> str:
    """The most that the whole process ever held, over compilation and three steps."""
    rows = []
    for compiler in [EAGER, *compilers]:
        with worker(compiler, WORKLOADS["llama"], cache) as call:
            call(Session.first_call, False)
            for _ in range(2):
                call(Session.step_time, 0)
            rows.append([compiler, megabytes(call(Session.peak_memory))])
    return table(["llama training step", "peak resident memory"], rows)


def _saved_bytes(model: nn.Module, inputs: torch.Tensor) -> int:
    """Bytes that autograd keeps alive for backward, apart from the parameters."""
    import firesteel

    storages = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    compiled = firesteel.compile(model, fullgraph=True)
    compiled(inputs)
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        compiled(inputs)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in parameters)


def saved() -> str:
    from firesteel import float8

    def layers() -> nn.Module:
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

    inputs = torch.randn(4096, 512)
    plain = _saved_bytes(layers(), inputs)
    narrow = _saved_bytes(float8.convert_to_float8_training(layers()), inputs)
    rows = [["float32", megabytes(plain), "100%"], ["float8", megabytes(narrow), f"{narrow / plain:.0%}"]]
    return table(["4 linear layers of width 512, 4096 rows", "saved for backward", "share"], rows)


def scaling(cache: Path) -> str:
    """Narrow Llamas, so that the first call is all compilation. Each depth starts from an empty cache."""
    seconds, growth = [], []
    for depth in DEPTHS:
        workload = Workload(partial(llama, layers=depth, width=128, tokens=8))
        with worker(EAGER, workload, cache) as call:
            call(Session.first_call, False)
            without_compiler = call(Session.peak_memory)
        with worker(OURS, workload, cache / f"depth{depth}") as call:
            seconds.append(call(Session.first_call, False))
            growth.append(call(Session.peak_memory) - without_compiler)
    rows = [[str(depth), f"{time:.1f} s", megabytes(size)] for depth, time, size in zip(DEPTHS, seconds, growth)]
    rows.append([f"{DEPTHS[1] // DEPTHS[0]}x", f"{seconds[1] / seconds[0]:.1f}x", f"{growth[1] / growth[0]:.1f}x"])
    return table(["Llama layers", "cold first call", "peak memory above eager's"], rows)
