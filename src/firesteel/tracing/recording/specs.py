"""The metadata of a tensor, as a hashable value."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def identity(number: Any) -> Any:
    """A hashable that is equal for numbers that are certainly equal."""
    if type(number) is int or not isinstance(number, SYMBOLIC):
        return number
    expr = number.node.expr
    return int(expr) if expr.is_Integer else expr


def simplest(number: Any) -> Any:
    """An int, if that is all that a SymInt has turned out to be."""
    return known if type(known := identity(number)) is int else number


def estimate(number: Any) -> int:
    """A size or stride as it is in this trace. It adds no guard, so it may steer layouts but never values."""
    return number if type(number) is int else number.node.shape_env.estimate(number.node.expr)


class Spec:
    """Sizes, strides and offset may be symbolic. Specs with equal `key`s are interchangeable."""

    __slots__ = ("size", "stride", "offset", "dtype", "device", "conj", "neg", "symbolic", "_key", "_keyed_at")

    def __init__(
        self,
        size: Sequence[Any],
        stride: Sequence[Any],
        offset: Any,
        dtype: torch.dtype,
        device: torch.device,
        conj: bool = False,
        neg: bool = False,
    ) -> None:
        self.size, self.stride, self.offset = tuple(map(simplest, size)), tuple(map(simplest, stride)), simplest(offset)
        self.dtype, self.device, self.conj, self.neg = dtype, device, conj, neg
        self.symbolic = any(type(n) is not int for n in (*self.size, *self.stride, self.offset))
        self._key = (self.size, self.stride, dtype, device, conj, neg, self.offset)
        self._keyed_at = -1

    @staticmethod
    def of(tensor: torch.Tensor, device: torch.device | None = None) -> "Spec":
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Spec(*geometry, tensor.dtype, device or tensor.device, tensor.is_conj(), tensor.is_neg())

    @property
    def key(self) -> tuple[Any, ...]:
        if not self.symbolic:
            return self._key
        # A key holds until one more symbol turns out to equal something else.
        if self._keyed_at != (replacements := len(next(self.numbers()).node.shape_env.replacements)):
            size, stride = tuple(map(identity, self.size)), tuple(map(identity, self.stride))
            self._key, self._keyed_at = (size, stride, *self._key[2:-1], identity(self.offset)), replacements
        return self._key

    def viewed(self, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> "Spec":
        return Spec(size, stride, offset, self.dtype, self.device, self.conj, self.neg)

    def specialised(self) -> "Spec":
        """The same with plain numbers, which become conditions of the program."""
        return self.viewed([*map(int, self.size)], [*map(int, self.stride)], int(self.offset))

    def dense(self, order: Sequence[int] | None = None) -> "Spec":
        """New memory of the same size and dtype, its dimensions nested in `order`, outermost first."""
        return Spec(self.size, dense_strides(self.size, order), 0, self.dtype, self.device)

    def same_layout(self, other: "Spec") -> bool:
        """Whether everything but the offset is certainly equal."""
        return self.key[:-1] == other.key[:-1]

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.size)), key=lambda d: (-estimate(self.stride[d]), -estimate(self.size[d]))))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements certainly fill their memory, nested in `order` (by default, in any order)."""
        wanted = dense_strides(self.size, self.order if order is None else order)
        return all(identity(n) == 1 or identity(a) == identity(b) for n, a, b in zip(self.size, self.stride, wanted))

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense(range(len(self.size)))

    @property
    def is_empty(self) -> bool:
        return any(identity(n) == 0 for n in self.size)

    @property
    def is_expanded(self) -> bool:
        return any(identity(step) == 0 and identity(n) not in (0, 1) for n, step in zip(self.size, self.stride))

    @property
    def may_overlap(self) -> bool:
        """Whether two elements could be at one address, going by the sizes of this trace."""
        reach = 0
        for step, n in sorted(zip(map(estimate, self.stride), map(estimate, self.size))):
            if n > 1 and step <= reach:
                return True
            reach += step * max(n - 1, 0)
        return False

    @property
    def extent(self) -> Any:
        """How many elements lie from the first to the last, both included."""
        return 0 if self.is_empty else 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride))

    def numbers(self) -> Iterator[Any]:
        """The symbolic numbers in it."""
        return (n for n in (*self.size, *self.stride, self.offset) if type(n) is not int)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.size)}@{list(self.stride)}+{self.offset}"


def dense_strides(size: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    strides: list[Any] = [1] * len(size)
    step = 1
    for dim in reversed(range(len(size)) if order is None else order):
        strides[dim] = step
        step = product(step, max(size[dim], 1) if type(size[dim]) is int else size[dim])
    return tuple(strides)


def product(a: Any, b: Any) -> Any:
    """`a * b` for sizes, at a fraction of the cost of SymInt's own."""
    if type(a) is int and type(b) is int:
        return a * b
    return (b if type(a) is int else a).node.shape_env.number(identity(a) * identity(b))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to the leaves of operator arguments or results."""
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple([mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {name: mapped(function, item) for name, item in tree.items()}
    return function(tree)


def leaves(tree: Any, found: list[Any] | None = None) -> list[Any]:
    found = [] if found is None else found
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            leaves(item, found)
    else:
        found.append(tree)
    return found
