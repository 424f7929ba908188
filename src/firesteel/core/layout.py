"""Where a tensor's elements lie in memory, and the arithmetic on sizes and strides that every stage needs.

Nothing here adds a guard: on symbolic sizes, a test is true only if it certainly holds.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from firesteel.core.size import Size, TracedSize, divide_exactly, hint, identity, simplest, times
from firesteel.torch_private.sizes import count_of_equalities

S = TypeVar("S")
D = TypeVar("D", str, torch.dtype)
N = TypeVar("N", int, Size, TracedSize)


@dataclass(slots=True, unsafe_hash=True)  # Treat it as frozen: `frozen=True` would make it much slower to construct.
class Layout(Generic[S, D]):
    """Everything about a strided tensor but its contents.

    Each stage has its own kind of size, `S`: see `core.size`. From the loop IR on, the dtype is its name, `D` is `str`,
    and the last three fields are left out.
    """

    dtype: D
    sizes: tuple[S, ...]
    strides: tuple[S, ...]
    offset: S | int = 0
    device: torch.device | None = None
    conj: bool = False
    neg: bool = False

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}@{list(self.strides)}+{self.offset}"


class Spec(Layout[TracedSize, torch.dtype]):
    """A layout while tracing, when symbols may still turn out to be equal. So compare `key`s, and not specs."""

    __slots__ = ("symbolic", "_key", "_keyed_at")
    __eq__, __hash__ = object.__eq__, object.__hash__
    device: torch.device

    def __init__(
        self,
        dtype: torch.dtype,
        sizes: Sequence[TracedSize],
        strides: Sequence[TracedSize],
        offset: TracedSize,
        device: torch.device,
        conj: bool = False,
        neg: bool = False,
    ) -> None:
        self.sizes, self.strides = tuple(map(simplest, sizes)), tuple(map(simplest, strides))
        self.dtype, self.offset, self.device, self.conj, self.neg = dtype, simplest(offset), device, conj, neg
        self.symbolic = any(type(n) is not int for n in (*self.sizes, *self.strides, self.offset))
        self._key: tuple[Any, ...] = (self.sizes, self.strides, dtype, device, conj, neg, self.offset)
        self._keyed_at = -1

    @staticmethod
    def of(tensor: torch.Tensor, device: torch.device | None = None) -> "Spec":
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Spec(tensor.dtype, *geometry, device or tensor.device, tensor.is_conj(), tensor.is_neg())

    @property
    def key(self) -> tuple[Any, ...]:
        """Hashable: (sizes, strides, dtype, device, conj, neg, offset). Specs with equal keys are interchangeable."""
        # A key holds until one more symbol turns out to equal something else.
        if self.symbolic and self._keyed_at != (equalities := count_of_equalities(next(self.numbers()))):
            sizes, strides = tuple(map(identity, self.sizes)), tuple(map(identity, self.strides))
            self._key, self._keyed_at = (sizes, strides, *self._key[2:-1], identity(self.offset)), equalities
        return self._key

    def viewed(self, sizes: Sequence[TracedSize], strides: Sequence[TracedSize], offset: TracedSize) -> "Spec":
        return Spec(self.dtype, sizes, strides, offset, self.device, self.conj, self.neg)

    def specialised(self) -> "Spec":
        """The same with plain numbers. Unlike all else here, it adds guards."""
        return self.viewed([*map(int, self.sizes)], [*map(int, self.strides)], int(self.offset))

    def dense(self, order: Sequence[int] | None = None) -> "Spec":
        """New memory of the same sizes and dtype, its dimensions nested in `order`, outermost first."""
        return Spec(self.dtype, self.sizes, dense_strides(self.sizes, order), 0, self.device)

    def same_layout(self, other: "Spec") -> bool:
        """Whether everything but the offset is equal."""
        return self.key[:-1] == other.key[:-1]

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the outermost in memory to the innermost. Of equal strides, the longer is outer."""
        return tuple(sorted(range(len(self.sizes)), key=lambda d: (-hint(self.strides[d]), -hint(self.sizes[d]))))

    def is_dense(self) -> bool:
        return is_dense(*self.key[:2])

    @property
    def is_contiguous(self) -> bool:
        return all(n == 1 or a == identity(b) for n, a, b in zip(*self.key[:2], dense_strides(self.sizes)))

    @property
    def is_empty(self) -> bool:
        return 0 in self.key[0]

    @property
    def is_expanded(self) -> bool:
        return any(step == 0 and n not in (0, 1) for n, step in zip(*self.key[:2]))

    @property
    def may_overlap(self) -> bool:
        """Whether two elements could be at one address, going by the sizes of this trace."""
        reach = 0
        for step, n in sorted(zip(map(hint, self.strides), map(hint, self.sizes))):
            if n > 1 and step <= reach:
                return True
            reach += step * max(n - 1, 0)
        return False

    @property
    def span(self) -> TracedSize:
        return span(self.sizes, self.strides)

    def numbers(self) -> Iterator[torch.SymInt]:
        """The symbolic numbers in it."""
        return (n for n in (*self.sizes, *self.strides, self.offset) if not isinstance(n, int))


def dense_strides(sizes: Sequence[N], order: Iterable[int] | None = None) -> tuple[N, ...]:
    """Strides without gaps, with the dimensions of `order` from outermost to innermost."""
    strides: list[N] = [1] * len(sizes)
    step: N = 1
    for dim in reversed(range(len(sizes)) if order is None else list(order)):
        strides[dim], size = step, sizes[dim]
        step = times(step, max(size, 1) if isinstance(size, int) else size)
    return tuple(strides)


def stride_order(strides: Sequence[Size]) -> list[int]:
    """Dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def same_strides(sizes: Sequence[Size], left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether both address the same elements."""
    return left == right or 0 in sizes or all(size == 1 or a == b for size, a, b in zip(sizes, left, right))


def is_dense(sizes: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether the elements fill one stretch of memory, each at a place of its own. It takes `identity`s too."""
    if 0 in sizes:
        return True
    remaining = {stride: size for size, stride in zip(sizes, strides) if size != 1}
    if len(remaining) != sum(size != 1 for size in sizes):
        return False
    step: Size = 1
    while step in remaining:
        step = step * remaining.pop(step)
    return not remaining


def span(sizes: Sequence[N], strides: Sequence[N]) -> N:
    """How many elements lie from the first to the last, both included, unless a symbolic size turns out to be 0."""
    last: N = 0
    for size, stride in zip(sizes, strides):
        if identity(size) == 0:
            return 0
        last = last + (size - 1) * stride
    return last + 1


def reshape_strides(
    sizes: Sequence[Size], strides: Sequence[Size], new_sizes: Sequence[Size]
) -> tuple[Size, ...] | None:
    """The strides that show the same elements under `new_sizes`, or None if none are known."""
    runs: list[tuple[Size, Size]] = []  # (length, stride) of evenly spaced elements, the innermost last
    for size, stride in zip(sizes, strides):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    if len(runs) <= 1 or 0 in sizes:
        step = runs[0][1] if runs and 0 not in sizes else 1
        return tuple(stride * step for stride in dense_strides(new_sizes))
    result: list[Size] = []
    length, step = runs.pop()
    for size in reversed(new_sizes):
        if length == 1 and size != 1 and runs:
            length, step = runs.pop()
        left = divide_exactly(length, size)
        if left is None:
            return None
        result.append(step)
        length, step = left, step * size
    return tuple(reversed(result))
