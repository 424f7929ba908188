"""Which of the user's lines an operator of a backward belongs to."""

import bisect
import operator

from firesteel.core.breaks import is_library
from firesteel.core.guards import SourceLine
from firesteel.torch_private.node_numbers import next_number, running_number


class BackwardSources:
    """It is the line that made the autograd node, unless the node runs a backward that the user wrote."""

    def __init__(self) -> None:
        self._forward: list[tuple[int, SourceLine | None]] = []  # each line, with the first node that it can have made
        self._interpreted: int | None = None  # the node within which the user's own code has last run

    def note(self, source: SourceLine | None, in_backward: bool) -> None:
        if in_backward:
            self._interpreted = running_number() if source and not is_library(source[0]) else None
        elif not self._forward or self._forward[-1][1] != source:
            self._forward.append((next_number(), source))

    def find(self, latest: SourceLine | None) -> SourceLine | None:
        number = running_number()
        if number is None or number == self._interpreted:
            return latest
        place = bisect.bisect_right(self._forward, number, key=operator.itemgetter(0))
        return self._forward[place - 1][1] if place else latest
