"""Checks the tensors that a backward graph is about to read, since the user can change them after the forward."""

from typing import NamedTuple

import torch

from firesteel.runtime.autograd import support
from firesteel.torch_private.subclasses import is_wrapper, plain


class SavedLayout(NamedTuple):
    """What a graph takes for granted of a tensor. It cares about the offset only if it has an `as_strided`."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...]
    offset: int | None
    is_conj: bool
    is_neg: bool


def layout_of(tensor: torch.Tensor, with_offset: bool) -> SavedLayout:
    offset = tensor.storage_offset() if with_offset else None
    return SavedLayout(tensor.shape, tensor.dtype, tensor.device, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg())


def _extent(shape: torch.Size, stride: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride))


def check_memory(*tensors: torch.Tensor) -> None:
    """Even a tensor that only we hold may share a storage that has been resized."""
    for tensor in tensors:
        needs = tensor.nbytes if tensor.is_contiguous() else _extent(tensor.shape, tensor.stride()) * tensor.itemsize
        if needs and (offset := tensor.storage_offset()):
            needs += offset * tensor.itemsize
        if (has := tensor.untyped_storage().nbytes()) < needs:
            raise RuntimeError(
                f"a tensor of size {list(tensor.shape)} is needed for gradient computation, but its storage was "
                f"resized to {has} bytes after the forward pass"
            )


def was_swapped(tensor: torch.Tensor | None, alias: torch.Tensor) -> bool:
    """Whether `tensor` has been given other data since `alias` was made from it."""
    if tensor is None:
        return False
    if type(tensor) is not torch.nn.Parameter and type(tensor) is not torch.Tensor:
        tensor = plain(tensor)
    try:
        return tensor.dtype is not alias.dtype or not tensor.is_set_to(alias)
    except RuntimeError:  # it is on another device, or has no storage
        return True


def fit(tensor: torch.Tensor, layout: SavedLayout, may_copy: bool = True) -> torch.Tensor:
    """The values of `tensor` in `layout`, copied if they lie otherwise."""
    if is_wrapper(tensor) or tensor.is_nested or (tensor.shape, tensor.dtype, tensor.device) != layout[:3]:
        raise _changed(f"{tensor.dtype} {list(tensor.shape)} {type(tensor).__name__} on {tensor.device}", layout)
    if tensor.layout is torch.strided:
        tensor = support.readable(tensor)
        check_memory(tensor)
        if layout_of(tensor, layout.offset is not None) == layout:
            return tensor
    else:
        tensor = tensor.to_dense()
    if may_copy and not layout.is_neg:
        offset = layout.offset or 0
        memory = tensor.new_empty(offset + _extent(layout.shape, layout.stride))
        copy = memory.as_strided(layout.shape, layout.stride, offset)
        copy = copy.conj() if layout.is_conj else copy
        support.overwrite(copy, tensor.detach())
        # Elements that share an address in the layout must be equal.
        if memory.numel() - offset == copy.numel() and 0 not in layout.stride or _same_values(copy, tensor):
            return copy
    raise _changed(f"tensor with strides {list(tensor.stride())}", layout)


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _changed(found: str, layout: SavedLayout) -> RuntimeError:
    return RuntimeError(
        f"a tensor needed for gradient computation was {layout.dtype} {list(layout.shape)} with strides "
        f"{list(layout.stride)} on {layout.device} in the forward pass, and is now a {found}. Its `.data` was "
        "replaced, or a saved-tensor hook unpacked something else than it packed"
    )
