"""`stats` and `explain`."""

import collections
import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import fx, nn

from firesteel import interpreter
from firesteel.api.compiled import is_switched_off
from firesteel.api.functions import compile
from firesteel.api.modules import dispatchers_within, original_of
from firesteel.core import faults
from firesteel.core.breaks import GraphBreak
from firesteel.core.graphs import KernelInfo
from firesteel.runtime.dispatch import Dispatcher, live_dispatchers
from firesteel.store.compiler import tracing_afresh
from firesteel.torch_private.controls import COMPILED_CALL

_WHOLE_PROCESS = object()
_COUNTED = ("graph", "break", "guard", "kernel")
_LISTED = 8  # of each kind, in a summary


@dataclass(frozen=True)
class Stats:
    compilations: int
    graph_breaks: list[GraphBreak]
    kernels: int
    library_ops: list[str]
    uncompiled_calls: int = 0
    faults: int = 0
    declined_calls: int = 0
    traces: int = 0


def stats(compiled: object = _WHOLE_PROCESS) -> Stats:
    """What has been compiled, and what has not, for a result of `compile` or else in the whole process.

    `traces` leaves out the compilations that were loaded from the disk cache.
    `kernels` counts the newest segment at each resume point, with its backward once that has run. For the process,
    `kernels` and `library_ops` cover the callables that are still alive.
    """
    dispatchers = live_dispatchers() if compiled is _WHOLE_PROCESS else _dispatchers(compiled)
    tallies = [faults.PROCESS] if compiled is _WHOLE_PROCESS else [each.tally for each in dispatchers]
    current = [graph for each in dispatchers for segment in each.newest_segments() for _, _, graph in segment.graphs]
    every = [graph for each in dispatchers for segment in each.segments for _, _, graph in segment.graphs]
    return Stats(
        compilations=sum(tally.compilations for tally in tallies),
        traces=sum(tally.traces for tally in tallies),
        graph_breaks=list({found: None for tally in tallies for found in tally.breaks}),
        kernels=sum(len(graph.kernels) for graph in current),
        library_ops=sorted({name for graph in every for name in graph.library_ops}),
        uncompiled_calls=sum(tally.uncompiled_calls for tally in tallies),
        faults=sum(tally.faults for tally in tallies),
        declined_calls=sum(tally.declined_calls for tally in tallies),
    )


def _dispatchers(compiled: object) -> list[Dispatcher]:
    if isinstance(compiled, nn.Module):
        compiled = vars(compiled).get(COMPILED_CALL, compiled)  # as `Module.compile` leaves it, under `patch_torch`
    return [] if is_switched_off() or not interpreter.SUPPORTED else dispatchers_within(compiled)


@dataclass(frozen=True)
class Explanation:
    """It prints as a summary. `detail()` has every graph, kernel and guard."""

    graphs: list[fx.GraphModule]
    breaks: list[GraphBreak]
    guards: list[str]
    kernels: list[str]
    library_ops: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sizes = [sum(node.op == "call_function" for node in graph.graph.nodes) for graph in self.graphs]
        kernels = collections.Counter(self.kernels).most_common()
        sections = {
            "Operators in each graph": textwrap.shorten(", ".join(map(str, sizes)), 120),
            "Breaks": _first([str(found) for found in self.breaks]),
            "Kernels": _first([textwrap.shorten(f"{count} of {kernel}", 120) for kernel, count in kernels]),
            "Left to PyTorch": textwrap.fill(", ".join(self.library_ops), 120, max_lines=4),
        }
        return f"{self._text(sections)}\n\nPrint .detail() for every graph, kernel and guard."

    def __repr__(self) -> str:
        return str(self)

    def detail(self) -> str:
        sections = {f"Break {index}": str(found) for index, found in enumerate(self.breaks, 1)}
        sections |= {f"Graph {index}": graph.code.strip() for index, graph in enumerate(self.graphs, 1)}
        sections |= {"Kernels": "\n".join(self.kernels), "Left to PyTorch": "\n".join(self.library_ops)}
        return self._text(sections | {"Guards": "\n".join(self.guards)})

    def _text(self, sections: dict[str, str]) -> str:
        counts = zip((len(self.graphs), len(self.breaks), len(self.guards), len(self.kernels)), _COUNTED)
        parts = [", ".join(f"{count} {word}{'s' * (count != 1)}" for count, word in counts)]
        parts += [f"{heading}\n{textwrap.indent(text, '  ')}" for heading, text in sections.items() if text]
        return "\n\n".join(parts)


def _first(items: Sequence[str]) -> str:
    return "\n".join([*items[:_LISTED], *[f"and {len(items) - _LISTED} more"] * (len(items) > _LISTED)])


def explain(fn: Callable[..., object]) -> Callable[..., Explanation]:
    """`explain(fn)(*args, **kwargs)` compiles `fn` afresh, calls it once, and describes what was compiled."""

    def explained(*args: object, **kwargs: object) -> Explanation:
        compiled = compile(original_of(fn))
        with tracing_afresh():
            compiled(*args, **kwargs)
        return _explanation(_dispatchers(compiled))

    return explained


def _explanation(dispatchers: list[Dispatcher]) -> Explanation:
    segments = [segment for each in dispatchers for segment in each.segments]
    graphs = [graph for segment in segments for graph in segment.graphs]
    return Explanation(
        graphs=[module for _, module, _ in graphs if module is not None],
        breaks=[found for each in dispatchers for found in each.tally.breaks],
        guards=[str(check) for segment in segments for check in segment.checks],
        kernels=[_described(kernel) for _, _, graph in graphs for kernel in graph.kernels],
        library_ops=sorted({name for _, _, graph in graphs for name in graph.library_ops}),
    )


def _described(kernel: KernelInfo) -> str:
    place = f" at {os.path.basename(kernel.lines[-1][0])}:{kernel.lines[-1][1]}" if kernel.lines else ""
    return f"{kernel.name}{place}: {', '.join(kernel.operators)}"
