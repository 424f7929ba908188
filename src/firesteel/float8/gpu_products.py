"""Float8 products on a GPU's float8 unit, with operands in the formats, layouts and sizes that it demands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.float8.casts import MX_BLOCK
from firesteel.float8.hardware import Float8Unit, unit_of
from firesteel.torch_private.float8 import scaled_mm

ALIGNMENT = 16
_AS_FNUZ = {torch.float8_e4m3fn: (torch.float8_e4m3fnuz, 0x7F), torch.float8_e5m2: (torch.float8_e5m2fnuz, 0x7C)}
"""For each format, its twin whose exponent has a bias greater by one, and its least code that is no finite number."""


def unit_for(a: Tensor, b: Tensor, emulate: bool) -> Float8Unit | None:
    """The unit that can multiply these float8 tensors, if there is one."""
    unit = None if emulate else unit_of(a.device)
    if unit is None:
        return None
    formats = [_format_on(unit, each.dtype) for each in (a, b)]
    return unit if unit.formats[0] in formats and all(each in unit.formats for each in formats) else None


def _format_on(unit: Float8Unit, dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in unit.formats or dtype not in _AS_FNUZ else _AS_FNUZ[dtype][0]


def _native(unit: Float8Unit, data: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """In an fnuz format the same bits mean half as much. Only -0, NaN and the infinities need other codes."""
    if data.dtype in unit.formats:
        return data, factor
    (dtype, least_special), codes = _AS_FNUZ[data.dtype], data.view(torch.uint8)
    magnitudes = codes & 0x7F
    return codes.masked_fill(magnitudes == 0, 0).masked_fill_(magnitudes >= least_special, 0x80).view(dtype), factor * 2


def scaled_product(
    unit: Float8Unit, a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    """`a @ b.T`, with one factor for each operand, or a column and a row of them."""
    (a, factor_a), (b, factor_b) = _native(unit, a, factor_a), _native(unit, b, factor_b)
    columns, depth = b.shape
    extra_columns, extra_depth = -columns % ALIGNMENT, -depth % ALIGNMENT
    a, b = padded(a, 0, extra_depth), padded(b, extra_columns, extra_depth)
    rowwise = factor_a.dim() == 2
    if rowwise and extra_columns:
        factor_b = F.pad(factor_b, (0, extra_columns))
    has_rows = dtype in unit.rowwise_results and b.dtype == unit.formats[0]
    if rowwise and not (has_rows and (fast_accum or not unit.rowwise_is_cutlass)):
        result = rescaled_product(a, b, factor_a, factor_b, fast_accum).to(dtype)
    else:
        result = scaled_mm(a, b.t(), factor_a, factor_b, out_dtype=dtype, use_fast_accum=fast_accum)
    return result[:, :columns].clone(memory_format=torch.contiguous_format) if extra_columns else result


def rescaled_product(a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor, fast_accum: bool) -> Tensor:
    """A rowwise product, in float32, from a kernel that takes only single scales."""
    one = factor_a.new_ones(())
    return scaled_mm(a, b.t(), one, one, out_dtype=torch.float32, use_fast_accum=fast_accum) * factor_a * factor_b


def takes_mx(unit: Float8Unit | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    is_e4m3 = a.dtype == b.dtype == torch.float8_e4m3fn
    return unit is not None and unit.has_mx and is_e4m3 and dtype in (torch.bfloat16, torch.float32)


def mx_product(a: Tensor, b: Tensor, factor_a: Tensor, factor_b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b.T`, where each factor is a power of two for 32 values of a row."""
    columns, depth = b.shape
    a, b = padded(a, 0, -depth % MX_BLOCK), padded(b, -columns % ALIGNMENT, -depth % MX_BLOCK)
    result = scaled_mm(a, b.t(), _tiled_exponents(factor_a), _tiled_exponents(factor_b), out_dtype=dtype)
    return result[:, :columns].contiguous()


def _tiled_exponents(factor: Tensor) -> Tensor:
    """cuBLAS reads e8m0 scales in tiles of 128 rows by 4 columns. In a tile, rows that are 32 apart are neighbours."""
    rows, columns = factor.shape
    exponents = F.pad((factor.view(torch.int32) >> 23).to(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = exponents.reshape(-1, 4, 32, exponents.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(-1).view(torch.float8_e8m0fnu)


def padded(data: Tensor, extra_rows: int, extra_columns: int) -> Tensor:
    """A row-major matrix, with zeros added."""
    if extra_rows or extra_columns:
        data = F.pad(data.view(torch.uint8), (0, extra_columns, 0, extra_rows)).view(data.dtype)
    if data.stride() == (data.shape[1], 1):
        return data
    return data.clone(memory_format=torch.contiguous_format)
