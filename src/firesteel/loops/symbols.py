"""Translates PyTorch's symbolic numbers to polynomials, and tracks which symbols have a value so far."""

from typing import Any

import torch

from firesteel.core.size import Polynomial, Size, hint, is_nonnegative, product, symbol
from firesteel.torch_private.sizes import expression_of, lower_bound, symbol_hint

_UNKNOWN_SIZE_HINT = 256

_INFIX = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "/"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "**"),
    "Add": "+", "Mul": "*", "And": "and", "Or": "or", "Equality": "==", "Unequality": "!=",
    "LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">",
    "BitwiseFn_bitwise_and": "&", "BitwiseFn_bitwise_or": "|", "BitwiseFn_bitwise_xor": "^",
}  # fmt: skip
_FUNCTIONS = {
    **dict.fromkeys(("floor", "FloorToInt"), "math.floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "math.ceil"),
    **dict.fromkeys(("RoundToInt", "RoundDecimal"), "round"),
    "Max": "max", "Min": "min", "Abs": "abs", "ToFloat": "float", "TruncToInt": "math.trunc", "Identity": "",
    "TruncToFloat": "math.trunc", "Not": "not ",
}  # fmt: skip


class Undefined(Exception):
    """A symbol that has no value yet."""


class Symbols:
    """A subgraph may use the symbols of the graph around it; `borrowed` lists those that it did."""

    def __init__(self, outer: "Symbols | None" = None) -> None:
        self._outer = outer
        self._defined: set[str] = set()
        self._dims: dict[Any, Size] = {}
        self._from_inputs: set[str] = set()
        self.borrowed: list[str] = []

    def dim(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(expression_of(size), size)

    def sizes(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple([self.dim(size) for size in tensor.shape])

    def strides(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        """PyTorch multiplies up `max(1, size)`. That differs from `size` only if there is nothing to address."""
        return tuple(
            [
                stride if isinstance(stride, int) else self._convert(_without_guards(expression_of(stride)), stride)
                for stride in tensor.stride()
            ]
        )

    def define(self, name: str, value: Any) -> list[str]:
        """Statements that give new symbols their values, from the Python variable that holds `value`."""
        if isinstance(value, torch.Tensor):
            sources = [(size, f"{name}.size({dim})") for dim, size in enumerate(value.shape)]
            if value.layout == torch.strided:
                sources += [(stride, f"{name}.stride({dim})") for dim, stride in enumerate(value.stride())]
                sources.append((value.storage_offset(), f"{name}.storage_offset()"))
        else:
            sources = [(value, name)]
        lines = []
        for number, source in sources:
            if isinstance(number, torch.SymInt | torch.SymFloat):
                lines += self._solve(expression_of(number), source)
            elif isinstance(number, torch.SymBool):  # One read from a tensor is written as `symbol == 1`.
                test = expression_of(number)
                if type(test).__name__ == "Equality" and test.lhs.is_Symbol and test.rhs == 1:
                    lines += self._solve(test.lhs, f"int({source})")
        return lines

    def close_inputs(self) -> None:
        """From here on, new symbols depend on data."""
        self._from_inputs = {_variable(name) for name in self._defined}

    def are_inputs(self, size: Polynomial) -> bool:
        return all(part.text in self._from_inputs for monomial in size.terms for part in monomial)

    def _solve(self, expression: Any, source: str) -> list[str]:
        unknown = [part for part in expression.free_symbols if not self._has(part.name)]
        if len(unknown) != 1:
            return []
        (part,) = unknown
        if expression != part:
            rest, term = expression.as_independent(part, as_Add=True)
            factor, unit = term.as_independent(part, as_Add=False)
            if unit != part or not factor.is_Integer:
                return []
            source = f"({source} - {self._text(rest)}) // {factor}"
        self._defined.add(part.name)
        return [f"{_variable(part.name)} = {source}"]

    def _has(self, name: str) -> bool:
        if name not in self._defined and self._outer is not None and self._outer._has(name):
            self._defined.add(name)
            self.borrowed.append(_variable(name))
        return name in self._defined

    def _convert(self, expression: Any, owner: torch.SymInt) -> Size:
        if expression not in self._dims:
            self._dims[expression] = self._polynomial(expression, owner)
        return self._dims[expression]

    def _polynomial(self, expression: Any, owner: torch.SymInt) -> Size:
        if expression.is_Integer:
            return int(expression)
        kind, args = type(expression).__name__, expression.args
        if all(arg.is_integer for arg in args):
            if kind == "Add":
                return sum((self._convert(arg, owner) for arg in args), start=0)
            if kind == "Mul":
                return product(self._convert(arg, owner) for arg in args)
            if kind in ("Pow", "PowByNatural") and args[1].is_Integer and 0 <= args[1] <= 8:
                return product([self._convert(args[0], owner)] * int(args[1]))
        text = self._text(expression)
        low = lower_bound(owner, expression)
        if low is not None and low < 0:
            low = None
        likely = symbol_hint(owner, expression, _UNKNOWN_SIZE_HINT)
        result = symbol(text if expression.is_Symbol else f"int({text})", likely, low)
        if hint(result) < 2 and is_nonnegative(result):
            return symbol(repr(result), 2, low)  # Strides are ordered by their hints, which must not tie.
        return result

    def _text(self, expression: Any) -> str:
        kind = type(expression).__name__
        if expression.is_Symbol:
            if not self._has(expression.name):
                raise Undefined(expression.name)
            return _variable(expression.name)
        if kind in ("BooleanTrue", "BooleanFalse"):
            return str(bool(expression))
        if expression.is_Rational and not expression.is_Integer:
            return f"Fraction({expression.p}, {expression.q})"
        if expression.is_Number:
            return f"({int(expression) if expression.is_Integer else float(expression)!r})"
        if kind == "Piecewise":
            cases = [f"{self._text(value)} if {self._text(test)} else " for value, test in expression.args]
            return f"({''.join(cases)}None)"
        parts = [self._text(arg) for arg in expression.args]
        if kind == "Where":
            return f"({parts[1]} if {parts[0]} else {parts[2]})"
        if kind in _INFIX:
            return f"({f' {_INFIX[kind]} '.join(parts)})"
        if kind.startswith("OpaqueUnaryFn_"):
            return f"math.{kind.partition('_')[2]}({parts[0]})"
        if kind not in _FUNCTIONS:
            raise NotImplementedError(f"cannot compute the size {expression}")
        return f"({_FUNCTIONS[kind]}({', '.join(parts)}))"


def _variable(symbol_name: str) -> str:
    return f"size_{symbol_name}"


def _without_guards(stride: Any) -> Any:
    if stride.is_Mul:
        return stride.func(*map(_without_guards, stride.args))
    if type(stride).__name__ == "Max" and len(stride.args) == 2 and stride.args[0] == 1:
        return stride.args[1]
    return stride
