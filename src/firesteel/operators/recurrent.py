"""Recurrent layers over a sequence whose length varies, as one operator that PyTorch's own kernels run.

Their parts would be a loop over one example's length. The operator of order n + 1 is the gradient of that of order n:
it takes the latter's inputs and a gradient for each of its results, and computes those results again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.registry import define
from firesteel.torch_private.autograd import no_autocast, with_autograd
from firesteel.torch_private.registrations import register_fake

_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_LIBRARY.define(
    "recurrent(Tensor[] tensors, str kind, bool has_biases, int layers, bool bidirectional, int[] counts) -> Tensor[]"
)
define("firesteel::recurrent", pure=True)


def recurrent(
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """The output and the last states of `torch.<kind>`, without dropout and with time as the first dimension."""
    return torch.ops.firesteel.recurrent([x, *states, *weights], kind, has_biases, layers, bidirectional, [])


def gradients(kind: str, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """For one layer with biases, the gradients of its input, states and weights. They can be differentiated again."""
    return torch.ops.firesteel.recurrent([*tensors, *grads], kind, True, 1, False, [len(tensors)])


def _run(
    tensors: list[Tensor], kind: str, has_biases: bool, layers: int, bidirectional: bool, counts: list[int]
) -> list[Tensor]:
    """`counts` has the number of inputs of each lower order."""
    if not counts:
        state, weights = (tensors[1:3], tensors[3:]) if kind == "lstm" else (tensors[1], tensors[2:])
        results = getattr(torch, kind)(tensors[0], state, weights, has_biases, layers, 0.0, False, bidirectional, False)
    else:
        inputs, gradients = tensors[: counts[-1]], tensors[counts[-1] :]
        is_nested = torch.is_grad_enabled()  # in a higher order, which has made the leaves
        with torch.enable_grad():
            inputs = inputs if is_nested else [tensor.detach().requires_grad_() for tensor in inputs]
            outputs = _run(inputs, kind, has_biases, layers, bidirectional, counts[:-1])
        results = torch.autograd.grad(outputs, inputs, gradients, create_graph=is_nested, materialize_grads=True)
    return [result.contiguous() for result in results]


@torch.library.impl(_LIBRARY, "recurrent", "CPU")
def _kernel(tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    with with_autograd(), no_autocast(), torch.no_grad():
        results = _run(tensors, *settings)
    # Two biases that are only added share one gradient.
    return [result.clone() for result in results] if settings[-1] else results


def _layouts(
    tensors: list[Tensor], kind: str, has_biases: bool, layers: int, bidirectional: bool, counts: list[int]
) -> list[Tensor]:
    if counts:
        return [tensor.new_empty(tensor.shape) for tensor in tensors[: counts[-1]]]
    x, *states = tensors[: 3 if kind == "lstm" else 2]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [output, *(state.new_empty(state.shape) for state in states)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.settings = inputs[1:]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[object, ...]:
    tensors, (*settings, counts) = ctx.saved_tensors, ctx.settings
    found = torch.ops.firesteel.recurrent([*tensors, *gradients], *settings, [*counts, len(tensors)])
    return found, *[None] * len(settings), None if counts else []


register_fake("firesteel::recurrent", _layouts, _LIBRARY)
torch.library.register_autograd("firesteel::recurrent", _backward, setup_context=_save, lib=_LIBRARY)
