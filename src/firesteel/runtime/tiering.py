"""Moving the guards of a hot segment into machine code."""

import weakref
from collections.abc import Callable
from typing import Any

from firesteel.core import faults
from firesteel.runtime.segment import Segment

# Compiling a guard takes about as long as some thousands of its runs in Python.
HOT_CALLS = 1000


def speed_up_when_hot(
    segment: Segment, accelerate: Callable[..., Any], place: str, tally: faults.Tally, fullgraph: bool
) -> None:
    run: Any = segment.run
    function, owner, calls = segment.function, weakref.ref(segment), 0

    def counted(*arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls >= HOT_CALLS and (hot := owner()) is not None and hot.run is not run:
            hot.run = run
            try:
                hot.run = accelerate(run, function)
            except Exception as error:
                faults.handle_fault(error, f"the guards of {place}", "they stay in Python", tally, fullgraph)
        return run(*arguments)

    segment.run = counted
