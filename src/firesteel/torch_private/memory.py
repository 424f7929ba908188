"""The cheapest ways to make a tensor, and to ask who holds a storage."""

from typing import Any

import torch

_allocators: Any = torch._C._dynamo.guards  # Plain C++ helpers: naming them imports and runs nothing of Dynamo.

empty_on_host = _allocators._empty_strided_cpu
"""`(sizes, strides, dtype)`: `torch.empty_strided` without the dispatcher."""

reinterpret = _allocators._reinterpret_tensor
"""`(tensor, sizes, strides, added offset)`: the same storage, unchecked, in what autograd takes for no view."""


def storage_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use it, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)
