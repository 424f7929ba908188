"""Measuring a matrix, choosing its scales and casting it to float8."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.torch_private.float8 import all_reduce_max

FORMAT_MAX = {
    torch.float8_e4m3fn: 448.0,
    torch.float8_e5m2: 57344.0,
    torch.float8_e4m3fnuz: 240.0,
    torch.float8_e5m2fnuz: 57344.0,
}
WHOLE = 0  # As the extent of a block: the whole dimension.
MX_BLOCK = 32
_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF

Groups = tuple[str, ...]  # The names of the process groups across which one dimension is split.


@dataclass(frozen=True)
class Cast:
    """How to cast a matrix whose columns a product will contract."""

    dtype: torch.dtype
    block: tuple[int, int]  # The rows and columns that share a scale.
    rounding: str  # Of the scales: "none", "power_of_2", or MX's "rceil" or "floor".


class ScaledMatrix:
    """One side of a product. It stands for `data * factor`, with a factor for each block, or for `data` if None."""

    def __init__(self, data: Tensor, factor: Tensor | None = None, block: tuple[int, int] = (WHOLE, WHOLE)) -> None:
        self.data = data
        self.factor = factor
        self.block = block

    def transposed(self) -> "ScaledMatrix":
        rows, columns = self.block
        return ScaledMatrix(
            self.data.t(), self.factor.t() if rows and self.factor is not None else self.factor, self.block
        )

    def factor_per_value(self) -> Tensor:
        """The factors, in a shape that broadcasts against `data`."""
        assert self.factor is not None
        factor = self.factor
        for dim, extent in enumerate(self.block):
            factor = spread(factor, dim, extent, self.data.shape[dim])
        return factor

    def dequantized(self) -> Tensor:
        return self.data.float() * self.factor_per_value()


def spread(factor: Tensor, dim: int, extent: int, size: int) -> Tensor:
    """Turn one factor per `extent` indices of a dimension into one for each of its `size` indices."""
    return factor.repeat_interleave(extent, dim).narrow(dim, 0, size) if extent > 1 else factor


def amax_of(tensor: Tensor) -> Tensor:
    """The largest magnitude, with no dimensions; zero for an empty tensor."""
    return tensor.abs().amax() if tensor.numel() else tensor.new_zeros(())


def reduce_amax(amax: Tensor, groups: Groups) -> Tensor:
    """The largest amax across ranks. NaN travels as infinity, since a collective's maximum may drop NaN."""
    for group in groups:
        amax = all_reduce_max(amax.float().nan_to_num(nan=math.inf, posinf=math.inf), group)
    return amax


def scale_for(amax: Tensor, dtype: torch.dtype, rounding: str = "none") -> Tensor:
    """The float32 scale that takes `amax` to the top of the format's range."""
    limit = FORMAT_MAX[dtype]
    if rounding in ("rceil", "floor"):
        # The least factor, 2 ** -127, is subnormal and may be flushed to zero. So it is the scale that is bounded.
        return _mx_factor(amax.float(), limit, rounding).reciprocal().clamp(max=2.0**127)
    # Dividing in float64 makes every device and compiler agree on the float32 result.
    scale = (limit / amax.double().clamp(min=1e-12)).float()
    if rounding == "power_of_2":
        return torch.minimum(_floor_to_power_of_2(scale), scale)  # The minimum keeps a NaN.
    return scale


def _floor_to_power_of_2(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _mx_factor(amax: Tensor, limit: float, rounding: str) -> Tensor:
    """The value of each block's e8m0 scale, as a float32, or less where that is the least one."""
    if rounding == "rceil":
        factor = (((amax / limit).view(torch.int32) + _MANTISSA_BITS) & _EXPONENT_BITS).view(torch.float32)
    else:
        factor = _floor_to_power_of_2(amax) * 2.0 ** -math.floor(math.log2(limit))
    return torch.where(amax < math.inf, factor, math.nan)


def saturate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    limit = FORMAT_MAX[dtype]
    return tensor.clamp(-limit, limit).to(dtype)


def scale_and_cast(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite values saturate. An infinity becomes NaN, which every format has, so that an overflow stays visible."""
    return saturate(torch.where(tensor.abs() < math.inf, tensor.float() * scale, math.nan), dtype)


def cast_measured(tensor: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """With a scale measured from the tensor, an infinity needs no test: it makes its own scale zero or NaN."""
    return saturate(tensor.float() * scale, dtype)


def is_usable(value: Tensor) -> Tensor:
    """Whether each scale or amax is positive and finite."""
    return (value > 0) & (value < math.inf)


def quantize(matrix: Tensor, cast: Cast | None, row_groups: Groups = (), column_groups: Groups = ()) -> ScaledMatrix:
    """Cast a matrix with scales measured from it. A scale that spans ranks is measured on all of them."""
    if cast is None:
        return ScaledMatrix(matrix)
    rows, columns = cast.block
    if columns and matrix.numel():
        return _quantize_blocks(matrix, cast)
    if rows == WHOLE:
        amax = reduce_amax(amax_of(matrix), row_groups + column_groups)
    elif matrix.numel():
        amax = reduce_amax(matrix.abs().amax(1, keepdim=True), column_groups)
    else:
        amax = matrix.new_zeros(matrix.shape[0], 1)
        amax = amax if columns else reduce_amax(amax, column_groups)
    scale = scale_for(amax, cast.dtype, cast.rounding)
    return ScaledMatrix(cast_measured(matrix, scale, cast.dtype), scale.reciprocal(), cast.block)


def _quantize_blocks(matrix: Tensor, cast: Cast) -> ScaledMatrix:
    (height, width), (rows, columns) = matrix.shape, cast.block
    extra_rows, extra_columns = -height % rows, -width % columns
    ragged = extra_rows != 0 or extra_columns != 0
    padded = F.pad(matrix, (0, extra_columns, 0, extra_rows)) if ragged else matrix
    blocks = padded.reshape(padded.shape[0] // rows, rows, padded.shape[1] // columns, columns)
    scale = scale_for(blocks.abs().amax((1, 3), keepdim=True), cast.dtype, cast.rounding)
    data = cast_measured(blocks, scale, cast.dtype).reshape(padded.shape)
    return ScaledMatrix(data[:height, :width] if ragged else data, scale.reciprocal().squeeze((1, 3)), cast.block)
