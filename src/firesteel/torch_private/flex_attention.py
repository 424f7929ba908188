"""The parts of eager `flex_attention` that a trace runs too. Whoever called it has imported their modules."""

from typing import Any

import torch


def with_indexing(function: Any, *args: Any) -> Any:
    """Calls a score or mask function, in which `table[i]` must not ask for the value of `i`."""
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        return function(*args)


def is_scatter(op: object) -> bool:
    """Whether it is the backward of `table[i]` in such a function. Its arguments are sizes, indices and values."""
    return str(op) == "flex_lib.zeros_and_scatter.default"


def has_own_backward(node: object) -> bool:
    """Whether an autograd node is a user's `autograd.Function`. PyTorch has one of its own for `table[i]`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) and type(node).__name__ != "ModIndexBackward"


def unfused(*args: Any) -> Any:
    """Eager's own way, with the whole matrix of scores."""
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args)
