"""Tensors during lowering: strided views of buffers, and the loops that would fill those buffers.

Every operator's result gets a buffer and a layout. Most buffers never get memory: their loop is inlined into its
readers, or fused with them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from firesteel.core.graphs import OperatorUse
from firesteel.core.ir import ITEM_SIZES, Instruction
from firesteel.core.layout import same_strides
from firesteel.core.loop_body.indexing import ZERO, Index, Variable, combine, counters, unflatten
from firesteel.core.loop_body.program import Address, BodyBuilder, CannotLower, Value
from firesteel.core.size import Size, hint, product

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Buffer:
    """`external` memory is an input's, a constant's or a library call's; any other is filled by `writers`, in order.

    A `simple` buffer is dense, and has one writer that stores each element once, at `position`. An `opaque` one holds
    what kernels cannot read, such as complex numbers.
    """

    name: str
    dtype: str
    device: torch.device
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    external: bool = False
    opaque: bool = False
    simple: bool = False
    relaid: bool = False  # whether its layout differs from eager's, in which case pointwise readers follow it
    position: Sequence[Index] = ()
    writers: list["Loop"] = field(default_factory=list)

    @property
    def whole(self) -> "View":
        return View(self, self.sizes, self.strides, 0)

    @property
    def likely_bytes(self) -> int:
        return hint(product(self.sizes)) * ITEM_SIZES.get(self.dtype, 8)


class View(NamedTuple):
    buffer: Buffer
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        buffer = self.buffer
        return (
            self.sizes == buffer.sizes and self.offset == 0 and same_strides(self.sizes, self.strides, buffer.strides)
        )

    @property
    def likely_elements(self) -> int:
        """How many different elements it shows."""
        return hint(product(size for size, stride in zip(self.sizes, self.strides) if stride != 0))

    def address(self, position: Sequence[Index]) -> Index:
        return combine(position, self.strides, self.offset)

    def locate(self, position: Sequence[Index]) -> Sequence[Index]:
        """The position in the dense buffer of a position in this view."""
        if self.is_whole:
            return position
        # Divisions simplify by the ranges of the view's own dimensions, which a masked `position` may exceed.
        _, own = counters(self.sizes)
        actual = bind(own, position)
        found = unflatten(self.address(own), self.buffer.sizes, self.buffer.strides)
        return [index.substitute(actual) for index in found]

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "View":
        sizes = replace_at(self.sizes, dim, length)
        strides = replace_at(self.strides, dim, self.strides[dim] * step)
        return View(self.buffer, sizes, strides, self.offset + start * self.strides[dim])

    def permute(self, dims: Sequence[int]) -> "View":
        sizes, strides = (tuple(values[dim] for dim in dims) for values in (self.sizes, self.strides))
        return View(self.buffer, sizes, strides, self.offset)


class Read(NamedTuple):
    """The attribute of a load until inlining has decided whether the buffer exists."""

    view: View
    position: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class Loop:
    """A program run for all values of `variables`; its last instruction stores to `target`.

    With `reduced` variables, the value stored is that of a `reduce`, or of a `scan` along the only one. Along
    `ordered` ones stores may collide.
    """

    variables: list[Variable]
    instructions: list[Instruction]
    target: Buffer
    device: torch.device
    operators: tuple[OperatorUse, ...]
    reduced: tuple[Variable, ...] = ()
    ordered: tuple[Variable, ...] = ()

    @property
    def likely_iterations(self) -> int:
        return hint(product(variable.extent for variable in self.variables))

    @property
    def reads(self) -> list[Any]:
        return [instruction.attr for instruction in self.instructions if instruction.op == "load"]

    @property
    def scans(self) -> bool:
        return bool(self.reduced) and any(instruction.op == "scan" for instruction in self.instructions)

    @property
    def checks(self) -> bool:
        return any(instruction.op == "check" for instruction in self.instructions)


class Body(BodyBuilder):
    """The program of one operator's loop."""

    def read(self, view: View, position: Sequence[Index], mask: Value | None = None) -> Value:
        """One element, broadcasting as PyTorch does. Where `mask` is false the value is undefined."""
        if view.buffer.opaque or 0 in view.sizes:
            raise CannotLower
        trailing = position[len(position) - len(view.sizes) :]
        own = tuple([ZERO if size == 1 else index for size, index in zip(view.sizes, trailing)])
        return self.emit("load", view.dtype, *([] if mask is None else [mask]), attr=Read(view, own))

    def write(self, view: View, position: Sequence[Index], value: Value, op: str = "store") -> None:
        self.emit(op, view.dtype, value.to(view.dtype), attr=Address(view.buffer, view.address(position)))


def bind(own: Sequence[Index], actual: Sequence[Index]) -> dict[Variable, Index]:
    """The substitution that takes `counters` to an actual position."""
    return {
        variable: index
        for counter, index in zip(own, actual)
        for variable in counter.terms
        if isinstance(variable, Variable)
    }


def replace_at(values: Sequence[T], dim: int, *new: T) -> tuple[T, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
