"""Records `flex_attention` as one operator, with its score and mask functions as a `Formula`.

The functions are traced on single numbers. Whatever in them depends on none of their arguments stays in the graph, and
reaches the formula as a table. PyTorch's tables of blocks are not read, as eager does not read them: the tiles to skip
are found from the mask function itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core import flex_attention as flex
from firesteel.core.flex_attention import Formula, Step
from firesteel.core.layout import Spec
from firesteel.core.loop_body.tensors import dtype_name
from firesteel.core.size import SYMBOLIC, identity
from firesteel.core.trees import mapped
from firesteel.operators import lookup
from firesteel.operators.decomposing import expand, find_decomposition
from firesteel.torch_private import autograd
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import has_value
from firesteel.tracing.recording.recorder import Recorder
from firesteel.tracing.recording.tape import Node, ancestors

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


class _NoFormula(Exception):
    """The functions do more than compute with numbers and read elements of tensors."""


class _FormulaWriter:
    def __init__(self, rec: Recorder, inputs: Sequence[Node], tables: list[Node]) -> None:
        self._rec, self._inputs, self._tables = rec, inputs, tables
        self._numbers = {node: number for number, node in enumerate(inputs)}
        self._steps: list[Step] = []

    def formula(self, *results: Node) -> Formula:
        return Formula(self._steps, [self._value(node)["value"] for node in results])

    def _varies(self, node: Node) -> bool:
        first = self._inputs[0].serial
        return any(each in self._inputs for each in ancestors([node], stop=lambda each: each.serial < first))

    def _value(self, node: Node) -> dict[str, int]:
        if node not in self._numbers:
            self._numbers[node] = self._add(node)
        return {"value": self._numbers[node]}

    def _add(self, node: Node) -> int:
        entry = lookup(node.op)
        if isinstance(node.result, SYMBOLIC) and not self._varies(node):
            dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32}.get(type(node.result), torch.bool)
            node = self._rec.tape.call(aten.scalar_tensor.default, node, dtype=dtype)
        if type(node.result) is not Spec or node.result.sizes or node.result.dtype.is_complex:
            raise _NoFormula
        if not self._varies(node) or node.op is aten.index.Tensor:
            step = Step(flex.READ, dtype_name(node.result.dtype), self._element(node), {})
        elif entry.aliases and not node.args[0].result.sizes and node.args[0].result.dtype == node.result.dtype:
            return self._value(node.args[0])["value"]
        elif entry.has_loops and (
            entry.fuses_pointwise or entry.fills_with is not None or entry.op is aten._to_copy.default
        ):
            options = {name: self._argument(arg) for name, arg in node.kwargs.items() if name not in _PLACEMENT}
            name = str(node.op).removeprefix("aten.")
            step = Step(name, dtype_name(node.result.dtype), self._argument(node.args), options)
        else:
            return self._value(self._decomposed(node))["value"]
        self._steps.append(step)
        return len(flex.INPUTS) + len(self._steps) - 1

    def _element(self, node: Node) -> list[Any]:
        """The arguments of a `READ`, for `table[i, j]` or `table[i][j]`."""
        indices: list[Any] = []
        while self._varies(node):
            if node.op is aten.select.int and node.args[1] == 0 and type(node.args[2]) is int:
                found = [self._rec.tape.call(aten.scalar_tensor.default, node.args[2], dtype=torch.int64)]
            elif node.op is aten.index.Tensor:
                found = node.args[1]
            else:
                raise _NoFormula
            if any(index is None or index.result.dtype not in (torch.int64, torch.int32) for index in found):
                raise _NoFormula
            node, indices = node.args[0], [*map(self._value, found), *indices]
        if node.result.is_empty or len(indices) != len(node.result.sizes):
            raise _NoFormula
        if node not in self._tables:
            self._tables.append(node)
        return [self._tables.index(node), *indices]

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [*map(self._argument, arg)]
        if isinstance(arg, torch.dtype):
            return {"dtype": dtype_name(arg)}
        if type(arg) is not Node and not isinstance(arg, bool | int | float | str | None):
            raise _NoFormula
        return self._value(arg) if type(arg) is Node else arg

    def _decomposed(self, node: Node) -> Node:
        if find_decomposition(node.op) is None:
            raise _NoFormula
        dispatcher = self._rec.dispatcher
        args, kwargs = mapped(lambda a: dispatcher.fakes_for(a) if type(a) is Node else a, (node.args, node.kwargs))
        result = expand(node.op, *args, **kwargs)
        if not has_value(result):
            raise _NoFormula
        return dispatcher.read(result.to(node.result.dtype))


def flex_attention(
    rec: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_of: Callable[..., Any],
    is_visible: Callable[..., Any],
    scale: float,
) -> tuple[Tensor, Tensor] | None:
    """The output and its log-sum-exp. None if the call needs the whole matrix of scores, as in eager."""
    tensors = query, key, value
    if not all(has_value(t) and t.device.type == "cpu" and t.dtype == query.dtype in _DTYPES for t in tensors):
        return None
    if identity(value.shape[3]) != identity(query.shape[3]) or any(0 in map(identity, t.shape) for t in tensors):
        return None
    tape, dispatcher = rec.tape, rec.dispatcher
    fallible, effects, writes = len(tape.fallible), len(tape.block.effects), len(dispatcher.memory.journal)
    kinds = [torch.float32] + [torch.int64] * 4
    inputs = [tape.placeholder(dispatcher.read(rec.call(torch.empty, ((),), {"dtype": k})).result) for k in kinds]
    score, *position = map(dispatcher.fakes_for, inputs)
    mask, modified = is_visible(*position), score_of(score, *position)
    if len(tape.block.effects) != effects or any(
        storage.root_serial < inputs[0].serial for storage, *_ in dispatcher.memory.journal[writes:]
    ):
        raise Unsupported("unsupported-operator", "a function of flex_attention writes, asserts or draws numbers")
    usable = has_value(mask) and has_value(modified) and mask.dtype == torch.bool and not modified.requires_grad
    differentiates = usable and torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    tracked = score_of(score.requires_grad_(), *position) if differentiates else None

    def formulas() -> tuple[Formula, Formula, Formula, list[Tensor]]:
        tables: list[Node] = []
        results = [torch.where(mask, modified.detach().float(), -math.inf)]
        if tracked is not None:
            slope = None
            if tracked.requires_grad:
                (slope,) = autograd.run_engine([tracked], [torch.ones_like(tracked)], [score], True, False, True)
            results.append(torch.where(mask, 0.0 if slope is None else slope, 0.0))
        wanted = [[dispatcher.read(result) for result in each] for each in ([mask], results[:1], results)]
        shown, forward, backward = (_FormulaWriter(rec, inputs, tables).formula(*nodes) for nodes in wanted)
        return shown, forward, backward, [*map(dispatcher.fakes_for, tables)]

    try:
        found = rec.call(formulas, (), {}) if usable else None
    except _NoFormula:
        found = None
    del tape.fallible[fallible:]  # The kernel checks its own indices.
    return found and rec.call(_record, (query, key, value, rec.decide(scale), *found), {})


def _record(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    shown: Formula,
    forward: Formula,
    backward: Formula,
    tables: list[Tensor],
) -> tuple[Tensor, Tensor]:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    key, value = (each.expand(batch, -1, -1, -1) for each in (key, value))

    def tiles(count: int, size: int) -> Tensor:
        """A last tile that is not full repeats its last position."""
        return (torch.arange((count + size - 1) // size)[:, None] * size + torch.arange(size)).clamp(max=count - 1)

    rows, columns = tiles(queries, flex.QUERY_TILE)[:, None, :, None], tiles(keys, flex.KEY_TILE)[:, None]
    places = torch.arange(batch).view(-1, 1, 1, 1, 1, 1), torch.arange(heads).view(-1, 1, 1, 1, 1), rows, columns
    (mask,) = shown.evaluate([rows, *places], tables)  # A mask ignores the first input, which is the score.
    visible = mask[(None,) * (6 - mask.dim())].any((4, 5)).expand(batch, heads, rows.shape[0], columns.shape[0])
    return _Attention.apply(query, key, value, visible, tables, (str(forward), str(backward)), float(scale))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        *tensors, tables, (forward, backward), scale = args
        output, logsumexp = flex.FORWARD(*tensors, tables, forward, scale)
        ctx.save_for_backward(*tensors, output, logsumexp)
        ctx.settings = tables, backward, scale
        return output, logsumexp

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("unsupported-operator", "the gradient of flex_attention cannot be differentiated again")
        *tensors, output, logsumexp = ctx.saved_tensors
        return *flex.BACKWARD(*tensors, *ctx.settings, output, logsumexp, *grads), None, None, None, None
