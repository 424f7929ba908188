"""Running one compiled callable: find a segment whose guards pass, compile one if none does, and cross breaks."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from firesteel import runtime
from firesteel.api.options import Options
from firesteel.api.tiering import speed_up_when_hot
from firesteel.capture import breaks, modes
from firesteel.capture.breaks import GraphBreak, GraphBreakError
from firesteel.capture.guards import Miss
from firesteel.capture.history import History
from firesteel.capture.loops import Site
from firesteel.capture.replay import Replay, Uncompiled, custom_calls, failing_again
from firesteel.capture.segment import SIGNALS, Failed, Paused, Segment
from firesteel.capture.trace import Entry, Found, Resume, Start, Uncompilable, trace
from firesteel.core import events, faults, logs
from firesteel.core.collection import without_collection
from firesteel.core.forking import fork_safe_lock
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.signals import signals_kept_from_pytorch
from firesteel.interpreter import Machine
from firesteel.runtime.eager import run_in_pytorch
from firesteel.tracing.autodiff import raised_after_graph
from firesteel.tracing.recording import is_wrong_guess

_lock = fork_safe_lock()  # one compilation at a time
_live: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()
_NATIVE = Uncompiled()
_ATTEMPTS = 3


def reset() -> None:
    with _lock:
        for dispatcher in live_dispatchers():
            dispatcher.clear()
        TOTALS.compilations = 0
        TOTALS.breaks.clear()
        faults.PROCESS.clear()
        runtime.release_memory()


def live_dispatchers() -> list[Dispatcher]:
    return [found for reference in _live.valuerefs() if (found := reference()) is not None]


@dataclass(slots=True)
class Totals:
    """What has happened in the process, also to callables that are gone by now."""

    compilations: int = 0
    breaks: dict[GraphBreak, None] = field(default_factory=dict)


TOTALS = Totals()


@dataclass(slots=True)
class Point:
    """The start of a call, or a place where one resumes. A closed point compiles no more segments."""

    history: History
    segments: tuple[Segment, ...] = ()
    closed: bool = False


@dataclass(slots=True)
class Record:
    """What has happened to a callable since it was compiled or reset."""

    segments: list[Segment] = field(default_factory=list)
    breaks: dict[GraphBreak, None] = field(default_factory=dict)
    tally: faults.Tally = field(default_factory=faults.Tally)


class _ExpectedError(Exception):
    """Under `fullgraph=True`, an operator failed in the trace. If it fails for real too, that is no break."""


class Dispatcher:
    def __init__(self, function: Any, options: Options) -> None:
        self.function, self.options = function, options
        self.clear()
        _live[id(self)] = self

    def clear(self) -> None:
        self.entry = Point(History(self.options.dynamic))
        self.record = Record()
        self._points: dict[tuple[Hashable, ...], Point] = {}
        self._cuts: set[Site] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], first: Any = None) -> Any:
        """Finish a call. `first` is the signal from one of the entry's segments, unless they all missed."""
        start: Start = Entry(self.function, args, kwargs)
        point = self.entry
        result = self._compile_and_run(point, start) if first is None else first
        while type(result) in SIGNALS:
            if type(result) is Failed:
                return self._replay_failed(point, start, result.error)
            if type(result) is Miss:
                return self._run_uncompiled(point, start, result.found if result.index < 0 else None)
            machine = Machine(_NATIVE, result.frames())
            result = machine.step()
            if machine.finished:
                break
            start = Resume(Paused.of(machine.frames))
            point = self._points.get(start.paused.shapes) or self._new_point(start.paused.shapes)
            for segment in point.segments:
                if type(result := segment.run(start.paused.values)) is not Miss:
                    break
            else:
                result = self._compile_and_run(point, start)
        return result

    def newest_segments(self) -> list[Segment]:
        return [point.segments[0] for point in (self.entry, *self._points.values()) if point.segments]

    def _new_point(self, shapes: tuple[Hashable, ...]) -> Point:
        return self._points.setdefault(shapes, Point(History(self.options.dynamic)))

    def _compile_and_run(self, point: Point, start: Start) -> Any:
        """The answer of a new segment, or a miss if the call has to run uncompiled."""
        if point.closed:
            return Miss(-1)
        if mode := modes.unsupported_mode(self.options.fullgraph):
            self._report(_found_at_call("unsupported-mode", f"{mode} is active, and has to see every operator"))
            return Miss(-1)
        missed: dict[int, events.Recompiled] = {}
        own: list[Segment] = []
        while True:
            known = point.segments
            for segment in known:  # another thread may have added one
                if id(segment) not in missed:
                    if type(result := segment.run(*start.arguments())) is not Miss:
                        return result
                    line = segment.checks[result.index].line or _line(start)
                    missed[id(segment)] = events.Recompiled(*line, segment.explain(result))
            with _lock:
                if point.segments is not known:
                    continue
                if own:  # state changed during its compilation, as it does when a module is imported
                    point.segments = tuple(segment for segment in known if segment is not own[-1])
                    self.record.segments = [segment for segment in self.record.segments if segment is not own[-1]]
                    TOTALS.compilations -= not own[-1].trivial
                if len(own) == _ATTEMPTS:
                    self._fault(point, start, RuntimeError(f"a guard never holds: {missed[id(own[-1])].cause}"))
                    return Miss(-1)
                try:
                    compiled = self._compile(point, start, missed[id(known[0])] if known and not own else None)
                except _ExpectedError as expected:
                    found = expected.args[0]
                    break
            if not isinstance(compiled, Segment):
                return Miss(-1, compiled)
            own.append(compiled)
        return self._replay_expected(start, found)

    def _compile(self, point: Point, start: Start, miss: events.Recompiled | None) -> Segment | BaseException | None:
        """A new segment, or the exception that the program is bound to end in, or None if there is neither."""
        options, record = self.options, self.record
        cause = f"{miss.cause} ({miss.file}:{miss.line})" if miss else ""
        if miss:
            events.emit(miss)
            logs.topic("recompiles").debug("%s: %s", _place(start), cause)
        if len(point.segments) >= options.recompile_limit:
            problem = f"{_place(start)} has been compiled {len(point.segments)} times, most recently because {cause}"
            if options.fullgraph:
                raise GraphBreakError(f"{problem}.\n{breaks.REMEDIES['recompile-limit']} [recompile-limit]")
            point.closed = True
            record.tally.warn_once("limit", f"{problem}; calls that fit none of these now run uncompiled")
            return None
        try:
            backend = _LateFallback(options.backend(), _place(start), record.tally, options.fullgraph)
            with without_collection(), signals_kept_from_pytorch():
                segment = trace(start, point.history, self._cuts, backend, options.optimise, self._report)
            backend.enabled = True
        except Uncompilable as uncompilable:
            return uncompilable.__cause__
        except (GraphBreakError, _ExpectedError):
            raise
        except Exception as error:
            self._fault(point, start, error)
            return None
        if events.listeners:
            events.emit(events.Compiled(_place(start), start, segment))
        else:
            speed_up_when_hot(segment, _place(start), record.tally, options.fullgraph)
        point.segments = (segment, *point.segments)
        record.segments.append(segment)
        TOTALS.compilations += not segment.trivial
        logs.topic("segments").debug("%s\n%s", _place(start), segment.text)
        return segment

    def _report(self, found: Found) -> None:
        if found.record not in self.record.breaks:
            logs.topic("breaks").debug("%s", found.record)
            events.emit(found)
        if self.options.fullgraph and found.record.id == "operator-error":
            raise _ExpectedError(found)
        self.record.breaks[found.record] = TOTALS.breaks[found.record] = None
        if self.options.fullgraph:
            raise found.error() from None

    def _fault(self, point: Point, start: Start, error: BaseException) -> None:
        faults.handle_fault(error, _place(start), "it runs uncompiled", self.record.tally, self.options.fullgraph)
        point.closed = True

    def _run_uncompiled(self, point: Point, start: Start, foreseen: BaseException | None) -> Any:
        if isinstance(foreseen, RecursionError) and not point.closed:
            point.closed = True  # or each level of the recursion would be traced to the same end
            try:
                return self._run_uncompiled(point, start, None)
            finally:
                point.closed = False
        self.record.tally.count_uncompiled()
        if self.options.fullgraph:
            result = start.machine(Replay()).run()
        elif type(start) is Entry:
            result = self.function(*start.args, **start.kwargs)
        else:
            result = start.machine(_NATIVE).run()
        if foreseen is not None:  # the trace raised, and the program does not
            self._fault(point, start, foreseen)
        return result

    def _replay_failed(self, point: Point, start: Start, error: Exception) -> Any:
        """Run for real what a graph failed to run, so that eager's exception comes from the user's own line."""
        if raised_after_graph(error) or faults.is_interruption(error):
            raise error
        tally, replay = self.record.tally, Replay()
        tally.count_uncompiled()
        custom = custom_calls(_failed_segment(point, error))
        is_users = bool(custom) and faults.came_from_user_code(error)
        repeats_nothing = is_users and len(custom) == 1
        if custom and not repeats_nothing:
            names = ", ".join(dict.fromkeys(custom))
            tally.warn_once("repeat", f"{_place(start)} raised and is run again uncompiled, so {names} may run twice")
        with failing_again(error) if repeats_nothing else contextlib.nullcontext():
            result = start.machine(replay).run()
        if replay.saw_error or repeats_nothing or is_wrong_guess(error) or breaks.ASSERTED in str(error):
            return result
        if is_users:
            raise error
        if not faults.is_out_of_memory(error):
            point.segments = ()
            self._fault(point, start, error)
        return result

    def _replay_expected(self, start: Start, found: Found) -> Any:
        self.record.tally.count_uncompiled()
        replay = Replay()
        result = start.machine(replay).run()
        self.record.breaks[found.record] = TOTALS.breaks[found.record] = None
        if not replay.saw_error:
            raise found.error()
        return result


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


def _failed_segment(point: Point, error: Exception) -> Segment | None:
    """The segment that caught `error`. Its frame heads the traceback, and names its program."""
    assert error.__traceback__ is not None
    names = error.__traceback__.tb_frame.f_globals.values()
    built = (segment for segment in point.segments if segment.program is not None)
    return next((segment for segment in built if any(segment.program.run is value for value in names)), None)


def _own_frames() -> list[Any]:
    frames = [sys._getframe(2)]
    while frames[-1].f_back is not None and breaks.is_library(frames[-1].f_code.co_filename):
        frames.append(frames[-1].f_back)
    return frames


def _found_at_call(id: str, reason: str) -> Found:
    frame = _own_frames()[-1]
    place = frame.f_code.co_filename, frame.f_lineno
    return Found(GraphBreak(id, *place, reason), [(*place, frame.f_code.co_name)], uncompiled=True)


def _line(start: Start) -> tuple[str, int]:
    """The user's line that makes the call, or at which it resumes."""
    if isinstance(start, Resume):
        return breaks.user_line(start.paused.frames())
    frame = _own_frames()[-1]
    return frame.f_code.co_filename, frame.f_lineno


def _place(start: Start) -> str:
    if isinstance(start, Entry):
        return breaks.title(start.function)
    return "the code after {}:{}".format(*_line(start))
