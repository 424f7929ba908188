"""Which sizes and numbers have changed between the compilations of one resume point."""

from typing import Any

import torch

from firesteel.core.guards import identical
from firesteel.core.markers import DYNAMIC_DIMS

_MARKS = (
    DYNAMIC_DIMS,
    "_dynamo_dynamic_indices",
    "_dynamo_weak_dynamic_indices",
    "_dynamo_unbacked_indices",
)


class History:
    """`dynamic` is the option of `compile`. What a trace sees counts once `advance` is called, so that tracing the
    same call twice gives the same steps."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._marks: tuple[str, ...] = _MARKS
        self._earlier: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}

    def advance(self) -> None:
        self._earlier.update(self._latest)
        self._latest.clear()

    def make_static(self) -> bool:
        """From now on nothing is symbolic, marked or not. False if that was so already."""
        changed, self._dynamic, self._marks = bool(self._marks), False, ()
        return changed

    def number_varies(self, path: str, value: int | float | str) -> bool:
        if self._dynamic is False:
            return False
        # Under dynamic=True arguments vary from the start. Attributes and globals are mostly configuration.
        from_start = bool(self._dynamic) and path.isidentifier() and type(value) is not str
        varies = from_start or not identical(self._earlier.get(path, value), value)
        self._latest[path] = None if varies else value
        return varies

    def varying_dims(self, path: str, tensor: torch.Tensor) -> frozenset[int]:
        rank = tensor.dim()
        dims = {dim % rank for mark in self._marks for dim in vars(tensor).get(mark, ())}
        if self._dynamic is False or isinstance(tensor, torch.nn.Parameter) or tensor.is_nested:
            return frozenset(dims)
        if self._dynamic and "._buffers[" not in path:
            return frozenset(range(rank))
        earlier = self._earlier.get(path)
        if type(earlier) is list and len(earlier) == rank:
            changed = [dim for dim, size in enumerate(tensor.shape) if earlier[dim] != size]
            # Where a length changes the batch size soon will, and every size of a tensor of ids is one or the other.
            is_ids = not (tensor.is_floating_point() or tensor.is_complex())
            dims.update([*changed, *(range(rank) if is_ids else [0])] if changed else [])
        self._latest[path] = [None if dim in dims else size for dim, size in enumerate(tensor.shape)]
        return frozenset(dims)
