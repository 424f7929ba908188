"""The backward passes of a stored segment. Each is stored when it is first compiled, on a shelf of that segment's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from firesteel.artifact import segment_form
from firesteel.artifact.digests import Unstorable
from firesteel.artifact.objects import Mismatch
from firesteel.core import cache, faults
from firesteel.core.code import GraphCode
from firesteel.core.collection import without_collection
from firesteel.core.graphs import CompiledGraph
from firesteel.core.wrappers import BackwardSpec, RealBackward
from firesteel.runtime.segment import LabelledGraph
from firesteel.store import shelf
from firesteel.store.notes import Notes


class BackwardShelf:
    """`objects` are those of the forward's table, to which a backward may refer."""

    def __init__(self, form: str, objects: Sequence[object], notes: Notes) -> None:
        self.form, self._objects, self.notes = form, objects, notes.of_backward()
        self._shelf = shelf.Shelf(cache.key("backward", form))
        self._is_withdrawn = False

    def put(self, backward: BackwardSpec, code: GraphCode) -> None:
        if self._is_withdrawn:
            return
        try:
            stored = segment_form.write_backward(backward, code, self._objects)
            self._shelf.put(self.notes.title, "", stored)
        except Unstorable as reason:
            self.notes.not_stored(reason)
            self._is_withdrawn = True
            shelf.withdraw(self.form)  # It would have to be traced anyway, and is then best traced when it is called.
        except Exception as error:
            self._is_withdrawn = True
            self.notes.fault(error, "it is not stored")
        else:
            self.notes.log("stored")

    def fitting(self, real: RealBackward) -> Iterator[tuple[BackwardSpec, GraphCode]]:
        for label in self._shelf.labels("") if real.node == 0 else ():
            try:
                with without_collection():
                    stored = shelf.read_form(label.form)
                    found = stored and segment_form.read_backward(stored, real, self._objects)
            except Mismatch as mismatch:
                self.notes.log(f"a stored form does not fit: {mismatch}")
            except Exception as error:
                self.notes.fault(error, "it is traced")
            else:
                if found:
                    yield found


class TracedBackwards(Protocol):
    """The backward compiler of a forward that has been traced."""

    expected: BackwardSpec | None
    compiled: list[LabelledGraph]

    def trace(self, real: RealBackward) -> BackwardSpec: ...

    def compile(self, backward: BackwardSpec) -> CompiledGraph: ...


class LoadedBackwards:
    """The `BackwardCompiler` of a loaded forward. For a backward that is not stored, it has the forward traced.

    `retrace` gives None if the new trace is not the one that was stored.
    """

    def __init__(
        self,
        stored: BackwardShelf,
        load_code: Callable[[GraphCode], CompiledGraph],
        retrace: Callable[[], TracedBackwards | None],
        tally: faults.Tally,
    ) -> None:
        self._stored, self._load_code, self._retrace, self._tally = stored, load_code, retrace, tally
        self._codes: dict[BackwardSpec, GraphCode] = {}
        self._traced: TracedBackwards | None = None
        self.compiled: list[LabelledGraph] = []

    def known(self, real: RealBackward) -> Iterator[BackwardSpec]:
        for backward, code in self._stored.fitting(real):
            self._codes[backward] = code
            yield backward
            del self._codes[backward]  # It did not fit, or we would not be asked for another.
        expected = self._tracer().expected
        if expected is not None and real.node == 0 and expected.request == real.request:
            yield expected

    def trace(self, real: RealBackward) -> BackwardSpec:
        return self._tracer().trace(real)

    def compile(self, backward: BackwardSpec) -> CompiledGraph:
        if backward not in self._codes:
            return self._tracer().compile(backward)
        self.compiled.append(("backward", None, compiled := self._load_code(self._codes[backward])))
        self._stored.notes.log("loaded")
        return compiled

    def _tracer(self) -> TracedBackwards:
        if self._traced is None:
            self._stored.notes.log("none that is stored fits, so the forward is traced")
            self._tally.count_traces(1)
            if (traced := self._retrace()) is None:
                shelf.withdraw(self._stored.form)
                raise RuntimeError(
                    f"{self._stored.notes.title} is not stored, and cannot be traced, because state that the forward "
                    "read has changed since it was loaded from the disk cache. Run the program again: that forward "
                    "is withdrawn from the cache. If the cache is read-only, set FIRESTEEL_STORE=0"
                )
            self._traced, traced.compiled = traced, self.compiled
        return self._traced
