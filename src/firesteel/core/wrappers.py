"""What autodiff tells the runtime: how to wrap a forward graph so that it writes, aliases and differentiates as eager.

Eager's autograd nodes are numbered, and a set of them is an int with one bit for each. The generated functions call the
helpers of `runtime.autograd` by their bare names, and the compiled graph as `graph`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from firesteel.core.emitter import PythonFunction
from firesteel.core.guards import GuardedFunction


class Request(NamedTuple):
    """What a backward graph is specialised on."""

    kinds: tuple[type | None, ...]  # for each output: None if it has no gradient, else Tensor or the wrapper's class
    tracked: tuple[bool, ...] | None = None  # under create_graph, which of the gradients require grad
    wanted: tuple[bool, ...] | None = None  # which inputs' gradients are asked for, if not all
    autocast: tuple[torch.dtype | bool, ...] | None = None
    batched: bool = False
    complete: frozenset[int] = frozenset()  # outputs whose gradient replaces what other outputs would give them
    targets: tuple[int, ...] = ()  # outputs whose gradients are asked for in place of the inputs', with no effects
    swapped: tuple[int, ...] = ()  # inputs that were given other data after the forward
    precisions: tuple[str, ...] = ()  # of float32 GEMMs and convolutions, by which their kernels are chosen
    finds_nan: bool = False  # under anomaly mode


class RealBackward(NamedTuple):
    """A running backward pass that no graph fits, as the example from which to trace one."""

    node: int
    request: Request
    grads: Sequence[torch.Tensor | None]
    context: object  # what its Python, if it has any, can reach
    inputs: Sequence[object]  # the forward's, if it has Python


class SavedValues(NamedTuple):
    """What a forward graph returns after its outputs, for its backward: some tensors, and then numbers."""

    tensors: int
    inputs: tuple[tuple[int, int], ...]  # (saved tensor, input of the graph) where the two are one
    exposed: tuple[int, ...]  # the saved tensors whose memory the user can reach, through an input or an output


class Group(NamedTuple):
    """Outputs that share autograd nodes, by layer, and the edges that they lead to; all by position."""

    layers: list[list[int]]
    edges: list[int]


class Reach(NamedTuple):
    """What a backward from one output comes to in eager: nodes that can run only once, and whether any runs Python."""

    holders: int
    python: bool


@dataclass(frozen=True)
class NodeSpec:
    """The autograd node of a forward, or of a backward that ran under `create_graph`."""

    number: int  # among those of one forward, whose own is 0
    level: int  # how many backward passes it differentiates
    edges: int  # how many tensors it sends gradients to
    groups: list[Group]
    orders: list[tuple[int, ...] | None]  # by output, how the dimensions of its gradient nest; None if contiguous
    reach: list[Reach]  # by output
    witnessed: list[list[list[list[int]]]]  # by group and layer, the sets of outputs whose end a call must hear of


@dataclass(frozen=True, eq=False)
class BackwardSpec:
    """One backward graph of a node. `run(call, saved, bound)` is right while `fits(call, bound)` holds."""

    request: Request
    holders: int  # eager's nodes that it uses up
    reads_saved: bool  # whether it needs the saved tensors
    reads_call: bool  # whether it needs anything that the forward left
    python: GuardedFunction | None  # from the context, extra inputs and a function that commits effects
    fits: PythonFunction | None
    run: PythonFunction
    following: NodeSpec | None  # the node of its own results, under `create_graph`

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.request, self.fits, self.run, self.following) if part)


@dataclass(frozen=True)
class WrapperSpec:
    """`run(context, *inputs)` calls the forward graph, carries out writes, rebuilds aliases and attaches `node`."""

    run: PythonFunction
    node: NodeSpec | None = None
    expected: BackwardSpec | None = None  # the backward that was traced with the forward
    packable: tuple[int, ...] | None = None  # kept inputs for saved-tensor hooks; None if all must stay where they are
    with_offsets: bool = False  # whether a graph depends on where in its storage an input starts

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.run, self.node, self.expected) if part)
