"""Float8 products. Other products, convolutions and attention are left to PyTorch."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from firesteel.core import ir
from firesteel.devices.cuda.rules import ALIGNMENT, BLOCK
from firesteel.devices.cuda.tiling import Target
from firesteel.loops.device import Claim, Operand
from firesteel.torch_private import cuda
from firesteel.torch_private.schemas import positional

_ROW_MAJOR, _COLUMN_MAJOR = (0, 1), (1, 0)
_FLOAT8_UNIT, _BLOCK_SCALES = 89, 90
_RESULT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def claim(node: fx.Node, target: Target) -> Claim | None:
    """Asking for the hardware's layouts lets the kernels that cast the operands write those directly."""
    name = str(node.target)
    if name not in ("aten._scaled_mm.default", "firesteel.block_scaled_mm.default"):
        return None
    a, b, scale_a, scale_b, *rest = positional(node.target, node.args, node.kwargs)[0]
    formats = {a.meta["val"].dtype, b.meta["val"].dtype}
    if formats - {torch.float8_e5m2} != {torch.float8_e4m3fn} or node.meta["val"].dtype not in _RESULT_TYPES:
        return None
    operands = [Operand(a, _ROW_MAJOR), Operand(b, _COLUMN_MAJOR)]
    if name == "firesteel.block_scaled_mm.default":
        if rest[0] != BLOCK or target.capability != _BLOCK_SCALES or not _has_block_scales():
            return None
        widths = [each.meta["val"].shape[1] for each in (b, scale_b)]
        square = all(isinstance(width, int) for width in widths) and widths[0] != widths[1]
        operands += [Operand(scale_a, _COLUMN_MAJOR), Operand(scale_b, _COLUMN_MAJOR if square else _ROW_MAJOR)]
        return Claim("block_scaled_mm", tuple(operands), native=False, library=True)
    bias, scale_result, fast = rest[0], rest[1], len(rest) > 3 and rest[3]
    shapes = [scale.meta["val"].shape for scale in (scale_a, scale_b)]
    if scale_result is not None or not (
        all(map(_is_one, (*shapes[0][1:], *shapes[1][:1]))) and len(shapes[0]) == len(shapes[1])
    ):
        return None
    vectors = [scale_a, scale_b, *([] if bias is None else [bias])]
    operands += [Operand(vector, tuple(range(vector.meta["val"].dim()))) for vector in vectors]
    return Claim("scaled_mm", tuple(operands), (bool(fast),), native=False, library=True)


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def _has_block_scales() -> bool:
    """cuBLAS has them from CUDA 12.9. A build without CUDA gets here only to check this back end."""
    return torch.version.cuda is None or tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 9)


def function(routine: ir.Routine, target: Target) -> Callable[..., Sequence[Tensor]]:
    dtype, count = getattr(torch, routine.results[0].dtype), len(routine.operands)
    if routine.name == "block_scaled_mm":
        return lambda *arguments: (_block_product(dtype, *arguments[:count]),)
    if target.capability < _FLOAT8_UNIT:
        _warn_of_emulation()
        return lambda *arguments: (_emulated_product(dtype, *arguments[:count]),)
    return lambda *arguments: (_product(dtype, routine.options[0], *arguments[:count]),)


@functools.cache
def _warn_of_emulation() -> None:
    warnings.warn("this GPU has no float8 unit (compute capability 8.9): float8 products are emulated", stacklevel=2)


def _emulated_product(
    dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    result = torch.mm(a.float() * scale_a, b.float() * scale_b)
    return (result if bias is None else result + bias).to(dtype)


def _product(
    dtype: torch.dtype, fast: bool, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None
) -> Tensor:
    return cuda.scaled_mm(_aligned(a), _aligned(b), _aligned(scale_a), _aligned(scale_b), bias, None, dtype, fast)


def _aligned(tensor: Tensor) -> Tensor:
    """An operand that the graph copied in eager may be a view here, at any offset."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _block_product(dtype: torch.dtype, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    extra_rows, extra_depth, extra_columns = -rows % 4, -depth % BLOCK, -columns % ALIGNMENT
    if scale_b.shape[1] != columns:
        if not (extra_rows or depth % (4 * BLOCK) or columns % BLOCK):
            return _product(dtype, False, a, b, scale_a, scale_b.t().contiguous().t())
        scale_b = scale_b.repeat_interleave(BLOCK, 1)[:, :columns].contiguous()
    if extra_rows or extra_depth or extra_columns:
        a, b = _padded(a, extra_rows, extra_depth), _padded(b.t(), extra_columns, extra_depth).t()
        scale_a, scale_b = F.pad(scale_a.t(), (0, extra_rows)).t(), F.pad(scale_b, (0, extra_columns))
        return _product(dtype, False, a, b, scale_a, scale_b)[:rows, :columns]
    return _product(dtype, False, a, b, scale_a, scale_b)


def _padded(data: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(data.view(torch.uint8), (0, columns, 0, rows)).view(data.dtype)
