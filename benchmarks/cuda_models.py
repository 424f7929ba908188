"""The models of the CUDA benchmark, in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

RECIPES = ("tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8")


def linears(width=8192):
    """Five linear layers, each followed by a sigmoid."""
    layers = [(nn.Linear(width, width, bias=False), nn.Sigmoid()) for _ in range(5)]
    return nn.Sequential(*(layer for pair in layers for layer in pair)), width


class LlamaBlock(nn.Module):
    def __init__(self, width, hidden, heads, shared_heads, tokens):
        super().__init__()
        self.head = width // heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width, eps=1e-5)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, shared_heads * self.head, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.outer(torch.arange(tokens), 500_000 ** -(torch.arange(0, self.head, 2) / self.head)).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def heads(self, x):
        return x.unflatten(-1, (-1, self.head)).transpose(1, 2)

    def rotated(self, x):
        low, high = x.chunk(2, -1)
        return x * self.cos + torch.cat((-high, low), -1) * self.sin

    def forward(self, x):
        normed = self.attention_norm(x)
        query, key = self.rotated(self.heads(self.query(normed))), self.rotated(self.heads(self.key(normed)))
        mixed = F.scaled_dot_product_attention(
            query, key, self.heads(self.value(normed)), is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def build(name, device, shrink=1):
    """A model, its input and the gradient of its output: 16,384 tokens, which Llama 3 8B's block gets as 4 x 4,096.

    `shrink` divides the sizes.
    """
    batch, tokens = max(4 // shrink, 1), 4096 // shrink
    with torch.device(device):
        if name == "linears":
            model, width = linears(8192 // shrink)
        else:
            width = 4096 // shrink
            model = LlamaBlock(width, 14336 // shrink, max(32 // shrink, 4), max(8 // shrink, 1), tokens)
        x, gradient = torch.randn(2, batch, tokens, width, dtype=torch.bfloat16)
    return model.bfloat16(), x.requires_grad_(), gradient
