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


def plain_parts(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The plain tensors inside a wrapper that lists them, each with its path from `name`. Otherwise there are none."""
    listed = getattr(tensor, "__tensor_flatten__", None) if is_wrapper(tensor) else None
    inner = [(f"{name}.{field}", getattr(tensor, field)) for field in (listed()[0] if listed else ())]
    return [part for path, held in inner for part in plain_parts(path, held) or [(path, held)]]
