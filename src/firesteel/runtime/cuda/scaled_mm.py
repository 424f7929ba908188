"""Float8 GEMMs through `torch._scaled_mm`, with operands padded and aligned as cuBLAS demands.

A step's arguments are `count` operands, and then scalars that it does not need.
"""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.core.code import SCALE_BLOCK
from firesteel.torch_private import float8

ALIGNMENT = 16


def step(dtype: str, count: int, fast: bool) -> Callable[..., tuple[Tensor]]:
    return _step(functools.partial(_gemm, getattr(torch, dtype), fast), count)


def block_step(dtype: str, count: int) -> Callable[..., tuple[Tensor]]:
    return _step(functools.partial(_block_gemm, getattr(torch, dtype)), count)


def emulated_step(dtype: str, count: int) -> Callable[..., tuple[Tensor]]:
    _warn_of_emulation()
    return _step(functools.partial(_emulated_gemm, getattr(torch, dtype)), count)


def _step(gemm: Callable[..., Tensor], count: int) -> Callable[..., tuple[Tensor]]:
    return lambda *arguments: (gemm(*arguments[:count]),)


@functools.cache
def _warn_of_emulation() -> None:
    warnings.warn("this GPU has no float8 unit (compute capability 8.9): float8 products are emulated", stacklevel=2)


def _emulated_gemm(
    dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    result = torch.mm(a.float() * scale_a, b.float() * scale_b)
    return (result if bias is None else result + bias).to(dtype)


def _gemm(
    dtype: torch.dtype, fast: bool, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    return float8.scaled_mm(_aligned(a), _aligned(b), _aligned(scale_a), _aligned(scale_b), bias, None, dtype, fast)


def _aligned(tensor: Tensor) -> Tensor:
    """An operand that the graph copied in eager may be a view here, at any offset."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _block_gemm(dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    extra_rows, extra_depth, extra_columns = -rows % 4, -depth % SCALE_BLOCK, -columns % ALIGNMENT
    if scale_b.shape[1] != columns:
        if not (extra_rows or depth % (4 * SCALE_BLOCK) or columns % SCALE_BLOCK):
            return _gemm(dtype, False, a, b, scale_a, scale_b.t().contiguous().t())
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, :columns].contiguous()
    if extra_rows or extra_depth or extra_columns:
        a, b = _padded(a, extra_rows, extra_depth), _padded(b.t(), extra_columns, extra_depth).t()
        scale_a, scale_b = F.pad(scale_a.t(), (0, extra_rows)).t(), F.pad(scale_b, (0, extra_columns))
        return _gemm(dtype, False, a, b, scale_a, scale_b)[:rows, :columns]
    return _gemm(dtype, False, a, b, scale_a, scale_b)


def _padded(data: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(data.view(torch.uint8), (0, columns, 0, rows)).view(data.dtype)
