"""NumPy's dtypes and operands as PyTorch's. NumPy itself is asked for the dtype of every result."""

from typing import Any

import numpy
import torch

from firesteel.capture.values import SYMBOLS
from firesteel.core.trees import leaves, mapped
from firesteel.tracing.recording import Unsupported

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()
TO_TORCH: dict[numpy.dtype[Any], torch.dtype] = {numpy.dtype(name): getattr(torch, name) for name in _NAMES}
TO_NUMPY = {ours: theirs for theirs, ours in TO_TORCH.items()}

_NUMBERS = (bool, int, float, complex)


def refusal(what: str) -> Unsupported:
    return Unsupported("native-call", f"NumPy is asked for {what}, which a graph cannot do")


def torch_dtype(dtype: Any) -> torch.dtype:
    if (found := TO_TORCH.get(numpy.dtype(dtype))) is None:
        raise refusal(f"the dtype {numpy.dtype(dtype)}")
    return found


def is_number(value: object) -> bool:
    return type(value) in _NUMBERS or type(value) in SYMBOLS


def sample(value: Any) -> Any:
    """Something small that NumPy gives the same dtypes for: an array of one element, or a Python number."""
    if isinstance(value, torch.Tensor):
        return numpy.ones((), TO_NUMPY[value.dtype])
    return SYMBOLS[type(value)](1) if type(value) in SYMBOLS else value


def common_dtype(*operands: object) -> torch.dtype:
    return torch_dtype(numpy.result_type(*map(sample, operands)))


def operand(value: Any) -> Any:
    """A tensor, or a Python number, whose dtype yields to an array's."""
    return value if is_number(value) else as_array(value)


def as_array(value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A tensor for a tensor, a number, or nested sequences of these."""
    if isinstance(value, torch.Tensor):
        return value if dtype is None else value.to(dtype)
    value = [*value] if type(value) is range else value
    parts = leaves(value)
    if not all(is_number(part) or isinstance(part, torch.Tensor) for part in parts):
        raise refusal("an array of objects")
    dtype = dtype or torch_dtype(numpy.array(leaves(mapped(sample, value))).dtype)
    if all(type(part) in _NUMBERS for part in parts):
        return torch.tensor(numpy.array(value, TO_NUMPY[dtype]).tolist(), dtype=dtype, device="cpu")
    if is_number(value):
        if dtype.itemsize < 8 and not dtype.is_floating_point:
            return as_array(SYMBOLS[type(value)](value), dtype)  # NumPy refuses one that does not fit.
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")
    return torch.stack([as_array(item, dtype) for item in value])


def integers(value: Any) -> Any:
    """Sizes or axes, in which a NumPy integer may stand."""
    if isinstance(value, torch.Tensor):
        return tuple(map(integers, value)) if value.dim() else value.item()
    return tuple(map(integers, value)) if isinstance(value, tuple | list) else value


def as_tuple(value: Any) -> tuple[Any, ...]:
    found = integers(value)
    return found if type(found) is tuple else (found,)
