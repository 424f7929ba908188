"""`scaled_dot_product_attention` with dropout on a CPU, as a draw and one fused operator.

Eager writes out the whole matrix of weights and drops from that. The same mask is drawn here, so the stream is eager's,
and the mask's one byte for each weight is all that the backward needs of that matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor

from firesteel.core.dropout_attention import BACKWARD, FORWARD, HEADS_INSIDE, gradients
from firesteel.core.layout import Spec, dense_strides
from firesteel.core.registry import define


def _forward_layouts(env: object, query: Spec, *_: object) -> tuple[Spec, Spec]:
    return query.dense(), query.viewed(query.sizes[:3], dense_strides(query.sizes[:3]), 0)


def _backward_layouts(
    env: object, grad_output: Spec, query: Spec, key: Spec, value: Spec, *_: object
) -> tuple[Spec, ...]:
    return tuple(each.dense(HEADS_INSIDE) for each in (query, key, value))


define(FORWARD, routine="attention", pure=True, layout=_forward_layouts)
define(BACKWARD, routine="attention_backward", pure=True, layout=_backward_layouts)


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether the routine takes these sizes and types. PyTorch is left to run or refuse any others."""
    if any(each.dim() != 4 or each.dtype != torch.float32 or 0 in each.shape for each in (query, key, value)):
        return False
    batch, heads, queries, width = query.shape
    _, key_heads, keys, _ = key.shape
    if not key.shape == value.shape == (batch, key_heads, keys, width):
        return False
    if heads % key_heads != 0 if enable_gqa else heads != key_heads:
        return False
    if mask is None:
        return True
    if is_causal or mask.requires_grad or mask.dtype not in (torch.bool, torch.float32) or not 2 <= mask.dim() <= 4:
        return False
    others = zip(mask.shape[-2::-1], (queries, heads, batch))
    return mask.shape[-1] == keys and all(size == 1 or size == wanted for size, wanted in others)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, is_causal: bool, scale: float | None
) -> Tensor:
    """Eager saves none of these tensors themselves, so a program may write to them afterwards. Hence the clones, which
    the passes remove wherever it does not.
    """
    if mask is not None:
        mask = torch.where(mask, query.new_zeros(()), -math.inf) if mask.dtype == torch.bool else mask.clone()
        mask = mask[None] if mask.dim() == 3 else mask
    keep = query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.bool).bernoulli_(1 - p)
    return _DropoutAttention.apply(query.clone(), key.clone(), value.clone(), keep, p, is_causal, mask, scale).clone()


class _DropoutAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.p, ctx.is_causal, mask, ctx.scale = args
        output, logsumexp = FORWARD(*args)
        ctx.save_for_backward(*tensors, mask, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, keep, mask, output, logsumexp = ctx.saved_tensors
        settings = keep, ctx.p, ctx.is_causal, mask, ctx.scale
        if torch.is_grad_enabled():
            grads = gradients(grad_output, query, key, value, *settings)
        else:
            grads = BACKWARD(grad_output, query, key, value, output, logsumexp, *settings)
        return *(grad if wanted else None for grad, wanted in zip(grads, ctx.needs_input_grad)), *[None] * len(settings)
