"""Where native code finds a tensor inside its Python object."""

import ctypes
import functools

import torch

_LARGEST_IMPL = 208
_UNKNOWN = f"the tensor objects of torch {torch.__version__} have a layout that firesteel does not know"


@functools.cache
def tensor_handle_offset() -> int:
    """The offset of the `at::Tensor`, whose address is the handle that PyTorch's stable C functions take."""
    sample = torch.empty(0, device="cpu")
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, 8):
        if ctypes.c_uint64.from_address(id(sample) + offset).value == sample._cdata:
            return offset
    raise RuntimeError(_UNKNOWN)


@functools.cache
def key_set_offset() -> int:
    """The offset of the dispatch keys in a `TensorImpl`. They tell its layout, device type, negation and so on."""
    samples = [torch.empty(0, device="cpu"), torch.empty(0, device="meta")]
    for offset in range(0, _LARGEST_IMPL, 8):
        words = [ctypes.c_uint64.from_address(sample._cdata + offset).value for sample in samples]
        if words == [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]:
            return offset
    raise RuntimeError(_UNKNOWN)
