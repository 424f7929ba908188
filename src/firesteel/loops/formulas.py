"""Makes a loop body of a score function, with the operators' own lowerings."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.core import ir
from firesteel.core.flex_attention import READ, Formula, Step, table_terms
from firesteel.core.layout import Layout
from firesteel.core.loop_body.indexing import Index, Variable
from firesteel.core.loop_body.program import Address, CannotLower, Value
from firesteel.core.loop_body.tensors import Body, Buffer, View, dtype_name
from firesteel.loops.calls import ScalarArguments
from firesteel.loops.emission import emit_kernel
from firesteel.loops.nests import Level, Nest
from firesteel.operators import lookup
from firesteel.operators.site import Element, Position, Site
from firesteel.torch_private.schemas import positional

SCORES, SLOPES, GRADIENT = "scores", "slopes", "gradient"
_ANY_EXTENT = 1 << 60
_CPU = torch.device("cpu")


class _ScalarBody(Body):
    """Each tensor of a formula has one element, which is a value of this body."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Buffer, Value] = {}

    def hold(self, value: Value) -> View:
        buffer = Buffer("", value.dtype, _CPU, (), ())
        self._values[buffer] = value
        return buffer.whole

    def read(self, view: View, position: Position = (), mask: Value | None = None) -> Value:
        if view.buffer not in self._values:
            raise CannotLower
        return self._values[view.buffer]


class _ScalarSite(Site):
    def __init__(self, body: _ScalarBody, step: Step) -> None:
        super().__init__(step.operator, _CPU, [Layout(step.dtype, (), ())], itertools.repeat(""))
        self._body = body

    def compute(self, element: Element, into: View | None = None) -> View:
        return self._body.hold(element(self._body, ()).to(into.dtype if into else self.dtype))


def check_formula(text: str, tables: Sequence[torch.Tensor], gradient: torch.Tensor | None = None) -> None:
    """Raises `CannotLower` if an operator has no loop body. A device asks while PyTorch can still take the call."""

    def layout(example: torch.Tensor) -> ir.KernelLayout:
        return ir.KernelLayout(dtype_name(example.dtype), (1,) * example.dim(), (1,) * example.dim(), 0)

    formula_kernel(Formula.parse(text), [*map(layout, tables)], False, None if gradient is None else layout(gradient))


def formula_kernel(
    formula: Formula, tables: Sequence[ir.KernelLayout], along_queries: bool, gradient: ir.KernelLayout | None = None
) -> tuple[ir.Kernel, list[str | int], list[ir.Scalar]]:
    """A kernel that rewrites a row of `SCORES`, and multiplies one of `SLOPES` by the formula's derivative.

    Given the layout of a table's `gradient`, it instead adds `SLOPES` times each of the formula's terms to `GRADIENT`.

    Its loops are over the batch, the head, rows and columns; the columns are keys or queries. Returned with it are its
    buffers, as those names or as positions among `tables`, and its scalars, which are sizes from the tables' layouts.
    """
    body, levels = _ScalarBody(), [Level(Variable(_ANY_EXTENT), _ANY_EXTENT) for _ in range(4)]
    batch, head, row, column = (Index({level.variable: 1}) for level in levels)
    dtypes: dict[str | int, str] = dict.fromkeys((SCORES, SLOPES, GRADIENT), "float32")
    dtypes.update({position: table.dtype for position, table in enumerate(tables)})
    buffers = {role: Buffer("", dtype, _CPU, (_ANY_EXTENT,), (1,)) for role, dtype in dtypes.items()}

    def size(known: ir.KernelSize) -> Value:
        return body.index(known) if isinstance(known, int) else body.emit("scalar", "int64", attr=ir.size_text(known))

    def load(role: str | int, index: Index) -> Value:
        return body.emit("load", dtypes[role], attr=Address(buffers[role], index))

    def locate(table: ir.KernelLayout, indices: Sequence[View]) -> Index:
        offset = size(table.offset)
        for index, extent, stride in zip(indices, map(size, table.sizes), map(size, table.strides)):
            given = body.read(index).to("int64")
            place = (given < 0).where(given + extent, given)
            body.check(inside := (place >= 0) & (place < extent), ir.INDEX_ERROR)
            offset += inside.where(place, 0) * stride
        return offset.as_index(_ANY_EXTENT)

    def apply(step: Step, args: list[Any], kwargs: dict[str, Any]) -> View:
        if step.operator == READ:
            return body.hold(load(args[0], locate(tables[args[0]], args[1:])))
        lower = lookup(step.overload).lowering
        assert lower is not None
        given, named = positional(step.overload, args, kwargs)
        return lower(_ScalarSite(body, step), *given, **named)

    position = (batch, head, column, row) if along_queries else (batch, head, row, column)
    score, *rest = formula.run([*map(body.hold, [load(SCORES, column), *map(body.index, position)])], apply)
    if gradient is None:
        slopes = [(SLOPES, load(SLOPES, column) * body.read(slope)) for slope in rest]
        for role, value in ((SCORES, body.read(score)), *slopes):
            body.emit("store", "float32", value, attr=Address(buffers[role], column))
    else:
        for term, *indices in table_terms(rest, len(gradient.sizes)):
            place = Address(buffers[GRADIENT], locate(gradient, indices))
            body.emit("accumulate", "float32", load(SLOPES, column) * body.read(term), attr=place)
    scalars = ScalarArguments()
    kernel, used = emit_kernel(Nest(levels, [], frozenset(), frozenset(), body.instructions, ()), scalars)
    roles = {buffer: role for role, buffer in buffers.items()}
    return kernel, [roles[buffer] for buffer in used], [ir.Scalar(int(text[1:])) for text in scalars.texts]
