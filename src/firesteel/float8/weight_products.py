"""Products with a weight that is stored in float8, written so that a compiler dequantises inside them."""

import torch
from torch import Tensor

from firesteel.float8.casts import WHOLE, Cast, ScaledMatrix, quantize, spread
from firesteel.float8.gpu_products import unit_for
from firesteel.float8.products import LIBRARY, is_being_recorded, product, widen

_FEW_ROWS = 16
_PIECE = {"cpu": 1 << 18}
"""How many values are widened at a time when nothing compiles. On a CPU, they stay in the cache."""

LIBRARY.define("grouped_weight_mm(Tensor x, Tensor data, Tensor scale, int[] block, Tensor counts) -> Tensor")


def weight_product(x: Tensor, weight: ScaledMatrix, emulate: bool) -> Tensor:
    """`x @ weight.T` for a matrix `x`, in float32 or wider."""
    data, scale, (rows, columns) = weight.data, weight.factor, weight.block
    assert scale is not None
    if x.is_cuda and _suits_float8_unit(x, weight) and unit_for(data, data, emulate) is not None:
        scaled = weight if rows or columns else ScaledMatrix(data, scale.reshape(()))
        return product(quantize(x, Cast(torch.float8_e4m3fn, (1, columns), "none")), scaled, torch.float32)
    x = x if x.dtype is torch.float64 else x.float()
    if rows > 1:
        scale = spread(scale, 0, rows, data.shape[0])
    if is_being_recorded(x):
        return _widened_product(x, data, scale, columns)
    step = max(_PIECE.get(x.device.type, 1 << 24) // max(data.shape[1], 1), 64)
    pieces = zip(data.split(step), scale.expand(data.shape[0], -1).split(step))
    return torch.cat([_widened_product(x, *piece, columns) for piece in pieces], 1)


def _suits_float8_unit(x: Tensor, weight: ScaledMatrix) -> bool:
    """Casting `x` loses accuracy, and its gradient. It pays only where arithmetic takes longer than reading."""
    return x.shape[0] > _FEW_ROWS and not x.requires_grad and weight.block in ((WHOLE, WHOLE), (1, WHOLE), (128, 128))


def _widened_product(x: Tensor, data: Tensor, scale: Tensor, columns: int) -> Tensor:
    if columns == WHOLE:
        return torch.mm(x, widen(data).to(x.dtype).t()) * scale.t()
    return torch.mm(x, (widen(data) * spread(scale, 1, columns, data.shape[1])).to(x.dtype).t())


def _grouped_mm(x: Tensor, data: Tensor, scale: Tensor, block: list[int], counts: Tensor) -> Tensor:
    """For each run of `counts` rows of `x`, `run @ weight[expert].T`. An expert with no rows is not read."""
    result, start = x.new_empty(x.shape[0], data.shape[1]), 0
    for expert, count in enumerate(counts.tolist()):
        if count:
            weight = ScaledMatrix(data[expert], scale[expert], (block[0], block[1]))
            result[start : start + count] = weight_product(x[start : start + count], weight, emulate=True)
        start += count
    return result


LIBRARY.impl("grouped_weight_mm", _grouped_mm, "CompositeExplicitAutograd")
LIBRARY.impl("grouped_weight_mm", lambda x, data, *_: x.new_empty(x.shape[0], data.shape[1]), "Meta")
