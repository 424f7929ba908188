"""Writes to inputs that are made before a graph ends, and taken back if it then raises."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten


class Journal:
    """Each method is the ATen operator of its name, in place. Operands may overlap `x`, so they are copied."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        while error and self._undo:
            self._undo.pop()()

    def _write(self, put: Callable[[torch.Tensor], object], old: torch.Tensor, new: torch.Tensor) -> None:
        self._undo.append(functools.partial(put, old))
        put(new.clone())

    def slice_scatter(self, x: torch.Tensor, new: torch.Tensor, *where: Any) -> None:
        part = aten.slice.Tensor(x, *where)
        self._write(part.copy_, part.clone(), new)

    def select_scatter(self, x: torch.Tensor, new: torch.Tensor, dim: int, index: int) -> None:
        part = x.select(dim, index)
        self._write(part.copy_, part.clone(), new)

    def index_copy(self, x: torch.Tensor, dim: int, index: torch.Tensor, new: torch.Tensor) -> None:
        self._write(functools.partial(x.index_copy_, dim, index.clone()), x.index_select(dim, index), new)

    def scatter(self, x: torch.Tensor, dim: int, index: torch.Tensor, new: torch.Tensor) -> None:
        self._write(functools.partial(x.scatter_, dim, index.clone()), x.gather(dim, index), new)

    def index_put(
        self, x: torch.Tensor, indices: Sequence[torch.Tensor | None], new: torch.Tensor, accumulate: bool = False
    ) -> None:
        indices = [index if index is None else index.clone() for index in indices]
        put = functools.partial(aten.index_put_.default, x, indices)
        self._undo.append(functools.partial(put, aten.index.Tensor(x, indices)))
        put(new.clone(), accumulate)
