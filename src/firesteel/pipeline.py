"""A whole compilation, from a call to the segment that runs it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel.capture.history import History
from firesteel.capture.loops import Site
from firesteel.capture.trace import trace
from firesteel.core import faults
from firesteel.core.breaks import BreakSite
from firesteel.core.collection import without_collection
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.core.starts import Start
from firesteel.runtime.eager import run_in_pytorch
from firesteel.runtime.segment import Segment


class Pipeline:
    """The `Compiler` of `runtime.dispatch`, for one callable."""

    def __init__(self, backend: Callable[[], Backend], optimise: bool, dynamic: bool | None, fullgraph: bool) -> None:
        self._backend, self._optimise, self._dynamic, self._fullgraph = backend, optimise, dynamic, fullgraph
        self.forget()

    def forget(self) -> None:
        self._histories: dict[object, History] = {}
        self._cuts: set[Site] = set()

    def compile(self, start: Start, title: str, tally: faults.Tally, report: Callable[[BreakSite], None]) -> Segment:
        history = self._histories.setdefault(start.shapes, History(self._dynamic))
        backend = _LateFallback(self._backend(), title, tally, self._fullgraph)
        with without_collection(), signals_kept_from_pytorch():
            segment = trace(start, history, self._cuts, backend, self._optimise, report)
        backend.enabled = True
        return segment

    def accelerate(self, run: Callable[..., object], text: str) -> Callable[..., object]:
        if importlib.util.find_spec("llvmlite") is None:
            return run
        from firesteel.devices.cpu.checks import accelerate

        return accelerate(run, text)


@dataclass(slots=True)
class _LateFallback:
    """A back end for one segment. A backward is compiled when it is too late to run the call uncompiled, so once
    `enabled`, a graph that fails to compile is left to PyTorch."""

    backend: Backend
    place: str
    tally: faults.Tally
    fullgraph: bool
    enabled: bool = False

    def __call__(self, graph: Any) -> CompiledGraph:
        if not self.enabled:
            return self.backend(graph)
        tally = self.tally
        try:
            return self.backend(graph)
        except Exception as error:
            faults.handle_fault(error, f"the backward of {self.place}", "PyTorch runs it", tally, self.fullgraph)
        uncompiled = run_in_pytorch(graph)

        def run(*inputs: Any) -> Any:
            tally.count_uncompiled()
            return uncompiled.run(*inputs)

        return CompiledGraph(run, library_ops=uncompiled.library_ops)
