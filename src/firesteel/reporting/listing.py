"""A graph as text, with the dtype and size of every value."""

import os

import torch
from torch import fx

_SHORT = (("float8_", "f8"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def type_of(value: object) -> str:
    """Such as `f8e4m3fn[64, 128]`."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(type_of, value))})"
    if not isinstance(value, torch.Tensor):
        return f"Sym({value})" if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else repr(value)
    dtype = str(value.dtype).removeprefix("torch.")
    for long, short in _SHORT:
        dtype = dtype.replace(long, short)
    device = "" if value.device.type == "cpu" else f" on {value.device}"
    return f"{dtype}[{', '.join(map(str, value.shape))}]{device}"


def source_of(node: fx.Node) -> str:
    source = node.meta.get("source")
    return f"{os.path.basename(source[0])}:{source[1]}" if source else ""


def listing(module: fx.GraphModule, name: str = "graph") -> str:
    lines, subgraphs = [f"{name}:"], []
    for node in module.graph.nodes:
        if node.op == "output":
            lines.append(f"  return {node.args[0]}")
            continue
        if node.op == "get_attr" and isinstance(part := getattr(module, node.target), fx.GraphModule):
            subgraphs.append(listing(part, f"{name}.{node.name}"))
            continue
        operator = str(node.target) if hasattr(node.target, "overloadpacket") else getattr(node.target, "__name__", "")
        arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
        action = {"placeholder": "input", "get_attr": "constant"}.get(node.op, f"{operator}({', '.join(arguments)})")
        value = node.meta.get("val")
        statement = action if value is None else f"{node.name}: {type_of(value)} = {action}"
        notes = " ".join(filter(None, [source_of(node), "backward" * bool(node.meta.get("backward"))]))
        lines.append(f"  {statement}  # {notes}" if notes else f"  {statement}")
    return "\n\n".join(["\n".join(lines), *subgraphs])
