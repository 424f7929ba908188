"""Peak memory of a training step, what float8 layers save for backward, and how compilation scales with depth."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.report import megabytes, table
from benchmarks.worker import EAGER, OURS, REUSING_OURS, Session, worker
from benchmarks.workloads import WORKLOADS, Workload, llama

SHALLOW, DEEP = 2, 32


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


def scaling(cache: Path, trains: bool) -> str:
    """Narrow Llamas, so that the first call is all compilation. Each starts from an empty cache."""
    rows, firsts = [], []
    for compiler, depth in [(OURS, SHALLOW), (OURS, DEEP), (REUSING_OURS, DEEP)]:
        workload = Workload(partial(llama, layers=depth, width=128, tokens=8, trains=trains))
        with worker(compiler, workload, cache / f"depth {trains} {len(rows)}") as call:
            firsts.append(call(Session.first_call))
            step = min(call(Session.step_time, 0.3) for _ in range(5))
            memory = megabytes(call(Session.peak_memory))
        times = f"{firsts[-1]:.1f} s", f"{firsts[-1] / firsts[0]:.1f}x", f"{step * 1e3:.1f} ms"
        rows.append([f"{depth} layers{', `reuse_blocks`' * (compiler != OURS)}", *times, memory])
    title = "Llama, training" if trains else "Llama, inference"
    return table([title, "cold first call", f"against {SHALLOW} layers", "step", "peak memory"], rows)
