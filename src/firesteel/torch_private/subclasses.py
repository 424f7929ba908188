"""Tensor subclasses."""

import torch
from torch._subclasses.fake_tensor import FakeTensor


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class runs the operators on it, by `__torch_dispatch__`."""
    kind = type(tensor)
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A differentiable alias of a subclass's tensor, on which no `__torch_function__` runs."""
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)
