"""Attention whose weights are dropped by a mask that was drawn beforehand: the operators, and their Python kernels.

The arguments are those of PyTorch's fused attention for the CPU, which has no dropout, and `keep`: a boolean for each
weight. The kernels here serve the back ends that have no routine.
"""

import math

import torch
from torch import Tensor

HEADS_INSIDE = (0, 2, 1, 3)
"""The gradients' dimensions from outermost to innermost, as a projection's backward wants them."""


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared[:, :, None].expand(-1, -1, query.shape[1] // shared.shape[1], -1, -1).flatten(1, 2)


def _scaled(products: Tensor, width: int, scale: float | None) -> Tensor:
    return products * (1 / torch.sym_sqrt(width) if scale is None else scale)


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = _scaled(query @ _for_each_head(key, query).mT, query.shape[3], scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _softmax(scores: Tensor) -> Tensor:
    """A query that sees no key gets zeros."""
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor,
    p: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, is_causal, mask, scale)
    output, logsumexp = (_softmax(scores) * keep / (1 - p)) @ _for_each_head(value, query), scores.logsumexp(-1)
    return output.contiguous(), logsumexp.masked_fill(logsumexp == -math.inf, 0).contiguous()


def gradients(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor,
    p: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Those of the query, the key and the value. They can be differentiated again."""
    weights = _softmax(_scores(query, key, is_causal, mask, scale))
    slopes = (grad_output @ _for_each_head(value, query).mT) * keep / (1 - p)
    slopes = _scaled(weights * (slopes - (slopes * weights).sum(-1, keepdim=True)), query.shape[3], scale)
    shared = slopes.mT @ query, (weights * keep / (1 - p)).mT @ grad_output
    return slopes @ _for_each_head(key, query), *(grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in shared)


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    keep: Tensor,
    p: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    found = gradients(grad_output, query, key, value, keep, p, is_causal, mask, scale)
    return tuple(map(Tensor.copy_, _backward_results(grad_output, query, key, value), found))


def _forward_results(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3])


def _backward_results(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty_permuted(t.shape, HEADS_INSIDE, dtype=t.dtype, device=t.device) for t in (query, key, value)
    )


_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_INPUTS = "Tensor query, Tensor key, Tensor value"
_SETTINGS = "Tensor keep, float dropout_p, bool is_causal, Tensor? attn_mask, float? scale"
_LIBRARY.define(f"dropout_attention({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"dropout_attention_backward(Tensor grad_output, {_INPUTS}, Tensor output, Tensor logsumexp, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)"
)
_LIBRARY.impl("dropout_attention", _forward, "CPU")
_LIBRARY.impl("dropout_attention", _forward_results, "Meta")
_LIBRARY.impl("dropout_attention_backward", _backward, "CPU")
_LIBRARY.impl("dropout_attention_backward", _backward_results, "Meta")
FORWARD = torch.ops.firesteel.dropout_attention.default
BACKWARD = torch.ops.firesteel.dropout_attention_backward.default
