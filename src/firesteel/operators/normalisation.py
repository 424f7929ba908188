"""Layer, batch, group and RMS normalisation, with their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.registry import decomposition, define

define("_weight_norm_interface", from_table=True, dtypes="norm")
define("native_group_norm native_group_norm_backward", dtypes="norm")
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


def _channel_moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. A channel does not stay cached, so where float64 is cheap one pass finds both."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        return _moments(x, dims)[::2]
    wide = x.double()
    mean = _average(wide, dims)
    return mean, (_average(wide * wide, dims) - mean * mean).clamp_min(0)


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
    mean, variance = (moment.to(x.dtype) for moment in _channel_moments(x, [0, *range(2, x.dim())]))
    scale, (weight, bias) = (variance + eps).rsqrt(), _per_channel(x, weight, bias)
    return _affine(x - mean, _affine(scale, weight, None), bias), mean.view(-1), scale.view(-1), variance.view(-1)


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
    deviation, count = x - mean, math.prod(x.shape[dim] for dim in dims)
    of_weight, of_bias = (grad * deviation).sum(dims, keepdim=True) * scale, grad.sum(dims, keepdim=True)
    of_input = grad - of_bias / count - deviation * (of_weight * scale / count) if training else grad
    gradients = of_input * _affine(scale, weight, None), of_weight.view(-1), of_bias.view(-1)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]


class _Groups:
    """Group norm sums each channel first, and then the small sums of each group. That suits channels first or last.

    Its methods take and give tensors of images by groups by the channels of a group, or by one.
    """

    def __init__(self, x: Tensor, groups: int) -> None:
        self._x, self._sizes = x, (x.shape[0], groups, x.shape[1] // groups)
        self.dims = range(2, x.dim())

    def gather(self, of_channels: Tensor) -> Tensor:
        return of_channels.reshape(self._sizes)

    def parameter(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.reshape(self._sizes[1:])

    def spread(self, values: Tensor) -> Tensor:
        """To be broadcast over the input."""
        return values.to(self._x.dtype).expand(self._sizes).reshape(*self._x.shape[:2], *[1] * len(self.dims))


def _is_empty(x: Tensor) -> bool:
    return 0 in [size for size in x.shape if type(size) is int]


@decomposition("native_group_norm.default")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, images: Any, channels: Any, pixels: Any, count: int, eps: Any
) -> Any:
    if _is_empty(x):
        return NotImplemented
    groups = _Groups(x, count)
    moments = _channel_moments(x, groups.dims) if groups.dims else (x, torch.zeros_like(x))
    means, variances = map(groups.gather, moments)
    mean, _, between = _moments(means, [2])
    mean, scale = mean.to(x.dtype), (_average(variances, [2]) + between + eps).rsqrt().to(x.dtype)
    factor = groups.spread(_affine(scale, groups.parameter(weight), None))
    return _affine(x - groups.spread(mean), factor, *_per_channel(x, bias)), mean.squeeze(2), scale.squeeze(2)


@decomposition("native_group_norm_backward.default")
def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *rest: Any) -> Any:
    *_, pixels, count, wanted = rest
    if _is_empty(x):
        return NotImplemented
    groups, scale = _Groups(x, count), scale.unsqueeze(2)
    weight, deviation = groups.parameter(weight), x - groups.spread(mean.unsqueeze(2))
    of_weight = groups.gather(_total(grad * deviation, groups.dims)) * scale
    of_bias = groups.gather(_total(grad, groups.dims))
    slope, shift = (_average(_affine(each, weight, None), [2]) * scale / pixels for each in (of_weight, of_bias))
    of_input = grad * groups.spread(_affine(scale, weight, None)) - deviation * groups.spread(slope * scale)
    gradients = of_input - groups.spread(shift), of_weight.sum(0).reshape(-1), of_bias.sum(0).reshape(-1)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]
