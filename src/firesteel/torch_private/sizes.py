"""What PyTorch knows about a symbolic number. Nothing here adds a guard, or imports sympy."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Expr: TypeAlias = Any
"""A sympy expression. It has no type here because importing sympy takes longer than compiling a small model."""

_MEANINGS: dict[Callable[..., Any], str] = {
    operator.add: "Add",
    operator.mul: "Mul",
    operator.floordiv: "FloorDiv CleanDiv",
    operator.mod: "Mod PythonMod",
    operator.truediv: "IntTrueDiv FloatTrueDiv",
    operator.pow: "Pow PowByNatural FloatPow",
    operator.abs: "Abs",
    operator.eq: "Equality",
    operator.ne: "Unequality",
    operator.lt: "StrictLessThan",
    operator.le: "LessThan",
    operator.gt: "StrictGreaterThan",
    operator.ge: "GreaterThan",
    operator.and_: "And BitwiseFn_bitwise_and",
    operator.or_: "Or BitwiseFn_bitwise_or",
    operator.xor: "BitwiseFn_bitwise_xor",
    torch.sym_not: "Not",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    torch.sym_float: "ToFloat",
    torch.sym_ite: "Where",
    math.floor: "floor FloorToInt",
    math.ceil: "ceiling CeilToInt",
    math.trunc: "TruncToInt TruncToFloat",
    round: "RoundToInt RoundDecimal",
}
_FUNCTIONS = {kind: function for function, kinds in _MEANINGS.items() for kind in kinds.split()}
"""What each class of expression, sympy's or PyTorch's, means in Python."""

_HIGHEST_EXPANDED_POWER = 8


def operands_of(expr: Expr) -> tuple[Callable[..., Any] | None, tuple[Expr, ...]]:
    """The function that computes `expr`, or None if it has none, and its operands.

    A function of two operands may come with more, which are to be folded from the left.
    """
    kind, args = type(expr).__name__, expr.args
    if kind == "Piecewise":
        (value, condition), *rest = args
        return torch.sym_ite, (condition, value, expr.func(*rest))
    if kind in ("Add", "Mul") and any((c := arg.as_coeff_Mul()[0]).is_Rational and not c.is_Integer for arg in args):
        return operator.floordiv if expr.is_integer else operator.truediv, expr.as_numer_denom()  # one rounding at most
    if kind in ("Pow", "PowByNatural") and args[0].is_integer and args[1].is_Integer:
        if 2 <= args[1] <= _HIGHEST_EXPANDED_POWER:
            return operator.mul, (args[0] ** (args[1] - 1), args[0])
    if kind.startswith("OpaqueUnaryFn_"):
        return getattr(math, kind.partition("_")[2]), args
    return _FUNCTIONS.get(kind), args


def constant_of(expr: Expr) -> bool | int | float | None:
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    return bool(expr) if expr.is_Boolean and expr.is_Atom else None


expression_of: Callable[[Symbolic], Expr] = operator.attrgetter("node.expr")  # with every known equality applied
hint_of: Callable[[Symbolic], Any] = operator.attrgetter("node.hint")  # its traced value; None if it depends on data
python_type_of: Callable[[Symbolic], type] = operator.attrgetter("node.pytype")  # int, float or bool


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
