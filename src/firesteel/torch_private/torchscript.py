"""Reading TorchScript's graphs and modules."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C  # Its type stubs lack several of these names.
CALLABLES: tuple[type, ...] = (_C.ScriptFunction, _C.ScriptMethod)


def dispatched(node: Any) -> tuple[Callable[..., Any], tuple[str, ...]] | None:
    """The operator that a node calls and the names of its keyword arguments, if the dispatcher has it."""
    if "(" not in (text := node.schema()).removeprefix("("):
        return None
    schema = _C.parse_schema(text)
    name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    if not _C._dispatch_has_kernel(name):
        return None
    namespace, packet = schema.name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), schema.overload_name or "default")
    return op, tuple(argument.name for argument in schema.arguments if argument.kwarg_only)


def only_raised(node: Any) -> bool:
    """Whether a node is in a block that ends in an exception, so that its result cannot matter."""
    return any(each.kind() == "prim::RaiseException" for each in node.owningBlock().nodes())


def attribute(method: Any, path: tuple[str, ...]) -> Any:
    """What lies at `path` from the module of a script method."""
    found = method.owner
    for name in path:
        found = found.getattr(name)
    return found


def scalar_of(tensor: torch.Tensor) -> object:
    """TorchScript's implicit conversion of a tensor to a number."""
    if tensor.requires_grad or tensor.dim():
        raise RuntimeError("only a tensor without dimensions or a gradient can stand for a number")
    return tensor.item()
