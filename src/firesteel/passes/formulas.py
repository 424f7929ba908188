"""Decompositions that PyTorch's tables lack, or spell with operators that are not our primitives.

Each has the signature of its operator. None needs to mind the strides of its results, or whether they are fresh.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.torch_private.rewriting import Operator, schema

aten, prims = torch.ops.aten, torch.ops.prims

MEAN = 1
"""The number that stands for `reduction="mean"` in a loss operator."""

FORMULAS: dict[Operator, Callable[..., Any]] = {}


def formula(*ops: Operator) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FORMULAS.update(dict.fromkeys(ops, function))
        return function

    return register


# The few prims that the tables call directly

FORMULAS[prims.convert_element_type.default] = lambda x, dtype: aten._to_copy(x, dtype=dtype)
FORMULAS[prims.sum.default] = lambda x, dims, output_dtype=None: aten.sum(x, dims, dtype=output_dtype)


# Creation. These read only the layout of their tensor, and must not make the partition save it.


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether eager surely fills a tensor of this dtype with the number, rather than raising."""
    if not isinstance(number, (int, float, complex)) or dtype == torch.bool:
        return True
    if dtype.is_complex or isinstance(number, complex):
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))


def _new_full(x: Tensor, sizes: Sequence[int], number: Any, *, dtype: Any = None, **options: Any) -> Any:
    dtype, device = dtype or x.dtype, options.get("device") or x.device
    return aten.full(sizes, number, dtype=dtype, device=device) if _fits(number, dtype) else NotImplemented


def _full_like(x: Tensor, number: Any, **options: Any) -> Any:
    return _new_full(x, x.shape, number, **options)


FORMULAS.update(
    {
        aten.new_full.default: _new_full,
        aten.full_like.default: _full_like,
        aten.fill.Scalar: _full_like,
        aten.new_zeros.default: functools.partial(_new_full, number=0),
        aten.new_ones.default: functools.partial(_new_full, number=1),
        aten.new_empty.default: functools.partial(_new_full, number=0),
        aten.new_empty_strided.default: lambda x, sizes, strides, **options: _new_full(x, sizes, 0, **options),
        aten.zero.default: functools.partial(_full_like, number=0),
        aten.zeros_like.default: functools.partial(_full_like, number=0),
        aten.ones_like.default: functools.partial(_full_like, number=1),
        aten.empty_like.default: functools.partial(_full_like, number=0),
    }
)


# Random numbers


@formula(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float, *, generator: Any = None) -> Any:
    """Draws booleans, so that a dropout mask is saved at one byte an element."""
    if generator is not None or not x.is_floating_point() or (x.dtype == torch.float64 and x.device.type != "cpu"):
        return NotImplemented  # A GPU compares with p in float32 for every dtype but float64.
    return aten.bernoulli.p(_full_like(x, False, dtype=torch.bool), p).to(x.dtype)


@formula(aten.native_dropout.default)
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """On a CPU it draws as `bernoulli_` does. A GPU has a kernel with a stream of its own."""
    if x.device.type != "cpu" or train is False or not x.is_floating_point() or not x.is_contiguous() or not 0 <= p < 1:
        return NotImplemented
    mask = aten.bernoulli.p(_full_like(x, False, dtype=torch.bool), 1 - p)
    return x * mask * (1 / (1 - p)), mask


# Reductions


def _moments(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes: the one-pass formula loses every digit when the mean is large."""
    dims = list(dim or range(x.dim()))
    freedom = math.prod(x.shape[each] for each in dims if x.dim()) - (1 if correction is None else correction)
    if freedom <= 0:
        return NotImplemented  # Eager warns.
    mean = x.mean(dims, keepdim=True)
    deviation = x - mean
    variance = aten.sum.dim_IntList(deviation * deviation, dims, keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(dims)


@formula(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Eager's running mean on a CPU turns an infinity into NaN, unless that infinity is the last element."""
    moments = _moments(x, dim, correction=correction, keepdim=keepdim)
    if moments is NotImplemented or x.device.type != "cpu" or not x.dim():
        return moments
    variance, mean = moments
    dims = list(dim or range(x.dim()))
    last = infinite = (x.abs() == math.inf).to(x.dtype)
    for each in dims:
        last = last.narrow(each, x.shape[each] - 1, 1)
    earlier = aten.sum.dim_IntList(infinite, dims, True) > last
    return variance, torch.where(earlier if keepdim else earlier.squeeze(dims), math.nan, mean)


def _from_moments(
    moments_of: Callable[..., Any], pick: Callable[[Tensor, Tensor], Any], *args: Any, **kwargs: Any
) -> Any:
    moments = moments_of(*args, **kwargs)
    return moments if moments is NotImplemented else pick(*moments)


FORMULAS[aten.var.correction] = functools.partial(_from_moments, _moments, lambda variance, mean: variance)
FORMULAS[aten.std.correction] = functools.partial(_from_moments, _moments, lambda variance, mean: variance.sqrt())
FORMULAS[aten.std_mean.correction] = functools.partial(
    _from_moments, _var_mean, lambda variance, mean: (variance.sqrt(), mean)
)


# Gradients that the tables get wrong at NaN. These do as the vectorised loops of eager do.


@formula(aten.hardtanh_backward.default)
def _hardtanh_backward(grad: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return torch.where((x > low) & (x < high), grad, 0)


@formula(aten.hardswish_backward.default)
def _hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0, torch.where(x >= 3, grad, grad * (x / 3 + 0.5)))


@formula(aten.elu_backward.default)
def _elu_backward(grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Tensor:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return torch.where(x > 0, grad * scale, grad * input_scale * slope)


@formula(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    if beta == 0:
        return NotImplemented
    slope = ((x - target) / beta).clamp(-1, 1)
    return (slope / x.numel() if reduction == MEAN else slope) * grad


# Gradients of indexing

FORMULAS.update(
    {
        aten.slice_backward.default: lambda grad, sizes, *place: aten.slice_scatter(
            grad.new_zeros(sizes), grad, *place
        ),
        aten.select_backward.default: lambda grad, sizes, *at: aten.select_scatter(grad.new_zeros(sizes), grad, *at),
    }
)


@formula(aten.embedding_dense_backward.default)
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool) -> Any:
    if scale_by_frequency:
        return NotImplemented
    if padding >= 0:
        grad = torch.where((indices == padding).unsqueeze(-1), 0, grad)
    return aten.index_put(grad.new_zeros(rows, grad.shape[-1]), [indices], grad, True)


# Lists of tensors

_PER_TENSOR: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, left, right, value=1: torch.addcmul(x, left, right, value=value),
    "addcdiv": lambda x, left, right, value=1: torch.addcdiv(x, left, right, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
    "copy": aten.copy,
}


def foreach_formula(op: Operator) -> Callable[..., Any] | None:
    """For a `_foreach_` operator, the plain one on each tensor in turn."""
    prefix, _, name = schema(op).name.partition("_foreach_")
    function = _PER_TENSOR.get(name) or getattr(torch, name, None)
    if prefix != "aten::" or function is None or op in (aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor):
        return None

    def each(*args: Any, **kwargs: Any) -> list[Tensor]:
        length = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
        columns = [arg if isinstance(arg, (list, tuple)) else [arg] * length for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return each
