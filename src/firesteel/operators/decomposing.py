"""Finds and runs an operator's decomposition: a function with its signature that calls simpler operators.

A decomposition may return NotImplemented. It need not mind the strides of its results, or whether they are fresh. We
write one where PyTorch's table has none or differs from eager, and for common layers, since the table imports sympy.

Narrow floats are widened to float32 first, so that results round once as in eager. The entry's `dtypes` says more:

- "exact": it only moves, selects or makes values, so nothing is widened.
- "float": all operands must have one floating-point dtype. The kinds below are variants of this one.
- "norm": float32 parameters may stand beside a narrower input.
- "indexed": integer tensors are indices, and do not count.
- "moments": on the CPU it is widened to float64, in which eager accumulates.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from firesteel.core.registry import lookup
from firesteel.operators.foreach import foreach_formula
from firesteel.torch_private.rewriting import table_decomposition

_NARROW = (torch.float16, torch.bfloat16)
_FLOATS = (*_NARROW, torch.float32, torch.float64)


@functools.cache
def find_decomposition(target: object) -> Callable[..., Any] | None:
    entry = lookup(target)
    if entry.decomposition or entry.op is None or entry.written or entry.is_primitive:
        return entry.decomposition
    return table_decomposition(entry.op) if entry.from_table else foreach_formula(entry.op)


def expand(target: object, /, *args: Any, **kwargs: Any) -> Any:
    """Decomposes a call in the user's program, but declines dtypes that eager may reject."""
    function, kind = find_decomposition(target), lookup(target).dtypes
    assert function is not None
    leaves: list[object] = []
    fx.node.map_aggregate((args, kwargs), leaves.append)
    operands = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(t.is_complex() or t.is_quantized or t.layout != torch.strided for t in operands):
        return NotImplemented
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return NotImplemented
    if kind == "exact":
        return function(*args, **kwargs)
    if kind is not None and not _dtypes_agree(kind, operands):
        return NotImplemented
    wide = torch.float64 if kind == "moments" and operands[0].device.type == "cpu" else torch.float32
    args, kwargs = fx.node.map_aggregate((args, kwargs), functools.partial(_widen, wide))
    return function(*args, **kwargs)


def _dtypes_agree(kind: str, operands: list[torch.Tensor]) -> bool:
    dtypes = {t.dtype for t in operands if t.is_floating_point() or kind != "indexed"}
    if kind == "norm" and operands[0].dtype in _NARROW:
        dtypes.discard(torch.float32)
    return len(dtypes) == 1 and operands[0].dtype in dtypes and operands[0].dtype in _FLOATS


def _widen(dtype: torch.dtype, item: Any) -> Any:
    narrower = isinstance(item, torch.Tensor) and item.dtype in _FLOATS and item.dtype.itemsize < dtype.itemsize
    return item.to(dtype) if narrower else item
