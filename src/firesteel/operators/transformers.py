"""The operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call whole in inference.

Written out for the CPU in float32, their GEMMs take stores and frozen weights like any others.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.core.layout import Spec
from firesteel.core.registry import Conditions, decomposition, precondition

aten = torch.ops.aten

_OF_PAIRS, _OF_KEYS = 0, 1  # Values of `mask_type`. Any other mask has a value for each score.


def _mask_sizes(rank: int, mask_type: int, tokens: Sequence[Any], heads: int) -> tuple[Any, ...]:
    batch, length, _ = tokens
    if rank == 2 and mask_type in (_OF_PAIRS, _OF_KEYS):
        return length if mask_type == _OF_PAIRS else batch, length
    return batch, heads, length, length


def _sizes_fit(x: Spec, width: int, heads: int, mask: Spec | None = None, mask_type: int | None = None) -> Conditions:
    yield x.sizes[-1] == width
    if mask is not None and mask_type is not None and len(x.sizes) == 3:
        yield from map(operator.eq, mask.sizes, _mask_sizes(len(mask.sizes), mask_type, x.sizes, heads))


precondition("_native_multi_head_attention.default")(lambda _, x, *rest: _sizes_fit(x, *rest[2:4], *rest[8::3]))
precondition("_transformer_encoder_layer_fwd.default")(lambda _, x, *rest: _sizes_fit(x, *rest[:2], *rest[17:]))


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.contiguous().flatten(0, 1), weight.t()).view(*x.shape[:2], weight.shape[0])


def _hidden_scores(mask: Tensor, mask_type: int | None, query: Tensor, heads: int) -> Tensor | None:
    """Any value but zero hides a score. None for a shape that eager may refuse."""
    if mask_type is None or mask.shape != _mask_sizes(mask.dim(), mask_type, query.shape, heads):
        return None
    if mask.dim() == 2:
        mask = mask[None, None] if mask_type == _OF_PAIRS else mask[:, None, None]
    # What was expanded is compared only once.
    for dim in range(3):
        mask = mask.narrow(dim, 0, 1) if isinstance(mask.stride(dim), int) and mask.stride(dim) == 0 else mask
    return mask != 0


@decomposition("_native_multi_head_attention.default", dtypes="exact")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    tensors = query, key, value, weight, bias, out_weight, out_bias
    if any(each.dtype != torch.float32 or not each.is_cpu or 0 in each.shape for each in tensors):
        return NotImplemented
    if query.dim() != 3 or not query.shape == key.shape == value.shape or width % heads:
        return NotImplemented
    hidden = None if mask is None else _hidden_scores(mask, mask_type, query, heads)
    if (query.shape[2], *weight.shape) != (width, 3 * width, width) or (hidden is None) != (mask is None):
        return NotImplemented
    query, key, value = (
        _linear(x, weight.narrow(0, part * width, width), bias.narrow(0, part * width, width))
        .unflatten(2, (heads, width // heads))
        .transpose(1, 2)
        for part, x in enumerate((query, key, value))
    )
    added = None if hidden is None else query.new_zeros(()).masked_fill(hidden, -math.inf)
    output = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=added)[0].transpose(1, 2)
    output = _linear(output.flatten(2), out_weight, out_bias)
    if hidden is not None:  # Unlike the fused kernel, eager gives NaN to a query that sees no key.
        output = output.masked_fill(hidden.all(3, keepdim=True).any(1), math.nan)
    if not need_weights:
        return output, None
    scores = (query * (width // heads) ** -0.5) @ key.transpose(2, 3)
    weights = (scores if added is None else scores + added).softmax(3)
    return output, weights.mean(1) if average_weights else weights


@decomposition("_transformer_encoder_layer_fwd.default", dtypes="exact")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms, up, down = rest[:4], rest[4:7], rest[7:11], *_pairs(rest[11:15])
    if any(each.dtype != torch.float32 for each in (x, *norms, *up, *down)):
        return NotImplemented
    mask, mask_type = (*rest[15:], None, None)[:2]
    first, second = (lambda x, own=own: F.layer_norm(x, (width,), own[0], own[1], eps) for own in _pairs(norms))

    def feed_forward(x: Tensor) -> Tensor:
        return _linear((F.gelu if use_gelu else F.relu)(_linear(x, *up)), *down)

    tokens = first(x) if norm_first else x
    settings: tuple[Any, ...] = *projections, mask, False, False, mask_type
    attended = _attention(tokens, tokens, tokens, width, heads, *settings)
    if attended is NotImplemented:
        return NotImplemented
    x = attended[0] + x
    if norm_first:
        return x + feed_forward(second(x))
    x = first(x)
    return second(x + feed_forward(x))


def _pairs(tensors: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The weights and biases of two layers."""
    return tensors[:2], tensors[2:]
