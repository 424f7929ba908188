"""TorchScript graphs as data, and the plain Python that runs them. A trace interprets that Python.

The graph is followed and not the source, because a script has its own copies of globals, and a traced function has
only the path that its example took.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.breaks import Break
from firesteel.torch_private import torchscript


class ScriptBlock(NamedTuple):
    """Values are numbered. Each step is a function, its operands, its results and whether they come as a sequence."""

    parameters: tuple[int, ...]
    steps: tuple[tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...], tuple[int, ...]], ...]
    results: tuple[int, ...]


def run(block: ScriptBlock, values: dict[int, Any], arguments: Sequence[Any]) -> list[Any]:
    parameters, steps, results = block
    values.update(zip(parameters, arguments))
    for function, fixed, operands, made in steps:
        values.update(zip(made, function(values, *fixed, *[values[operand] for operand in operands])))
    return [values[result] for result in results]


# A step's function takes the values, what is fixed in the graph, and its operands. It returns all its results.


def _constant(values: object, value: object) -> tuple[object]:
    return (value,)


def _unpack(values: object, count: int, items: Sequence[object]) -> Sequence[object]:
    if len(items) != count:
        raise ValueError("a list has another length than it is unpacked to")
    return items


def _plain(values: object, function: Callable[..., Any], gives_float: bool, *operands: object) -> tuple[object]:
    return (float(function(*operands)) if gives_float else function(*operands),)


def _operator(values: object, op: Callable[..., Any], keywords: tuple[str, ...], many: bool, *operands: object) -> Any:
    split = len(operands) - len(keywords)
    result = op(*operands[:split], **dict(zip(keywords, operands[split:])))
    return result if many else (result,)


def _branch(values: dict[int, Any], if_true: ScriptBlock, if_false: ScriptBlock, condition: bool) -> list[Any]:
    return run(if_true if condition else if_false, values, ())


def _loop(values: dict[int, Any], body: ScriptBlock, most: int, goes_on: bool, *carried: Any) -> Sequence[Any]:
    count, state = 0, [*carried]
    while goes_on and count < most:
        goes_on, *state = run(body, values, (count, *state))
        count += 1
    return state


def _attribute(values: object, method: object, path: tuple[str, ...]) -> tuple[object]:
    return (torchscript.attribute(method, path),)


def _fail(*message: object) -> None:
    raise RuntimeError("a script raises an exception")


def _append(items: list[object], item: object) -> list[object]:
    items.append(item)
    return items


def _same(value: object) -> object:
    return value


_ARITHMETIC = "add sub mul neg eq ne lt le gt ge floordiv pow".split()

# For operators that PyTorch's dispatcher does not have, or that would fix a symbolic size there.
_PLAIN: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in _ARITHMETIC},
    **{f"aten::{name}": getattr(math, name) for name in "sqrt exp floor ceil sin cos tanh".split()},
    **{"aten::div": operator.truediv, "aten::remainder": operator.mod, "aten::__getitem__": operator.getitem},
    **{"aten::__is__": operator.is_, "aten::__isnot__": operator.is_not, "aten::__not__": operator.not_},
    **{"aten::__and__": operator.and_, "aten::__or__": operator.or_, "aten::log": lambda number: math.log(number)},
    **{"aten::Int": int, "aten::Float": float, "aten::Bool": bool, "aten::len": len, "aten::list": list},
    **{"aten::IntImplicit": operator.index, "aten::append": _append, "aten::format": lambda *parts: ""},
    **{"prim::unchecked_cast": _same, "prim::TupleIndex": operator.getitem, "prim::RaiseException": _fail},
    **{"prim::ListConstruct": lambda *items: [*items], "prim::TupleConstruct": lambda *items: items},
    **{"prim::max": max, "prim::min": min, "prim::abs": abs, "prim::Uninitialized": lambda: None},
    **{f"aten::{name}": lambda table, name=name: [*getattr(table, name)()] for name in ("keys", "values", "items")},
    "prim::DictConstruct": lambda *parts: dict(zip(parts[::2], parts[1::2])),
    "prim::dtype": torch.ops.prim.dtype.default,
    "prim::device": lambda tensor: tensor.device,
    "prim::NumToTensor": lambda n: torch.tensor(n, dtype=torch.float64 if isinstance(n, float) else None, device="cpu"),
    "aten::ScalarImplicit": lambda tensor: torchscript.scalar_of(tensor),
    "aten::size": lambda tensor, *dim: tensor.size(*dim) if dim else [*tensor.shape],
    "aten::dim": lambda tensor: tensor.dim(),
    "aten::numel": lambda tensor: tensor.numel(),
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::__range_length": lambda *bounds: len(range(*bounds)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
}
_ALWAYS_PLAIN = ("aten::size", "aten::dim", "aten::numel")
_READABLE = ("Tensor", "Optional[Tensor]", "NoneType", "bool", "int", "float", "str")


def _refusal(what: str) -> Break:
    return Break("native-call", f"TorchScript code uses {what}, which cannot be followed")


class _Translation:
    def __init__(self, script: Any) -> None:
        self._script = script
        self.modules: dict[int, tuple[str, ...]] = {}  # the path to each value that is a module
        self._numbers: dict[int, int] = {}  # a traced function wraps each size in a tensor, to unwrap it again

    def block(self, block: Any, parameters: Sequence[Any]) -> ScriptBlock:
        steps = tuple(step for node in block.nodes() if (step := self._step(node)) is not None)
        return ScriptBlock(self._places(parameters), steps, self._places(block.outputs()))

    def _places(self, values: Any) -> tuple[int, ...]:
        places = tuple(value.unique() for value in values)
        if not self.modules.keys().isdisjoint(places):
            raise _refusal("a module as a value")
        return places

    def _step(self, node: Any) -> Any:
        kind, made = node.kind(), self._places(node.outputs())
        types = [str(output.type()) for output in node.outputs()]
        if kind == "prim::GetAttr" and node.input().unique() in self.modules:
            path = (*self.modules[node.input().unique()], node.s("name"))
            if types[0] in _READABLE:
                return _attribute, (self._script, path), (), made
            if node.output().type().kind() != "ClassType":
                raise _refusal(f"an attribute of type {types[0]}")
            self.modules[made[0]] = path
            return None
        operands = self._places(node.inputs())
        if kind == "prim::Constant":
            return _constant, (_constant_of(node),), (), made
        if kind in ("prim::If", "prim::Loop"):
            blocks = tuple(self.block(block, [*block.inputs()]) for block in node.blocks())
            return _branch if kind == "prim::If" else _loop, blocks, operands, made
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return _unpack, (len(made),), operands, made
        if kind == "prim::NumToTensor" and str(node.input().type()) == "int":
            self._numbers[made[0]] = operands[0]
        if kind in ("aten::Int", "aten::ScalarImplicit") and operands[0] in self._numbers:
            return _plain, (_same, False), (self._numbers[operands[0]],), made
        if kind not in _ALWAYS_PLAIN and (found := torchscript.dispatched(node)):
            return _operator, (*found, len(made) > 1), operands, made
        is_named = kind == "prim::TupleConstruct" and not types[0].startswith("Tuple[")
        if kind not in _PLAIN or is_named or (kind == "aten::format" and not torchscript.only_raised(node)):
            raise _refusal(kind)
        return _plain, (_PLAIN[kind], types == ["float"]), operands, made


def _constant_of(node: Any) -> object:
    """A list becomes a tuple, which cannot be changed. PyTorch makes a constant only of a list that never is."""
    if node.output().type().kind() == "FunctionType":  # left behind by inlining
        return None
    value = node.output().toIValue()
    if type(value) is list and any(use.user.kind().startswith("prim::") for use in node.output().uses()):
        raise _refusal("a constant list as a value")
    return tuple(value) if type(value) is list else value


def translate(script: Any) -> tuple[ScriptBlock, torch.Graph]:
    """The program of a script function or method, and the graph that owns its constants."""
    graph, translation = script.inlined_graph, _Translation(script)
    parameters = [*graph.inputs()]
    if isinstance(script, torch.ScriptMethod):
        translation.modules[parameters.pop(0).unique()] = ()
    return translation.block(graph, parameters), graph
