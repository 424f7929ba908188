"""The private PyTorch names that the CUDA back end needs. A build without CUDA lacks some, and never calls them."""

from typing import Any

import torch

current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
copy_each = torch._foreach_copy_


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors, and Python objects for the storage itself, keep it alive."""
    return torch._C._storage_Use_Count(storage._cdata)
