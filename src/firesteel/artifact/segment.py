"""The whole compilation of one segment, before it is loaded."""

from dataclasses import dataclass

from torch import fx

from firesteel.core.code import GraphCode
from firesteel.core.graphs import CompiledGraph
from firesteel.core.guards import GuardedFunction
from firesteel.core.wrappers import WrapperSpec


@dataclass(frozen=True)
class LinkedForward:
    """`wrapper` calls `code`, and gives its results their place in autograd."""

    wrapper: WrapperSpec
    code: GraphCode | CompiledGraph  # only the native back end gives data
    graph: fx.GraphModule | None  # for reports alone, and not stored
    custom_calls: tuple[str, ...]  # the graph's operators that are not PyTorch's, and so may have effects

    def __str__(self) -> str:
        return f"{self.wrapper.run}\n{self.code}"


@dataclass(frozen=True)
class LinkedSegment:
    """`function` checks the guards, calls `forward` if there are tensor operations, and commits the effects."""

    function: GuardedFunction
    trivial: bool  # whether it does nothing but reach a break, and so counts as no compilation
    forward: LinkedForward | None = None

    def __str__(self) -> str:
        return "\n".join(map(str, [self.function, self.forward] if self.forward else [self.function]))
