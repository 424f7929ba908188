"""What a lowering works with: one call of an operator, and ways to describe its results as loops.

A lowering is `function(site, *args, **kwargs)`, with tensors as `View`s. It returns a view for each result, or raises
`CannotLower`, which discards all that it made and leaves the call to PyTorch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from firesteel.core.graphs import OperatorUse
from firesteel.core.ir import COMBINERS
from firesteel.core.layout import Layout, dense_strides, is_dense, same_strides, stride_order
from firesteel.core.loop_body.indexing import ZERO, Index, counters
from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type
from firesteel.core.loop_body.tensors import Body, Buffer, Loop, View
from firesteel.core.size import Size, hint, product

Position = Sequence[Index]
Element = Callable[[Body, Position], Value]


_LONGEST_UNROLLED_REDUCTION = 4


class Site:
    """`results` are as eager makes them. If `pinned`, their strides and aliasing can be seen, and must be eager's."""

    def __init__(
        self,
        operator: str,
        device: torch.device,
        results: Sequence[Layout[Size, str]],
        names: Iterator[str],
        pinned: bool = False,
        operands: Sequence[View] = (),
        seed: View | None = None,
        source: tuple[str, int] | None = None,
    ) -> None:
        self.operator, self.use = operator, OperatorUse(operator, source)
        self.device = device
        self.results = results
        self.pinned = pinned
        self.seed = seed
        self.order: Sequence[int] | None = None  # of the dimensions, if the only result's readers all want one
        self.loops: list[Loop] = []
        self._names = names
        self._operands = operands

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.results[0].sizes

    def allocate(self, dtype: str, sizes: Sequence[Size], strides: Sequence[Size] | None = None) -> View:
        strides = dense_strides(sizes) if strides is None else strides
        return Buffer(next(self._names), dtype, self.device, tuple(sizes), tuple(strides)).whole

    def output(self, which: int = 0) -> View:
        """Room for a result, in eager's layout unless a device wants another, or has put an operand in another."""
        eager = self.results[which]
        dtype, sizes, strides = eager.dtype, eager.sizes, eager.strides
        if self.pinned:
            return self.allocate(dtype, sizes, strides)
        orders = [stride_order(operand.strides) for operand in self._operands if _leads(operand, sizes)]
        if not (order := self.order or next(iter(orders), None)):
            return self.allocate(dtype, sizes, dense_strides(sizes, stride_order(strides)))
        result = self.allocate(dtype, sizes, dense_strides(sizes, order))
        result.buffer.relaid = not same_strides(sizes, result.strides, strides)
        return result

    def loop(
        self,
        sizes: Sequence[Size],
        target: Buffer,
        run: Callable[[Body, Position], None],
        reduced: Sequence[int] = (),
        ordered: Sequence[int] = (),
    ) -> Position:
        variables, position = counters(sizes)
        if 0 not in sizes:
            body = Body()
            run(body, position)
            loop = Loop(variables, body.instructions, target, self.device, (self.use,))
            by_dim = dict(zip([dim for dim, size in enumerate(sizes) if size != 1], variables))
            loop.reduced = tuple(by_dim[dim] for dim in reduced if dim in by_dim)
            loop.ordered = tuple(by_dim[dim] for dim in ordered if dim in by_dim)
            self.loops.append(loop)
            target.writers.append(loop)
        return position

    def write(self, view: View, element: Element) -> Position:
        """Fills part of a buffer that several loops write."""
        return self.loop(view.sizes, view.buffer, lambda body, at: body.write(view, at, element(body, at)))

    def compute(self, element: Element, into: View | None = None) -> View:
        """The tensor of `element(body, position)`, cast to the dtype of `into`, by default the first result."""
        into = into or self.output()
        into.buffer.position = self.write(into, element)
        into.buffer.simple = 0 not in into.sizes and is_dense(into.sizes, into.strides)
        return into

    def copy(self, source: View, into: View | None = None) -> View:
        return self.compute(lambda body, at: body.read(source, at), into)

    def reduce(self, kind: str, sizes: Sequence[Size], dims: Sequence[int], element: Element, into: View) -> View:
        """Reduces `element` over `dims` of `sizes`. `into` may have those dimensions with size 1, or lack them."""
        kept = [dim for dim in range(len(sizes)) if dim not in dims]
        slots = range(len(sizes)) if len(into.sizes) == len(sizes) else kept
        count = product(sizes[dim] for dim in dims)
        if count == 0:
            raise CannotLower

        def widened(body: Body, at: Position) -> Value:
            value = element(body, at)
            return value.to(arithmetic_type(value.dtype))

        def unrolled(body: Body, at: Position) -> Value:
            position = dict(zip(slots, at))
            total = None
            for steps in itertools.product(*[range(hint(sizes[dim])) for dim in dims]):
                position.update({dim: ZERO + step for dim, step in zip(dims, steps)})
                value = widened(body, [position[dim] for dim in range(len(sizes))])
                if total is None:
                    total = value + 0 if kind == "sum" else value  # A sum of -0.0 is 0.0.
                else:
                    total = total.apply(COMBINERS[kind], value)
            assert total is not None
            return total

        def looped(body: Body, at: Position) -> None:
            value = widened(body, at)
            how = {"sum": "max", "prod": "min"}.get(kind, kind) if value.dtype == "bool" else kind
            total = body.emit("reduce", value.dtype, value, attr=how)
            body.write(into, [ZERO if dim in dims else at[dim] for dim in slots], total)

        if isinstance(count, int) and count <= _LONGEST_UNROLLED_REDUCTION:
            return self.compute(unrolled, into)
        self.loop(sizes, into.buffer, looped, reduced=dims)
        into.buffer.simple = is_dense(into.sizes, into.strides)
        return into

    def scan(self, kind: str, dim: int, element: Element, into: View) -> View:
        """Each element of `into` combines `element` along `dim`, up to and including its own position."""
        if not into.sizes or into.sizes[dim] == 1:
            return self.compute(element, into)

        def looped(body: Body, at: Position) -> None:
            value = element(body, at)
            wide = arithmetic_type(value.dtype)
            body.write(into, at, body.emit("scan", wide, value.to(wide), attr=kind))

        self.loop(into.sizes, into.buffer, looped, reduced=[dim])
        into.buffer.simple = 0 not in into.sizes and is_dense(into.sizes, into.strides)
        return into


def _leads(operand: View, sizes: Sequence[Size]) -> bool:
    """Whether a result of these sizes is to follow the operand's layout."""
    if not operand.buffer.relaid or len(operand.sizes) != len(sizes) or 0 in operand.strides:
        return False
    return all((own == 1) <= (size == 1) for own, size in zip(operand.sizes, sizes))


def wrap(dim: int, rank: int) -> int:
    return dim % max(rank, 1)
