"""Recurrent layers as GEMMs over the whole sequence, around a loop over time that a device has a routine for.

Only the product with the previous hidden state has to wait for the step before. The inputs' projection and all the
weights' gradients are ordinary products. The kernels here define the two loops, for a graph that PyTorch runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.core.cells import CELLS, ON_TENSORS, CellState
from firesteel.core.layout import Spec, dense_strides
from firesteel.core.registry import define
from firesteel.operators.recurrent import gradients
from firesteel.torch_private.registrations import register_fake

Sizes = Sequence[Any]

_WIDEST = 2048  # A thread keeps the memory in which it packed the weight.

_LIBRARY = torch.library.Library("firesteel", "FRAGMENT")
_LIBRARY.define(
    "cell_loop(Tensor inputs, Tensor weight, Tensor bias, Tensor first_hidden, Tensor first_memory, "
    "str cell, bool reverse, bool keep) -> (Tensor hidden, Tensor memory, Tensor previous, Tensor gates)"
)
_LIBRARY.define(
    "cell_loop_backward(Tensor grad_hidden, Tensor weight, Tensor last_carried, Tensor first_memory, Tensor memory, "
    "Tensor previous, Tensor gates, str cell, bool reverse) "
    "-> (Tensor grad_inputs, Tensor grad_products, Tensor grad_first_hidden, Tensor carried)"
)


def _forward_sizes(inputs: Sizes, weight: Sizes, *rest: Any) -> tuple[Sizes, ...]:
    """`previous` holds the hidden state before each step. It and `gates` are empty unless they are to be kept."""
    states, keep = (*inputs[:2], weight[1]), rest[-1]
    return states, states, *((states, inputs) if keep else ((0,), (0,)))


def _backward_sizes(grad_hidden: Sizes, *rest: Any) -> tuple[Sizes, ...]:
    """`grad_products` is empty where it would equal `grad_inputs`."""
    *_, gates, cell, _ = rest
    return gates, gates if CELLS[cell].gates_its_products else (0,), grad_hidden[1:], grad_hidden[1:]


def _results(rule: Callable[..., tuple[Sizes, ...]], *args: Any) -> tuple[Tensor, ...]:
    return tuple(map(args[0].new_empty, rule(*(arg.shape if isinstance(arg, Tensor) else arg for arg in args))))


def _layouts(rule: Callable[..., tuple[Sizes, ...]], env: object, *args: Any) -> tuple[Spec, ...]:
    """The recorder asks this, and so needs none of the imports that a fake implementation brings."""
    found = rule(*(arg.sizes if isinstance(arg, Spec) else arg for arg in args))
    return tuple(args[0].viewed(sizes, dense_strides(sizes), 0) for sizes in found)


for _name, _rule in (("firesteel::cell_loop", _forward_sizes), ("firesteel::cell_loop_backward", _backward_sizes)):
    define(_name, routine="cell_loop", pure=True, layout=functools.partial(_layouts, _rule))
    register_fake(_name, functools.partial(_results, _rule), _LIBRARY)


@torch.library.impl(_LIBRARY, "cell_loop", "CPU")
def _forward(inputs: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    first_hidden, first_memory, name, reverse, keep = rest
    hidden, memory, previous, gates = results = _results(_forward_sizes, inputs, weight, keep)
    cell, state = CELLS[name], CellState(first_hidden, first_memory)
    for time in range(len(inputs))[:: -1 if reverse else 1]:
        before, products = state, torch.addmm(bias, state.hidden, weight.t())
        state = cell.step(ON_TENSORS, before, inputs[time].chunk(cell.gates, 1), products.chunk(cell.gates, 1))
        hidden[time], memory[time] = state.hidden, state.memory
        if keep:
            previous[time], gates[time] = before.hidden, torch.cat([*state.gates], 1)
    return results


@torch.library.impl(_LIBRARY, "cell_loop_backward", "CPU")
def _backward(grad_hidden: Tensor, weight: Tensor, carried: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    first_memory, memory, previous, gates, name, reverse = rest
    grad_inputs, grad_products, *_ = _results(_backward_sizes, grad_hidden, *rest)
    cell, times = CELLS[name], range(len(gates))[:: -1 if reverse else 1]
    through_weight = carried.new_zeros(carried.shape)
    for step, time in reversed([*enumerate(times)]):
        before = CellState(previous[time], memory[times[step - 1]] if step else first_memory)
        after = CellState(None, memory[time], gates[time].chunk(cell.gates, 1))
        gradient = grad_hidden[time] + through_weight
        inputs, products, carried = cell.derivative(ON_TENSORS, before, after, gradient, carried)
        grad_inputs[time], joined = torch.cat([*inputs], 1), torch.cat([*products], 1)
        if cell.gates_its_products:
            grad_products[time] = joined
        through_weight = joined @ weight
    return grad_inputs, grad_products, through_weight, carried.clone(memory_format=torch.contiguous_format)


def _run(cell: str, reverse: bool, keep: bool, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    *states, input_weight, weight, input_bias, bias = rest
    inputs = torch.addmm(input_bias, x.flatten(0, 1), input_weight.t()).view(*x.shape[:2], weight.shape[0])
    return torch.ops.firesteel.cell_loop(inputs, weight, bias, states[0], states[-1], cell, reverse, keep)


class _Direction(torch.autograd.Function):
    """One direction of one layer. It gives every hidden state and the last memory."""

    @staticmethod
    def forward(ctx: Any, cell: str, reverse: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memory, *kept = _run(cell, reverse, True, *tensors)
        ctx.cell, ctx.reverse = cell, reverse
        ctx.save_for_backward(*tensors, memory, *kept)
        return hidden, memory[0 if reverse else -1].clone()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_memory: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, memory, previous, gates = ctx.saved_tensors
        x, *states, input_weight, weight, _, _ = tensors
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(ctx.cell, ctx.reverse, tensors, grad_hidden, grad_memory)
        inputs, products, grad_first, carried = torch.ops.firesteel.cell_loop_backward(
            grad_hidden, weight, grad_memory, states[-1], memory, previous, gates, ctx.cell, ctx.reverse
        )
        inputs = inputs.flatten(0, 1)
        products = products.flatten(0, 1) if CELLS[ctx.cell].gates_its_products else inputs
        grad_states = (grad_first, carried) if len(states) == 2 else (grad_first + carried,)
        grad_weights = inputs.t() @ x.flatten(0, 1), products.t() @ previous.flatten(0, 1)
        grads = (inputs @ input_weight).view(x.shape), *grad_states, *grad_weights, inputs.sum(0), products.sum(0)
        return None, None, *(grad if wanted else None for grad, wanted in zip(grads, ctx.needs_input_grad[2:]))


def _differentiable_gradients(
    cell: str, reverse: bool, tensors: list[Tensor], grad_hidden: Tensor, grad_memory: Tensor
) -> list[Tensor]:
    """For `create_graph`, PyTorch's own kernels run the layer again."""
    x, states, weights = tensors[0], [state[None] for state in tensors[1:-4]], tensors[-4:]
    x, grad_hidden = (each.flip(0) if reverse else each for each in (x, grad_hidden))
    grads = [grad_hidden, torch.zeros_like(states[0]), grad_memory[None]][: 1 + len(states)]
    grad_x, *rest = gradients(cell, [x, *states, *weights], grads)
    return [grad_x.flip(0) if reverse else grad_x, *(grad[0] for grad in rest[:-4]), *rest[-4:]]


def fits(
    cell: str,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: int,
    features: int,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> bool:
    """Whether the sizes are those of layers without projections. PyTorch is left to run or refuse any others."""
    if len(states) != 1 + (cell == "lstm") or states[0].dim() != 3 or layers < 1:
        return False
    width, ways = states[0].shape[2], 1 + bidirectional
    gates = CELLS[cell].gates * width
    expected: list[tuple[int, ...]] = [(layers * ways, batch, width)] * len(states)
    for number in range(layers * ways):
        expected += [(gates, features if number < ways else ways * width), (gates, width), *[(gates,)] * 2 * has_biases]
    return 0 < width <= _WIDEST and [tensor.shape for tensor in (*states, *weights)] == expected


def layers_as_loops(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """The output and the last states of `torch.<cell>`, without dropout and with time as the first dimension."""
    ways, each, last = 1 + bidirectional, 4 if has_biases else 2, []
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            number, reverse = layer * ways + way, bool(way)
            own = [*weights[number * each : (number + 1) * each]]
            biases = own[2:] or [x.new_zeros(own[0].shape[0])] * 2
            tensors = x, *(state[number] for state in states), *own[:2], *biases
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                hidden, memory = _Direction.apply(cell, reverse, *tensors)
            else:
                hidden, memory, *_ = _run(cell, reverse, False, *tensors)
                memory = memory[0 if reverse else -1]
            outputs.append(hidden)
            last.append((hidden[0 if reverse else -1], memory)[: len(states)])
        x = outputs[0] if ways == 1 else torch.cat(outputs, 2)
    return [x, *map(torch.stack, zip(*last))]
