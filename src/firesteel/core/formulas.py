"""The one translation of PyTorch's symbolic numbers, which are sympy expressions, into our own data."""

import functools
import math
import operator
from collections.abc import Callable

import torch

from firesteel.core.expressions import INFIX, Binding, Expression, Operation, call, expression_of
from firesteel.core.size import Size, product
from firesteel.torch_private.sizes import Expr, constant_of, operands_of

_SIGNS = {function: sign for sign, function in INFIX.items()}
_BUILTINS: dict[object, Callable[..., object]] = {
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_float: float,
    operator.abs: abs,
    operator.pow: pow,
}


def by_name(function: Callable[..., object]) -> Expression:
    """A function as it is written in code that has imported `math`, `operator` and `torch`."""
    for module in (math, operator, torch):
        if getattr(module, function.__name__, None) is function:
            return Binding(module.__name__).attribute(function.__name__)
    return Binding(function.__name__)


def from_sympy(
    expr: Expr,
    symbol: Callable[[Expr], Expression],
    callee: Callable[[Callable[..., object]], Expression] = by_name,
) -> Expression:
    """Python that computes `expr`. `symbol` gives the value of each symbol, and `callee` refers to a function."""
    if (constant := constant_of(expr)) is not None:
        return expression_of(constant) if abs(constant) < math.inf else call(callee(float), str(constant))
    if expr.is_Symbol:
        return symbol(expr)
    function, parts = operands_of(expr)
    if function is None:
        raise NotImplementedError(f"cannot compute the size {expr}")
    operands = [from_sympy(part, symbol, callee) for part in parts]
    if function in _SIGNS:
        return functools.reduce(functools.partial(Operation, _SIGNS[function]), operands)
    if function is torch.sym_not:
        return Operation("not", *operands)
    return call(callee(_BUILTINS.get(function, function)), *operands)


def to_size(expr: Expr, atom: Callable[[Expr], Size]) -> Size:
    """An integer expression with its sums and products multiplied out. `atom` gives a size for each other part."""
    if expr.is_Integer:
        return int(expr)
    function, parts = operands_of(expr)
    if function not in (operator.add, operator.mul) or not all(part.is_integer for part in parts):
        return atom(expr)
    sizes = [to_size(part, atom) for part in parts]
    return sum(sizes, start=0) if function is operator.add else product(sizes)


def solve(expr: Expr, unknown: Expr, value: Expression, symbol: Callable[[Expr], Expression]) -> Expression | None:
    """The symbol `unknown`, given that `expr` has that value. None unless `expr` is linear in it."""
    if expr == unknown:
        return value
    rest, term = expr.as_independent(unknown, as_Add=True)
    factor, unit = term.as_independent(unknown, as_Add=False)
    if unit != unknown or not factor.is_Integer:
        return None
    return Operation("//", Operation("-", value, from_sympy(rest, symbol)), int(factor))


def plain_stride(stride: Expr) -> Expr:
    """PyTorch multiplies up `max(1, size)`. This takes `size`, which differs only if there is nothing to address."""
    if stride.is_Mul:
        return stride.func(*map(plain_stride, stride.args))
    function, parts = operands_of(stride)
    return parts[1] if function is torch.sym_max and len(parts) == 2 and parts[0] == 1 else stride
