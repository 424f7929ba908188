"""Taking a jagged nested tensor apart, and putting one together."""

import torch

MODULE = "torch.nested._internal.nested_tensor"


def jagged_class() -> type:
    from torch.nested._internal.nested_tensor import NestedTensor  # Few programs need it.

    return NestedTensor


def is_jagged_class(cls: type) -> bool:
    return cls.__name__ == "NestedTensor" and cls is jagged_class()


def is_packed(nested: torch.Tensor) -> bool:
    """Whether dimension 1 is the ragged one, and the rows follow each other without gaps."""
    state = vars(nested)
    return state["_lengths"] is None and state["_ragged_idx"] == 1


def values_of(nested: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return nested.values() if nested.requires_grad else vars(nested)["_values"]


def offsets_of(nested: torch.Tensor) -> torch.Tensor:
    offsets: torch.Tensor = vars(nested)["_offsets"]
    return offsets


def longest(nested: torch.Tensor) -> int | None:
    """The greatest length, if the tensor has it on record."""
    recorded: int | None = getattr(nested, "_maybe_max_seqlen", None)
    return recorded


def jagged(rows: torch.Tensor, offsets: torch.Tensor, extremes: object, transposed: bool) -> torch.Tensor:
    """`rows` has a leading dimension of size 1.

    `extremes` is the shortest and the longest length, each an int or None, or a nested tensor that has the same.
    """
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

    if not isinstance(extremes, tuple):
        extremes = tuple(getattr(extremes, f"_maybe_{word}_seqlen") for word in ("min", "max"))
    with torch.enable_grad():
        made: torch.Tensor = nested_view_from_values_offsets(rows.squeeze(0), offsets, 1, *extremes)
        return made.transpose(1, 2) if transposed else made
