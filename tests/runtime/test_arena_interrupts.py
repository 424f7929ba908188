"""An interrupt inside the arena loses no memory, and lends none twice."""

import itertools
import sys

import torch

from firesteel.core.code import SMALLEST_KEPT
from firesteel.runtime.arena import Arena


def test_an_interrupt_at_any_line_leaves_one_whole_region():
    arena, size = Arena(), 2 * SMALLEST_KEPT

    def piece():
        return arena.empty((size,), (1,), torch.uint8, size)

    def interrupt(frame, event, argument):
        if event == "line" and frame.f_code.co_name != "empty" and next(lines) == position:
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_filename.endswith(("arena.py", "gaps.py")) else None

    kept = [piece().fill_(7) for _ in range(4)][1::2]
    for position in itertools.count():  # noqa: B007 (`interrupt` reads it)
        piece()
        lines, previous = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            piece()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert len({each.fill_(0).data_ptr() for each in [piece() for _ in range(4)]}) == 4
        assert len(arena._regions) == 1 and all(each.eq(7).all() for each in kept)
    assert position > 20
    del kept
    arena.clear()
    assert not arena._regions
