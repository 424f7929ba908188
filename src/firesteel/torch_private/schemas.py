"""What an operator's schema says about a call of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


@functools.cache
def makes_tensors(operator: Any) -> bool:
    """Whether it returns only tensors and writes to none."""
    schema = operator._schema
    return not schema.is_mutable and bool(schema.returns) and all("Tensor" in str(r.type) for r in schema.returns)


@functools.cache
def returns_alias(operator: Any) -> bool:
    return str(operator) == "aten._unsafe_view.default" or any(r.alias_info for r in operator._schema.returns)


def positional(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The same call, with keywords only for the parameters that must have them."""
    values, keywords = list(args), dict(kwargs)
    if keywords:
        parameters = [p for p in operator._schema.arguments if not p.kwarg_only][len(values) :]
        while any(parameter.name in keywords for parameter in parameters):
            parameter = parameters.pop(0)
            values.append(keywords.pop(parameter.name, parameter.default_value))
    return values, keywords
