"""The containers around a program's arguments and results, described without their classes.

A description is None for a leaf, or `[kind, keys, children]`. The kind is "tuple", "list", "namedtuple", "dict",
or "record" for another class that has named fields, such as a model's output.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Tree = Any


class Record(dict[str, Any]):
    """Stands in for a class that a package does not have. Fields are read by attribute, by name or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this result has the fields {', '.join(self)}, and no {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def describe(spec: Any) -> Tree:
    from firesteel.torch_private.programs import tree_node

    container, context, children = tree_node(spec)
    if container is None:
        return None
    described = [describe(child) for child in children]
    if container is collections.namedtuple:
        return ["namedtuple", list(context._fields), described]
    if container is collections.defaultdict:
        container, context = dict, context[1]
    if container in (dict, collections.OrderedDict):
        if not all(type(key) in (str, int) for key in context):
            raise TypeError(f"a package takes and returns only dictionaries with str or int keys, not {context}")
        return ["dict", list(context), described]
    # A dataclass lists the names of its fields first, and then of those that are None.
    for names in (context, context[0] if isinstance(context, list | tuple) and context else None):
        if isinstance(names, list | tuple) and names and [type(name) for name in names] == [str] * len(children):
            return ["record", list(names), described]
    return ["list" if container is list else "tuple", list(range(len(children))), described]


def leaf_names(tree: Tree, name: str) -> list[str]:
    if tree is None:
        return [name]
    return [leaf for key, child in zip(tree[1], tree[2]) for leaf in leaf_names(child, f"{name}[{key!r}]")]


def flatten(tree: Tree, value: Any, name: str, leaves: list[Any], any_order: bool = False) -> None:
    """Appends the value's leaves, or raises `TypeError` if it has another structure.

    The program may have looped over a dictionary, so the order of its keys counts, unless `any_order`.
    """
    if tree is None:
        leaves.append(value)
        return
    kind, keys, children = tree
    items: Sequence[Any]
    if isinstance(value, Mapping) and kind in ("dict", "record") and value.keys() == set(keys):
        if kind == "dict" and not any_order and list(value) != keys:
            raise TypeError(f"{name} must have its keys in the order {keys}, as when the program was exported")
        items = [value[key] for key in keys]
    elif isinstance(value, tuple | list) and kind not in ("dict", "record") and len(value) == len(keys):
        items = value
    elif kind == "record" and all(hasattr(value, key) for key in keys):
        items = [getattr(value, key) for key in keys]
    else:
        wanted = f"the keys {keys}" if kind in ("dict", "record") else f"length {len(keys)}"
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"type {type(value).__name__}"
        found = f"length {len(value)}" if isinstance(value, tuple | list) else found
        raise TypeError(f"{name} must have {wanted}, as when the program was exported, but has {found}")
    for key, child, item in zip(keys, children, items):
        flatten(child, item, name if child is None else f"{name}[{key!r}]", leaves)


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys, children = tree
    items = [rebuild(child, leaves) for child in children]
    if kind in ("dict", "record"):
        return (dict if kind == "dict" else Record)(zip(keys, items))
    return items if kind == "list" else tuple(items) if kind == "tuple" else _named_tuple(tuple(keys))(*items)


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)  # type: ignore[misc]
