"""The score function of `flex_attention` inside the attention routines: its loop body, and the tiles that it hides."""

from collections.abc import Sequence
from typing import NamedTuple

from firesteel.core import ir
from firesteel.core.flex_attention import KEY_TILE, QUERY_TILE, Formula
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.fused import without_extents
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, Field, Slots, TensorArgument, at
from firesteel.devices.cpu.gemm.packing import Strided
from firesteel.devices.cpu.kernels.body import BodyEmitter
from firesteel.devices.cpu.kernels.memory import KernelFrame
from firesteel.devices.cpu.kernels.plan import LoopPlan
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I8, I32, I64, PTR, Index, IRValue, ceil_div
from firesteel.loops.formulas import SCORES, SLOPES, formula_kernel


class ScoreTile(NamedTuple):
    """Float32 rows of scaled products, which become scores. In a backward pass, `slopes` has rows like them."""

    scores: Field
    slopes: Field
    stride: Field
    batch: Field
    head: Field
    first_row: Field
    rows: Field
    first_column: Field
    columns: Field


class ScoreFunction(NamedTuple):
    """`arguments` is the address of slots: an error code, the tables' addresses and the scalars."""

    function: Field = 0
    arguments: Field = 0
    visible: Strided = Strided()  # its lines are heads, and its depth is tiles of queries
    visible_stride: Field = 0  # between tiles of keys

    def apply(self, builder: Builder, tile: ScoreTile) -> None:
        native.invoke(builder, self.function, self.arguments.to(PTR), native.write(builder, tile))

    def error(self, builder: Builder) -> IRValue:
        return builder.load(I32, self.arguments.to(PTR))

    def span(
        self, batch: IRValue, head: IRValue, query: IRValue, queries: Index, key: IRValue, keys: IRValue
    ) -> tuple[IRValue, IRValue]:
        """The first and the end of the keys, counted from `key`, that any of these queries may see; else (0, 0)."""
        builder = key.builder
        first, end = builder.variable(key + keys), builder.variable(key)
        with builder.loop(query // QUERY_TILE, ceil_div(query + queries, QUERY_TILE)) as row:
            flags = self.visible.address(1, batch, head, row)
            with builder.loop(key // KEY_TILE, ceil_div(key + keys, KEY_TILE)) as column:
                with builder.when(builder.load(I8, at(flags, self.visible_stride, column)).ne(0)):
                    first.set(builder.min(first.get(), column * KEY_TILE))
                    end.set(builder.max(end.get(), (column + 1) * KEY_TILE))
        stop = builder.min(end.get() - key, keys)
        return builder.min(builder.max(first.get() - key, 0), stop), stop


def compile_formula(
    formula: str, tables: Sequence[ir.KernelLayout], first_table: int, along_queries: bool, target: Target
) -> tuple[Field, Slots]:
    """The `function` and `arguments` of a `ScoreFunction`. `first_table` is a position among a routine's buffers."""
    kernel, buffers, scalars = formula_kernel(Formula.parse(formula), tables, along_queries)
    addresses = [TensorArgument(first_table + role) if isinstance(role, int) else 0 for role in buffers]
    return native.compiled_for_use(_emit, target, kernel, tuple(buffers)), Slots((0, *addresses, *scalars))


def _emit(module: Module, kernel: ir.Kernel, buffers: tuple[str | int, ...]) -> None:
    kernel = without_extents(kernel)
    with module.function(ENTRY, [PTR, PTR]) as builder:
        slots, tile = builder.arguments[0], native.read(builder, ScoreTile, builder.arguments[1])
        addresses = [builder.load(PTR, slots, 1 + position) for position in range(len(buffers))]
        scalars = [builder.load(I64, slots, 1 + len(buffers) + position) for position in range(len(kernel.scalars))]
        body = BodyEmitter(KernelFrame(builder, addresses, scalars, slots), kernel, LoopPlan(3, module.target.lanes))
        with body.at(0, tile.batch), body.at(1, tile.head):
            body.hoist()
            with builder.loop(0, tile.rows) as row, body.at(2, tile.first_row + row):
                for role, start in ((SCORES, tile.scores), (SLOPES, tile.slopes)):
                    if role in buffers:  # The kernel counts columns from the first of the whole matrix.
                        addresses[buffers.index(role)] = at(start, ELEMENT, row * tile.stride - tile.first_column)
                body.hoist()
                body.sweep(3, tile.first_column, tile.first_column + tile.columns, body.iteration)
