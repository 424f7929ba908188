"""Leaving to eager a callable whose graph breaks cost more than its graphs save.

Only a clock can tell. A callable whose graphs are short takes turns with its uncompiled self for a few calls, and the
faster of the two serves the calls that follow.
"""

import statistics

import torch

from firesteel.torch_private.capture import has_saved_tensor_hooks

WINDOW = 16  # calls that are timed before anything is decided
# Whether each call of a trial is eager. The order is uneven, in case the program alternates between two kinds of call.
TURNS = (True, False, False, True, True, True, False, False, True, False, True, False)
LONG_GRAPH = 1e-3  # seconds from break to break, against which the cost of a break is small
MARGIN = 0.9  # eager has to take less than this share of the time
BACKOFF = 8  # each wait for the next trial is this many times as long


class Pace:
    """The timings of one callable since its last compilation. Threads may garble them, which only costs speed."""

    def __init__(self) -> None:
        self.is_eager = False
        self.breaks = 0  # crossed in this window; the dispatcher counts them
        self._calls, self._seconds = 0, 0.0
        self._breaks_per_window = 0  # when it last ran compiled
        self._windows, self._next_trial = 0, 1
        self._trial: list[tuple[bool, float]] | None = None

    def chooses_eager(self) -> bool:
        trial = self._trial
        return self.is_eager if trial is None else TURNS[len(trial) % len(TURNS)]

    def record(self, was_eager: bool, seconds: float) -> None:
        if (trial := self._trial) is not None:
            trial.append((was_eager, seconds))
            if len(trial) >= len(TURNS):
                self._decide(trial)
            return
        self._calls += 1
        self._seconds += seconds
        if self._calls < WINDOW:
            return
        self._windows += 1
        if not self.is_eager:
            self._breaks_per_window = self.breaks
        if self._seconds > LONG_GRAPH * self._breaks_per_window:
            self.is_eager = False  # also where the inputs have grown since the trial
        elif self._windows >= self._next_trial:
            self._trial = []
        self._calls, self._seconds, self.breaks = 0, 0.0, 0

    def _decide(self, trial: list[tuple[bool, float]]) -> None:
        eager, compiled = ([seconds for turn, seconds in trial if turn is side] for side in (True, False))
        if eager and compiled:
            self.is_eager = statistics.median(eager) < MARGIN * statistics.median(compiled)
        self._trial, self._next_trial, self.breaks = None, self._windows * BACKOFF, 0


def may_choose() -> bool:
    """Whether this call may go either way.

    A checkpoint must recompute as it first computed, deterministic mode must not depend on a clock, and a GPU's work
    is not over when the call returns.
    """
    return not (has_saved_tensor_hooks() or torch.are_deterministic_algorithms_enabled() or torch.cuda.is_initialized())
