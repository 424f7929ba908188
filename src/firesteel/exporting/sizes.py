"""What a finished trace says about its varying sizes: where the graph reads them, their ranges, and its asserts."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from firesteel.exporting.dims import Declared
from firesteel.torch_private import exported as private
from firesteel.torch_private.sizes import Expr, expression_of
from firesteel.tracing.recording.tape import Node, Tape

aten = torch.ops.aten
_SIZE = re.compile(r"(.+)\.(size|stride)\((\d+)\)")


def read_sizes_from_tensors(graph: fx.Graph, sources: Sequence[Node]) -> list[Node]:
    """A trace is given each varying size as an input. Makes its graph ask the tensor, and returns the other inputs."""
    placeholders = graph.find_nodes(op="placeholder", sort=True)
    by_path = {source.path: node for source, node in zip(sources, placeholders)}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for source, node in zip(sources, placeholders):
        if found := _SIZE.fullmatch(source.path):
            if node.users:
                read = aten.sym_size.int if found[2] == "size" else aten.sym_stride.int
                with graph.inserting_before(first):
                    size = graph.call_function(read, (by_path[found[1]], int(found[3])))
                size.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(size)
            graph.erase_node(node)
    return [source for source in sources if not _SIZE.fullmatch(source.path)]


def assert_guards(tape: Tape, sizes: Sequence[torch.SymInt]) -> list[Node]:
    """Runtime asserts for what the trace assumed, other than the bounds of these sizes of its inputs."""
    if not tape.symbolic:
        return []
    environment, bounded, checks = tape.symbols.env, set(map(expression_of, sizes)), []
    for condition in [environment.wrap(guard.expr, bool) for guard in environment.guards]:
        expr = expression_of(condition)
        is_bound = expr.is_Relational and expr.rel_op in ("<", "<=", ">", ">=") and expr.rhs.is_number
        if expr.free_symbols and not (is_bound and expr.lhs.is_Symbol and expr.lhs in bounded):
            checks.append((tape.operand(condition), f"the export assumed {condition}"))
    return [tape.append(aten._assert_scalar.default, check, {}, None) for check in checks if check[0] is not True]


def ranges_of(tape: Tape, sizes: Sequence[tuple[Declared, torch.SymInt]]) -> dict[Expr, Any]:
    if not tape.symbolic:
        return {}
    environment = tape.symbols.env
    inner = [s for s in tape.symbols.bindings if not environment.is_backed(s) or s in environment.computed]
    ranges = {s: environment.var_to_range[s] for s in inner if s.is_integer or not environment.is_backed(s)}
    for declared, size in sizes:
        if (expr := expression_of(size)).free_symbols:
            known = environment.bound_sympy(expr)
            least = known.lower
            if least == 2 and declared.dim is not None and not _treats_one_specially(tape, expr):
                least = 1 if declared.spec.min is None else declared.spec.min
            ranges[expr] = private.ValueRanges(least, known.upper)
    return ranges


def _treats_one_specially(tape: Tape, symbol: Expr) -> bool:
    """A size is traced as 2 or more. Whether the program asked anything that a size of 1 would answer otherwise."""
    environment = tape.symbols.env
    traced = environment.backed_var_to_val
    for expr in map(environment.replace, tape.symbols.decided):
        if symbol in expr.free_symbols and expr.subs(symbol, 1).xreplace(traced) != expr.xreplace(traced):
            return True
    return False
