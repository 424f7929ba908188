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

FORMULAS: dict[Operator, Callable[..., Any]] = {}


def formula(*ops: Operator) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FORMULAS.update(dict.fromkeys(ops, function))
        return function

    return register


# The few prims that the tables call directly

FORMULAS[prims.convert_element_type.default] = lambda x, dtype: aten._to_copy(x, dtype=dtype)
FORMULAS[prims.sum.default] = lambda x, dims, output_dtype=None: aten.sum(x, dims, dtype=output_dtype)
FORMULAS[prims.view_of.default] = aten.alias


@formula(prims.broadcast_in_dim.default)
def _broadcast_in_dim(x: Tensor, sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    for dim in range(len(sizes)):
        x = x if dim in dims else x.unsqueeze(dim)
    return x.expand(sizes)


# Creation


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether eager surely fills a tensor of this dtype with the number, rather than raising."""
    if not isinstance(number, (int, float, complex)) or dtype == torch.bool:
        return True
    if dtype.is_complex or isinstance(number, complex):
        return False
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))


def _new_full(x: Tensor | None, sizes: Sequence[int], number: Any, *, dtype: Any = None, **options: Any) -> Any:
    dtype = dtype or (torch.get_default_dtype() if x is None else x.dtype)
    device = options.get("device") or ("cpu" if x is None else x.device)
    return aten.full(sizes, number, dtype=dtype, device=device) if _fits(number, dtype) else NotImplemented


def _full_like(x: Tensor, number: Any, **options: Any) -> Any:
    return _new_full(x, x.shape, number, **options)


FORMULAS.update(
    {
        aten.new_full.default: _new_full,
        aten.full_like.default: _full_like,
        aten.fill.Scalar: _full_like,
        aten.zeros.default: functools.partial(_new_full, None, number=0),
        aten.ones.default: functools.partial(_new_full, None, number=1),
        aten.empty.memory_format: functools.partial(_new_full, None, number=0),
        aten.new_zeros.default: functools.partial(_new_full, number=0),
        aten.new_ones.default: functools.partial(_new_full, number=1),
        aten.new_empty.default: functools.partial(_new_full, number=0),
        aten.new_empty_strided.default: lambda x, sizes, strides, **options: _new_full(x, sizes, 0, **options),
        aten.zero.default: functools.partial(_full_like, number=0),
        aten.zeros_like.default: functools.partial(_full_like, number=0),
        aten.ones_like.default: functools.partial(_full_like, number=1),
        aten.empty_like.default: functools.partial(_full_like, number=0),
        aten.arange.default: lambda end, **options: aten.arange.start_step(0, end, 1, **options),
        aten.arange.start: lambda start, end, **options: aten.arange.start_step(start, end, 1, **options),
    }
)


@formula(aten.fill.Tensor)
def _fill(x: Tensor, source: Tensor) -> Any:
    return source.to(x.dtype).expand(x.shape) if source.dim() == 0 else NotImplemented


@formula(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(x: Tensor, mask: Tensor, filler: Any) -> Any:
    if mask.dtype != torch.bool or not _fits(filler, x.dtype):
        return NotImplemented
    if not isinstance(filler, Tensor):
        filler = aten.scalar_tensor(filler, dtype=x.dtype, device=x.device)
    return torch.where(mask, filler, x) if filler.dim() == 0 and filler.dtype == x.dtype else NotImplemented


# Random numbers


@formula(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float, *, generator: Any = None) -> Any:
    """Draws booleans, so that a dropout mask is saved at one byte an element."""
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    return aten.bernoulli.p(_full_like(x, False, dtype=torch.bool), p).to(x.dtype)


# Reductions


def _dims(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    return list(dims or range(x.dim()))


def _count(x: Tensor, dims: Sequence[int] | None) -> Any:
    return math.prod(x.shape[dim] for dim in _dims(x, dims)) if x.dim() else 1


FORMULAS.update(
    {
        aten.sum.default: lambda x, dtype=None: aten.sum.dim_IntList(x, _dims(x, None), dtype=dtype),
        aten.max.default: lambda x: aten.amax(x, _dims(x, None)),
        aten.min.default: lambda x: aten.amin(x, _dims(x, None)),
        aten.any.default: lambda x: aten.any.dims(x, _dims(x, None)),
        aten.any.dim: lambda x, dim, keepdim=False: aten.any.dims(x, [dim], keepdim),
    }
)


@formula(aten.all.default, aten.all.dim, aten.all.dims)
def _all(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    dims = _dims(x, None) if dim is None else [dim] if isinstance(dim, int) else dim
    result = aten.any.dims(x.logical_not(), dims, keepdim).logical_not()
    return result.to(torch.uint8) if x.dtype == torch.uint8 else result


@formula(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype not in (None, x.dtype, torch.float64):
        return NotImplemented
    return aten.sum.dim_IntList(x, _dims(x, dim), keepdim, dtype=dtype) / _count(x, dim)


@formula(aten.var_mean.correction)
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """In two passes: the one-pass formula loses every digit when the mean is large."""
    dims, freedom = _dims(x, dim), _count(x, dim) - (1 if correction is None else correction)
    if freedom <= 0:
        return NotImplemented  # Eager warns.
    mean = _mean(x, dims, keepdim=True)
    deviation = x - mean
    variance = aten.sum.dim_IntList(deviation * deviation, dims, keepdim) / freedom
    return variance, mean if keepdim else mean.squeeze(dims)


def _from_moments(pick: Callable[[Tensor, Tensor], Any], *args: Any, **kwargs: Any) -> Any:
    moments = _var_mean(*args, **kwargs)
    return moments if moments is NotImplemented else pick(*moments)


FORMULAS[aten.var.correction] = functools.partial(_from_moments, lambda variance, mean: variance)
FORMULAS[aten.std.correction] = functools.partial(_from_moments, lambda variance, mean: variance.sqrt())
FORMULAS[aten.std_mean.correction] = functools.partial(_from_moments, lambda variance, mean: (variance.sqrt(), mean))


# Pointwise operators and indexing

FORMULAS.update(
    {
        aten.rsub.Scalar: lambda x, other, alpha=1: aten.sub.Tensor(other, x, alpha=alpha),
        aten.rsub.Tensor: lambda x, other, alpha=1: aten.sub.Tensor(other, x, alpha=alpha),
        aten.sgn.default: aten.sign,
        aten.slice_backward.default: lambda grad, sizes, *place: aten.slice_scatter(
            grad.new_zeros(sizes), grad, *place
        ),
        aten.select_backward.default: lambda grad, sizes, *at: aten.select_scatter(grad.new_zeros(sizes), grad, *at),
        aten._unsafe_index.Tensor: aten.index.Tensor,
        aten._unsafe_index_put.default: aten.index_put.default,
    }
)


@formula(aten.addcmul.default)
def _addcmul(x: Tensor, left: Tensor, right: Tensor, *, value: Any = 1) -> Tensor:
    return x + value * left * right


@formula(aten.addcdiv.default)
def _addcdiv(x: Tensor, numerator: Tensor, denominator: Tensor, *, value: Any = 1) -> Tensor:
    return x + value * numerator / denominator


@formula(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Steps from the nearer end, as eager does, so that both ends are exact."""
    if not isinstance(weight, Tensor):
        weight = aten.scalar_tensor(weight, dtype=start.dtype, device=start.device)
    near = weight.abs() < 0.5
    return torch.where(near, start, end) + torch.where(near, weight, weight - 1) * (end - start)


@formula(aten.embedding_dense_backward.default)
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool) -> Any:
    if scale_by_frequency:
        return NotImplemented
    if padding >= 0:
        grad = torch.where((indices == padding).unsqueeze(-1), 0, grad)
    return aten.index_put(grad.new_zeros(rows, grad.shape[-1]), [indices], grad, True)


# Lists of tensors

_PER_TENSOR: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, left, right, value=1: _addcmul(x, left, right, value=value),
    "addcdiv": lambda x, left, right, value=1: _addcdiv(x, left, right, value=value),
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
