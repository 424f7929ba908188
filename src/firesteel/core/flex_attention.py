"""Attention with a score function: the operators, and that function as plain data.

A `Formula` is a straight-line program on single numbers. It travels as the operators' string argument, so a graph
needs no subgraph for it, and a device makes a loop body of it. The Python kernels here serve every other back end.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

INPUTS = ("score", "batch", "head", "query", "key")
QUERY_TILE, KEY_TILE = 8, 32
"""`visible` has one flag for each tile of scores of this size. Where it is false, the formula gives only -inf."""

READ = "read"
"""An element of a table. Its arguments are the table's position, and an index for each of the table's dimensions."""


class Step(NamedTuple):
    """`operator` is `READ`, or a pointwise ATen overload such as "add.Tensor".

    An argument is a number, a string, None, a list, `{"dtype": name}`, or `{"value": n}` for the result of step `n`.
    The `INPUTS` count as the first steps.
    """

    operator: str
    dtype: str
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def overload(self) -> Any:
        return functools.reduce(getattr, self.operator.split("."), torch.ops.aten)


class Formula(NamedTuple):
    """The results are the new score and, for a backward pass, its derivative with respect to the old one."""

    steps: list[Step]
    results: list[int]

    @classmethod
    def parse(cls, text: str) -> "Formula":
        steps, results = json.loads(text)
        return cls([Step(*step) for step in steps], results)

    def __str__(self) -> str:
        return json.dumps(self)

    def run(self, inputs: Sequence[T], apply: Callable[[Step, list[Any], dict[str, Any]], T]) -> list[T]:
        values = list(inputs)

        def given(arg: Any) -> Any:
            if isinstance(arg, dict):
                return values[arg["value"]] if "value" in arg else getattr(torch, arg["dtype"])
            return [*map(given, arg)] if isinstance(arg, list) else arg

        for step in self.steps:
            values.append(apply(step, given(step.args), {name: given(arg) for name, arg in step.kwargs.items()}))
        return [values[number] for number in self.results]

    def evaluate(self, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
        """On tensors that broadcast. None has no dimensions, because such a one counts for less in type promotion."""

        def apply(step: Step, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
            if step.operator == READ:
                position, *indices = args
                result = torch.ops.aten.index(tables[position], indices) if indices else tables[position]
            else:
                result = step.overload.overloadpacket(*args, **kwargs)
            return (result if result.dim() else result.view(1)).to(getattr(torch, step.dtype))

        return self.run(inputs, apply)


def _scores(query: Tensor, key: Tensor, tables: Sequence[Tensor], formula: str, scale: float) -> list[Tensor]:
    products = query.float() @ _for_each_head(key, query).mT * scale
    shapes = [[-1] + [1] * (3 - dim) for dim in range(4)]
    positions = [torch.arange(size, device=query.device).view(shape) for size, shape in zip(products.shape, shapes)]
    return [each.expand_as(products) for each in Formula.parse(formula).evaluate([products, *positions], tables)]


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    return (scores - logsumexp.masked_fill(logsumexp == -math.inf, 0).unsqueeze(-1)).exp()


def _forward_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, tables: Sequence[Tensor], formula: str, scale: float
) -> tuple[Tensor, Tensor]:
    (scores,), (output, logsumexp) = _scores(query, key, tables, formula, scale), _forward_results(query)
    logsumexp.copy_(scores.logsumexp(-1))
    return output.copy_(_weights(scores, logsumexp) @ _for_each_head(value, query)), logsumexp


def _backward_results(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, (query, key, value)))


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    tables: Sequence[Tensor],
    formula: str,
    scale: float,
    output: Tensor,
    logsumexp: Tensor,
    grad_output: Tensor,
    grad_logsumexp: Tensor,
) -> tuple[Tensor, ...]:
    scores, slopes = _scores(query, key, tables, formula, scale)
    weights, grad = _weights(scores, logsumexp), grad_output.float()
    mean = (grad * output).sum(-1) - grad_logsumexp
    grad_products = weights * (grad @ _for_each_head(value, query).mT - mean.unsqueeze(-1)) * slopes * scale
    shared = grad_products.mT @ query.float(), weights.mT @ grad
    totals = grad_products @ _for_each_head(key, query), *(g.unflatten(1, (key.shape[1], -1)).sum(2) for g in shared)
    return tuple(map(Tensor.copy_, _backward_results(query, key, value), totals))


_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_SHARED = "Tensor query, Tensor key, Tensor value, Tensor visible, Tensor[] tables, str formula, float scale"
_LIBRARY.define(f"flex_attention({_SHARED}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"flex_attention_backward({_SHARED}, Tensor output, Tensor logsumexp, Tensor grad_output, Tensor grad_logsumexp)"
    " -> (Tensor, Tensor, Tensor)"
)
_LIBRARY.impl("flex_attention", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("flex_attention", _forward_results, "Meta")
_LIBRARY.impl("flex_attention_backward", _backward, "CompositeExplicitAutograd")
_LIBRARY.impl("flex_attention_backward", _backward_results, "Meta")
FORWARD, BACKWARD = torch.ops.firesteel.flex_attention.default, torch.ops.firesteel.flex_attention_backward.default
