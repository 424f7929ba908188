"""What the generated Python of a graph calls."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NoReturn

import torch

from firesteel.core import events
from firesteel.core.ir import ASSERTION, ERRORS
from firesteel.runtime.arena import ARENA
from firesteel.runtime.growth import grown
from firesteel.runtime.journal import Journal
from firesteel.runtime.pool import POOL
from firesteel.torch_private.global_state import is_profiling
from firesteel.torch_private.memory import empty_on_host, reinterpret
from firesteel.torch_private.tensor_state import is_lazy

Graph = Callable[..., Sequence[Any]]


def _fail(messages: Sequence[str], code: int) -> NoReturn:
    kind, message = ERRORS.get(code) or (RuntimeError, messages[code - ASSERTION - 1])
    raise kind(message)


def readable(tensor: torch.Tensor, dtype: torch.dtype, on_cpu: bool) -> torch.Tensor:
    """An operator's result with its values in its memory. A custom operator's fake may have promised otherwise."""
    if tensor.dtype is not dtype or tensor.is_cpu is not on_cpu or tensor.layout is not torch.strided:
        found = f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}"
        raise RuntimeError(f"an operator returned {found}, not the dense tensor of {dtype} that was traced")
    return tensor.clone() if is_lazy(tensor) else tensor


def conform(tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """A tensor from PyTorch, in the layout that the kernels after it were generated for."""
    if tensor.shape != sizes:
        raise RuntimeError(f"an operator returned a tensor of size {list(tensor.shape)}, not {list(sizes)} as traced")
    actual = tensor.stride()
    if actual == strides or 0 in sizes:
        return tensor
    if all(size == 1 or own == wanted for size, own, wanted in zip(sizes, actual, strides)):
        return tensor.as_strided(sizes, strides)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    result = tensor.new_empty_strided(sizes, strides)
    result[once].copy_(tensor[once])
    return result


def pass_on(tensor: torch.Tensor | None, sizes: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor | None:
    """As `conform`, for a tensor that no kernel reads, and that may therefore be of another size than was traced."""
    return conform(tensor, sizes, strides) if tensor is not None and tensor.shape == sizes else tensor


def with_sizes(subgraph: Graph, *sizes: int) -> Graph:
    return lambda *operands: subgraph(*operands, *sizes)


def run_cond(test: Any, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if test else if_false)(*operands)


def run_while_loop(test: Graph, body: Graph, first: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    carried = first
    while test(*carried, *others)[0]:
        carried = body(*carried, *others)
    return [value.clone() if carried is first and isinstance(value, torch.Tensor) else value for value in carried]


def run_scan(body: Graph, first: Sequence[Any], sliced: Sequence[torch.Tensor], others: Sequence[Any]) -> Sequence[Any]:
    carried, count, rounds = first, len(first), []
    for rows in zip(*[tensor.unbind() for tensor in sliced]):
        results = body(*carried, *rows, *others)
        carried = results[:count]
        rounds.append(results[count:])
    return [*carried, *map(torch.stack, zip(*rounds))]


def run_while_loop_backward(
    step: Graph, back: Graph, count: torch.Tensor, first: Sequence[Any], last: Sequence[Any], others: Sequence[Any]
) -> Sequence[Any]:
    states: list[Sequence[Any]] = []
    for _ in range(int(count)):
        states.append(step(*states[-1], *others) if states else first)
    gradients = last if states else [tensor.clone() for tensor in last]
    while states:
        gradients = back(*gradients, *states.pop(), *others)
    return gradients


class _Operators(dict[str, Callable[..., Any]]):
    """Overloads by name, for one graph: a library may define an operator again."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        return self.setdefault(name, operator.attrgetter(name)(torch.ops))


def namespace(messages: Sequence[str]) -> dict[str, Any]:
    helpers = (readable, conform, grown, pass_on, with_sizes, Fraction, Journal)
    control_flow = (run_cond, run_scan, run_while_loop, run_while_loop_backward)
    return {
        **{helper.__name__: helper for helper in (*helpers, *control_flow)},
        "fail": functools.partial(_fail, messages),
        "listeners": events.listeners,
        "is_profiling": is_profiling,
        "torch": torch,
        "math": math,
        "operator": operator,
        "operators": _Operators(),
        "empty": empty_on_host,
        "pooled": POOL.empty,
        "private": ARENA.empty,
        "reinterpret": reinterpret,
    }
