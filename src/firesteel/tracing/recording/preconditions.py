"""Checks the preconditions of an operator: what its kernel requires of its operands' sizes.

Generated loops trust these. Each becomes a guard, or for a size that depends on data a guess: if it turns out wrong the
call runs uncompiled, and gives eager's result or eager's error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core.layout import dense_strides
from firesteel.core.size import identity
from firesteel.core.trees import mapped
from firesteel.operators import lookup
from firesteel.torch_private.rewriting import Operator
from firesteel.torch_private.sizes import hint_of
from firesteel.tracing.recording.errors import GUESS
from firesteel.tracing.recording.memory import value_of
from firesteel.tracing.recording.tape import Tape

aten = torch.ops.aten


def require(tape: Tape, op: Operator, args: Sequence[Any]) -> None:
    if (rule := lookup(op).precondition) is None:
        return
    for condition in rule(
        tape.inference.result, *mapped(lambda a: value_of(a).spec if isinstance(a, torch.Tensor) else a, args)
    ):
        if type(condition) is not bool and not tape.symbols.is_backed(condition):
            tape.symbols.check(condition, GUESS)
        elif not condition:
            raise RuntimeError(f"the sizes of the operands of {op} do not fit")


def with_plain_ones(tape: Tape, view: Callable[..., torch.Tensor], operand: Any) -> Any:
    """Later stages broadcast only a plain 1. So a size such as `n // 2` is fixed where it is 1, as an input's is."""
    if isinstance(operand, torch.Tensor) and (spec := value_of(operand).spec).symbolic:
        for dim, size in enumerate(spec.sizes):
            if isinstance(size, int) or type(identity(size)) is int:
                continue
            if tape.symbols.known(size == 1) if hint_of(size) is None else hint_of(size) == 1 and bool(size == 1):
                spec = spec.viewed((*spec.sizes[:dim], 1, *spec.sizes[dim + 1 :]), spec.strides, spec.offset)
                operand = view(aten.slice.Tensor, operand, dim, 0, 1, spec=spec)
    return operand


def with_small_sizes(tape: Tape, view: Callable[..., torch.Tensor], operand: Any) -> Any:
    """A view in which each size with a large expression has a symbol of its own, for results to be built from."""
    if isinstance(operand, torch.Tensor) and (spec := value_of(operand).spec).symbolic:
        symbols = tape.symbols
        for dim, size in enumerate(spec.sizes):
            if symbols.is_backed(size) and (small := symbols.bounded(size, is_size=True)) is not size:
                sizes = (*spec.sizes[:dim], small, *spec.sizes[dim + 1 :])
                strides = dense_strides(sizes, spec.order) if spec.is_dense() else spec.strides
                spec = spec.viewed(sizes, strides, spec.offset)
                operand = view(aten.slice.Tensor, operand, dim, 0, small, spec=spec)
    return operand
