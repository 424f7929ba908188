"""`nn.MultiheadAttention` with its four projections in float8."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firesteel.float8.casts import amax_of
from firesteel.float8.config import Float8LinearConfig
from firesteel.float8.float8_linear import Float8Linear
from firesteel.float8.module import Float8Module, recast


class Float8MultiheadAttention(nn.MultiheadAttention):
    """PyTorch's own forward hands all the weights to one function, so this one spells the attention out."""

    fp8_q: Float8Module
    fp8_k: Float8Module
    fp8_v: Float8Module

    @classmethod
    def from_float(cls, module: nn.MultiheadAttention, config: Float8LinearConfig) -> Self:
        layer = recast(module, cls)
        with torch.device(module.out_proj.weight.device):
            layer.fp8_q, layer.fp8_k, layer.fp8_v = (Float8Module(config).train(module.training) for _ in range(3))
        layer.register_module("out_proj", Float8Linear.from_float(module.out_proj, config))
        return layer

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, so it needs attn_mask")
        batched = query.dim() == 3
        q, k, v = self._project(query, key, value)
        if not batched:
            q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        batch, length = k.shape[:2]
        k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, batch, k.shape[1] - length, q.dtype)
        q, k, v = (part.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for part in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
            # That operator may take a row of NaN scores for a masked one and give zeros, which would hide an overflow.
            largest = torch.maximum(q.detach().abs().amax(3, True), amax_of(k.detach()))
            mixed = torch.where(largest < math.inf, mixed, math.nan)

        mixed = mixed.transpose(1, 2).flatten(2)
        if not batched:
            return self.out_proj(mixed.squeeze(0)), None if weights is None else weights.squeeze(0)
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None, None, None) if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projections = zip((self.fp8_q, self.fp8_k, self.fp8_v), (query, key, value), weights, biases)
        return [scales.float8_linear(x, weight, bias) for scales, x, weight, bias in projections]

    def _with_extra_keys(self, keys: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            keys = torch.cat([keys, learned.to(keys.dtype).expand(keys.shape[0], 1, -1)], 1)
        return F.pad(keys, (0, 0, 0, 1)) if self.add_zero_attn else keys

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, batch: int, extra_keys: int, dtype: torch.dtype
    ) -> Tensor | None:
        """One mask to add to scores of shape `[batch, heads, queries, keys]`."""
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, dtype)
            mask = mask.unflatten(0, (batch, self.num_heads)) if mask.dim() == 3 else mask
        if padding is not None:
            padding = _additive(padding, dtype).reshape(batch, 1, 1, padding.shape[-1])
            mask = padding if mask is None else mask + padding
        return F.pad(mask, (0, extra_keys)) if mask is not None and extra_keys else mask


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"an attention mask must be boolean or floating point, not {mask.dtype}")
    return mask.to(dtype)
