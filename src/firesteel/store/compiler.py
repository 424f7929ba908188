"""The `Compiler` of a dispatcher: it loads a segment if one that is stored fits, and else compiles and stores one."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from firesteel.api.native import NativeBackend
from firesteel.api.options import Options
from firesteel.artifact import segment_form
from firesteel.artifact.digests import Unstorable
from firesteel.artifact.objects import Mismatch
from firesteel.artifact.segment import LinkedSegment
from firesteel.artifact.segment_form import Circumstances, ReadSegment
from firesteel.capture.guards import show
from firesteel.core import cache, events, faults
from firesteel.core.breaks import BreakSite
from firesteel.core.collection import import_uncollected, keep_for_long, without_collection
from firesteel.core.guards import GuardedFunction
from firesteel.core.starts import Start
from firesteel.runtime.machine_code import builtin
from firesteel.runtime.segment import Segment, load
from firesteel.store import keys, shelf
from firesteel.store.backwards import BackwardShelf, LoadedBackwards, TracedBackwards
from firesteel.store.notes import Notes
from firesteel.store.recall import Recollection

if TYPE_CHECKING:
    from firesteel.pipeline import Pipeline

_afresh = contextvars.ContextVar("afresh", default=False)


@contextlib.contextmanager
def tracing_afresh() -> Iterator[None]:
    """Nothing is loaded within the block, for the sake of one who wants to see graphs, which are not stored."""
    token = _afresh.set(True)
    try:
        yield
    finally:
        _afresh.reset(token)


class StoringCompiler:
    """The compiler's stages are imported only when something has to be traced."""

    def __init__(self, function: object, options: Options) -> None:
        self._function, self._options = function, options
        self._pipeline: Pipeline | None = None
        self._learnt: list[tuple[Hashable, Circumstances]] = []  # from loaded segments, and not yet told to it

    @without_collection()
    def compile(self, start: Start, title: str, tally: faults.Tally, report: Callable[[BreakSite], None]) -> Segment:
        notes, mode = Notes(title, tally, self._options.fullgraph), os.environ.get("FIRESTEEL_STORE")
        if mode == "0" or not cache.limit() or not self._options.gives_plain_code:
            is_native = self._options.gives_plain_code
            notes.not_stored("the store is off" if is_native else "its back end or mode gives no code to store")
            return self._compiler().compile(start, title, tally, report)
        stored, hint = shelf.Shelf(keys.segment_key(self._function, start, self._options)), keys.hint(start)
        may_load = not (events.listeners or _afresh.get())
        labels = stored.labels(hint) if may_load and mode != "reload" else []
        # The guards of one form may fill an `lru_cache` or import a module that the likeliest form wants to be there.
        for label in [*labels, labels[0]] if len(labels) > 1 else labels:
            if segment := self._load(label.form, start, notes, report):
                keep_for_long()
                return segment
        breaks: list[BreakSite] = []
        kept: list[BackwardShelf] = []

        def note_break(site: BreakSite) -> None:
            breaks.append(site)
            report(site)

        def keep(linked: LinkedSegment, made: Circumstances) -> BackwardShelf | None:
            try:
                data, objects = segment_form.write_segment(linked, start, made._replace(breaks=breaks))
                kept.append(BackwardShelf(stored.put(title, hint, data), objects, notes))
            except Unstorable as reason:
                notes.not_stored(reason)
            except Exception as error:
                notes.fault(error, "it is not stored")
            else:
                notes.log(f"stored, in {len(data)} bytes")
            return kept[0] if kept else None

        segment = self._compiler().compile(start, title, tally, note_break, keep)
        if mode == "reload" and kept and may_load:
            return self._load(kept[0].form, start, notes, report) or segment
        return segment

    def _load(self, form: str, start: Start, notes: Notes, report: Callable[[BreakSite], None]) -> Segment | None:
        try:
            if (stored := shelf.read_form(form)) is None:
                return None
            found = segment_form.read_segment(stored, start)
            segment = self._segment(found, form, start, notes)
        except Mismatch as mismatch:
            notes.log(f"a stored form does not fit: {mismatch}")
            return None
        except Exception as error:
            notes.fault(error, "it is traced")
            return None
        for site in found.circumstances.breaks:
            report(site)
        self._learnt.append((start.shapes, found.circumstances))
        notes.log("loaded")
        return segment

    def _segment(self, found: ReadSegment, form: str, start: Start, notes: Notes) -> Segment:
        backend, forward, backwards = self._options.backend(), found.linked.forward, None
        assert isinstance(backend, NativeBackend)
        load_code = backend.load
        if forward is not None and forward.wrapper.node is not None:
            state, stored = Recollection(start, found.read, found.objects), BackwardShelf(form, found.objects, notes)
            retrace = functools.partial(_retrace, self._options, state, found.circumstances, found.signature, stored)
            backwards = LoadedBackwards(stored, load_code, functools.partial(retrace, notes), notes.tally)
        segment = load(found.linked, load_code, backwards)
        segment.traced = False
        if backwards:
            backwards.compiled = segment.graphs
        return segment

    def _compiler(self) -> Pipeline:
        import_uncollected("firesteel.pipeline")
        from firesteel.pipeline import Pipeline

        self._pipeline = self._pipeline or Pipeline(self._options)
        while self._learnt:
            self._pipeline.learn(*self._learnt.pop(0))
        return self._pipeline

    def rehearse(self, start: Start) -> None:
        self._compiler().rehearse(start)

    def show(self, found: object) -> str:
        return show(found)

    def accelerate(self, run: Callable[..., object], function: GuardedFunction) -> Callable[..., object]:
        from firesteel.devices.cpu.checks import accelerate

        return accelerate(run, function, builtin)

    def forget(self) -> None:
        self._pipeline, self._learnt = None, []


def _retrace(
    options: Options, state: Recollection, made: Circumstances, signature: str, stored: BackwardShelf, notes: Notes
) -> TracedBackwards | None:
    from firesteel.pipeline import Pipeline

    pipeline = Pipeline(options)
    with state.recalled() as (start, past):
        pipeline.learn(start.shapes, made)
        return pipeline.retrace(start, past, signature, notes.title, notes.tally, stored)
