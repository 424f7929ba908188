"""The `_foreach_` operators, which apply an operator to each tensor of a list."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firesteel.core.registry import define
from firesteel.torch_private.rewriting import Operator, schema

aten = torch.ops.aten

_SIZE_PRESERVING = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow powsum reciprocal round rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh trunc zero
"""
define(*[f"_foreach_{name}" for name in _SIZE_PRESERVING.split()], inference="miniature")

_PER_TENSOR: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, left, right, value=1: torch.addcmul(x, left, right, value=value),
    "addcdiv": lambda x, left, right, value=1: torch.addcdiv(x, left, right, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
    "copy": aten.copy,
}


def foreach_formula(op: Operator) -> Callable[..., Any] | None:
    """For a `_foreach_` operator, the plain one on each tensor in turn."""
    prefix, _, name = schema(op).name.partition("_foreach_")
    function = _PER_TENSOR.get(name) or getattr(torch, name, None)
    if prefix != "aten::" or function is None or op in (aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor):
        return None

    def each(*args: Any, **kwargs: Any) -> list[Tensor]:
        length = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
        columns = [arg if isinstance(arg, (list, tuple)) else [arg] * length for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return each
