"""Custom operators for the fuzzers, as `torch.ops.fuzz`. No schema or tag tells which of them are pure."""

import torch

CALLS = []
"""What `count` and `record` were called with, in order."""


def _dense(x):
    return x.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("fuzz::scale", mutates_args=())
def scale(x: torch.Tensor, factor: int = 2, negate: bool = False) -> torch.Tensor:
    return _dense(x).mul_(-factor if negate else factor)


def _keep_factor(ctx, inputs, output):
    ctx.arguments = inputs[1:]


scale.register_autograd(lambda ctx, gradient: (scale(gradient, *ctx.arguments), None, None), setup_context=_keep_factor)


@torch.library.custom_op("fuzz::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(2, x.shape, device=x.device).to(x.dtype)


@torch.library.custom_op("fuzz::count", mutates_args=())
def count(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(("count", tuple(x.shape)))
    return x.new_full(x.shape, len(CALLS))


for _operator in (scale, noise, count):
    _operator.register_fake(lambda x, *_, **__: x.new_empty(x.shape))


@torch.library.custom_op("fuzz::bump_", mutates_args=("x",))
def bump_(x: torch.Tensor, amount: int = 1) -> None:
    x.add_(amount)


@torch.library.custom_op("fuzz::record", mutates_args=())
def record(x: torch.Tensor, label: int) -> None:
    CALLS.append((label, int((x > 0).sum())))


for _operator in (bump_, record):
    _operator.register_fake(lambda *_, **__: None)
