"""The machine, with every resolver and twin registered."""

from . import attributes, builtin_calls, classes, generators, operators, scopes  # noqa: F401  (they register resolvers)
from .cleanup import has_cleanup
from .frames import Frame
from .machine import Machine
from .twins import containers, copying, iterators, library, streams, text  # noqa: F401  (they register twins)
from .twins.generator import Generator

__all__ = ["Frame", "Generator", "Machine", "has_cleanup"]
