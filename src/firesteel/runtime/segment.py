"""A loaded segment: one function that checks guards, runs a graph, commits effects and rebuilds live values."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from firesteel.artifact.segment import LinkedSegment
from firesteel.core.code import GraphCode
from firesteel.core.emitter import define
from firesteel.core.graphs import CompiledGraph
from firesteel.core.guards import Guard, GuardedFunction, Miss
from firesteel.core.starts import Paused
from firesteel.runtime import generators
from firesteel.runtime.autograd import BackwardCompiler, load_wrapper

LabelledGraph = tuple[str, fx.GraphModule | None, CompiledGraph]  # The graph of stored code is not kept.


@dataclass(slots=True)
class Failed:
    """The graph raised, and so has written nothing."""

    error: Exception
    custom_calls: tuple[str, ...]


SIGNALS = frozenset({Miss, Paused, Failed})


@dataclass(eq=False)
class Segment:
    """`run` returns the call's result, or one of the `SIGNALS`."""

    run: Callable[..., Any]
    function: GuardedFunction  # what `run` was defined from
    text: str
    trivial: bool
    graphs: list[LabelledGraph]  # for reports; each backward joins once it is compiled
    traced: bool = True  # or else loaded from the disk

    @property
    def checks(self) -> list[Guard]:
        return self.function.guards


def load(
    linked: LinkedSegment,
    load_graph: Callable[[GraphCode], CompiledGraph] | None = None,
    backwards: BackwardCompiler | None = None,
) -> Segment:
    """Makes a compilation callable. `load_graph` does that for its machine code, if it has any."""
    helpers: dict[str, object] = {"save_generators": generators.save, "restore_generators": generators.restore}
    graphs = []
    if forward := linked.forward:
        if isinstance(compiled := forward.code, GraphCode):
            assert load_graph is not None
            compiled = load_graph(compiled)
        graphs.append(("forward", forward.graph, compiled))
        helpers["program"] = load_wrapper(forward.wrapper, compiled, backwards)
        helpers["failed"] = functools.partial(Failed, custom_calls=forward.custom_calls)
    function = replace(linked.function, constants={**linked.function.constants, **helpers})
    python = linked.function.python()
    return Segment(define(python, **helpers), function, python.text, linked.trivial, graphs)
