"""One step of each recurrent layer, and its derivative, written once for tensors and for generated code.

A step takes, for each gate, the projected input and the product of the previous hidden state. Besides the new hidden
state it keeps its gates and one more value, its `memory`, for the derivative. An LSTM's memory is its cell state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import torch

Elements: TypeAlias = Any
"""A tensor, or a vector of generated code."""


class Activations(Protocol):
    def sigmoid(self, x: Elements, /) -> Elements: ...

    def tanh(self, x: Elements, /) -> Elements: ...

    @property
    def where(self) -> Callable[..., Elements]:
        """From a condition, a number for where it holds, and elements for elsewhere."""


ON_TENSORS = cast(Activations, torch)


class CellState(NamedTuple):
    hidden: Elements
    memory: Elements
    gates: Sequence[Elements] = ()


class CellGradients(NamedTuple):
    """`carried` goes to the step before: for its memory in an LSTM, and otherwise for its hidden state."""

    inputs: Sequence[Elements]
    products: Sequence[Elements]
    carried: Elements


class RecurrentCell(NamedTuple):
    """`derivative` takes the states before and after, the new hidden state's gradient, and what was carried."""

    gates: int
    step: Callable[[Activations, CellState, Sequence[Elements], Sequence[Elements]], CellState]
    derivative: Callable[[Activations, CellState, CellState, Elements, Elements], CellGradients]
    gates_its_products: bool = False  # whether the products' gradients differ from the inputs'


def _lstm(f: Activations, before: CellState, inputs: Sequence[Elements], products: Sequence[Elements]) -> CellState:
    functions = f.sigmoid, f.sigmoid, f.tanh, f.sigmoid
    admit, forget, update, emit = gates = [function(x + p) for function, x, p in zip(functions, inputs, products)]
    memory = forget * before.memory + admit * update
    return CellState(emit * f.tanh(memory), memory, gates)


def _lstm_derivative(
    f: Activations, before: CellState, after: CellState, grad: Elements, carried: Elements
) -> CellGradients:
    admit, forget, update, emit = after.gates
    squashed = f.tanh(after.memory)
    grad_memory = carried + grad * emit * (1 - squashed * squashed)
    grads = [
        grad_memory * update * (admit * (1 - admit)),
        grad_memory * before.memory * (forget * (1 - forget)),
        grad_memory * admit * (1 - update * update),
        grad * squashed * (emit * (1 - emit)),
    ]
    return CellGradients(grads, grads, grad_memory * forget)


def _gru(f: Activations, before: CellState, inputs: Sequence[Elements], products: Sequence[Elements]) -> CellState:
    reset, keep = f.sigmoid(inputs[0] + products[0]), f.sigmoid(inputs[1] + products[1])
    new = f.tanh(inputs[2] + reset * products[2])
    return CellState((before.hidden - new) * keep + new, products[2], (reset, keep, new))


def _gru_derivative(
    f: Activations, before: CellState, after: CellState, grad: Elements, carried: Elements
) -> CellGradients:
    (reset, keep, new), grad = after.gates, grad + carried
    grad_new = grad * (1 - keep) * (1 - new * new)
    grads = grad_new * after.memory * (reset * (1 - reset)), grad * (before.hidden - new) * (keep * (1 - keep))
    return CellGradients((*grads, grad_new), (*grads, grad_new * reset), grad * keep)


def _plain(
    activate: Callable[[Activations, Elements], Elements], slope: Callable[[Activations, Elements, Elements], Elements]
) -> RecurrentCell:
    def step(f: Activations, before: CellState, inputs: Sequence[Elements], products: Sequence[Elements]) -> CellState:
        hidden = activate(f, inputs[0] + products[0])
        return CellState(hidden, hidden, [hidden])

    def derivative(
        f: Activations, before: CellState, after: CellState, grad: Elements, carried: Elements
    ) -> CellGradients:
        grads = [slope(f, after.memory, grad)]
        return CellGradients(grads, grads, carried)

    return RecurrentCell(1, step, derivative)


CELLS = {
    "lstm": RecurrentCell(4, _lstm, _lstm_derivative),
    "gru": RecurrentCell(3, _gru, _gru_derivative, gates_its_products=True),
    "rnn_tanh": _plain(lambda f, x: f.tanh(x), lambda f, y, grad: grad * (1 - y * y)),
    "rnn_relu": _plain(lambda f, x: f.where(x <= 0, 0.0, x), lambda f, y, grad: f.where(y <= 0, 0.0, grad)),
}
"""By the name of the layer's function in `torch`."""
