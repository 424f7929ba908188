"""Copies that a graph holds where eager may share memory. They serve for as long as nothing can tell."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from firesteel.capture.breaks import Break
from firesteel.interpreter import Call
from firesteel.tracing.recording.memory import TracedStorage, has_value, value_of
from firesteel.tracing.recording.tape import Node


class _Copy(NamedTuple):
    fake: torch.Tensor
    contents: dict[TracedStorage, Node]  # of the copy and then of its sources, when it was made
    what: str
    step: int


def pick(condition: torch.Tensor, if_true: object, if_false: object) -> object:
    return if_true if condition else if_false


class Sharing:
    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._copies: dict[int, _Copy] = {}
        self._choices: dict[int, tuple[object, Call]] = {}

    def note_choice(self, chosen: object, condition: torch.Tensor, if_true: object, if_false: object) -> None:
        """If `chosen` outlives the graph, the program gets one of the two objects themselves."""
        self._choices[id(chosen)] = chosen, Call(pick, (condition, if_true, if_false))

    def choice(self, value: object) -> Call | None:
        return self._choices[id(value)][1] if id(value) in self._choices else None

    def note(self, copy: torch.Tensor, sources: Iterable[torch.Tensor], what: str) -> None:
        storages = [value_of(fake).storage for fake in (copy, *sources)]
        contents = {storage: storage.node for storage in storages}
        for earlier in self._copies.values():  # A copy of a copy stands for the first one's sources too.
            contents |= earlier.contents if next(iter(earlier.contents)) in storages else {}
        self._copies[id(copy)] = _Copy(copy, contents, what, self._step())

    def require_own_identity(self, value: object) -> None:
        if (copy := self._copies.get(id(value))) is not None:
            raise Break("data-dependent-branch", f"the program asks which object {copy.what} is", step=copy.step)

    def require_unnoticed(self, outputs: Sequence[object]) -> None:
        """If a write could show the difference, in the graph or after it, the copy's instruction runs for real."""
        leaving = {value_of(out).storage for out in outputs if isinstance(out, torch.Tensor) and has_value(out)}
        for _, contents, what, step in self._copies.values():
            copy, *sources = contents
            if any(storage.node is not node for storage, node in contents.items()):
                raise Break("unsupported-operator", f"{what} shares memory that is then written", step=step)
            if copy in leaving and any(source.is_input or source in leaving for source in sources):
                raise Break("escaping-object", f"{what} outlives the graph, with what it shares memory", step=step)
