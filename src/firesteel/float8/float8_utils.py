"""The scaling helpers of float8_experimental."""

import torch
from torch import Tensor

from firesteel.float8.casts import FORMAT_MAX, amax_of, reduce_amax, saturate, scale_for
from firesteel.float8.float8_tensor import dequantize
from firesteel.float8.stored_scales import world

E4M3_MAX_POS = FORMAT_MAX[torch.float8_e4m3fn]
E5M2_MAX_POS = FORMAT_MAX[torch.float8_e5m2]


def tensor_to_amax(x: Tensor, distributed_reduction: bool = False) -> Tensor:
    return reduce_amax(amax_of(x.detach()), world() if distributed_reduction else ())


def amax_to_scale(amax: Tensor, float8_dtype: torch.dtype, orig_dtype: torch.dtype | None = None) -> Tensor:
    """`orig_dtype` changes nothing: casts widen to float32 before they scale."""
    return scale_for(amax.detach(), float8_dtype)


def tensor_to_scale(x: Tensor, float8_dtype: torch.dtype) -> Tensor:
    return scale_for(tensor_to_amax(x), float8_dtype)


def to_fp8_saturated(x: Tensor, float8_dtype: torch.dtype) -> Tensor:
    return saturate(x, float8_dtype)


@torch.no_grad()
def compute_error(x: Tensor, y: Tensor) -> Tensor:
    """The ratio of the signal `x` to the noise `x - y`, in dB."""
    signal = dequantize(x).float()
    return 20 * torch.log10(signal.norm() / (signal - dequantize(y).float()).norm())
