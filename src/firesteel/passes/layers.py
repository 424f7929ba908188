"""Decompositions of the layers that nearly every model has.

PyTorch's tables have these too, but the first use of any of them imports sympy, which takes longer than compiling a
small model. Arithmetic gets its inputs in float32 or float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.passes.formulas import MEAN
from firesteel.torch_private.rewriting import Operator, table_decomposition

aten = torch.ops.aten

_NO_REDUCTION = 0


# Softmax


def _peak(x: Tensor, dim: int) -> Tensor:
    """The test also raises for a size that depends on data and may be 0, which leaves the operator whole."""
    if x.dim() and x.shape[dim] == 0:
        raise ValueError("an empty row has no maximum")
    return x.amax(dim, keepdim=True)


def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = (x - _peak(x, dim)).exp()
    return powers * powers.sum(dim, keepdim=True).reciprocal()


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is masked whole gives zeros."""
    if dtype not in (None, x.dtype):
        return NotImplemented
    return torch.where(_peak(x, dim) == -math.inf, 0, _softmax(x, dim))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - _peak(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return result * (grad - (grad * result).sum(dim, keepdim=True))


def _log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return grad - result.exp() * grad.sum(dim, keepdim=True)


# Negative log likelihood


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if target.dtype != torch.int64 or x.dim() != target.dim() + 1:
        return NotImplemented
    axis = min(1, x.dim() - 1)
    counted = target != ignore_index
    chosen = torch.where(counted, target, 0)
    losses = -x.gather(axis, chosen.unsqueeze(axis)).squeeze(axis)
    if weight is None:
        shares = counted.to(x.dtype)
    else:
        shares = torch.where(counted, weight.index_select(0, chosen.reshape(-1)).view(chosen.shape), 0)
        losses = losses * shares
    losses = torch.where(counted, losses, 0)
    if reduction == _NO_REDUCTION and x.dim() > 1:
        return losses, x.new_zeros(())
    total = shares.sum()
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Any:
    """Compares each class with the target in place of scattering, so that it fuses with the softmax's backward."""
    if target.dtype != torch.int64 or x.dim() != target.dim() + 1:
        return NotImplemented
    axis = min(1, x.dim() - 1)
    along_classes = [x.shape[axis]] + [1] * (x.dim() - axis - 1)
    classes = torch.arange(x.shape[axis], device=x.device).view(along_classes)
    grad = -(grad / total if reduction == MEAN else grad)
    if reduction == _NO_REDUCTION:
        grad = grad.unsqueeze(axis)
    if weight is not None:
        grad = grad * weight.view(along_classes)
    return torch.where(classes == torch.where(target == ignore_index, -1, target).unsqueeze(axis), grad, 0)


# Normalisation


def _average(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.sum([*dims], keepdim=True) / math.prod(x.shape[dim] for dim in dims)


def _total(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.sum([*dims]) if dims else x


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and their mean square."""
    mean = _average(x, dims)
    deviation = x - mean
    return mean, deviation, _average(deviation * deviation, dims)


def _through_normalisation(grad: Tensor, normal: Tensor, scale: Tensor, dims: Sequence[int]) -> Tensor:
    """The gradient of `x`, given that of `normal = (x - mean) * scale` where both moments depend on `x`."""
    return (grad - _average(grad, dims) - normal * _average(grad * normal, dims)) * scale


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if 0 in [size for size in shape if type(size) is int]:
        return NotImplemented
    mean, deviation, variance = _moments(x, range(x.dim() - len(shape), x.dim()))
    scale = (variance + eps).rsqrt()
    return _affine(deviation * scale, weight, bias), mean, scale


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, weight: Any, bias: Any, wanted: Any
) -> Any:
    outer, inner = range(x.dim() - len(shape)), range(x.dim() - len(shape), x.dim())
    normal = (x - mean) * scale
    return (
        _through_normalisation(_affine(grad, weight, None), normal, scale, inner) if wanted[0] else None,
        _total(grad * normal, outer) if wanted[1] else None,
        _total(grad, outer) if wanted[2] else None,
    )


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if vector is None else vector.view(x.shape[1], *[1] * (x.dim() - 2)) for vector in vectors]


def _frozen_batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: Any, eps: Any
) -> Any:
    """As one multiply and one add for each element, which is also how eager computes it."""
    if x.device.type != "cpu":
        saved = mean, (variance + eps).rsqrt()
    else:
        saved = x.new_zeros(0), x.new_zeros(0)
    factor = _affine((variance + eps).rsqrt(), weight, None)
    shift = _affine(-mean * factor, None, bias)
    return _affine(x, *_per_channel(x, factor, shift)), *saved


def _training_batch_norm(x: Tensor, weight: Any, bias: Any, eps: Any) -> tuple[Tensor, ...]:
    mean, deviation, variance = _moments(x, [0, *range(2, x.dim())])
    scale = (variance + eps).rsqrt()
    return _affine(deviation * scale, *_per_channel(x, weight, bias)), mean.view(-1), scale.view(-1), variance.view(-1)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, old_mean: Tensor, old_variance: Tensor, training: bool, momentum: Any, eps: Any
) -> Any:
    if not training:
        return *_frozen_batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps), old_mean, old_variance
    result, mean, scale, variance = _training_batch_norm(x, weight, bias, eps)
    count = math.prod([x.shape[0], *x.shape[2:]])
    new_variance = momentum * (variance * count / (count - 1)) + (1 - momentum) * old_variance
    return result, mean, scale, momentum * mean + (1 - momentum) * old_mean, new_variance


def _native_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    if not training:
        return _frozen_batch_norm(x, weight, bias, mean, variance, *rest)
    writes = mean is not None or variance is not None  # Its schema does not say so.
    return NotImplemented if writes else _untracked_batch_norm(x, weight, bias, training, *rest)


def _untracked_batch_norm(x: Tensor, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any) -> Any:
    return _training_batch_norm(x, weight, bias, eps)[:3] if training else NotImplemented


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, scale, training, eps, wanted = rest
    if not training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    dims = [0, *range(2, x.dim())]
    mean, scale, weight = _per_channel(x, mean, scale, weight)
    normal, factor = (x - mean) * scale, _affine(scale, weight, None)
    of_input = _through_normalisation(grad, normal, factor, dims) if training else grad * factor
    gradients = of_input, (grad * normal).sum(dims, keepdim=True).view(-1), grad.sum(dims, keepdim=True).view(-1)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]


# Norms and distances


def _vector_norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if isinstance(order, (int, float)) and order == 2 and dtype is None:
        return aten.sum.dim_IntList(x * x, dim, keepdim).sqrt()
    table = table_decomposition(aten.linalg_vector_norm.default)
    return NotImplemented if table is None else table(x, order, dim, keepdim, dtype=dtype)


def _mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    squares = (x - target) ** 2
    return squares if reduction == _NO_REDUCTION else squares.mean() if reduction == MEAN else squares.sum()


def _mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (2 / x.numel() if reduction == MEAN else 2) * (x - target) * grad


LAYERS: dict[Operator, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _safe_softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._native_batch_norm_legit_no_training.default: _frozen_batch_norm,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _untracked_batch_norm,
    aten.native_batch_norm.default: _native_batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.mse_loss.default: _mse_loss,
    aten.mse_loss_backward.default: _mse_loss_backward,
    aten.hardtanh.default: lambda x, low=-1, high=1: x.clamp(low, high),
    aten.leaky_relu.default: lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    aten.leaky_relu_backward.default: lambda grad, x, slope, is_result: torch.where(x > 0, grad, grad * slope),
    aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
}
