"""What an operator's schema says about a call of it."""

from collections.abc import Mapping, Sequence
from typing import Any


def positional(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The same call, with keywords only for the parameters that must have them."""
    values, keywords = list(args), dict(kwargs)
    if keywords:
        parameters = [p for p in operator._schema.arguments if not p.kwarg_only][len(values) :]
        while any(parameter.name in keywords for parameter in parameters):
            parameter = parameters.pop(0)
            values.append(keywords.pop(parameter.name, parameter.default_value))
    return values, keywords
