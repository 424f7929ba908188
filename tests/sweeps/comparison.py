"""What a caller can observe of tensors, and whether two such observations agree."""

import torch

PRECISION = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-9}


class Mismatch(Exception):
    """Its text starts with the kind of difference, and a colon."""


def require(condition, kind, detail):
    if not condition:
        raise Mismatch(f"{kind}: {detail}")


def _strides(tensor):
    """Those that lead anywhere."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return None
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def compare_layouts(got, want, where):
    require(isinstance(got, torch.Tensor), "type", f"{where} is a {type(got).__name__}")
    require(got.dtype == want.dtype, "dtype", f"{where} is {got.dtype}, not {want.dtype}")
    require(got.shape == want.shape, "shape", f"{where} is {list(got.shape)}, not {list(want.shape)}")
    if _strides(got) != _strides(want):
        raise Mismatch(f"strides: {where} has {got.stride()}, not {want.stride()}, at sizes {list(want.shape)}")


def compare_values(got, want, where, rtol, atol):
    if not (want.is_floating_point() or want.is_complex()) or want.dtype.itemsize == 1:
        rtol = atol = 0
    if want.dtype.itemsize == 1:
        got, want = got.float(), want.float()
    if got.layout == torch.strided and got.dtype == want.dtype != torch.complex32 and torch.equal(got, want):
        return
    try:
        torch.testing.assert_close(got.detach(), want.detach(), rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        raise Mismatch(f"value: {where}: {' '.join(str(error).split())}") from None


def sharing(tensors):
    """For each tensor: the first one that it is, the first whose memory it shares, and how far from that it starts."""
    tensors = [t for t in tensors if isinstance(t, torch.Tensor) and t.layout == torch.strided and t.numel()]
    pattern = []
    for tensor in tensors:
        same = next(index for index, other in enumerate(tensors) if other is tensor)
        memory = tensor.untyped_storage().data_ptr()
        first = next(index for index, other in enumerate(tensors) if other.untyped_storage().data_ptr() == memory)
        pattern.append((same, first, tensor.data_ptr() - tensors[first].data_ptr()))
    return pattern
