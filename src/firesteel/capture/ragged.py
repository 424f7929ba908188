"""Functions across the ragged dimension of a jagged tensor, as plain Python that a trace interprets.

Each takes the rows as `[1, rows, ...]`, and offsets that run from 0 to their number.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def covers(rows: Tensor, offsets: Tensor) -> Tensor:
    return (offsets[0] == 0) & (offsets[-1] == rows.shape[1]) & (_lengths(offsets) >= 0).all()


def _lengths(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def _owners(rows: Tensor, offsets: Tensor) -> Tensor:
    """The sequence that each row belongs to."""
    places = torch.arange(rows.shape[1], device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets[1:], places, right=True)


def _like_rows(values: Tensor, rank: int) -> Tensor:
    return values[(..., *[None] * (rank - values.dim()))]


def sums(rows: Tensor, offsets: Tensor, mean: bool = False, keepdim: bool = False) -> Tensor:
    found = rows.new_zeros(offsets.shape[0] - 1, *rows.shape[2:]).index_add(0, _owners(rows, offsets), rows[0])
    found = found / _like_rows(_lengths(offsets), found.dim()) if mean else found
    return found.unsqueeze(1) if keepdim else found


def spread(rows: Tensor, offsets: Tensor, dense: Tensor) -> Tensor:
    """For each row, its sequence's part of a tensor of the shape `[sequences, 1, ...]`."""
    return dense[:, 0].index_select(0, _owners(rows, offsets))[None]


def extremes(rows: Tensor, offsets: Tensor, name: str, keepdim: bool = False) -> Tensor:
    """`name` is "amax" or "amin". For an empty sequence, PyTorch gives the finite number at the other end."""
    owners = _like_rows(_owners(rows, offsets), rows.dim() - 1).expand(rows.shape[1:])
    limit = torch.finfo(rows.dtype).max
    found = rows.new_full((offsets.shape[0] - 1, *rows.shape[2:]), -limit if name == "amax" else limit)
    found = found.scatter_reduce(0, owners, rows[0], name, include_self=False)
    return found.unsqueeze(1) if keepdim else found


def softmax(rows: Tensor, offsets: Tensor) -> Tensor:
    powers = (rows - spread(rows, offsets, extremes(rows.detach(), offsets, "amax", keepdim=True))).exp()
    return powers / spread(rows, offsets, sums(powers, offsets, keepdim=True))


def _filled(offsets: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=offsets.device) < _lengths(offsets)[:, None]


def padded(rows: Tensor, offsets: Tensor, length: int, padding: float = 0) -> Tensor:
    filled = _filled(offsets, length)
    places = torch.where(filled, offsets[:-1, None] + torch.arange(length, device=offsets.device), 0)
    return torch.where(_like_rows(filled, rows.dim()), rows[0][places], rows.new_full((), padding)).contiguous()


def attention(query: Tensor, offsets: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Each sequence attends to itself. The rows are `[1, rows, heads, width]`."""
    length = _lengths(offsets).max().item() + 2  # so that no formula has to ask whether it is 0 or 1
    assert isinstance(length, int) and length >= 2
    queries, keys, values = (padded(rows, offsets, length).transpose(1, 2) for rows in (query, key, value))
    found = scaled_dot_product_attention(queries, keys, values, _filled(offsets, length)[:, None, None], scale=scale)
    owners = _owners(query, offsets)
    return found[owners, :, torch.arange(query.shape[1], device=offsets.device) - offsets[owners]][None].contiguous()


def sequences(rows: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    bounds = offsets.tolist()
    return tuple([rows[0][start:end] for start, end in zip(bounds, bounds[1:])])
