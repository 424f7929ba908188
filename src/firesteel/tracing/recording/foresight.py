"""Conditions on counters. An optimizer keeps its step in a tensor, and branches on a formula of it.

A test that needs only a few operations on such inputs is computed among the guards, before the graph runs.
"""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from firesteel.core.expressions import Binding, Expression, call, expression_of
from firesteel.core.guards import Condition, attempt
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC
from firesteel.torch_private import fakes
from firesteel.torch_private.sizes import hint_of
from firesteel.tracing.recording.tape import Node

if TYPE_CHECKING:
    # A circle of types only: the caller passes the recorder.
    from firesteel.tracing.recording.recorder import Recorder

aten = torch.ops.aten

_MOST_OPERATIONS = 64
_ERRORS = (ArithmeticError, ValueError, TypeError, RuntimeError)
_ADDITIONS = (aten.add.Tensor, aten.add.Scalar, aten._foreach_add.Tensor, aten._foreach_add.Scalar)


class _Unforeseeable(Exception):
    pass


class _Foresight:
    """Gives nodes their present values, and the expressions that compute them from the inputs."""

    def __init__(self, rec: "Recorder") -> None:
        self._rec = rec
        self._known: dict[Node | None, tuple[object, Expression]] = {
            tensor.node: (real, tensor.read) for real, tensor in rec.inputs.by_identity.values() if _is_counter(real)
        }
        self._operations = 0

    def value(self, node: object) -> tuple[object, Expression]:
        if type(node) is not Node:
            return node, expression_of(node)
        if node not in self._known:
            self._operations += 1
            if self._operations > _MOST_OPERATIONS:
                raise _Unforeseeable
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Node) -> tuple[object, Expression]:
        symbols = self._rec.tape.symbols
        if type(node.result) in (torch.SymInt, torch.SymFloat) and symbols.is_backed(node.result):
            return hint_of(node.result), symbols.expression(node.result)
        function, args = self._operation(node)
        values, reads = zip(*map(self.value, args))
        with fakes.plain_kernels():
            value = attempt(function, _ERRORS, None, *values)
        return value, Binding(f"foreseen_{node.serial}", call(attempt, function, _ERRORS, None, *reads))

    def _operation(self, node: Node) -> tuple[Callable[..., object], Sequence[object]]:
        """Arithmetic on numbers, or what optimizers do to a counter: add to it, alone or in a list, and read it."""
        if node.op is aten._local_scalar_dense.default:
            return _item, node.args
        if isinstance(node.result, SYMBOLIC) and node.args and not any(type(n.result) is Spec for n in node.inputs):
            return node.op, node.args
        whole = node.args[0] if node.op is operator.getitem else node
        if whole.op in _ADDITIONS and whole.kwargs in ({}, {"alpha": 1}) and len(whole.args) == 2:
            counter, amount = whole.args
            if type(amount) is Node and (constant := self._rec.dispatcher.evaluate(amount)) is not None:
                amount = constant
            return operator.add, (counter if whole is node else counter[node.args[1]], amount)
        raise _Unforeseeable


def _item(tensor: torch.Tensor) -> object:
    return tensor.item()


def _is_counter(tensor: torch.Tensor) -> bool:
    with fakes.plain_kernels():
        is_number = type(tensor) is torch.Tensor and tensor.dim() == 0 and tensor.is_cpu
        return is_number and tensor.is_floating_point() and not tensor.requires_grad


def foresee(rec: "Recorder", condition: torch.SymBool) -> bool | None:
    """The present outcome, which becomes a condition of the graph, or None if it takes more than counters to tell."""
    if rec.tape.block is not rec.tape.top:
        return None
    try:
        outcome, read = _Foresight(rec).value(rec.tape.operand(condition))
    except _Unforeseeable:
        return None
    if type(outcome) is not bool:
        return None
    rec.inputs.conditions.append((None, Condition(read.is_(outcome), f"a test on a counter comes out {outcome}")))
    return outcome
