"""The whole compilation of one segment, before it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from firesteel.core.emitter import PythonFunction
from firesteel.core.graphs import CompiledGraph
from firesteel.core.wrappers import WrapperSpec


@dataclass(frozen=True)
class LinkedSegment:
    """`function` calls `wrapper`, which calls `forward`. A segment without tensor operations has neither."""

    function: PythonFunction
    checks: Sequence[object]
    trivial: bool  # whether it does nothing but reach a break, and so counts as no compilation
    wrapper: WrapperSpec | None = None
    forward: CompiledGraph | None = None
    custom_calls: tuple[str, ...] = ()  # the operators in `forward` that are not PyTorch's, and so may have effects

    def __str__(self) -> str:
        return "\n".join(map(str, [self.function, self.wrapper.run, self.forward] if self.wrapper else [self.function]))
