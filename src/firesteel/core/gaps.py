"""First-fit placement in a range of addresses."""

import bisect

_LONGEST_SEARCH = 32

Span = tuple[int, int]


class Gaps:
    """The free parts of `range(size)`. Taking the lowest that fits keeps the part in use compact, and so in cache."""

    def __init__(self, size: int) -> None:
        self.spans: list[Span] = []
        self._classes: dict[int, list[Span]] = {}  # by the bit length of their size, so that small ones are not tried
        self._add((0, size))

    def take(self, length: int) -> int | None:
        best, own_class = None, length.bit_length()
        for size_class, spans in self._classes.items():
            if size_class >= own_class:
                for span in spans if len(spans) <= _LONGEST_SEARCH else (*spans[:_LONGEST_SEARCH], spans[-1]):
                    if span[1] - span[0] >= length:
                        best = span if best is None or span < best else best
                        break
        if best is None:
            return None
        self._remove(best)
        if best[1] - best[0] > length:
            self._add((best[0] + length, best[1]))
        return best[0]

    def release(self, start: int, length: int) -> None:
        end = start + length
        place = bisect.bisect(self.spans, (start, end))
        for span in self.spans[max(place - 1, 0) : place + 1]:
            if span[1] == start or span[0] == end:
                self._remove(span)
                start, end = min(start, span[0]), max(end, span[1])
        self._add((start, end))

    def _add(self, span: Span) -> None:
        bisect.insort(self.spans, span)
        bisect.insort(self._classes.setdefault((span[1] - span[0]).bit_length(), []), span)

    def _remove(self, span: Span) -> None:
        size_class = (span[1] - span[0]).bit_length()
        for spans in (self.spans, self._classes[size_class]):
            del spans[bisect.bisect_left(spans, span)]
        if not self._classes[size_class]:
            del self._classes[size_class]
