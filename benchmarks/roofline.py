"""Large products against the machine's arithmetic peak, and a fused pointwise kernel against its memory bandwidth."""

from collections.abc import Callable

import torch

from benchmarks.report import table

SIZE, STREAM_ELEMENTS, REPEATS = 2048, 1 << 26, 12
ROUNDS = 1 << 23


def fastest(*functions: Callable[[], object]) -> list[float]:
    from firesteel.devices.cpu.gemm import choice

    return [times[0] for times in choice.time_in_turns(functions, REPEATS)]


def _product_row(name: str, function: Callable, operands: list[torch.Tensor], pairs: bool) -> list[str]:
    import firesteel
    from firesteel.devices.cpu import targets
    from firesteel.devices.cpu.gemm import choice
    from firesteel.devices.cpu.gemm.tiling import tiling_for
    from firesteel.runtime.driver import load_run

    compiled = firesteel.compile(function, fullgraph=True)
    spin, multiply_adds = choice.arithmetic(
        tiling_for(targets.host(), pairs), ROUNDS, torch.get_num_threads(), load_run
    )
    ours, eager, peak = fastest(lambda: compiled(*operands), lambda: function(*operands), spin)
    rates = 2 * SIZE**3 / eager, 2 * SIZE**3 / ours, 2 * multiply_adds / peak
    return [
        f"{name} product, {SIZE} cubed",
        *(f"{rate / 1e9:.0f} GFLOP/s" for rate in rates),
        f"{rates[1] / rates[2]:.0%}",
    ]


def _pointwise_row() -> list[str]:
    """The bandwidth is the better of PyTorch's copy and its addition, into memory that is already mapped."""
    import firesteel

    def blend(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return (0.25 * left + right).relu() * left

    left, right, result = torch.randn(3, STREAM_ELEMENTS)
    compiled = firesteel.compile(blend, fullgraph=True)
    ours, eager, copy, add = fastest(
        lambda: compiled(left, right),
        lambda: blend(left, right),
        lambda: result.copy_(left),
        lambda: torch.add(left, right, out=result),
    )
    rates = [3 * left.nbytes / seconds for seconds in (eager, ours, min(add, 1.5 * copy))]
    name = f"4 pointwise operators, {left.nbytes >> 20} MiB a tensor"
    return [name, *(f"{rate / 1e9:.1f} GB/s" for rate in rates), f"{rates[1] / rates[2]:.0%}"]


def run() -> str:
    from firesteel.devices.cpu import targets
    from firesteel.devices.cpu.gemm import choice
    from firesteel.runtime.driver import load_run

    def scaled(left: torch.Tensor, right: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(left, right, scale, scale, out_dtype=torch.float32)

    inputs, weight = torch.randn(2, SIZE, SIZE)
    narrow = [inputs.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).t(), torch.tensor(0.5)]
    rows = [
        _product_row("float32", lambda left, right: left @ right, [inputs, weight.t()], False),
        _product_row("float8", scaled, narrow, choice.pairs_pay(targets.host(), load_run)),
        _pointwise_row(),
    ]
    return table(["kernel", "eager", "firesteel", "measured peak", "share of peak"], rows)
