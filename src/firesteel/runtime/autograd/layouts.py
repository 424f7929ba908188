"""Checks the tensors that a backward graph is about to read, since the user can change them after the forward."""

import torch

from firesteel.core.layout import Layout, span
from firesteel.runtime.autograd import support
from firesteel.torch_private import autograd
from firesteel.torch_private.subclasses import is_wrapper, plain

SavedLayout = Layout[int, torch.dtype]


def layout_of(tensor: torch.Tensor, with_offset: bool) -> SavedLayout:
    """What a graph takes for granted of a tensor. It cares about the offset only if it has an `as_strided`."""
    offset = int(tensor.storage_offset()) if with_offset else 0
    return Layout(tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.device, tensor.is_conj(), tensor.is_neg())


def check_memory(*tensors: torch.Tensor) -> None:
    """Even a tensor that only we hold may share a storage that has been resized."""
    for tensor in tensors:
        needs = tensor.nbytes if tensor.is_contiguous() else span(tensor.shape, tensor.stride()) * tensor.itemsize
        if needs and (offset := tensor.storage_offset()):
            needs += int(offset) * tensor.itemsize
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


def fit(tensor: torch.Tensor, layout: SavedLayout, with_offset: bool, may_copy: bool = True) -> torch.Tensor:
    """The values of `tensor` in `layout`, copied if they lie otherwise."""
    expected = layout.sizes, layout.dtype, layout.device
    if is_wrapper(tensor) or tensor.is_nested or (tensor.shape, tensor.dtype, tensor.device) != expected:
        raise _changed(f"{tensor.dtype} {list(tensor.shape)} {type(tensor).__name__} on {tensor.device}", layout)
    if tensor.layout is torch.strided:
        tensor = tensor if type(tensor) is torch.Tensor else plain(tensor)
        tensor = tensor.clone() if autograd.is_zero_tensor(tensor) else tensor
        check_memory(tensor)
        if layout_of(tensor, with_offset) == layout:
            return tensor
    else:
        tensor = tensor.to_dense()
    if may_copy and not layout.neg:
        memory = tensor.new_empty(layout.offset + span(layout.sizes, layout.strides))
        copy = memory.as_strided(layout.sizes, layout.strides, layout.offset)
        copy = copy.conj() if layout.conj else copy
        support.overwrite(copy, tensor.detach())
        # Elements that share an address in the layout must be equal.
        if memory.numel() - layout.offset == copy.numel() and 0 not in layout.strides or _same_values(copy, tensor):
            return copy
    raise _changed(f"tensor with strides {list(tensor.stride())}", layout)


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _changed(found: str, layout: SavedLayout) -> RuntimeError:
    return RuntimeError(
        f"a tensor needed for gradient computation was {layout.dtype} {list(layout.sizes)} with strides "
        f"{list(layout.strides)} on {layout.device} in the forward pass, and is now a {found}. Its `.data` was "
        "replaced, or a saved-tensor hook unpacked something else than it packed"
    )
