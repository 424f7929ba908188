"""Moving the guards of a hot segment into machine code."""

import weakref
from typing import Any

from firesteel import logs
from firesteel.capture.segment import Segment

# Compiling a guard takes about as long as some thousands of its runs in Python.
HOT_CALLS = 1000


def speed_up_when_hot(segment: Segment) -> None:
    run: Any = segment.run
    text, owner, calls = segment.text, weakref.ref(segment), 0

    def counted(*arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls >= HOT_CALLS and (hot := owner()) is not None and hot.run is not run:
            hot.run = run
            try:
                from firesteel.cpu.checks import accelerate

                hot.run = accelerate(run, text)
            except Exception:  # the Python guards are as right, and serve where there is no llvmlite
                logs.topic("faults").debug("the guards of a segment stay in Python", exc_info=True)
        return run(*arguments)

    segment.run = counted
