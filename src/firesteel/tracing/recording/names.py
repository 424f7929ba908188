"""The globals of generated code."""

from typing import NamedTuple

from firesteel.core.emitter import Emitter


class Condition(NamedTuple):
    """`template` is a Python expression with the names of inputs in braces."""

    template: str
    description: str


class Names(Emitter):
    def __init__(self) -> None:
        super().__init__("t")
        self.namespace, self.of = self.constants, self.name
