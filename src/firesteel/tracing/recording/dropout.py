"""Dropout, and attention and recurrent layers, which stay whole where they can.

On symbolic sizes PyTorch runs Python twins of some operators in place of their C++, and the twins do not draw what
eager draws: that of `dropout` draws even when p is 1, and those of the recurrent layers leave dropout out.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.operators import cell_loops, dropout_attention
from firesteel.operators.recurrent import recurrent
from firesteel.torch_private import autograd, transforms
from firesteel.tracing.recording import packing
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import has_value
from firesteel.tracing.recording.natives import handles
from firesteel.tracing.recording.recorder import Recorder

_KEYWORDS = {"attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"}


@handles("dropout")
def _dropout(rec: Recorder, function: Callable[..., Any], x: torch.Tensor, p: Any, train: bool, /) -> Any:
    if not rec.tape.symbolic:
        return function(x, p, train)
    p = p.item() if isinstance(p, torch.Tensor) else p
    if not all(rec.decide(rec.arithmetic(operator.le, *pair)) for pair in ((0, p), (p, 1))):
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {rec.decide(p)}")
    if not train or (p := rec.decide(p)) == 0 or any(type(size) is int and size == 0 for size in x.shape):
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
    whole = _whole_layers(rec, function.__name__, *args) if len(args) == 9 else None
    if whole is None and not rec.tape.symbolic:
        return function(*args)
    x, hidden, weights, has_biases, layers, p, train, bidirectional, batch_first = args
    function = function if whole is None else functools.partial(_with_time_first, rec, whole)
    if not train or (layers := rec.decide(layers)) == 1 or rec.decide(p == 0):
        return function(*args)
    if x.device.type != "cpu":
        raise Unsupported("unsupported-operator", "a recurrent layer on a GPU has dropout, and a size is dynamic")
    x = x.transpose(0, 1) if batch_first else x
    directions, count, states = 1 + bidirectional, len(weights) // layers, []
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        state = hidden[rows] if isinstance(hidden, torch.Tensor) else [part[rows] for part in hidden]
        settings = (has_biases, 1, 0.0, train, bidirectional, False)
        x = _dropout(rec, torch.dropout, x.contiguous(), p, True) if layer else x
        x, *last = function(x, state, weights[layer * count : (layer + 1) * count], *settings)
        states.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states))


def _may_use_own_operator(rec: Recorder, tensors: Sequence[torch.Tensor]) -> bool:
    """Ours are for the CPU, and have no rules for autocast, transforms or forward mode."""
    is_exported = rec.dispatcher.on_composite is not OperatorDispatcher.decompose  # and keeps PyTorch's operator whole
    if is_exported or autograd.any_autocast() or transforms.are_active() or rec.tape.has_duals:
        return False
    return all(has_value(tensor) and tensor.is_cpu for tensor in tensors)


def _whole_layers(
    rec: Recorder, kind: str, x: torch.Tensor, hidden: Any, weights: Any, *settings: Any
) -> Callable[..., list[torch.Tensor]] | None:
    """What records the layers without writing out their steps, if anything can and should."""
    has_biases, layers, _, _, bidirectional, batch_first = settings
    tensors = leaves((x, hidden, weights))
    if not _may_use_own_operator(rec, tensors) or x.dim() != 3 or not all(each.is_floating_point() for each in tensors):
        return None
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        sizes = x.shape[int(not batch_first)], x.shape[2], has_biases, rec.decide(layers), bidirectional
        if 0 not in x.shape and cell_loops.fits(kind, leaves(hidden), weights, *sizes):
            return functools.partial(cell_loops.layers_as_loops, kind)
    return None if type(x.shape[int(batch_first)]) is int else functools.partial(recurrent, kind)


def _with_time_first(
    rec: Recorder, run: Callable[..., list[torch.Tensor]], x: torch.Tensor, hidden: Any, weights: Any, *settings: Any
) -> Any:
    has_biases, layers, _, _, bidirectional, batch_first = settings
    x = x.transpose(0, 1) if batch_first else x
    x, *states = run(x, leaves(hidden), weights, has_biases, rec.decide(layers), bidirectional)
    return x.transpose(0, 1) if batch_first else x, *states


@handles("scaled_dot_product_attention")
def _attention(rec: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    p = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
    if rec.tape.symbolic and rec.decide(p == 1):
        raise Unsupported("unsupported-operator", "attention drops every weight, and a size is dynamic")
    fused = _fused_with_dropout(rec, *args, **kwargs) if 3 <= len(args) <= 6 and kwargs.keys() <= _KEYWORDS else None
    return function(*args, **kwargs) if fused is None else fused


def _fused_with_dropout(
    rec: Recorder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: object = 0.0,
    is_causal: object = False,
    *,
    scale: object = None,
    enable_gqa: object = False,
) -> torch.Tensor | None:
    """None leaves the call to PyTorch's own steps, and a wrong argument to its errors."""
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if not isinstance(dropout_p, float | torch.SymFloat) or not 0 < (p := rec.decide(dropout_p)) < 1:
        return None
    if type(is_causal) is not bool or type(enable_gqa) is not bool or not _may_use_own_operator(rec, tensors):
        return None
    if not isinstance(scale, float | torch.SymFloat | None) or not torch.backends.cuda.math_sdp_enabled():
        return None
    numbers = [scale, *(size for tensor in tensors for size in tensor.shape)]
    if not all(rec.tape.symbols.is_backed(number) for number in numbers if isinstance(number, SYMBOLIC)):
        return None
    if not dropout_attention.fits(query, key, value, attn_mask, is_causal, enable_gqa):
        return None
    return dropout_attention.attend(query, key, value, attn_mask, p, is_causal, rec.decide(scale))
