"""Where native code finds a tensor inside its Python object."""

import ctypes
import functools

import torch


@functools.cache
def tensor_handle_offset() -> int:
    """The offset of the `at::Tensor`, whose address is the handle that PyTorch's stable C functions take."""
    sample = torch.empty(0)
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, 8):
        if ctypes.c_uint64.from_address(id(sample) + offset).value == sample._cdata:
            return offset
    raise RuntimeError(f"the tensor objects of torch {torch.__version__} have a layout that firesteel does not know")
