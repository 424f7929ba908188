"""A launch of the user's Triton kernel as a functional operator, which returns the new contents of what it writes."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from firesteel.torch_private import capture as private
from firesteel.tracing.recording.functional_twins import define_operator

# Functions of Triton's that give a pointer again, and write nothing.
_PASSING = frozenset("make_block_ptr advance multiple_of max_contiguous max_constancy where to cast reshape".split())


def _pointers(node: ast.AST, sources: dict[str, set[str]]) -> set[str]:
    """The parameters from which an expression may take an address."""
    if isinstance(node, ast.Name):
        return sources.get(node.id, set())
    is_load = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "load"
    if is_load or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape")):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _pointers(child, sources)}


@functools.cache
def written_parameters(function: Callable[..., object]) -> frozenset[str]:
    """Those whose address reaches anything but a load. A call of another kernel counts as a write."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    sources = {name: {name} for name in inspect.signature(function).parameters}
    flows: list[tuple[ast.AST, ast.AST]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            flows += [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            flows.append((node.target, node.value))
        elif isinstance(node, ast.For | ast.comprehension):
            flows.append((node.target, node.iter))
    count = 0
    while count != (count := sum(map(len, sources.values()))):
        for target, value in flows:
            for name in [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]:
                sources[name] = sources.get(name, set()) | _pointers(value, sources)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    harmless = [isinstance(call.func, ast.Attribute) and call.func.attr in _PASSING for call in calls]
    return frozenset(name for call, skip in zip(calls, harmless) if not skip for name in _pointers(call, sources))


class TritonLaunch(NamedTuple):
    """All that is fixed about a launch. The operator takes the `operands`, and then one grid for each of `configs`."""

    kernel: Any
    operands: tuple[tuple[str, tuple[str, ...]], ...]  # a schema type, and the parameters that get the operand
    constants: tuple[tuple[str, type, object], ...]
    written: tuple[tuple[int, bool], ...]  # the position of an operand, and whether its contents matter
    configs: tuple[tuple[tuple[str, object], ...], ...]  # what an autotuner may choose, or one empty choice

    def run(self, *given: Any) -> Any:
        *operands, grids = given
        for position, has_contents in self.written:
            old = operands[position]
            operands[position] = old.new_empty_strided(old.shape, old.stride())
            if has_contents:
                operands[position].copy_(old)

        def grid(meta: dict[str, object]) -> tuple[int, ...]:
            chosen = next(i for i, config in enumerate(self.configs) if all(meta.get(k, v) == v for k, v in config))
            return tuple(grids[3 * chosen : 3 * chosen + 3])

        results = [operands[position] for position, _ in self.written]
        if not private.is_fake_class(type(results[0])):
            named = {name: operand for (_, names), operand in zip(self.operands, operands) for name in names}
            self.kernel[grid](**named, **{name: value for name, _, value in self.constants})
        return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def operator_for(launch: TritonLaunch, function: Callable[..., object]) -> Callable[..., torch.Tensor]:
    """`function` is the Python of the launch's kernel. The name tells launches apart in other processes too."""
    digest = hashlib.sha256(repr((inspect.getsource(function), launch[1:])).encode()).hexdigest()[:12]
    name = f"triton_{function.__name__ if function.__name__.isascii() else ''}_{digest}"
    parameters = "".join(f"{kind} operand{index}, " for index, (kind, _) in enumerate(launch.operands))
    signature = f"({parameters}SymInt[] grids) -> ({', '.join(['Tensor'] * len(launch.written))})"
    made: Callable[..., torch.Tensor] = define_operator(name, signature, launch.run)
    return made
