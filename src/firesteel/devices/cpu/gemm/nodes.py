"""Questions about graph nodes. None adds a guard on a symbolic size."""

from typing import Any

import torch
from torch import fx

from firesteel.torch_private.rewriting import Operator, schema


def is_one(size: object) -> bool:
    return isinstance(size, int) and size == 1


def is_at_most(size: object, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def same_sizes(left: object, right: object) -> bool:
    """Whether two sizes, or two tuples of them, are equal as they are written."""
    return str(left) == str(right)


def is_plain(node: fx.Node) -> bool:
    """Whether the node is a strided CPU tensor whose memory holds its values as they are."""
    value = node.meta["val"]
    return value.layout == torch.strided and value.device.type == "cpu" and not value.is_neg()


def unit_dimension(node: fx.Node, preferred: int, other: int) -> int:
    """Which of two dimensions to read the tensor along, so that it is copied only if neither has unit stride."""
    value = node.meta["val"]
    if is_one(node.meta.get("strides", value.stride())[other]) and not is_one(value.shape[other]):
        return other
    return preferred


def arguments_of(node: fx.Node) -> list[Any]:
    """All of an operator's arguments in the order of its schema, with the defaults filled in."""
    assert isinstance(node.target, Operator)
    rest = schema(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]
