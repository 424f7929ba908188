"""PyTorch's own transformer layers, which in inference are one operator each."""

import pytest
import torch
from torch import nn

import firesteel


def padding():
    """The last sequence is all padding, for which eager gives NaN."""
    return torch.arange(7) >= torch.tensor([7, 4, 0])[:, None]


MASKS = {
    "none": lambda: (None, None),
    "pairs": lambda: (nn.Transformer.generate_square_subsequent_mask(7), None),
    "keys": lambda: (None, padding()),
    "both": lambda: (torch.rand(3 * 2, 7, 7) > 0.6, padding()),
}


@torch.no_grad()
def agree(layer, *args, dynamic=False, **kwargs):
    for parameter in layer.eval().parameters():
        parameter.normal_(std=0.3)
    compiled = firesteel.compile(layer, fullgraph=True, dynamic=dynamic, options={"freeze": True})
    actual, expected = compiled(*args, **kwargs), layer(*args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert firesteel.stats(compiled).kernels and not firesteel.stats(compiled).library_ops


@pytest.mark.parametrize("masks", MASKS)
def test_an_encoder_layer(masks):
    options = {"activation": "gelu", "norm_first": True} if masks in ("pairs", "keys") else {}
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)
    agree(layer, torch.randn(3, 7, 16), *MASKS[masks](), dynamic=masks == "keys")


@pytest.mark.parametrize("options", [{"need_weights": False}, {}, {"average_attn_weights": False}], ids=str)
def test_attention_with_and_without_its_weights(options):
    x = torch.randn(3, 7, 16)
    agree(nn.MultiheadAttention(16, 2, batch_first=True), x, x, x, key_padding_mask=padding(), **options)
