"""The loops that each ATen operator stands for."""

import functools
from collections.abc import Callable
from typing import Any

from firesteel.operators import creation, gathers, movement, pointwise, pooling, reductions, views  # noqa: F401
from firesteel.operators.site import LOWERINGS


@functools.cache
def find_lowering(operator: Any) -> Callable[..., Any] | None:
    name = str(operator)
    return LOWERINGS.get(name) or LOWERINGS.get(name.rpartition(".")[0])
