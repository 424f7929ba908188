"""Memory with room at its end, for tensors that grow on each call, as a key-value cache does."""

import weakref

import torch

from firesteel.core.layout import dense_strides
from firesteel.torch_private.memory import empty_on_host, reinterpret

_LEAST_ROOM = 64

# For each such storage, a description of its longest tensor, and the length that it has room for.
_longest: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, int]]" = weakref.WeakKeyDictionary()


def grown(x: torch.Tensor, dim: int, length: int) -> tuple[torch.Tensor, int]:
    """A contiguous tensor that starts with `x` along `dim`, and its size there, which is at least `length`.

    It shares the memory of `x` if nothing has been put behind that yet. So no element that a tensor shows is written.
    """
    sizes, inference = list(x.shape), torch.is_inference_mode_enabled()
    longest, room = _longest.pop(x.untyped_storage(), (None, 0))  # Of two threads, only one gets it.
    fits = length <= room and longest == (dim, sizes, x.stride(), x.dtype, inference) and not x.storage_offset()
    sizes[dim] = room if fits else length + max(length // 2, _LEAST_ROOM)
    room, strides = sizes[dim], dense_strides(sizes)
    if fits:
        whole = reinterpret(x, tuple(sizes), strides, 0)
    else:
        whole = empty_on_host(tuple(sizes), strides, x.dtype)
        whole.narrow(dim, 0, x.shape[dim]).copy_(x.detach())
    sizes[dim] = length
    _longest[whole.untyped_storage()] = (dim, sizes, strides, x.dtype, inference), room
    return whole, room
