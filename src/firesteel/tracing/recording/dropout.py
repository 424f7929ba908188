"""Dropout in a trace with symbolic sizes.

There PyTorch runs Python twins of some operators in place of their C++, and the twins do not draw what eager draws:
that of `dropout` draws even when p is 1, and those of the recurrent layers leave dropout out.
"""

from collections.abc import Callable
from typing import Any

import torch

from firesteel.tracing.recording import packing
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.natives import handles
from firesteel.tracing.recording.recorder import Recorder


@handles("dropout")
def _dropout(rec: Recorder, function: Callable[..., Any], x: torch.Tensor, p: Any, train: bool, /) -> Any:
    if not rec.tape.symbolic:
        return function(x, p, train)
    p = rec.decide(p.item() if isinstance(p, torch.Tensor) else p)
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not train or any(type(size) is int and size == 0 for size in x.shape):
        return x
    if p == 1:
        return x * x.new_zeros(())
    if x.is_cuda or x.is_xpu:
        return torch.native_dropout(x, p, True)[0]
    return x * torch.empty_like(x).bernoulli_(1 - p).div_(1 - p)


@handles("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(rec: Recorder, function: Callable[..., Any], /, *args: Any) -> Any:
    """One layer at a time, with dropout between layers on a tensor that has time outermost."""
    if len(args) == 9 and not isinstance(args[3], bool):
        return packing.recurrent_layers(rec, function.__name__, *args)
    if not rec.tape.symbolic:
        return function(*args)
    packed = not isinstance(args[3], bool)
    x, *batch_sizes = args[: 1 + packed]
    hidden, weights, has_biases, layers, p, train, bidirectional, *batch_first = args[1 + packed :]
    if not train or (layers := rec.decide(layers)) == 1 or rec.decide(p == 0):
        return function(*args)
    if x.device.type != "cpu":
        raise Unsupported("unsupported-operator", "a recurrent layer on a GPU has dropout, and a size is dynamic")
    x = x.transpose(0, 1) if any(batch_first) else x
    directions, count, states = 1 + bidirectional, len(weights) // layers, []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        state = hidden[rows] if isinstance(hidden, torch.Tensor) else [part[rows] for part in hidden]
        settings = (has_biases, 1, 0.0, train, bidirectional, *[False] * len(batch_first))
        x = _dropout(rec, torch.dropout, x.contiguous(), p, True) if layer else x
        x, *last = function(x, *batch_sizes, state, weights[layer * count : (layer + 1) * count], *settings)
        states.append(last)
    return x.transpose(0, 1) if any(batch_first) else x, *map(torch.cat, zip(*states))


@handles("scaled_dot_product_attention")
def _attention(rec: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    p = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
    if rec.tape.symbolic and rec.decide(p == 1):
        raise Unsupported("unsupported-operator", "attention drops every weight, and a size is dynamic")
    return function(*args, **kwargs)
