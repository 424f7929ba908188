"""What a report remembers of the compiler's events."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from firesteel.capture.segment import Trace
from firesteel.core import events
from firesteel.core.breaks import BreakSite
from firesteel.reporting.float8_layers import Float8Layers
from firesteel.reporting.listing import listing
from firesteel.runtime.segment import Segment


@dataclass
class Compilation:
    title: str
    segment: Segment
    before_passes: str | None


@dataclass
class Timing:
    launches: int = 0
    fastest: float = math.inf


@dataclass
class EventLog:
    began: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    stages: list[tuple[str, float, float]] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    breaks: list[BreakSite] = field(default_factory=list)
    recompilations: list[events.Recompiled] = field(default_factory=list)
    not_stored: list[events.NotStored] = field(default_factory=list)
    timings: dict[int, Timing] = field(default_factory=dict)  # by the id of a kernel
    float8: Float8Layers = field(default_factory=Float8Layers)
    _recorded: str | None = None

    def note(self, event: object) -> None:
        if isinstance(event, events.Launched):
            timing = self.timings.setdefault(id(event.kernel), Timing())
            timing.launches += 1
            timing.fastest = min(timing.fastest, event.seconds)
        elif isinstance(event, events.Stage):
            self.stages.append((event.name, event.start, event.end))
            if event.name == "passes":
                self._recorded = listing(event.args[0])  # that of a whole graph ends after those of its subgraphs
            elif isinstance(event.result, Trace) and event.result.joint:
                self.float8.discover(event.result.guards.origins.values())
        elif isinstance(event, events.Compiled):
            self.compilations.append(Compilation(event.title, event.segment, self._recorded))
            self._recorded = None
            self.float8.sample_calls(event.start, event.segment)
        elif isinstance(event, events.Recompiled):
            self.recompilations.append(event)
        elif isinstance(event, events.NotStored):
            self.not_stored.append(event)
        elif isinstance(event, BreakSite):
            self.breaks.append(event)

    def close(self) -> None:
        self.ended = time.perf_counter()
        self.float8.close()
