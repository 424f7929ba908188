"""First-fit placement in a range of addresses."""

import bisect


class Gaps:
    """The free parts of `range(size)`. Taking the lowest that fits keeps the part in use compact, and so in cache."""

    def __init__(self, size: int) -> None:
        self.spans = [(0, size)]

    def take(self, length: int) -> int | None:
        for place, (start, end) in enumerate(self.spans):
            if end - start >= length:
                self.spans[place : place + 1] = [(start + length, end)] if end - start > length else []
                return start
        return None

    def release(self, start: int, length: int) -> None:
        end = start + length
        first = last = bisect.bisect(self.spans, (start, end))
        if first and self.spans[first - 1][1] == start:
            first -= 1
            start = self.spans[first][0]
        if last < len(self.spans) and self.spans[last][0] == end:
            end = self.spans[last][1]
            last += 1
        self.spans[first:last] = [(start, end)]
