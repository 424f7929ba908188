"""Products of float8 operands, on each device. Compilers recognise the two operators used here."""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.float8.casts import MX_BLOCK, ScaledMatrix, spread
from firesteel.torch_private.float8 import CPU_TAKES_ROW_SCALES, dispatch_mode_is_active, scaled_mm

_CUDA_ALIGNMENT = 16
_CUBLAS_SCALES_ROWS = tuple(map(int, (torch.version.cuda or "13.0").split(".")[:2])) >= (12, 9)

LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
LIBRARY.define(
    "block_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, int block, ScalarType out_dtype) -> Tensor"
)


def product(
    a: ScaledMatrix, b: ScaledMatrix, dtype: torch.dtype, fast_accum: bool = False, emulate: bool = False
) -> Tensor:
    """`a @ b.T` in `dtype`: both operands have the contracted dimension last."""
    left, right, left_factor, right_factor = a.data, b.data, a.factor, b.factor
    if not (left.numel() and right.numel()):
        return torch.zeros(left.shape[0], right.shape[0], dtype=dtype, device=left.device)
    if left_factor is None or right_factor is None:
        return torch.mm(left, right.to(left.dtype).t()).to(dtype)
    if dtype == torch.float64:
        return product(a, b, torch.float32, fast_accum, emulate).double()
    if a.block[1] == MX_BLOCK and dtype == torch.bfloat16 and uses_cuda_kernel(left, right, emulate):
        # Powers of two leave float8 values exact in bfloat16, whose products run on tensor cores.
        return torch.mm(a.dequantized().to(dtype), b.dequantized().to(dtype).t())
    if a.block[1]:
        left_factor = spread(left_factor, 0, a.block[0], left.shape[0])
        if b.block[0] != a.block[1] or not uses_cuda_kernel(left, right, emulate):  # Square blocks are faster there.
            right_factor = spread(right_factor, 0, b.block[0], right.shape[0])
        return torch.ops.firesteel.block_scaled_mm(left, right.t(), left_factor, right_factor.t(), a.block[1], dtype)
    if a.block[0] or b.block[0]:  # The operator takes two single scales, or two vectors.
        left_factor = left_factor.expand(left.shape[0], 1).contiguous()
        right_factor = right_factor.expand(right.shape[0], 1).contiguous().view(1, -1)
    if uses_cuda_kernel(left, right, emulate):
        return cuda_product(left, right, left_factor, right_factor, dtype, fast_accum)
    if left.device.type == "cpu" and is_being_recorded(left):
        if left_factor.dim() == 2 and not CPU_TAKES_ROW_SCALES:
            return _rescaled_product(left, right, left_factor, right_factor, fast_accum).to(dtype)
        return scaled_mm(left, right.t(), left_factor, right_factor, out_dtype=dtype)
    return _widened_product(left, right.t(), left_factor, right_factor).to(dtype)


def _rescaled_product(a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor, fast_accum: bool) -> Tensor:
    """A rowwise product, in float32, from a kernel that takes only single scales."""
    one = factor_a.new_ones(())
    return scaled_mm(a, b.t(), one, one, out_dtype=torch.float32, use_fast_accum=fast_accum) * factor_a * factor_b


def laid_out(operand: ScaledMatrix, emulate: bool) -> ScaledMatrix:
    """The operand as its product will read it. Made beside the cast, the copy costs no extra pass when compiled."""
    if operand.factor is None or not uses_cuda_kernel(operand.data, operand.data, emulate):
        return operand
    return ScaledMatrix(operand.data.contiguous(), operand.factor, operand.block)


def is_being_recorded(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(tensor) is not Tensor or dispatch_mode_is_active()


def _widened_product(a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor) -> Tensor:
    """Dequantise, then multiply in float32. On a CPU this is several times faster than PyTorch's float8 product."""
    with torch.autocast(a.device.type if a.device.type != "meta" else "cpu", enabled=False):
        return torch.mm(widen(a).mul_(factor_a), widen(b).mul_(factor_b))


def widen(data: Tensor) -> Tensor:
    """`data.float()`. PyTorch converts float8 one value at a time on a CPU, so go through float16's bits instead."""
    if data.device.type != "cpu" or is_being_recorded(data) or not data.numel():
        return data.float()
    if data.dtype == torch.float8_e5m2:
        return data.view(torch.int8).to(torch.int16).bitwise_left_shift_(8).view(torch.float16).float()
    if data.dtype == torch.float8_e4m3fn and (data.view(torch.uint8) | 0x80).amax() < 0xFF:  # It holds no NaN.
        bits = data.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(2.0**8)  # The exponent biases differ by 8.
    return data.float()


def uses_cuda_kernel(a: Tensor, b: Tensor, emulate: bool) -> bool:
    if a.device.type != "cuda" or emulate or a.dtype == b.dtype == torch.float8_e5m2:
        return False
    return torch.compiler.is_compiling() or _has_float8_unit(a.device)


@functools.cache
def _has_float8_unit(device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device) >= (8, 9):
        return True
    warnings.warn(f"{device} has no float8 unit (compute capability 8.9): its products are emulated", stacklevel=2)
    return False


def cuda_product(
    a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    """`a @ b.T` under CUDA's rules: contiguous along the contraction; it and b's rows padded to 16."""
    columns, depth = b.shape
    extra_columns, extra_depth = -columns % _CUDA_ALIGNMENT, -depth % _CUDA_ALIGNMENT
    a, b = _padded(a, 0, extra_depth), _padded(b, extra_columns, extra_depth)
    rowwise = factor_a.dim() == 2
    if rowwise and extra_columns:
        factor_b = F.pad(factor_b, (0, extra_columns))
    if rowwise and not _CUBLAS_SCALES_ROWS and not (fast_accum and dtype == torch.bfloat16):
        # PyTorch's own rowwise kernel is only sure to exist for bfloat16 results, and is slow unless `fast_accum`.
        result = _rescaled_product(a, b, factor_a, factor_b, fast_accum).to(dtype)
    else:
        result = scaled_mm(a, b.t(), factor_a, factor_b, out_dtype=dtype, use_fast_accum=fast_accum)
    return result[:, :columns].clone(memory_format=torch.contiguous_format) if extra_columns else result


def _padded(data: Tensor, extra_rows: int, extra_columns: int) -> Tensor:
    if extra_rows or extra_columns:
        data = F.pad(data.view(torch.uint8), (0, extra_columns, 0, extra_rows)).view(data.dtype)
    if data.stride() == (data.shape[1], 1):
        return data
    return data.clone(memory_format=torch.contiguous_format)


def _block_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block: int, out_dtype: torch.dtype
) -> Tensor:
    """`a @ b`, where each run of `block` values along the contraction has a float32 multiplier of its own.

    `scale_b` has a column for each column of `b`, or for each `block` of them.
    """
    _check_block_shapes(a, b, scale_a, scale_b, block)
    if scale_b.shape[1] != b.shape[1]:
        scale_b = spread(scale_b, 1, block, b.shape[1])
    depth = a.shape[1]
    return _widened_product(a, b, spread(scale_a, 1, block, depth), spread(scale_b, 0, block, depth)).to(out_dtype)


def _block_scaled_mm_shape(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block: int, out_dtype: torch.dtype
) -> Tensor:
    _check_block_shapes(a, b, scale_a, scale_b, block)
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


def _check_block_shapes(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, block: int) -> None:
    if a.shape[1] != b.shape[0]:
        raise RuntimeError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    runs = (a.shape[1] + block - 1) // block
    shapes_b = (runs, b.shape[1]), (runs, (b.shape[1] + block - 1) // block)
    if scale_a.shape != (a.shape[0], runs) or scale_b.shape not in shapes_b:
        raise RuntimeError(
            f"expected scales of shapes {(a.shape[0], runs)} and {(runs, b.shape[1])}, "
            f"but got {tuple(scale_a.shape)} and {tuple(scale_b.shape)}"
        )


LIBRARY.impl("block_scaled_mm", _block_scaled_mm, "CompositeExplicitAutograd")
LIBRARY.impl("block_scaled_mm", _block_scaled_mm_shape, "Meta")
