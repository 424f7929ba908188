"""What guards call on a graph's inputs. They stand apart, so that a process can load them without the tracer."""

from collections.abc import Sequence
from typing import Any

import torch

from firesteel.torch_private.capture import without_subclass_overrides


def grad_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    with without_subclass_overrides():
        return tensor.grad_dtype


def flattens_to(wrapper: Any, attributes: tuple[str, ...], metadata: Any) -> bool:
    try:
        found = wrapper.__tensor_flatten__()
        return tuple(found[0]) == attributes and bool(found[1] == metadata)
    except (RuntimeError, ValueError):  # metadata that holds tensors or arrays cannot be compared
        return False


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.itemsize


def overlaps(written: int, *tensors: torch.Tensor) -> list[tuple[int, int, int]]:
    """(i, j, bytes between their starts) for each two tensors that overlap, if one is among the first `written`."""
    return overlaps_of_spans(written, [*map(span_of, tensors)])


def overlaps_of_spans(written: int, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int, int]]:
    reach = 0
    for start, end in sorted(spans):
        if start < reach and start < end:
            break
        reach = max(reach, end)
    else:
        return []
    return [
        (i, j, c - a)
        for i, (a, b) in enumerate(spans[:written])
        for j, (c, d) in enumerate(spans)
        if j > i and max(a, c) < min(b, d)
    ]
