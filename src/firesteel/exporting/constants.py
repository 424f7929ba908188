"""An exported graph holds no tensors: its constants are inputs."""

from collections.abc import Callable

import torch
from torch import fx


def lift_constants(module: fx.GraphModule) -> list[torch.Tensor]:
    """Turn a graph's constant tensors, those of its subgraphs too, into its last inputs. Returns their values."""
    graph, lifted = module.graph, []

    def lift(tensor: torch.Tensor) -> fx.Node:
        lifted.append(tensor)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            node = graph.placeholder(f"constant{len(lifted)}")
        node.meta["val"] = tensor
        return node

    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(value := getattr(module, node.target), torch.Tensor):
            node.replace_all_uses_with(lift(value))
            graph.erase_node(node)
            delattr(module, node.target)
        elif getattr(node.target, "namespace", None) == "higher_order":
            subgraphs = [getattr(module, arg.target) for arg in node.args if getattr(arg, "op", "") == "get_attr"]
            _share_constants(node, subgraphs, lift)
    module.recompile()
    return lifted


def _share_constants(node: fx.Node, subgraphs: list[fx.GraphModule], lift: Callable[[torch.Tensor], fx.Node]) -> None:
    """The subgraphs of one operator take the same operands, so each also takes the constants of the others."""
    for subgraph in subgraphs:
        tensors = lift_constants(subgraph)
        for other in subgraphs:
            _add_unused(other, [] if other is subgraph else tensors)
        assert isinstance(operands := node.args[3], tuple | list)
        node.update_arg(3, (*operands, *map(lift, tensors)))


def _add_unused(module: fx.GraphModule, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
            module.graph.placeholder("unused").meta["val"] = tensor
    for node in module.graph.find_nodes(op="placeholder"):
        node.target = node.name
    module.recompile()
