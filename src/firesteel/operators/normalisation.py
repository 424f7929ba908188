"""Layer, batch, group and RMS normalisation, with their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from firesteel.core.registry import decomposition, define

define("native_group_norm native_group_norm_backward _weight_norm_interface", from_table=True, dtypes="norm")
define("_fused_rms_norm _fused_rms_norm_backward", from_table=True, dtypes="norm")
define(
    "native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward",
    "_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
    inference="miniature",
    dtypes="norm",
)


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


@decomposition("native_layer_norm.default")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if 0 in [size for size in shape if type(size) is int]:
        return NotImplemented
    mean, deviation, variance = _moments(x, range(x.dim() - len(shape), x.dim()))
    scale = (variance + eps).rsqrt()
    return _affine(deviation * scale, weight, bias), mean, scale


@decomposition("native_layer_norm_backward.default")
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


@decomposition("_native_batch_norm_legit_no_training.default")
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


@decomposition("_native_batch_norm_legit_functional.default")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, old_mean: Tensor, old_variance: Tensor, training: bool, momentum: Any, eps: Any
) -> Any:
    if not training:
        return *_frozen_batch_norm(x, weight, bias, old_mean, old_variance, momentum, eps), old_mean, old_variance
    result, mean, scale, variance = _training_batch_norm(x, weight, bias, eps)
    count = math.prod([x.shape[0], *x.shape[2:]])
    new_variance = momentum * (variance * count / (count - 1)) + (1 - momentum) * old_variance
    return result, mean, scale, momentum * mean + (1 - momentum) * old_mean, new_variance


@decomposition("native_batch_norm.default")
def _native_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    if not training:
        return _frozen_batch_norm(x, weight, bias, mean, variance, *rest)
    writes = mean is not None or variance is not None  # Its schema does not say so.
    return NotImplemented if writes else _untracked_batch_norm(x, weight, bias, training, *rest)


@decomposition("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(x: Tensor, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any) -> Any:
    return _training_batch_norm(x, weight, bias, eps)[:3] if training else NotImplemented


@decomposition("native_batch_norm_backward.default")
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
