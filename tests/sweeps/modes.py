"""PyTorch's global modes, which the fuzzers change between the calls of one compiled function."""

import contextlib

import torch


@contextlib.contextmanager
def _setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


MODES = {
    "no_grad": lambda device: torch.no_grad(),
    "inference_mode": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "default_float64": lambda device: _setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "anomaly": lambda device: torch.autograd.set_detect_anomaly(True),
    "matmul_medium": lambda device: _setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "deterministic": lambda device: _setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
}

# For each mode, an expression that is true in it.
QUERIES = {
    "no_grad": "not torch.is_grad_enabled()",
    "inference_mode": "torch.is_inference_mode_enabled()",
    "autocast": "torch.is_autocast_enabled(DEVICE)",
    "default_float64": "torch.get_default_dtype() == torch.float64",
    "anomaly": "torch.is_anomaly_enabled()",
    "matmul_medium": "torch.get_float32_matmul_precision() == 'medium'",
    "deterministic": "torch.are_deterministic_algorithms_enabled()",
}


@contextlib.contextmanager
def entered(names, device="cpu"):
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(MODES[name](device))
        yield


def active(device="cpu"):
    """The names of the modes that are on."""
    return [name for name, query in QUERIES.items() if eval(query, {"torch": torch, "DEVICE": device})]
