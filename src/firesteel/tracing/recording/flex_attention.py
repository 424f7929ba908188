"""Records `flex_attention` as one operator, with its score and mask functions as a `Formula`.

The functions are traced on single numbers. Whatever in them depends on none of their arguments stays in the graph, and
reaches the formula as a table. PyTorch's tables of blocks are not read, as eager does not read them: the tiles to skip
are found from the mask function itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.core import flex_attention as flex
from firesteel.core.flex_attention import Formula, Step
from firesteel.core.layout import Spec
from firesteel.core.loop_body.tensors import dtype_name
from firesteel.core.size import SYMBOLIC, identity
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.operators.decomposing import expand, find_decomposition
from firesteel.torch_private import autograd
from firesteel.torch_private import flex_attention as private
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import has_value
from firesteel.tracing.recording.recorder import Recorder
from firesteel.tracing.recording.tape import Node, ancestors

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DEVICES = ("cpu", "cuda")
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


class _NoFormula(Exception):
    """The functions do more than compute with numbers and read elements of tensors."""


def _varies(node: Node, inputs: Sequence[Node]) -> bool:
    first = inputs[0].serial
    return any(each in inputs for each in ancestors([node], stop=lambda each: each.serial < first))


class _LearnedTables:
    """Finds the tensors that require grad, where a score function combines them with its arguments.

    Each is replaced by a leaf there. So the derivative with respect to one table holds no part that passes through
    another, even if that was computed from it.
    """

    def __init__(self, rec: Recorder, inputs: Sequence[Node]) -> None:
        self._rec, self._inputs = rec, inputs
        self.tables: list[Tensor] = []
        self.leaves: list[Tensor] = []

    def call(self, function: Callable[..., Any], *args: Tensor) -> Any:
        before, self._rec.substitute = self._rec.substitute, self._substitute
        try:
            return function(*args)
        finally:
            self._rec.substitute = before

    def varies(self, arg: object) -> bool:
        return has_value(arg) and _varies(self._rec.dispatcher.read(arg), self._inputs)

    def _substitute(self, args: Any) -> Any:
        return mapped(self._leaf, args) if torch.is_grad_enabled() and any(map(self.varies, leaves(args))) else args

    def _leaf(self, arg: Any) -> Any:
        if not has_value(arg) or not arg.requires_grad or self.varies(arg) or any(arg is each for each in self.leaves):
            return arg
        for table, leaf in zip(self.tables, self.leaves):
            if table is arg:
                return leaf
        self.tables.append(arg)
        self.leaves.append(arg.detach().requires_grad_())
        return self.leaves[-1]


def _require_linear_backward(rec: Recorder, result: Tensor) -> None:
    """The kernels multiply a gradient by a derivative. A hook or a user's backward may do anything to it."""
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node in rec.hooked or private.has_own_backward(node):
                raise _NoFormula
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]


def _scattered(gradient: Node) -> list[list[Node]]:
    """A table's gradient for one score, as single numbers that are added to it, each followed by its indices."""
    if not gradient.result.sizes:
        return [[gradient]]
    if gradient.op is aten.add.Tensor and not gradient.kwargs:
        return [each for part in gradient.args for each in _scattered(part)]
    if not private.is_scatter(gradient.op):
        raise _NoFormula
    _, indices, values = gradient.args
    return [[term, *indices, *inner] for term, *inner in _scattered(values)]


class _Formulas(NamedTuple):
    shown: Formula
    forward: Formula
    backward: Formula
    tables: list[Tensor]
    learned: list[tuple[Tensor, Formula]]


class _FormulaWriter:
    def __init__(self, rec: Recorder, inputs: Sequence[Node], tables: list[Node]) -> None:
        self._rec, self._inputs, self._tables = rec, inputs, tables
        self._numbers = {node: number for number, node in enumerate(inputs)}
        self._steps: list[Step] = []
        self._device = inputs[0].result.device

    def formula(self, *results: Node) -> Formula:
        return Formula(self._steps, [self._value(node)["value"] for node in results])

    def _varies(self, node: Node) -> bool:
        return _varies(node, self._inputs)

    def _value(self, node: Node) -> dict[str, int]:
        if node not in self._numbers:
            self._numbers[node] = self._add(node)
        return {"value": self._numbers[node]}

    def _add(self, node: Node) -> int:
        entry = lookup(node.op)
        if isinstance(node.result, SYMBOLIC) and not self._varies(node):
            dtype = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32}.get(type(node.result), torch.bool)
            node = self._rec.tape.call(aten.scalar_tensor.default, node, dtype=dtype, device=self._device)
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
                options = {"dtype": torch.int64, "device": self._device}
                found = [self._rec.tape.call(aten.scalar_tensor.default, node.args[2], **options)]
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
    if not _suit_the_kernels(rec, *tensors):
        return None
    tape, dispatcher = rec.tape, rec.dispatcher
    fallible, effects, writes = len(tape.fallible), len(tape.block.effects), len(dispatcher.memory.journal)
    kinds = [{"dtype": dtype, "device": query.device} for dtype in [torch.float32] + [torch.int64] * 4]
    inputs = [tape.placeholder(dispatcher.read(rec.call(torch.empty, ((),), kind)).result) for kind in kinds]
    score, *position = map(dispatcher.fakes_for, inputs)
    mask, modified = is_visible(*position), score_of(score, *position)
    if len(tape.block.effects) != effects or any(
        storage.root_serial < inputs[0].serial for storage, *_ in dispatcher.memory.journal[writes:]
    ):
        raise Unsupported("unsupported-operator", "a function of flex_attention writes, asserts or draws numbers")
    learned = _LearnedTables(rec, inputs)
    usable = has_value(mask) and has_value(modified) and mask.dtype == torch.bool
    usable = usable and (learned.varies(modified) or not modified.requires_grad)
    differentiates = usable and torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, modified))
    tracked = learned.call(score_of, score.requires_grad_(), *position) if differentiates else None

    def formulas() -> _Formulas:
        tables: list[Node] = []

        def formula(*results: Tensor | Node) -> Formula:
            return _FormulaWriter(rec, inputs, tables).formula(*map(dispatcher.read, results))

        def if_shown(derivative: Tensor | None) -> Tensor:
            return torch.where(mask, 0.0 if derivative is None else derivative.float(), 0.0)

        hidden = torch.where(mask, modified.detach().float(), -math.inf)
        shown, forward, slope, for_tables = formula(mask), formula(hidden), None, []
        if tracked is not None and tracked.requires_grad:
            _require_linear_backward(rec, tracked)
            wanted = [score, *learned.leaves]
            slope, *gradients = autograd.run_engine([tracked], [torch.ones_like(tracked)], wanted, True, False, True)
            for table, gradient in zip(learned.tables, gradients):
                results: list[Tensor | Node] = []
                for term, *indices in [] if gradient is None else _scattered(dispatcher.read(gradient)):
                    results += [if_shown(dispatcher.fakes_for(term)), *indices]
                if results:
                    for_tables.append((table, formula(hidden, *results)))
        backward = forward if tracked is None else formula(hidden, if_shown(slope))
        return _Formulas(shown, forward, backward, [*map(dispatcher.fakes_for, tables)], for_tables)

    try:
        found = rec.call(formulas, (), {}) if usable else None
    except _NoFormula:
        found = None
    del tape.fallible[fallible:], tape.block.effects[effects:]  # The kernel checks its own indices.
    return found and rec.call(functools.partial(_record, found), (query, key, value, rec.decide(scale)), {})


def _suit_the_kernels(rec: Recorder, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The kernels check no sizes, and take a fixed number and width of heads."""
    tensors = query, key, value
    if not all(has_value(t) and t.dim() == 4 and t.device == query.device for t in tensors):
        return False
    if query.device.type not in _DEVICES or not query.dtype == key.dtype == value.dtype in _DTYPES:
        return False
    if any(0 in map(identity, t.shape) for t in tensors) or len({rec.decide(t.shape[3]) for t in tensors}) > 1:
        return False
    heads, key_heads, value_heads = (rec.decide(t.shape[1]) for t in tensors)
    return key_heads == value_heads and heads % key_heads == 0 and bool(rec.decide(key.shape[2] == value.shape[2]))


def _record(found: _Formulas, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    key, value = (each.expand(batch, -1, -1, -1) for each in (key, value))
    arange = functools.partial(torch.arange, device=query.device)
    # Beside tensors on a GPU, a function may read a single number that is on the CPU.
    tables = [table.to(query.device) for table in found.tables]
    learned = [table.to(query.device) for table, _ in found.learned]

    def tiles(count: int, size: int) -> Tensor:
        """A last tile that is not full repeats its last position."""
        return (arange((count + size - 1) // size)[:, None] * size + arange(size)).clamp(max=count - 1)

    rows, columns = tiles(queries, flex.QUERY_TILE)[:, None, :, None], tiles(keys, flex.KEY_TILE)[:, None]
    places = arange(batch).view(-1, 1, 1, 1, 1, 1), arange(heads).view(-1, 1, 1, 1, 1), rows, columns
    (mask,) = found.shown.evaluate([rows, *places], tables)  # A mask ignores the first input, which is the score.
    visible = mask[(None,) * (6 - mask.dim())].any((4, 5)).expand(batch, heads, rows.shape[0], columns.shape[0])
    texts = [str(each) for each in (found.forward, found.backward, *(formula for _, formula in found.learned))]
    return _Attention.apply(query, key, value, visible, (tables, texts, float(scale)), *learned)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        tensors, (tables, (forward, *backwards), scale), learned = args[:4], args[4], args[5:]
        output, logsumexp = flex.FORWARD(*tensors, tables, forward, scale)
        ctx.save_for_backward(*tensors, output, logsumexp)
        ctx.settings = tables, backwards, scale, [table.detach() for table in learned]
        return output, logsumexp

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unsupported("unsupported-operator", "the gradient of flex_attention cannot be differentiated again")
        *tensors, output, logsumexp = ctx.saved_tensors
        tables, (backward, *for_tables), scale, learned = ctx.settings
        rest = scale, output, logsumexp, *grads
        of_tables = [flex.TABLE_BACKWARD(*tensors, tables, text, *rest, t) for text, t in zip(for_tables, learned)]
        return *flex.BACKWARD(*tensors, tables, backward, *rest), None, None, *of_tables
