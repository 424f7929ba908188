"""Reading an `ExportedProgram`: its symbolic sizes and the shapes of its arguments and results."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch


def expression(size: Any) -> Any:
    """The sympy form of an int or a `SymInt`."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def guards_of(values: Sequence[Any]) -> list[Any]:
    """All that has been assumed so far about the symbols in these tensors and numbers."""
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    symbolic = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    return [] if symbolic is None else [guard.expr for guard in symbolic.node.shape_env.guards]


def saved_guards(program: torch.export.ExportedProgram) -> list[str]:
    """What `torch.export`'s tracer assumed beyond the ranges of the sizes, as Python."""
    return list(getattr(program, "_guards_code", ()))


def tree_node(spec: Any) -> tuple[type | None, Any, list[Any]]:
    """The container type of a pytree's spec (None for a leaf), its context and its children."""
    return spec.type, spec.context, list(spec.children())


def example_of(number: Any, symbol: Any) -> int | float:
    """The value that a symbol in a symbolic number had when the program was exported."""
    value = number.node.shape_env.backed_var_to_val.get(symbol, 2)
    return int(value) if symbol.is_integer else float(value)
