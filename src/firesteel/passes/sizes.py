"""Turns a symbolic number back into nodes that compute it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from firesteel.passes.values import SYMBOLIC, value
from firesteel.torch_private.rewriting import expression
from firesteel.torch_private.sizes import constant_of, operands_of

aten = torch.ops.aten

_STAY_SYMBOLIC = {
    *(operator.add, operator.mul, operator.floordiv, operator.mod, operator.truediv, operator.pow),
    *(torch.sym_max, torch.sym_min, torch.sym_float, math.trunc, math.floor, math.ceil),
}
"""The functions that can be called on symbolic numbers, to find a new node's value, without fixing them."""


class UnknownNumber(Exception):
    """No node in reach yields the number, nor the symbols that it is made of."""


class Sizes:
    """Remembers where in a graph each symbolic number can be had. `emit(target, args, val)` adds a node."""

    def __init__(self, emit: Callable[[Any, tuple[Any, ...], Any], fx.Node]) -> None:
        self._emit = emit
        self.sources: dict[Any, tuple[fx.Node, Any, int, Any]] = {}

    def observe(self, node: fx.Node) -> None:
        """Notes the numbers that `node` offers to the nodes after it."""
        val = value(node)
        if isinstance(val, SYMBOLIC):
            self._offer(val, node, None, 0)
        elif isinstance(val, torch.Tensor) and val.layout == torch.strided:
            for query, numbers in ((aten.sym_size.int, val.shape), (aten.sym_stride.int, val.stride())):
                for dim, number in enumerate(numbers):
                    if type(number) is not int:
                        self._offer(number, node, query, dim)

    def _offer(self, number: Any, node: fx.Node, query: Any, dim: int) -> None:
        expr = expression(number)
        known = self.sources.get(expr)
        # The forward must not come to depend on the backward.
        if known is None or (known[0].meta.get("backward") and not node.meta.get("backward")):
            self.sources[expr] = (node, query, dim, number)

    def build(self, expr: Any, backward: bool) -> Any:
        """A node or a constant with the value of a sympy expression."""
        if (constant := constant_of(expr)) is not None:
            return constant
        if expr in self.sources:
            node, query, dim, number = self.sources[expr]
            if backward or not node.meta.get("backward"):
                return node if query is None else self._emit(query, (node, dim), number)
        function, parts = operands_of(expr)
        if function is None or function not in _STAY_SYMBOLIC:
            raise UnknownNumber(str(expr))
        operands = [self.build(part, backward) for part in parts]
        apply = functools.partial(self._apply, function)
        return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = function(*fx.node.map_arg(operands, value))
        return self._emit(function, operands, result) if isinstance(result, SYMBOLIC) else result
