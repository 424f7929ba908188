"""Walking the arguments and results of operators."""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to the leaves of operator arguments or results."""
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple([mapped(function, item) for item in tree])
    if isinstance(tree, dict):
        return {name: mapped(function, item) for name, item in tree.items()}
    return function(tree)


def leaves(tree: Any, found: list[Any] | None = None) -> list[Any]:
    found = [] if found is None else found
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            leaves(item, found)
    else:
        found.append(tree)
    return found
