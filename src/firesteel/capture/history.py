"""Which sizes, numbers and strings have changed between the compilations of one resume point, or are about to."""

import json
from collections.abc import Sequence
from types import CodeType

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
    same call twice gives the same steps.

    For each path it keeps a value, or a list of sizes. None stands for what varies.
    """

    def __init__(self, dynamic: bool | None, whole_graph: bool = False, reuse_blocks: bool = False) -> None:
        self.whole_graph = whole_graph  # the option `fullgraph`
        self.reuse_blocks = reuse_blocks
        self._dynamic = dynamic
        self._marks: tuple[str, ...] = _MARKS
        self._earlier: dict[str, object] = {}
        self._latest: dict[str, object] = {}
        self._varying_sizes: set[int] = set()  # what they are in the present trace
        self.runs_on_fakes: dict[CodeType, bool] = {}  # for each function met that has `allow_in_graph`
        self.opaque_caches: set[int] = set()  # the ids of the cached functions whose arguments must not vary

    def begin(self) -> None:
        self._latest.clear()
        self._varying_sizes.clear()

    def advance(self) -> None:
        self._earlier.update(self._latest)
        self.begin()

    def to_json(self) -> str:
        """For `learn`, in another process. A value of another class than these will count as new there."""
        plain = (type(None), int, float, str, list)
        values = {path: value for path, value in self._earlier.items() if type(value) in plain}
        texts = {path: value for path, value in self._earlier.items() if type(value) is tuple}
        return json.dumps([values, texts, not self._marks])

    def learn(self, stored: str) -> None:
        """What varies already goes on varying."""
        values, texts, is_static = json.loads(stored)
        values |= {path: tuple(items) for path, items in texts.items()}
        self._earlier |= {path: value for path, value in values.items() if self._earlier.get(path, 0) is not None}
        if is_static:
            self.make_static()

    def make_static(self) -> bool:
        """From now on nothing is symbolic, marked or not. False if that was so already."""
        changed, self._dynamic, self._marks = bool(self._marks), False, ()
        return changed

    def saw_none(self, path: str) -> None:
        """A number that takes the place of None is mostly a counter that has started."""
        self._latest[path] = None

    def value_varies(self, path: str, value: object) -> bool:
        if self._dynamic is False:
            return False
        # Under dynamic=True arguments vary from the start. Attributes and globals are mostly configuration.
        from_start = bool(self._dynamic) and path.isidentifier() and not isinstance(value, str | tuple)
        varies = from_start or not identical(self._earlier.get(path, value), value)
        self._latest[path] = None if varies else value
        return varies

    def varying_dims(self, path: str, tensor: torch.Tensor) -> frozenset[int]:
        rank = tensor.dim()
        dims = {dim % rank for mark in self._marks for dim in vars(tensor).get(mark, ())}
        if self._dynamic is False or isinstance(tensor, torch.nn.Parameter) or tensor.is_nested:
            return frozenset(dims)
        is_buffer, sizes = "._buffers[" in path, tensor.shape
        if self._dynamic and not is_buffer:
            return frozenset(range(rank))
        earlier = self._earlier.get(path)
        if type(earlier) is list and len(earlier) == rank:
            changed = [dim for dim, size in enumerate(sizes) if earlier[dim] != size]
        else:  # A new input, such as a mask, follows the sizes that it shares with the others.
            changed = [dim for dim, size in enumerate(sizes) if size in self._varying_sizes and not is_buffer]
        if changed:
            # Where a length changes the batch size soon will, and every size of a tensor of ids is one or the other.
            is_ids = not (tensor.is_floating_point() or tensor.is_complex())
            dims.update(changed, range(rank) if is_ids else [0])
            self._varying_sizes.update(sizes[dim] for dim in dims if sizes[dim] > 1)
        self._latest[path] = [None if dim in dims else size for dim, size in enumerate(sizes)]
        return frozenset(dims)

    def foresee_value(self, path: str, following: object) -> bool:
        """Take note of what the next call will find. True if the present trace has fixed something that will change."""
        present = self._latest.get(path)
        if present is None or identical(present, following):
            return False
        self._earlier[path] = None
        return True

    def foresee_sizes(self, path: str, following: Sequence[int | None]) -> bool:
        present = self._latest.get(path)
        if type(present) is not list or len(present) != len(following):
            return False
        merged = [size if size == other else None for size, other in zip(present, following)]
        if merged != present:
            self._earlier[path] = merged
        return merged != present
