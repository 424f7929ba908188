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
    """The results are the new score and, for a backward pass, its derivative with respect to the old one.

    For a table's gradient, the score is followed by what `table_terms` takes apart.
    """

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


def table_terms(results: Sequence[T], rank: int) -> list[Sequence[T]]:
    """For each read of a table: the new score's derivative with respect to that element, and then its indices."""
    return [results[start : start + rank + 1] for start in range(0, len(results), rank + 1)]


def _scores(query: Tensor, key: Tensor, tables: Sequence[Tensor], formula: str, scale: float) -> list[Tensor]:
    """The formula's results. The first is expanded to the whole matrix."""
    products = query.float() @ _for_each_head(key, query).mT * scale
    shapes = [[-1] + [1] * (3 - dim) for dim in range(4)]
    positions = [torch.arange(size, device=query.device).view(shape) for size, shape in zip(products.shape, shapes)]
    scores, *rest = Formula.parse(formula).evaluate([products, *positions], tables)
    return [scores.expand_as(products), *rest]


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    return (scores - logsumexp.masked_fill(logsumexp == -math.inf, 0).unsqueeze(-1)).exp()


def _softmax_backward(
    scores: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, grad_output: Tensor, grad_logsumexp: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights, and the gradient of the scores."""
    weights, grad = _weights(scores, logsumexp), grad_output.float()
    mean = (grad * output).sum(-1) - grad_logsumexp
    return weights, weights * (grad @ _for_each_head(value, output).mT - mean.unsqueeze(-1))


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
    weights, grad_scores = _softmax_backward(scores, value, output, logsumexp, grad_output, grad_logsumexp)
    grad_products = grad_scores * slopes * scale
    shared = grad_products.mT @ query.float(), weights.mT @ grad_output.float()
    totals = grad_products @ _for_each_head(key, query), *(g.unflatten(1, (key.shape[1], -1)).sum(2) for g in shared)
    return tuple(map(Tensor.copy_, _backward_results(query, key, value), totals))


def _table_backward_result(*args: Any) -> Tensor:
    return torch.empty_like(args[-1], memory_format=torch.contiguous_format)


def _table_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    tables: Sequence[Tensor],
    formula: str,
    scale: float,
    *rest: Tensor,
) -> Tensor:
    *saved, table = rest
    scores, *results = _scores(query, key, tables, formula, scale)
    _, grad_scores = _softmax_backward(scores, value, *saved)
    total = table.new_zeros(table.shape, dtype=torch.float32)
    for term, *indices in table_terms(results, table.dim()):
        added = (grad_scores * term).sum_to_size(torch.broadcast_shapes(*(index.shape for index in indices)))
        total = total.index_put_(tuple(indices), added, accumulate=True) if indices else total + added
    return total.to(table.dtype)


_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_SHARED = "Tensor query, Tensor key, Tensor value, Tensor visible, Tensor[] tables, str formula, float scale"
_LIBRARY.define(f"flex_attention({_SHARED}) -> (Tensor, Tensor)")
_SAVED = "Tensor output, Tensor logsumexp, Tensor grad_output, Tensor grad_logsumexp"
_LIBRARY.define(f"flex_attention_backward({_SHARED}, {_SAVED}) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(f"flex_attention_table_backward({_SHARED}, {_SAVED}, Tensor table) -> Tensor")
_LIBRARY.impl("flex_attention", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("flex_attention", _forward_results, "Meta")
_LIBRARY.impl("flex_attention_backward", _backward, "CompositeExplicitAutograd")
_LIBRARY.impl("flex_attention_backward", _backward_results, "Meta")
_LIBRARY.impl("flex_attention_table_backward", _table_backward, "CompositeExplicitAutograd")
_LIBRARY.impl("flex_attention_table_backward", _table_backward_result, "Meta")
FORWARD, BACKWARD = torch.ops.firesteel.flex_attention.default, torch.ops.firesteel.flex_attention_backward.default
TABLE_BACKWARD = torch.ops.firesteel.flex_attention_table_backward.default
