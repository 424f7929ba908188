"""What PyTorch knows about a symbolic number. Nothing here adds a guard, or imports sympy."""

from typing import Any, TypeAlias

import torch

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Expr: TypeAlias = Any
"""A sympy expression. It has no type here because importing sympy takes longer than compiling a small model."""


def expression_of(number: Symbolic) -> Expr:
    """Its expression, with every known equality applied."""
    return number.node.expr


def lower_bound(owner: torch.SymInt, expression: Expr) -> int | None:
    """`expression` is over the symbols of the shape environment that `owner` belongs to."""
    lower = owner.node.shape_env.bound_sympy(expression).lower
    return int(lower) if lower.is_Integer else None


def symbol_hint(owner: torch.SymInt, expression: Expr, default: int) -> int:
    """The value that `expression` had when traced, taking `default` for each symbol that depends on data."""
    environment = owner.node.shape_env
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    try:
        return int(expression.xreplace({part: known.get(part, default) for part in expression.free_symbols}))
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return default


def count_of_equalities(owner: torch.SymInt) -> int:
    """How many symbols of the shape environment have turned out to equal something else."""
    return len(owner.node.shape_env.replacements)


def traced_hint(number: torch.SymInt) -> int:
    """Like `symbol_hint`, but cached. Only for the numbers of our own `symbolic.Environment`."""
    return number.node.shape_env.estimate(number.node.expr)


def traced_size(owner: torch.SymInt, expression: Expr) -> int | torch.SymInt:
    """The number for an integer expression. Only for our own `symbolic.Environment`."""
    return owner.node.shape_env.number(expression)
