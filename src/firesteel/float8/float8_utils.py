"""The scaling helpers of float8_experimental and torchao."""

import torch
from torch import Tensor

from firesteel.float8.casts import FORMAT_MAX, amax_of, reduce_amax, saturate, scale_for
from firesteel.float8.config import ScalingGranularity
from firesteel.float8.float8_tensor import dequantize
from firesteel.float8.stored_scales import world

E4M3_MAX_POS = FORMAT_MAX[torch.float8_e4m3fn]
E5M2_MAX_POS = FORMAT_MAX[torch.float8_e5m2]


def tensor_to_amax(
    x: Tensor,
    distributed_reduction: bool = False,
    *,
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE,
    axiswise_dim: int | None = None,
) -> Tensor:
    granularity = ScalingGranularity(scaling_granularity)
    if granularity is ScalingGranularity.TENSORWISE:
        amax = amax_of(x.detach())
    elif granularity is ScalingGranularity.AXISWISE and axiswise_dim is not None:
        amax = x.detach().abs().amax(axiswise_dim, keepdim=True).float()
    else:
        raise ValueError("an amax is tensorwise, or axiswise with an axiswise_dim")
    return reduce_amax(amax, world() if distributed_reduction else ())


def amax_to_scale(
    amax: Tensor,
    float8_dtype: torch.dtype,
    orig_dtype: torch.dtype | bool | None = None,
    round_scales_to_power_of_2: bool = False,
) -> Tensor:
    """`orig_dtype` changes nothing: casts widen to float32 before they scale. torchao has the flag in its place."""
    rounding = "power_of_2" if round_scales_to_power_of_2 or orig_dtype is True else "none"
    return scale_for(amax.detach(), float8_dtype, rounding)


def tensor_to_scale(
    x: Tensor,
    float8_dtype: torch.dtype,
    *,
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE,
    axiswise_dim: int | None = None,
    round_scales_to_power_of_2: bool = False,
) -> Tensor:
    amax = tensor_to_amax(x, scaling_granularity=scaling_granularity, axiswise_dim=axiswise_dim)
    return amax_to_scale(amax, float8_dtype, round_scales_to_power_of_2)


def to_fp8_saturated(x: Tensor, float8_dtype: torch.dtype) -> Tensor:
    return saturate(x, float8_dtype)


@torch.no_grad()
def compute_error(x: Tensor, y: Tensor) -> Tensor:
    """The ratio of the signal `x` to the noise `x - y`, in dB."""
    signal = dequantize(x).float()
    return 20 * torch.log10(signal.norm() / (signal - dequantize(y).float()).norm())
