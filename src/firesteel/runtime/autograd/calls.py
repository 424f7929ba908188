"""What one run of the forward leaves for its backward passes, and for how long."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from firesteel.runtime.autograd.layouts import SavedLayout, fit, layout_of, was_swapped
from firesteel.torch_private import autograd
from firesteel.torch_private.subclasses import is_wrapper, plain

Gradients = Sequence[torch.Tensor | None]
Bound = tuple[Sequence[object], ...]  # by level, the inputs of a backward and of those that it differentiates


@dataclass
class Collected:
    """The gradients that one backward pass has brought to the layers so far."""

    grads: list[torch.Tensor | None]
    complete: frozenset[int] = frozenset()  # outputs whose gradient includes what earlier layers give them


@dataclass(eq=False, repr=False)
class SavedCall:
    """What one run of the forward keeps, besides the tensors that autograd saves."""

    context: object  # what the backward's Python can reach
    args: Sequence[Any]  # the inputs as the forward saw them: numbers, aliases with no history, or None if never read
    originals: Sequence[tuple[int, object]]  # by position, the user's tensors whose new `.data` eager would notice
    old: dict[int, torch.Tensor]  # the former contents of the graph's inputs that were written
    anchors: Sequence[torch.Tensor | None]  # aliases of the outputs that a backward reads
    versions: Sequence[int]  # of the inputs and anchors, just after the forward
    numbers: Sequence[object]  # the saved values that are not tensors
    edges: Sequence[torch.Tensor]  # where the gradients go
    collected: dict[int, Collected] = field(default_factory=dict)  # by running backward pass
    saved: Sequence[torch.Tensor] | None = None  # the saved tensors, once autograd can no longer be asked for them
    layouts: Sequence[SavedLayout] | None = None  # theirs, if a hook will unpack them
    packed: Sequence[tuple[int, int]] = ()  # (input, saved tensor) for aliases whose data is with those hooks
    bound: Bound = ()
    spent: int = 0  # the bit set of eager's nodes that a backward has used up
    dropped: frozenset[int] = frozenset()  # outputs from which no backward can come any more
    used: bool = False  # by a backward that did not retain the graph
    released: bool = False

    def release(self) -> None:
        self.context, self.saved, self.released, self.old, self.collected = None, None, True, {}, {}
        self.args = self.originals = self.anchors = self.edges = self.bound = self.packed = ()

    def continued(self, saved: Sequence[torch.Tensor], bound: Bound, edges: Sequence[torch.Tensor]) -> "SavedCall":
        """The same for a backward that ran under `create_graph`, whose own inputs add `edges`."""
        later = replace(self, saved=saved, bound=bound, edges=(*self.edges, *edges))
        return replace(later, collected={}, spent=0, dropped=frozenset(), used=False)

    def pack(self, positions: Sequence[int], saved: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Moves the data of these inputs among the saved tensors, so that hooks can offload or drop it.

        The aliases of inputs and outputs stay, empty, for their version counters.
        """
        aliases = {id(self.args[position]) for position in positions}
        saved, packed = [tensor.detach() if id(tensor) in aliases else tensor for tensor in saved], []
        places = {(tensor.data_ptr(), layout_of(tensor, True)): index for index, tensor in enumerate(saved)}
        for position in positions:
            tensor = self.args[position]
            if (index := places.setdefault((tensor.data_ptr(), layout_of(tensor, True)), len(saved))) == len(saved):
                saved.append(tensor.data)
            packed.append((position, index))
        for tensor in (*(self.args[position] for position in positions), *self.anchors):
            if tensor is not None:
                tensor.data = tensor.new_empty(0)
        self.packed, self.originals = packed, [pair for pair in self.originals if pair[0] not in positions]
        return saved

    def unpack(self, saved: Sequence[torch.Tensor]) -> None:
        for position, index in self.packed:
            self.args[position].data = saved[index].detach()
        self.packed = ()
        self.keep(saved)

    def keep(self, saved: Sequence[torch.Tensor]) -> None:
        """A saved output comes back with its history, which would lead here in a cycle that nothing collects."""
        self.saved = [tensor.detach() for tensor in saved]

    def original(self, position: int) -> Any:
        """The user's object for an input, or its alias once nobody could tell the two apart."""
        found = next((_target(held) for index, held in self.originals if index == position), None)
        return self.args[position] if found is None else found

    def swapped(self) -> tuple[int, ...]:
        """The inputs whose `.data` has been replaced since the forward."""
        args, found = self.args, []
        for index, held in self.originals:
            if type(alias := args[index]) is not WrapperParts and was_swapped(_target(held), alias):
                found.append(index)
        return tuple(found)

    def present(self, position: int, may_copy: bool, with_offset: bool) -> torch.Tensor:
        """The data that an input has now, laid out as it was in the forward."""
        return fit(self.original(position), layout_of(self.args[position], with_offset), with_offset, may_copy)


def _target(held: Any) -> Any:
    return held() if type(held) is weakref.ref else held


class WrapperParts:
    """Stands for a wrapper subclass in generated code, which reads only its sizes and the tensors inside it."""

    def __init__(self, wrapper: Any) -> None:
        self.size, self.stride = wrapper.shape.__getitem__, wrapper.stride().__getitem__
        for attribute in wrapper.__tensor_flatten__()[0]:
            part = getattr(wrapper, attribute)
            setattr(self, attribute, alias(part) if isinstance(part, torch.Tensor) else part)


def alias(tensor: torch.Tensor) -> torch.Tensor | WrapperParts:
    """`tensor.detach()` that runs no code of a subclass."""
    return WrapperParts(tensor) if is_wrapper(tensor) else plain(tensor).detach()


def history_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with no memory whose gradient goes where that of `tensor` goes now, whatever is done to it later."""
    if type(tensor) is not torch.Tensor:
        return tensor
    handle = autograd.untracked_view(tensor, tensor.shape)
    handle.data = tensor.new_empty(0)
    return handle


class Witness:
    """Calls a function when the last reference to it goes."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __del__(self) -> None:
        self._report()


class CompiledOutput(torch.autograd.Function):
    """Passes gradients through. Its node lives for as long as a backward can come from its outputs."""

    @staticmethod
    def forward(ctx: Any, witness: Witness, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.witness = witness
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        return None, *grads


witnessed = autograd.raw_apply(CompiledOutput)
