"""One element of a tensor that depends on sizes alone, as a formula in its position.

This is how a mask is recognised when its sizes are symbolic, so that it cannot simply be computed. It covers what
masks are made of: ranges, views, comparisons, selections and triangles. Only symbolic graphs import it, and sympy.
"""

import operator
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import fx

from firesteel.core.nodes import argument, node_argument, packet
from firesteel.passes.folding import uniform
from firesteel.passes.values import layout, size_key, value
from firesteel.torch_private.sizes import Expr

Position = Sequence[Expr]

_LARGEST_CONDITION = 40

_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "eq": lambda a, b: sympy.Eq(a - b, 0),
    "ne": lambda a, b: sympy.Ne(a - b, 0),
    "ge": lambda a, b: a - b >= 0,
    "gt": lambda a, b: a - b - 1 >= 0,
    "le": lambda a, b: b - a >= 0,
    "lt": lambda a, b: b - a - 1 >= 0,
}
_LOGICAL: dict[str, Callable[..., Expr]] = {
    f"{family}_{name}": function
    for family in ("bitwise", "logical")
    for name, function in {"and": sympy.And, "or": sympy.Or, "not": sympy.Not}.items()
}


class NoFormula(Exception):
    """The tensor depends on data, or on an operator that is not covered."""


def counter(name: str) -> Expr:
    return sympy.Dummy(name, integer=True, nonnegative=True)


def element(node: object, at: Position) -> Expr:
    """An integer, a condition, or for floats a constant or a `Piecewise` of constants."""
    if not isinstance(node, fx.Node) or not isinstance(value(node), torch.Tensor):
        return _integer(node)
    number = uniform(node)
    if number is not None:
        return sympy.sympify(number)
    name = str(packet(node)).removeprefix("aten.")
    if name in _ELEMENTWISE and argument(node, "alpha") in (None, 1):
        return _ELEMENTWISE[name](*[_operand(arg, at, torch.int64) for arg in node.args[:2]])
    if name in _LOGICAL:
        return _LOGICAL[name](*[_operand(arg, at, torch.bool) for arg in node.args])
    if name not in _OTHERS:
        raise NoFormula
    return _OTHERS[name](node, list(at))


def _integer(number: object) -> Expr:
    number = value(number) if isinstance(number, fx.Node) else number
    if type(number) not in (int, torch.SymInt):
        raise NoFormula
    return sympy.sympify(size_key(number))


def _sizes(node: fx.Node) -> tuple[Expr, ...]:
    return layout(value(node)).sizes


def _operand(node: object, at: Position, dtype: torch.dtype | None = None) -> Expr:
    """The element that broadcasting puts at a position."""
    if not isinstance(node, fx.Node) or not isinstance(value(node), torch.Tensor):
        return _integer(node)
    if dtype not in (None, value(node).dtype):
        raise NoFormula
    sizes = _sizes(node)
    return element(node, [0 if size == 1 else index for size, index in zip(sizes, at[len(at) - len(sizes) :])])


def _arange(node: fx.Node, at: list[Expr]) -> Expr:
    if value(node).dtype != torch.int64:
        raise NoFormula
    start, step = argument(node, "start") or 0, argument(node, "step") or 1
    return _integer(start) + _integer(step) * at[0]


def _reshape(node: fx.Node, at: list[Expr]) -> Expr:
    """Covers reshapes that only add or remove dimensions of size 1."""
    source = node_argument(node)
    if value(source).dtype != value(node).dtype:
        raise NoFormula
    if [size for size in _sizes(source) if size != 1] != [size for size in _sizes(node) if size != 1]:
        raise NoFormula
    indices = iter([index for index, size in zip(at, _sizes(node)) if size != 1])
    return element(source, [0 if size == 1 else next(indices) for size in _sizes(source)])


def _slice(node: fx.Node, at: list[Expr]) -> Expr:
    start, dim = argument(node, "start") or 0, argument(node, "dim")
    if type(start) is not int or start < 0:
        raise NoFormula
    at[dim] = start + at[dim] * _integer(argument(node, "step"))
    return element(node.args[0], at)


def _cat(node: fx.Node, at: list[Expr]) -> Expr:
    """Covers one leading element that continues the formula of the rest, which is how `diff` prepends."""
    parts, dim = argument(node, "tensors"), argument(node, "dim") % len(at)
    if len(parts) != 2 or any(value(part).dtype != torch.int64 or len(_sizes(part)) != len(at) for part in parts):
        raise NoFormula
    step, before, after = counter("step"), at[:dim], at[dim + 1 :]
    rest = element(parts[1], [*before, step, *after])
    if _sizes(parts[0])[dim] != 1 or rest.subs(step, -1) != element(parts[0], [*before, 0, *after]):
        raise NoFormula
    return rest.subs(step, at[dim] - 1)


def _cumsum(node: fx.Node, at: list[Expr]) -> Expr:
    at[argument(node, "dim")] = counter("step")
    if element(node.args[0], at) not in (sympy.false, sympy.S.Zero):
        raise NoFormula
    return sympy.S.Zero


def _index(node: fx.Node, at: list[Expr]) -> Expr:
    source, indices = node_argument(node), argument(node, "indices")
    if None in indices or len(indices) != len(_sizes(source)):
        raise NoFormula
    position = [_operand(index, at, torch.int64) for index in indices]
    if not all(index.is_nonnegative for index in position):
        raise NoFormula
    return element(source, position)


def _select(condition: Expr, chosen: Expr, other: Expr, dtype: torch.dtype) -> Expr:
    if sympy.count_ops(condition) > _LARGEST_CONDITION:  # It is used twice, so nested selections would double it.
        raise NoFormula
    if dtype == torch.bool:
        return sympy.Or(condition & chosen, ~condition & other)
    if not dtype.is_floating_point:
        raise NoFormula
    return sympy.Piecewise((chosen, condition), (other, True))


def _where(node: fx.Node, at: list[Expr]) -> Expr:
    dtype = value(node).dtype
    chosen, other = (_operand(arg, at, dtype) for arg in node.args[1:])
    return _select(_operand(node.args[0], at, torch.bool), chosen, other, dtype)


def _triangle(node: fx.Node, at: list[Expr]) -> Expr:
    above = at[-1] - at[-2] - _integer(argument(node, "diagonal"))
    kept = above >= 0 if packet(node) is torch.ops.aten.triu else -above >= 0
    dtype = value(node).dtype
    return _select(kept, element(node.args[0], at), sympy.false if dtype == torch.bool else sympy.S.Zero, dtype)


_OTHERS: dict[str, Callable[[fx.Node, list[Expr]], Expr]] = {
    "arange": _arange,
    "expand": lambda node, at: _operand(node.args[0], at),
    "slice": _slice,
    "cat": _cat,
    "cumsum": _cumsum,
    "index": _index,
    "where": _where,
    "tril": _triangle,
    "triu": _triangle,
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "clone"), _reshape),
}


def corners(mask: fx.Node) -> tuple[Expr, Expr]:
    """Any element on or under the diagonal of the last two dimensions, and any element above it."""
    outer = [counter("outer") for _ in _sizes(mask)[2:]]
    low, gap = counter("low"), counter("gap")
    return element(mask, [*outer, low + gap, low]), element(mask, [*outer, low, low + gap + 1])
