"""NumPy's elementwise functions and Python's operators on arrays, as PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import numpy
import torch

from firesteel.capture.arrays.dtypes import TO_NUMPY, as_array, operand, refusal, sample, torch_dtype

Tensor = torch.Tensor


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer that is divided by zero gives zero."""
    return lambda a, b: divide(a, b) if a.is_floating_point() else divide(a, b.masked_fill(b == 0, 1)) * (b != 0)


_SAME_NAME = """
    add subtract multiply divide negative reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p logaddexp absolute
    sin cos tan sinh cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh hypot deg2rad rad2deg floor ceil
    trunc maximum minimum fmax fmin copysign greater greater_equal less less_equal not_equal isnan isinf isfinite
    signbit logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor matmul
"""
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{"equal": torch.eq, "invert": torch.bitwise_not, "rint": torch.round, "fabs": torch.abs, "power": torch.pow},
    **{"positive": torch.clone, "radians": torch.deg2rad, "degrees": torch.rad2deg, "float_power": torch.pow},
    **{name: _dividing(getattr(torch, name)) for name in ("floor_divide", "remainder", "fmod")},
    "conjugate": lambda x: x.conj_physical() if x.is_complex() else x.clone(),
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}

# For each special method of an array, without its `r` or `i`: the ufunc's name.
SPECIAL_METHODS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or"},
    **{"xor": "bitwise_xor", "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}


def apply(name: str, *given: Any, out: Tensor | None = None, dtype: Any = None) -> Tensor:
    """The ufunc of this name. Its operands are cast as for the loop that NumPy would choose."""
    ufunc = getattr(numpy, name, None)
    if ufunc is None or name not in _OPERATORS or len(given) != ufunc.nin:
        raise refusal(f"{name} of {len(given)} operands")
    operands = [*map(operand, given)]
    kinds = [TO_NUMPY[x.dtype] if isinstance(x, Tensor) else type(sample(x)) for x in operands]
    kinds = [numpy.dtype(bool) if kind is bool else kind for kind in kinds]
    chosen = {} if dtype is None else {"signature": (*[None] * ufunc.nin, numpy.dtype(dtype))}
    *cast, result = map(
        torch_dtype, ufunc.resolve_dtypes((*kinds, out if out is None else sample(out).dtype), **chosen)
    )
    tensors: list[Any] = [*map(as_array, operands, cast)]
    if name == "power" and type(given[1]) in (int, float) and (result.is_floating_point or given[1] >= 0):
        tensors[1] = given[1]
    elif name in ("power", "reciprocal") and not (result.is_floating_point or result.is_complex):
        raise refusal("an integer to a power that may be negative")
    found = _OPERATORS[name](*tensors).to(result)
    return found if out is None else out.copy_(found)
