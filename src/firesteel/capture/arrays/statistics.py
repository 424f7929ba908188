"""The equivalents of NumPy's order statistics, counts and interpolation."""

import math
from typing import Any

import numpy
import torch

from firesteel.capture.arrays.dtypes import as_array, as_tuple, integers, refusal
from firesteel.capture.arrays.functions import along, equivalent, promoted

Tensor = torch.Tensor


@equivalent("quantile", scalars=True)
def _quantile(a: Tensor, q: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if type(q) is not float or not 0 <= q <= 1 or a.dtype == torch.bool:
        raise refusal("this form of quantile")
    ordered, dim = _sorted(a, axis)
    place = q * (int(ordered.shape[dim]) - 1)
    low, high = (ordered.narrow(dim, index, 1) for index in (math.floor(place), math.ceil(place)))
    return _chosen(a, axis, keepdims, ordered, dim, low + (high - low) * (place % 1))


@equivalent("percentile", scalars=True)
def _percentile(a: Tensor, q: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _quantile(a, q / 100 if type(q) in (int, float) else q, axis, keepdims=keepdims)


@equivalent("median", scalars=True)
def _median(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    ordered, dim = _sorted(a, axis)
    count = ordered.shape[dim]
    low, high = (ordered.narrow(dim, index, 1) for index in ((count - 1) // 2, count // 2))
    return _chosen(a, axis, keepdims, ordered, dim, torch.where(low == high, low, (low + high) / 2))


def _sorted(a: Tensor, axis: Any) -> tuple[Tensor, int]:
    if a.is_complex() or not isinstance(integers(axis), int | None):
        raise refusal("the order of complex numbers, or one along several axes")
    values, dim = along(a if a.is_floating_point() else a.double(), axis)
    if values.shape[dim] == 0:
        raise refusal("a statistic of no elements")
    return values.sort(dim).values, dim


def _chosen(a: Tensor, axis: Any, keepdims: bool, ordered: Tensor, dim: int, found: Tensor) -> Tensor:
    """A NaN is sorted to the end, and makes the result NaN."""
    last = ordered.narrow(dim, ordered.shape[dim] - 1, 1)
    found = torch.where(last.isnan(), last, found)
    return found.squeeze(dim) if not keepdims else found.view([1] * a.dim()) if axis is None else found


@equivalent("count_nonzero", scalars=True)
def _count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> object:
    """Before NumPy 2.3, the count of a whole array is a Python int."""
    count = (a != 0).sum(None if axis is None else as_tuple(axis), keepdim=keepdims)
    return count.item() if axis is None and not keepdims and type(numpy.count_nonzero([])) is int else count


@equivalent("bincount")
def _bincount(x: Tensor, weights: Any = None, minlength: Any = 0) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        raise refusal("counts of floats")
    return torch.bincount(x.long(), None if weights is None else as_array(weights, torch.float64), integers(minlength))


@equivalent("interp", arrays=3, scalars=True)
def _interp(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    if fp.is_complex() or xp.dim() != 1 or xp.shape != fp.shape or xp.shape[0] < 2:
        raise refusal("this form of interp")
    x, xp, fp = promoted((x, xp, fp), float)
    right = torch.searchsorted(xp.contiguous(), x.contiguous(), right=True).clamp(1, xp.shape[0] - 1)
    (x0, x1), (y0, y1) = ((points.take(right - 1), points.take(right)) for points in (xp, fp))
    between = torch.where((x == x0) | ((y0 == y1) & (x == x)), y0, (y1 - y0) / (x1 - x0) * (x - x0) + y0)
    return torch.where(x < xp[0], fp[0], torch.where(x >= xp[-1], fp[-1], between))
