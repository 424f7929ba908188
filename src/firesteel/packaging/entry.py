"""Writes the Python that checks a package's arguments against what its code was generated for."""

from collections.abc import Iterable
from typing import Any

import torch

from firesteel.core.expressions import Binding, Expression
from firesteel.core.formulas import from_sympy, plain_stride, solve, to_size
from firesteel.core.layout import is_dense
from firesteel.core.size import Size, symbol
from firesteel.torch_private.programs import expression
from firesteel.torch_private.sizes import Expr, expression_of


class EntryWriter:
    """Arguments are the variables `x0`, `x1` and so on. The lines call the helpers of `loading`."""

    def __init__(self, ranges: dict[Expr, Any], ones: set[Expr]) -> None:
        self.parameters: list[str] = []
        self.written: dict[str, str] = {}  # The arguments that the program updates, and their names.
        self._ranges = ranges
        self._ones = ones  # the sizes that may be 1
        self._origins: dict[Expr, str] = {}
        self._integers: set[Expr] = set()
        self._reads: list[str] = []
        self._checks: list[str] = []
        self._layouts: list[str] = []
        self._sizes: list[tuple[Expr, str, str]] = []

    def add(self, name: str, value: Any) -> tuple[str, str]:
        """Takes the next argument, whose value in the program is `value`. Returns its variable as given and as used."""
        variable = f"x{len(self.parameters)}"
        self.parameters.append(variable)
        if isinstance(value, torch.Tensor):
            self._reads.append(f"expect_tensor({variable}, {name!r}, {value.dtype}, {value.dim()})")
            for dim, size in enumerate(value.shape):
                self._size(expression(size), f"{variable}.shape[{dim}]", f"dimension {dim} of {name}")
            self._layout(variable, name, value)
            return variable, f"{variable}_"
        if isinstance(value, torch.SymInt):
            self._reads.append(f"expect_type({variable}, {name!r}, int)")
            self._size(expression(value), variable, name)
            self._integers.add(expression(value))
        elif isinstance(value, torch.SymFloat | torch.SymBool):
            kind = "float" if isinstance(value, torch.SymFloat) else "bool"
            self._reads.append(f"expect_type({variable}, {name!r}, {kind})")
            for unknown in expression_of(value).free_symbols:
                self._define(unknown, variable, name)
        else:
            self._reads.append(f"expect_constant({variable}, {name!r}, {repr(value)!r})")
        return variable, variable

    def _size(self, size: Expr, text: str, title: str) -> None:
        self._sizes.append((size, text, title))
        if size.is_Symbol and size not in self._origins:
            self._define(size, text, title)

    def _define(self, unknown: Expr, text: str, title: str) -> None:
        self._origins[unknown] = title
        self._reads.append(f"{unknown} = {text}")

    def _layout(self, variable: str, name: str, value: torch.Tensor) -> None:
        """Another layout is copied into the program's, unless that one repeats elements or has gaps of any size."""
        sizes, strides = ([expression(each) for each in both] for both in (value.shape, value.stride()))
        if is_dense([*map(_size, sizes)], [_size(plain_stride(stride)) for stride in strides]):
            self._layouts.append(f"{variable}_ = arrange({variable}, ({''.join(f'{_python(s)}, ' for s in strides)}))")
            return
        for dim, stride in enumerate(strides):
            self._size(stride, f"{variable}.stride({dim})", f"stride {dim} of {name}")
        self._layouts.append(f"{variable}_ = {variable}.resolve_conj().resolve_neg()")

    def lines(self, guards: Iterable[Expr], conditions: Iterable[tuple[str, str]], call: str) -> list[str]:
        """The body of the entry, around the expression that calls the graph.

        `guards` are about the symbols. Each of `conditions` is Python about the arguments, and the same in words.
        """
        for size, text, _ in self._sizes:
            unknown = list(size.free_symbols - self._origins.keys())
            if len(unknown) == 1 and (value := solve(size, unknown[0], Binding(text), _variable)) is not None:
                self._define(unknown[0], str(value), "")
        for size, text, title in self._sizes:
            if not size.free_symbols <= self._origins.keys():
                raise ValueError(f"{title} is {size}, whose symbols cannot be found from the arguments")
            if self._origins.get(size) != title:
                rule = "" if size.is_Integer else f" ({self._in_words(size)})"
                self._checks.append(
                    f"if {text} != {_python(size)}: wrong({title!r}, {text}, {_python(size)}, {rule!r})"
                )
        self._integers -= {size for size, text, _ in self._sizes if text not in self.parameters}
        for size, bounds in self._ranges.items():
            if size.free_symbols and size.free_symbols <= self._origins.keys():
                self._bound(size, bounds)
        for guard in guards:
            if guard.free_symbols <= self._origins.keys():
                self._checks.append(f"if not ({_python(guard)}): unmet({self._in_words(guard)!r})")
        self._checks += [f"if not ({text}): unmet({words!r})" for text, words in conditions]
        for variable, name in self.written.items():
            others = [other for other in self.parameters if other != variable]
            self._checks.append(f"expect_apart({variable}, {name!r}, [{', '.join(others)}])")
        updates = [f"write_back({variable}, {variable}_)" for variable in self.written]
        return [*self._reads, *self._checks, *self._layouts, f"out = {call}", *updates, "return out"]

    def _bound(self, size: Expr, bounds: Any) -> None:
        """The loader gives a lower bound of 2 to each size that gets none here."""
        text, title = _python(size), self._origins.get(size) or self._in_words(size)
        least = 1 if size in self._ones else bounds.lower
        if size in self._ones or (bounds.lower.is_Integer and (least > 2 or size in self._integers)):
            self._checks.insert(0, f"if {text} < {least}: wrong({title!r}, {text}, 'at least {least}', '')")
        if bounds.upper.is_Integer:
            self._checks.append(f"if {text} > {bounds.upper}: wrong({title!r}, {text}, 'at most {bounds.upper}', '')")

    def _in_words(self, expr: Expr) -> str:
        if self._origins.get(expr):
            return f"the same as {self._origins[expr]}"
        meanings = sorted(f"{part} is {self._origins[part]}" for part in expr.free_symbols if self._origins[part])
        return _python(expr) + (f", where {' and '.join(meanings)}" if meanings else "")


def _variable(part: Expr) -> Expression:
    return Binding(part.name)


def _python(expr: Expr) -> str:
    return str(from_sympy(expr, _variable))


def _size(expr: Expr) -> Size:
    return to_size(expr, lambda part: symbol(from_sympy(part, _variable), hint=0))
