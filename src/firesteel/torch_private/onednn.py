"""The oneDNN kernels that PyTorch builds in without making them public."""

from collections.abc import Callable

import torch


def onednn_linear() -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor] | None:
    """`torch.nn.functional.linear` on contiguous float32 tensors, if this build of PyTorch has it."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return None
    operator = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs, weight, bias: operator(inputs, weight, bias, "none", [], "")
