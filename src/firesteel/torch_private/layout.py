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


_FIRST_FIELD = 16  # of a `TensorImpl`, after its virtual table and its reference counts
_MOST_INLINE_DIMENSIONS = 5


def _words(address: int, end: int) -> list[int]:
    return list((ctypes.c_uint64 * (end // 8)).from_address(address))


@functools.cache
def _probed_offsets() -> tuple[int, int] | None:
    """Of autograd's record in a `TensorImpl`, and of the length in a `StorageImpl`. None for an unknown layout."""
    with torch.inference_mode(False):
        sample = torch.empty(3000, dtype=torch.float32, device="cpu").as_strided((2, 3, 4, 5, 6), (7, 8, 9, 10, 11), 12)
        plain = torch.empty(1, dtype=torch.float32, device="cpu")
        before, end = _words(plain._cdata, key_set_offset()), key_set_offset()
        after = _words(plain.requires_grad_()._cdata, end)
    made = [8 * place for place, (old, new) in enumerate(zip(before, after)) if new and not old]
    storage = sample.untyped_storage()._cdata
    if len(made) != 1 or not {*range(2, 13), storage} <= set(_words(sample._cdata, end)[_FIRST_FIELD // 8 :]):
        return None
    lengths = _words(storage, 64)
    return (made[0], 8 * lengths.index(12000)) if 12000 in lengths else None


def metadata_words(tensor: torch.Tensor) -> tuple[list[int], bool] | None:
    """Addresses of the words that settle a dense tensor's dtype, device, keys, sizes, strides and length of storage.

    Each lies in an object that an earlier one points to. The flag says that they settle `requires_grad` too.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
        if not is_dense or tensor.dim() > _MOST_INLINE_DIMENSIONS or (offsets := _probed_offsets()) is None:
            return None
        impl, storage = tensor._cdata, torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    fields = range(impl + _FIRST_FIELD, impl + key_set_offset() + 8, 8)
    has_record = ctypes.c_uint64.from_address(impl + offsets[0]).value
    return [id(tensor) + tensor_handle_offset(), *fields, storage + offsets[1]], not has_record
