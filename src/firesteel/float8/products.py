"""Products of float8 operands, on each device. Compilers recognise the two operators used here."""

import torch
from torch import Tensor

from firesteel.float8.casts import MX_BLOCK, ScaledMatrix, spread
from firesteel.float8.gpu_products import mx_product, padded, rescaled_product, scaled_product, takes_mx, unit_for
from firesteel.float8.hardware import unit_of
from firesteel.torch_private.float8 import CPU_TAKES_ROW_SCALES, dispatch_mode_is_active, scaled_mm

LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
LIBRARY.define(
    "block_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, int block, ScalarType out_dtype) -> Tensor"
)
LIBRARY.define("mx_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype) -> Tensor")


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
    unit = unit_for(left, right, emulate)
    if a.block[1] == MX_BLOCK and takes_mx(unit, left, right, dtype):
        # Made here, these copies fuse with the casts.
        left, right = padded(left, 0, 0), padded(right, 0, 0)
        return torch.ops.firesteel.mx_mm(left, right, left_factor, right_factor, dtype)
    if a.block[1] == MX_BLOCK and dtype == torch.bfloat16 and unit is not None:
        # Powers of two leave float8 values exact in bfloat16, whose products run on tensor cores.
        return torch.mm(a.dequantized().to(dtype), b.dequantized().to(dtype).t())
    if a.block[1]:
        left_factor = spread(left_factor, 0, a.block[0], left.shape[0])
        if b.block[0] != a.block[1] or unit is None:  # Square blocks are faster there.
            right_factor = spread(right_factor, 0, b.block[0], right.shape[0])
        return torch.ops.firesteel.block_scaled_mm(left, right.t(), left_factor, right_factor.t(), a.block[1], dtype)
    if a.block[0] or b.block[0]:  # The operator takes two single scales, or two vectors.
        left_factor = left_factor.expand(left.shape[0], 1).contiguous()
        right_factor = right_factor.expand(right.shape[0], 1).contiguous().view(1, -1)
    if unit is not None:
        return scaled_product(unit, left, right, left_factor, right_factor, dtype, fast_accum)
    if left.device.type == "cpu" and is_being_recorded(left):
        if left_factor.dim() == 2 and not CPU_TAKES_ROW_SCALES:
            return rescaled_product(left, right, left_factor, right_factor, fast_accum).to(dtype)
        return scaled_mm(left, right.t(), left_factor, right_factor, out_dtype=dtype)
    return _widened_product(left, right.t(), left_factor, right_factor).to(dtype)


def laid_out(operand: ScaledMatrix, emulate: bool) -> ScaledMatrix:
    """The operand as its product will read it. Made beside the cast, the copy costs no extra pass when compiled."""
    if operand.factor is None or emulate or unit_of(operand.data.device) is None:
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
LIBRARY.impl("mx_mm", mx_product, "CompositeExplicitAutograd")
LIBRARY.impl("mx_mm", lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[0]), dtype=rest[2]), "Meta")
