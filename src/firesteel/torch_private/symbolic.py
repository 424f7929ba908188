"""`ShapeEnv` and its expressions. Importing this imports sympy, so static programs never do."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._guards import SLoc, Source
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from firesteel.torch_private.sizes import constant_of as constant_of
from firesteel.torch_private.sizes import operands_of as operands_of

GuardOnData = symbolic_shapes.GuardOnDataDependentSymNode
known_true = symbolic_shapes.statically_known_true

_MOST_OPERATIONS = 8


@dataclasses.dataclass(frozen=True)
class _SymbolSource(Source):
    text: str

    @property
    def name(self) -> str:
        return self.text


class Environment(ShapeEnv):
    """A `ShapeEnv` that reports what it is told about data, and never substitutes for a data-dependent symbol.

    `assume(expr)` records a runtime assert and returns whether the environment may rely on it from then on.
    `guess(expr)` may answer a question about data that the environment cannot.
    """

    def __init__(self, assume: Callable[[Any], bool], guess: Callable[[Any], bool | None]) -> None:
        super().__init__(duck_shape=False, should_record_events=False)
        self._assume, self._guess = assume, guess
        self._numbers: dict[Any, Any] = {}
        self._estimates: dict[Any, int] = {}
        self.computed: set[Any] = set()  # backed symbols that the graph computes, which must not define others
        self.abbreviations: set[Any] = set()  # those of them that stand for a large expression, and must stay

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        if (known := self._maybe_evaluate_static(orig_expr)) is not None:
            return bool(known)
        if not self._assume(orig_expr):
            return True
        return bool(super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs))

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnData:
            if (answer := self._guess(orig_expr)) is None:
                raise
            return sympy.true if answer else sympy.false

    def for_all_larger_sizes(self, expr: Any) -> bool | None:
        """The truth of a condition, if it only asks whether a data-dependent size is 0 or 1."""
        sizes = [s for s in expr.free_symbols if not self.is_backed(s)]
        if isinstance(expr, sympy.Expr) or not all(s.is_integer and (self.bounds(s)[0] or 0) >= 0 for s in sizes):
            return None
        if len(sizes) != 1 or self.bounds(sizes[0])[0] is None:
            return None
        hinted = expr.xreplace(self.backed_var_to_val)
        answers = {constant_of(hinted.xreplace({sizes[0]: sympy.Integer(n)})) for n in (2, 3, 4, 5, 6, 64, 10**6 + 3)}
        return bool(answers.pop()) if len(answers) == 1 and None not in answers else None

    def _get_stack_summary(self, *args: Any, **kwargs: Any) -> tuple[Any, str]:
        return SLoc("", None), ""  # finding the user's frame would import Dynamo

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        """PyTorch's entry for its log holds a stack, and filtering that imports some 400 modules."""

    def _set_replacement(self, a: Any, tgt: Any, *args: Any, **kwargs: Any) -> None:
        if a in self.abbreviations:
            return
        if self.is_backed(a) and all(self.is_backed(s) and s not in self.computed for s in tgt.free_symbols):
            super()._set_replacement(a, tgt, *args, **kwargs)

    def is_backed(self, symbol: Any) -> bool:
        return symbol in self.backed_var_to_val

    def backed(self, hint: Any, is_size: bool) -> Any:
        """A new SymInt or SymFloat whose value in this trace is `hint`. A size is taken to be 2 or more."""
        source = _SymbolSource(f"symbol{len(self.backed_var_to_val)}")
        create = self.create_symbol if is_size else self.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        return self.wrap(symbol, type(hint), hint)

    def abbreviate(self, expr: Any) -> Any:
        """A new SymInt with the lower bound of an integer expression, and its value in this trace if it has one."""
        known = self.bound_sympy(expr)
        if all(map(self.is_backed, expr.free_symbols)):
            number = self.backed(self.estimate(expr), is_size=False)
            self.computed.add(number.node.expr)
        else:
            number = self.unbacked(int)
        self.abbreviations.add(number.node.expr)
        if known.lower.is_Integer:
            self.raise_lower_bound(number.node.expr, int(known.lower))
        return number

    def raise_lower_bound(self, symbol: Any, least: int) -> None:
        """States what is true by construction, and so needs no guard."""
        self._update_var_to_range(symbol, ValueRanges(least, int_oo))

    def admit_one(self, symbol: Any) -> None:
        """From now on a size may be 1 too. What was worked out from its old lower bound is forgotten."""
        self.var_to_range[symbol] = ValueRanges(1, self.var_to_range[symbol].upper)
        self._version_counter += 1

    def unbacked(self, kind: type, least: int | None = None) -> Any:
        """A new symbolic number of which nothing is known, other than a lower bound."""
        with self.ignore_fresh_unbacked_symbols():
            if kind is bool:
                return self.create_unbacked_symbool()
            made = self.create_unbacked_symint() if kind is int else self.create_unbacked_symfloat()
        if least is not None and isinstance(made, torch.SymInt):
            symbolic_shapes._constrain_range_for_size(made, min=least)
        return made

    def wrap(self, expr: Any, kind: type, hint: Any = None) -> Any:
        wrapper = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
        return wrapper(SymNode(expr, self, kind, hint))

    def number(self, expr: Any) -> Any:
        """The int or SymInt for an integer expression."""
        if type(expr) is int or expr.is_Integer:
            return int(expr)
        if expr not in self._numbers:
            hint = expr.xreplace(self.backed_var_to_val)
            self._numbers[expr] = self.wrap(expr, int, int(hint) if hint.is_Integer else None)
        return self._numbers[expr]

    def bounds(self, symbol: Any) -> tuple[int | None, int | None]:
        known = self.var_to_range[symbol]
        return tuple(int(end) if end.is_Integer else None for end in (known.lower, known.upper))  # type: ignore

    def estimate(self, expr: Any) -> int:
        """The value of an integer expression in this trace, taking data-dependent sizes to be largish."""
        if expr not in self._estimates:
            values = {symbol: self.backed_var_to_val.get(symbol, sympy.Integer(64)) for symbol in expr.free_symbols}
            self._estimates[expr] = int(expr.xreplace(values))
        return self._estimates[expr]


@functools.lru_cache(maxsize=4096)
def is_large(expr: Any) -> bool:
    """Whether an expression, written out, has too many operations to build on. A linear one has just one."""
    operations = (part for part in sympy.preorder_traversal(expr) if not part.is_Atom and not _is_multiple(part))
    return any(True for _ in itertools.islice(operations, _MOST_OPERATIONS, None))


def _is_multiple(expr: Any) -> bool:
    return bool(expr.is_Mul and len(expr.args) == 2 and expr.args[0].is_Number)


def kind_of(expr: Any) -> type:
    if not isinstance(expr, sympy.Expr):
        return bool
    return int if expr.is_integer else float
