"""Matrix products too small for a GEMM's packing to pay. As loops they fuse, and vectorise across the batch."""

import math
from typing import Any

import torch
from torch import Tensor

from firesteel.core.registry import decomposition, define
from firesteel.core.size import identity
from firesteel.torch_private.rewriting import size_hint

aten = torch.ops.aten

define("_euclidean_dist", from_table=True, dtypes="float")

_DEEPEST, _MOST_TERMS = 16, 4096  # of one product of a batch
_NARROW = 4  # both sides of a matrix that multiplies many vectors
_FEWEST = 256  # products, or vectors


def _are_small(left: Tensor, right: Tensor) -> bool:
    *batch, rows, depth, columns = *left.shape, right.shape[-1]
    if left.device.type != "cpu" or type(identity(depth)) is not int or not 0 < size_hint(depth) <= _DEEPEST:
        return False
    if identity(depth) == 1:  # An outer product, as of a gradient for each sample, need never be stored.
        return True
    fixed = [size_hint(size) if type(identity(size)) is int else math.inf for size in (rows, depth, columns)]
    count = math.prod(map(size_hint, batch))
    if count >= _FEWEST and math.prod(fixed) <= _MOST_TERMS:
        return True
    return (
        count * max(size_hint(rows), size_hint(columns)) >= _FEWEST * _NARROW
        and sorted(fixed)[1] <= _NARROW >= fixed[1]
    )


@decomposition("mm.default bmm.default", dtypes="float")
def _product(left: Tensor, right: Tensor) -> Any:
    if not _are_small(left, right):
        return NotImplemented
    return aten.sum.dim_IntList(left.unsqueeze(-1) * right.unsqueeze(-3), [-2])


@decomposition("linalg_cross.default", dtypes="float")
def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Any:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@decomposition("addmm.default baddbmm.default", dtypes="float")
def _added_product(added: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not all(type(factor) in (int, float) and factor == 1 for factor in (alpha, beta)):
        return NotImplemented
    return added + _product(left, right) if _are_small(left, right) else NotImplemented
