"""Where a segment starts: at the entry of a call, or where a graph break has paused it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(slots=True)
class Entry:
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    shapes: ClassVar = ()
    parameters: ClassVar = ("args", "kwargs")  # of a segment that starts here

    def arguments(self) -> tuple[object, ...]:
        return self.args, self.kwargs


@dataclass(slots=True)
class Paused:
    """The interpreter's frames, outermost first. A frame's shape says where it stands; its values are its locals and
    its stack. Calls that pause with the same shapes share their segments."""

    shapes: tuple[Any, ...]
    values: Sequence[Sequence[object]]
    parameters: ClassVar = ("frames",)

    def arguments(self) -> tuple[object, ...]:
        return (self.values,)


Start = Entry | Paused


@dataclass(slots=True)
class Past:
    """What containers and cells held at an earlier time, by their ids. A trace can start from that."""

    containers: dict[int, object]
    cells: dict[int, object]
