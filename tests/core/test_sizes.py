"""Sizes and layouts, against sympy's own evaluation and PyTorch's own tensors."""

import math
import operator

import pytest
import sympy
import torch
from torch.utils._sympy import functions

from firesteel.core.expressions import Binding
from firesteel.core.formulas import from_sympy, plain_stride, solve, to_size
from firesteel.core.size import maximum, symbol

a, b = sympy.symbols("a b", integer=True, positive=True)
POINTS = [{"a": x, "b": y} for x in (1, 2, 7, 12) for y in (1, 3, 8)]

INTEGERS = [
    3 - 2 * a * b,
    (a + 1) ** 3 * (b - 4),
    functions.FloorDiv(a - 5, b) * a,
    functions.PythonMod(3 - a, b),
    functions.Max(a, b, 4) - functions.Min(a, 2 * b),
    functions.PowByNatural(a, b),
    functions.CeilToInt(functions.IntTrueDiv(a, b)),
    functions.TruncToInt(functions.OpaqueUnaryFn_sqrt(functions.ToFloat(a))),
    sympy.floor(a / 3 + 2 * b / 3),
    sympy.Piecewise((a, a > b), (2 * b, True)),
]
CONDITIONS = [sympy.Eq(sympy.Mod(a, 4), 0), (a < b) | (a >= 7), ~((a > 1) & sympy.Ne(b, 3)), sympy.true]


def variable(part):
    return Binding(part.name)


def atom(part):
    return symbol(from_sympy(part, variable), hint=2)


def run(code, point):
    return eval(str(code), {"math": math, "operator": operator, "torch": torch, **point})


def value(expr, point):
    return expr.subs({a: point["a"], b: point["b"]})


@pytest.mark.parametrize("expr", INTEGERS + CONDITIONS, ids=str)
def test_an_expression_computes_what_sympy_does(expr):
    for point in POINTS:
        assert run(from_sympy(expr, variable), point) == value(expr, point)


@pytest.mark.parametrize("expr", INTEGERS, ids=str)
def test_a_size_computes_what_sympy_does(expr):
    size = to_size(expr, atom)
    for point in POINTS:
        assert run(size, point) == value(expr, point)
        assert run(f"100 // {maximum(size, 1)}", point) == 100 // max(value(expr, point), 1)


def test_equal_sizes_are_equal_however_they_were_written():
    assert to_size((a + 1) * (b + a), atom) == to_size(a**2 + a * b + a + b, atom) != to_size(a**2, atom)
    assert plain_stride(functions.Max(1, a - 1) * b) == (a - 1) * b


def test_an_unknown_function_is_refused():
    with pytest.raises(NotImplementedError, match="factorial"):
        from_sympy(sympy.factorial(a), variable)


def test_only_a_linear_size_gives_its_symbol():
    assert run(solve(3 * a + b - 1, a, Binding("size"), variable), {"size": 25, "b": 5}) == 7
    assert solve(a * a + a, a, Binding("size"), variable) is None
