"""Moving the guards of a hot segment into machine code."""

import weakref
from collections.abc import Callable
from typing import Any

from firesteel.core import faults, system
from firesteel.core.guards import Miss
from firesteel.runtime.segment import Segment
from firesteel.runtime.steady import SteadyGuards

# Compiling a guard takes about as long as some thousands of its runs in Python.
HOT_CALLS = 1000

# This many steps belong to a model. Most are steady, and are quicker to watch than to take.
MANY_STEPS = 100

# A model of this size pushes its steps out of the caches between calls, so watching them pays for itself sooner.
STEPS_OF_A_LARGE_MODEL = 500
WARM_CALLS = 48
LOADED_CALLS = 160  # The steps of a segment from the disk have to be read first, which doubles the cost of moving.


def speed_up_when_hot(
    segment: Segment, accelerate: Callable[..., Any], place: str, tally: faults.Tally, fullgraph: bool
) -> None:
    segment.run = _Tiers(segment, accelerate, place, tally, fullgraph).counted


class _Tiers:
    def __init__(
        self, segment: Segment, accelerate: Callable[..., Any], place: str, tally: faults.Tally, fullgraph: bool
    ) -> None:
        self._run, self._function, self._segment = segment.run, segment.function, weakref.ref(segment)
        self._accelerate, self._place, self._tally, self._fullgraph = accelerate, place, tally, fullgraph
        self._steady = SteadyGuards(segment.function) if segment.function.leading >= MANY_STEPS else None
        soon = WARM_CALLS if segment.traced else LOADED_CALLS
        is_large = segment.function.leading >= STEPS_OF_A_LARGE_MODEL
        self._calls, self._wait = 0, min(soon, HOT_CALLS) if is_large else HOT_CALLS

    def counted(self, *arguments: Any) -> Any:
        self._calls += 1
        if self._calls >= self._wait and (hot := self._segment()) is not None and hot.run is not self._run:
            hot.run, self._calls, self._wait = self._run, 0, 2 * self._wait
            try:
                if not system.may_execute_code():
                    pass
                elif self._steady is None:
                    hot.run = self._accelerate(self._run, self._function)
                else:
                    shorter = self._steady.shortened(arguments)
                    hot.run = self._accelerate(self._missed, shorter) if shorter else self.counted
            except Exception as error:
                subject = f"the guards of {self._place}"
                faults.handle_fault(error, subject, "they stay in Python", self._tally, self._fullgraph)
        return self._run(*arguments)

    def _missed(self, *arguments: Any) -> Any:
        """If the guards hold after all, something watched has changed harmlessly, and the watch is made anew."""
        result = self._run(*arguments)
        if type(result) is not Miss and (hot := self._segment()) is not None:
            hot.run = self.counted
        return result
