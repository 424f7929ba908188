"""Running one compiled callable: find a segment whose guards pass, compile one if none does, and cross breaks."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from firesteel import runtime
from firesteel.core import events, faults, logs
from firesteel.core.breaks import REMEDIES, BreakSite, GraphBreak, GraphBreakError, Uncompilable, calling_frame
from firesteel.core.forking import fork_safe_lock
from firesteel.core.guards import GuardedFunction, Miss
from firesteel.core.starts import Entry, Paused, Start
from firesteel.runtime.autograd import raised_after_graph
from firesteel.runtime.custom_operators import failing_again
from firesteel.runtime.pacing import Pace
from firesteel.runtime.segment import SIGNALS, Failed, Segment
from firesteel.runtime.tiering import speed_up_when_hot

_lock = fork_safe_lock()  # one compilation at a time
_live: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()
_ATTEMPTS = 3  # compilations for one call, before it is a fault that their guards fail at once


def reset() -> None:
    with _lock:
        for dispatcher in live_dispatchers():
            dispatcher.clear()
        faults.PROCESS.clear()
        runtime.release_memory()


def live_dispatchers() -> list[Dispatcher]:
    return [found for reference in _live.valuerefs() if (found := reference()) is not None]


@dataclass(slots=True)
class Point:
    """The start of a call, or a place where one resumes. A closed point compiles no more segments."""

    segments: tuple[Segment, ...] = ()
    closed: bool = False


class _ExpectedError(Exception):
    """Under `fullgraph=True`, an operator failed in the trace. If it fails for real too, that is no break."""


class Compiler(Protocol):
    """How the segments of one callable are made. It learns from each, such as which sizes vary."""

    def compile(self, start: Start, title: str, tally: faults.Tally, report: Callable[[BreakSite], None]) -> Segment:
        """The segment from `start` to the end of the call or to its next break. It may raise `Uncompilable`."""

    def rehearse(self, start: Start) -> None:
        """Learn the sizes and numbers of a call, and compile nothing."""

    def show(self, found: object) -> str:
        """A value that failed a guard, in words."""

    def accelerate(self, run: Callable[..., object], function: GuardedFunction) -> Callable[..., object]:
        """The function of a segment, with its guards in machine code."""

    def forget(self) -> None: ...


class Interpreter(Protocol):
    """How the parts of a call that lie outside segments are run."""

    def step(self, paused: Paused) -> object:
        """Runs the instruction at a break. Returns the call's result, or a `Paused` after that instruction."""

    def finish(self, paused: Paused) -> object:
        """Runs the rest of a call uncompiled."""

    def replay(self, start: Start, error: Exception | None = None) -> tuple[object, bool]:
        """Runs uncompiled what failed with `error`. Returns its result, and whether the program explains a failure."""

    def unsupported_mode(self, fullgraph: bool) -> str | None:
        """The name of an active mode of PyTorch's under which nothing may be compiled."""

    def line(self, start: Start) -> tuple[str, int]:
        """The user's line that makes the call, or at which it resumes."""

    def title(self, start: Start) -> str:
        """What messages call the code at `start`."""


class Dispatcher:
    def __init__(
        self,
        function: Callable[..., object],
        compiler: Compiler,
        interpreter: Interpreter,
        fullgraph: bool,
        limit: int,
        name: str | None = None,
        may_decline: bool = False,
    ) -> None:
        """`limit` is the most segments that are compiled for one start. Messages call the function `name`.

        With `may_decline`, a function that has graph breaks is left to eager if that proves faster.
        """
        self._may_decline = may_decline
        self.function, self._compiler, self._interpreter = function, compiler, interpreter
        self._fullgraph, self.limit, self._name = fullgraph, limit, name
        self.clear()
        _live[id(self)] = self

    def clear(self) -> None:
        self.entry, self.tally = Point(), faults.Tally()
        self.segments: list[Segment] = []  # of all points, oldest first
        self._points: dict[tuple[Hashable, ...], Point] = {}
        self._rehearsed = False
        self.pace: Pace | None = None  # once a call has crossed a break
        self._compiler.forget()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], first: Any = None, stance: str = "default") -> Any:
        """Finish a call. `first` is the signal from one of the entry's segments, unless they all missed."""
        start: Start = Entry(self.function, args, kwargs)
        point = self.entry
        result = self._compile_and_run(point, start, stance) if first is None else first
        while type(result) in SIGNALS:
            if type(result) is Failed:
                return self._replay_failed(point, start, result.error, result.custom_calls)
            if type(result) is Miss:
                foreseen = result.found if result.index < 0 and isinstance(result.found, BaseException) else None
                return self._run_uncompiled(point, start, foreseen)
            if self._may_decline:
                pace = self.pace = self.pace or Pace()
                pace.breaks += 1
            result = self._interpreter.step(result)
            if type(result) is not Paused:
                break
            start = result
            point = self._points.get(start.shapes) or self._points.setdefault(start.shapes, Point())
            for segment in point.segments:
                if type(result := segment.run(start.values)) is not Miss:
                    break
            else:
                result = self._compile_and_run(point, start, stance)
        return result

    def paced_call(self, pace: Pace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A whole call, compiled or not as `pace` chooses, and timed for its later choices."""
        is_eager, began = pace.chooses_eager(), time.perf_counter()
        if is_eager:
            self.tally.count_declined()
            result = self.function(*args, **kwargs)
        else:
            for segment in self.entry.segments:
                if type(result := segment.run(args, kwargs)) is not Miss:
                    result = self.call(args, kwargs, result) if type(result) in SIGNALS else result
                    break
            else:
                result = self.call(args, kwargs)
        pace.record(is_eager, time.perf_counter() - began)
        return result

    def newest_segments(self) -> list[Segment]:
        return [point.segments[0] for point in (self.entry, *self._points.values()) if point.segments]

    def _compile_and_run(self, point: Point, start: Start, stance: str) -> Any:
        """What a new segment returns for this call, or `Miss(-1)` if the call has to run uncompiled."""
        if point.closed:
            return Miss(-1)
        if mode := self._interpreter.unsupported_mode(self._fullgraph):
            frame, reason = calling_frame(), f"{mode} is active, and has to see every operator"
            line = frame.f_code.co_filename, frame.f_lineno
            self._report(BreakSite(GraphBreak("unsupported-mode", *line, reason), [(*line, frame.f_code.co_name)]))
            return Miss(-1)
        missed: dict[int, events.Recompiled] = {}  # why each segment that was tried does not fit, by its id
        own: list[Segment] = []  # those compiled for this call
        while True:
            known = point.segments
            for segment in known:  # another thread may have added one
                if id(segment) not in missed:
                    if type(result := segment.run(*start.arguments())) is not Miss:
                        return result
                    guard = segment.function.guard(result.index)
                    line = guard.line or self._interpreter.line(start)
                    why = guard.explain(self._compiler.show(result.found))
                    missed[id(segment)] = events.Recompiled(line[0], line[1], why)
            if not self._may_compile(start, stance, missed[id(known[0])] if known else None):
                return Miss(-1)
            with _lock:
                if point.segments is not known:
                    continue
                if own:  # state changed during its compilation, as it does when a module is imported
                    point.segments = tuple(segment for segment in known if segment is not own[-1])
                    self.segments = [segment for segment in self.segments if segment is not own[-1]]
                    self._count(own[-1], -1)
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

    def _may_compile(self, start: Start, stance: str, miss: events.Recompiled | None) -> bool:
        """What a stance of `torch.compiler.set_stance` makes of a call that no segment fits."""
        if stance == "fail_on_recompile":
            cause = f"{miss.cause} ({miss.file}:{miss.line})" if miss else "this is its first call"
            raise RuntimeError(f"the stance is 'fail_on_recompile', and {self._title(start)} needs compiling: {cause}")
        if stance in ("eager_then_compile", "aot_eager_then_compile"):
            if self.segments or self._rehearsed:
                return True
            self._rehearsed = True
            with _lock:
                try:
                    self._compiler.rehearse(start)
                except Uncompilable:
                    pass
                except Exception as error:
                    self._fault(self.entry, start, error)
        elif stance not in ("default", "eager_on_recompile"):
            raise RuntimeError(f"torch.compiler.set_stance was given {stance!r}, which is no stance")
        return stance == "default"

    def _title(self, start: Start) -> str:
        return self._name if self._name and isinstance(start, Entry) else self._interpreter.title(start)

    def _compile(self, point: Point, start: Start, miss: events.Recompiled | None) -> Segment | BaseException | None:
        """A new segment, or the exception that the program is bound to end in, or None if there is neither."""
        title = self._title(start)
        cause = f"{miss.cause} ({miss.file}:{miss.line})" if miss else ""
        if miss:
            events.emit(miss)
            logs.topic("recompiles").debug("%s: %s", title, cause)
        if len(point.segments) >= self.limit:
            problem = f"{title} has been compiled {len(point.segments)} times, most recently because {cause}"
            if self._fullgraph:
                raise GraphBreakError(f"{problem}.\n{REMEDIES['recompile-limit']} [recompile-limit]")
            point.closed = True
            self.tally.warn_once("limit", f"{problem}; calls that fit none of these now run uncompiled")
            return None
        try:
            segment = self._compiler.compile(start, title, self.tally, self._report)
        except Uncompilable as uncompilable:
            return uncompilable.__cause__
        except (GraphBreakError, _ExpectedError):
            raise
        except Exception as error:
            self._fault(point, start, error)
            return None
        if events.listeners:
            events.emit(events.Compiled(title, start, segment))
        else:
            speed_up_when_hot(segment, self._compiler.accelerate, title, self.tally, self._fullgraph)
        point.segments = (segment, *point.segments)
        self.segments.append(segment)
        self.pace = self.pace and Pace()
        self._count(segment, 1)
        logs.topic("segments").debug("%s\n%s", title, segment.text)
        return segment

    def _count(self, segment: Segment, count: int) -> None:
        if not segment.trivial:
            self.tally.count_compilations(count)
            self.tally.count_traces(count * segment.traced)

    def _report(self, found: BreakSite) -> None:
        if found.record not in self.tally.breaks:
            logs.topic("breaks").debug("%s", found.record)
            events.emit(found)
        if self._fullgraph and found.record.id == "operator-error":
            raise _ExpectedError(found)
        self.tally.note_break(found.record)
        if self._fullgraph:
            raise found.error() from None

    def _fault(self, point: Point, start: Start, error: BaseException) -> None:
        title = self._title(start)
        faults.handle_fault(error, title, "it runs uncompiled", self.tally, self._fullgraph)
        point.closed = True

    def _run_uncompiled(self, point: Point, start: Start, foreseen: BaseException | None) -> Any:
        if isinstance(foreseen, RecursionError) and not point.closed:
            point.closed = True  # or each level of the recursion would be traced to the same end
            try:
                return self._run_uncompiled(point, start, None)
            finally:
                point.closed = False
        self.tally.count_uncompiled()
        if self._fullgraph:
            result, _ = self._interpreter.replay(start)
        elif isinstance(start, Entry):
            result = self.function(*start.args, **start.kwargs)
        else:
            result = self._interpreter.finish(start)
        if foreseen is not None:  # the trace raised, and the program does not
            self._fault(point, start, foreseen)
        return result

    def _replay_failed(self, point: Point, start: Start, error: Exception, custom: tuple[str, ...]) -> Any:
        """Run for real what a graph failed to run, so that eager's exception comes from the user's own line."""
        if raised_after_graph(error) or faults.is_interruption(error):
            raise error
        self.tally.count_uncompiled()
        is_users = bool(custom) and faults.came_from_user_code(error)
        repeats_nothing = is_users and len(custom) == 1
        if custom and not repeats_nothing:
            title, names = self._title(start), ", ".join(dict.fromkeys(custom))
            self.tally.warn_once("repeat", f"{title} raised and is run again uncompiled, so {names} may run twice")
        with failing_again(error) if repeats_nothing else contextlib.nullcontext():
            result, is_explained = self._interpreter.replay(start, error)
        if is_explained or repeats_nothing:
            return result
        if is_users:
            raise error
        if not faults.is_out_of_memory(error):
            point.segments = ()
            self._fault(point, start, error)
        return result

    def _replay_expected(self, start: Start, found: BreakSite) -> Any:
        self.tally.count_uncompiled()
        result, is_explained = self._interpreter.replay(start)
        self.tally.note_break(found.record)
        if not is_explained:
            raise found.error()
        return result
