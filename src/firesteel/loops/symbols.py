"""Tracks which symbols have a value at each point of a graph, and gives the sizes of its tensors in those symbols."""

import operator

import torch

from firesteel.core.expressions import Binding, Expression, call
from firesteel.core.formulas import from_sympy, plain_stride, solve, to_size
from firesteel.core.size import Polynomial, Size, TracedSize, symbol
from firesteel.torch_private.sizes import Expr, expression_of, lower_bound, operands_of, symbol_hint

_UNKNOWN_SIZE_HINT = 256


class Undefined(Exception):
    """A symbol that has no value yet."""


class SymbolScope:
    """A subgraph may use the symbols of the graph around it; `borrowed` lists those that it did."""

    def __init__(self, outer: "SymbolScope | None" = None) -> None:
        self._outer = outer
        self._defined: set[str] = set()
        self._sizes: dict[Expr, Size] = {}
        self._from_inputs: set[str] = set()
        self.borrowed: list[str] = []

    def size(self, size: TracedSize) -> Size:
        return size if isinstance(size, int) else self._convert(expression_of(size), size)

    def sizes(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple([self.size(size) for size in tensor.shape])

    def strides(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        return tuple([self._stride(stride) for stride in tensor.stride()])

    def define(self, name: str, value: object) -> list[str]:
        """Statements that give new symbols their values, from the Python variable that holds `value`."""
        variable = Binding(name)
        sources: list[tuple[object, Expression]] = [(value, variable)]
        if isinstance(value, torch.Tensor):
            queries = {"size": value.shape, "stride": value.stride() if value.layout == torch.strided else ()}
            sources = [
                (number, variable.method(query, dim))
                for query, numbers in queries.items()
                for dim, number in enumerate(numbers)
                if type(number) is not int
            ]
            if value.layout == torch.strided and type(offset := value.storage_offset()) is not int:
                sources.append((offset, variable.method("storage_offset")))
        lines = []
        for number, source in sources:
            if isinstance(number, torch.SymInt | torch.SymFloat):
                lines += self._solve(expression_of(number), source)
            elif isinstance(number, torch.SymBool):  # One read from a tensor is written as `symbol == 1`.
                function, parts = operands_of(expression_of(number))
                if function is operator.eq and parts[0].is_Symbol and parts[1] == 1:
                    lines += self._solve(parts[0], call(Binding("int"), source))
        return lines

    def close_inputs(self) -> None:
        """From here on, new symbols depend on data."""
        self._from_inputs = set(self._defined)

    def are_inputs(self, size: Polynomial) -> bool:
        return all(part.text in self._from_inputs for monomial in size.terms for part in monomial)

    def _solve(self, expr: Expr, source: Expression) -> list[str]:
        unknown = [part for part in expr.free_symbols if not self._has(_variable(part))]
        if len(unknown) != 1 or (value := solve(expr, unknown[0], source, self._read)) is None:
            return []
        self._defined.add(name := _variable(unknown[0]))
        return [f"{name} = {value}"]

    def _has(self, name: str) -> bool:
        if name not in self._defined and self._outer is not None and self._outer._has(name):
            self._defined.add(name)
            self.borrowed.append(name)
        return name in self._defined

    def _read(self, part: Expr) -> Expression:
        if not self._has(name := _variable(part)):
            raise Undefined(part.name)
        return Binding(name)

    def _stride(self, stride: TracedSize) -> Size:
        return stride if isinstance(stride, int) else self._convert(plain_stride(expression_of(stride)), stride)

    def _convert(self, expr: Expr, owner: torch.SymInt) -> Size:
        if expr not in self._sizes:
            self._sizes[expr] = to_size(expr, lambda part: self._atom(part, owner))
        return self._sizes[expr]

    def _atom(self, expr: Expr, owner: torch.SymInt) -> Size:
        if expr not in self._sizes:
            value = from_sympy(expr, self._read)
            value = value if expr.is_Symbol else call(Binding("int"), value)
            likely, low = symbol_hint(owner, expr, _UNKNOWN_SIZE_HINT), lower_bound(owner, expr)
            if low is None or low < 0:
                self._sizes[expr] = symbol(value, likely)
            else:  # Strides are ordered by their hints, which must not tie.
                self._sizes[expr] = symbol(value, max(likely, 2), low)
        return self._sizes[expr]


def _variable(part: Expr) -> str:
    return f"size_{part.name}"
