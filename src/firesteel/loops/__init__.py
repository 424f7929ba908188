"""Lowers ATen graphs to fused loops, for any device."""

from typing import Any


def lowers(operator: Any) -> bool:
    """Whether calls of this overload become loops or views. A few unusual calls of it may still run in PyTorch."""
    from firesteel.operators import find_lowering
    from firesteel.torch_private.schemas import is_operator, makes_tensors

    return is_operator(operator) and find_lowering(operator) is not None and makes_tensors(operator)
