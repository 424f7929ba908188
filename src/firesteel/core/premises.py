"""What a trace assumes of its process. That needs no guard within the process, but a stored segment has to check it."""

import functools
from collections.abc import Callable
from typing import TypeVar

from firesteel.core import faults
from firesteel.core.expressions import Expression, Reference

Made = TypeVar("Made")
RECIPE = "_firesteel_recipe"


class Premise:
    """A process that loads the segment makes `test`. With none it is not stored, because of `description`.

    If there is an `address`, `test` gives the number that takes its place throughout the segment.
    """

    def __init__(self, description: str, test: Expression | None, address: int | None = None) -> None:
        self.description, self.test, self.address = description, test, address


@functools.lru_cache(1024)
def premise(description: str, test: Expression | None = None) -> tuple[Expression, str, str]:
    """The arguments of `Guards.require`, for a guard that always passes in this process."""
    return Reference(Premise(description, test)), "the process", f"such that {description}"


def address_premise(read: Expression, address: int) -> tuple[Expression, str, str]:
    return Reference(Premise("", read, address)), "an id", "used as a key"


def import_error(name: str, package: str | None, names: tuple[str, ...], level: int) -> str | None:
    """Makes an import for the program, and gives the name of the exception that it raises, if it does."""
    try:
        __import__(name, {"__package__": package}, None, names, level)
    except Exception as error:  # the imported module's own
        faults.reraise_interruption(error)
        return type(error).__name__
    return None


def remade_by(function: Callable[..., Made], *arguments: object) -> Made:
    """The result of a call, for a segment to hold. A process that loads the segment makes the same call."""
    return with_recipe(function(*arguments), function, *arguments)


def with_recipe(made: Made, function: Callable[..., object], *arguments: object) -> Made:
    """For an object that `function(*arguments)` is about to return."""
    vars(made)[RECIPE] = function, *arguments
    return made
