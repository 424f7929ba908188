"""What PyTorch knows about a symbolic number. Nothing here adds a guard, or imports sympy."""

from typing import Any

import torch


def expression_of(number: torch.SymInt | torch.SymFloat) -> Any:
    """Its sympy expression, with every known equality applied."""
    return number.node.expr


def lower_bound(owner: torch.SymInt, expression: Any) -> int | None:
    """`expression` is over the symbols of the shape environment that `owner` belongs to."""
    lower = owner.node.shape_env.bound_sympy(expression).lower
    return int(lower) if lower.is_Integer else None


def symbol_hint(owner: torch.SymInt, expression: Any, default: int) -> int:
    """The value that `expression` had when traced, taking `default` for each symbol that depends on data."""
    environment = owner.node.shape_env
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    try:
        return int(expression.xreplace({part: known.get(part, default) for part in expression.free_symbols}))
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return default
