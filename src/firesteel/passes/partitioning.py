"""Splits a joint graph into a forward and a backward.

In a joint graph the forward's inputs and outputs come first. Nodes of the backward have `meta["backward"]`, and those
of a checkpointed region have `meta["recompute"]`, a value that names the region.
"""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core import events
from firesteel.core.nodes import base, has_effect, is_reordering
from firesteel.core.wrappers import SavedValues
from firesteel.operators import lookup
from firesteel.passes.convolutions import made_channels_last, reorder, reordered_value
from firesteel.passes.driver import Observer, Rewriter
from firesteel.passes.overlap import overlap_collectives
from firesteel.passes.rules import merge_equal_calls
from firesteel.passes.saving import choose, is_backward, is_number
from firesteel.passes.simplification import run_sweeps
from firesteel.passes.sizes import Sizes, UnknownNumber
from firesteel.passes.values import is_dense, key, symbols, value
from firesteel.torch_private.fx import copy_node
from firesteel.torch_private.rewriting import expression, on_fake_tensors, on_real_tensors

aten = torch.ops.aten


class MissingValue(Exception):
    """A backward needs a value that can be neither found among the saved ones nor recomputed from them."""


class _JointGraph:
    """A private, rewritten copy of a joint graph, with every node on one side or the other."""

    def __init__(self, gm: fx.GraphModule, inputs: int, outputs: int, rewrite: bool, observer: Observer | None) -> None:
        self.rewriter = rewriter = Rewriter.of_copy(gm, observer)
        self.graph, self.attributes, self._outputs = rewriter.graph, rewriter.attributes, outputs
        placeholders = self.graph.find_nodes(op="placeholder")
        self.inputs, self.backward_inputs = placeholders[:inputs], placeholders[inputs:]
        for position, node in enumerate(placeholders):
            node.meta["backward"] = position >= inputs
        rewriter.remove_dead_code()
        self._assign_sides()
        # Autograd forbids writes to what eager saves. The rewrites are about to blur which values those are.
        protected = self._read_by_backward()
        free_outputs = [
            i for i, out in enumerate(self.outputs) if isinstance(out, fx.Node) and base(out) not in protected
        ]
        if rewrite:
            run_sweeps(rewriter)
            self._assign_sides()
        self.volatile = {node for node in self.inputs if node not in protected}
        self.volatile.update(base(self.outputs[i]) for i in free_outputs if isinstance(self.outputs[i], fx.Node))
        writes = self.graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.volatile.update(node.args[0] for node in writes if not is_backward(node))

    @property
    def outputs(self) -> list[Any]:
        return _returned(self.graph)[: self._outputs]

    @property
    def backward_outputs(self) -> list[Any]:
        return _returned(self.graph)[self._outputs :]

    def _assign_sides(self) -> None:
        for node in self.graph.nodes:
            if node.op == "get_attr":
                node.meta["backward"] = False  # Each side gets its own copy of the constants that it uses.
            elif node.target is operator.getitem:
                node.meta["backward"] = is_backward(node.args[0])  # A tuple cannot be saved, only its parts.
            elif node.op == "call_function" and any(map(is_backward, node.all_input_nodes)):
                node.meta["backward"] = True
            elif lookup(node.target).query:
                node.meta["backward"] = False  # Saving a size is cheaper than saving its tensor.

    def _read_by_backward(self) -> set[fx.Node]:
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        users = [node for node in calls if is_backward(node) or node.meta.get("recompute")]
        read = [
            operand for node in users if not lookup(node.target).reads_layout_only for operand in node.all_input_nodes
        ]
        return {base(node) for node in read}

    def backward_nodes(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function" and is_backward(node)]

    def needed(self) -> list[fx.Node]:
        """The values of the forward that the backward reads or returns."""
        read = [operand for node in self.backward_nodes() for operand in node.all_input_nodes]
        read += [out for out in self.backward_outputs if isinstance(out, fx.Node)]
        return [node for node in dict.fromkeys(read) if not is_backward(node)]


class Partition:
    """`forward(*inputs)` returns `(*outputs, *saved)`; `backward(*saved, *other_inputs)` returns the other outputs.

    A saved tensor is never a view. It shares memory with an input or an output only if the unrewritten backward reads
    that memory, as eager's would. One that follows from a convolution is saved with its channels last.
    """

    def __init__(self, gm: fx.GraphModule, inputs: int, outputs: int, rewrite: bool, observer: Observer | None) -> None:
        self._options = (inputs, outputs, rewrite, observer)
        self._joint = joint = _JointGraph(gm, *self._options)
        needed = joint.needed()
        chosen = choose(joint.graph, needed, joint.volatile, fusing=rewrite)
        tensors = [node for node in joint.graph.nodes if node in chosen]
        self._saved = tensors + _numbers_to_save(joint, needed, chosen)
        reordered = made_channels_last(joint.graph) if rewrite else set()
        reordered -= {*joint.volatile, *(base(node) for node in joint.outputs if isinstance(node, fx.Node))}
        self._channels_last = {position for position, node in enumerate(tensors) if node in reordered}
        self.forward = _forward(joint, self._saved, self._channels_last)
        self.forward.meta["private_outputs"] = range(outputs, outputs + len(tensors))
        self.saved = _saved_values(self.forward.graph, outputs, len(tensors))
        positions = {node: position for position, node in enumerate(self._saved)}
        self.backward = _BackwardBuilder(joint, self._saved, positions, self._channels_last).module

    def backward_for(self, gm: fx.GraphModule) -> tuple[fx.GraphModule, list[int]]:
        """The backward of another joint graph with the same forward, over the values that this forward saves.

        What those lack is recomputed from the forward's inputs at the positions returned, which the backward takes
        between the saved values and its other inputs. `MissingValue` is raised if that would draw random numbers anew.
        """
        joint = _JointGraph(gm, *self._options)
        names: dict[Hashable, int] = {}
        ours, theirs = _number_values(self._joint, names), _number_values(joint, names)
        positions = {ours[node]: position for position, node in enumerate(self._saved)}
        found = {node: positions[name] for node, name in theirs.items() if name in positions}
        backward = _BackwardBuilder(joint, self._saved, found, self._channels_last)
        return backward.module, backward.extra_inputs


@events.stage("passes")
def partition(
    joint: fx.GraphModule, *, inputs: int, outputs: int, rewrite: bool = True, observer: Observer | None = None
) -> Partition:
    """Simplifies a joint graph and splits it. Its first `inputs` inputs and `outputs` outputs are the forward's.

    Without `rewrite`, the operators stay as they are and the forward saves what eager saves.
    """
    return Partition(joint, inputs, outputs, rewrite, observer)


def _returned(graph: fx.Graph) -> list[Any]:
    return list(graph.find_nodes(op="output")[0].args[0])


def _add_call(graph: fx.Graph, target: Callable[..., object], args: tuple[Any, ...], val: object) -> fx.Node:
    node = graph.call_function(target, args)
    node.meta["val"] = val
    return node


def _saved_values(forward: fx.Graph, outputs: int, tensors: int) -> SavedValues:
    returned = _returned(forward)
    saved = list(enumerate(returned[outputs : outputs + tensors]))
    inputs = {node: position for position, node in enumerate(forward.find_nodes(op="placeholder"))}
    reachable = {*inputs, *(base(node) for node in returned[:outputs] if type(node) is fx.Node)}
    exposed = tuple(index for index, node in saved if node in reachable)
    return SavedValues(tensors, tuple((index, inputs[node]) for index, node in saved if node in inputs), exposed)


def _numbers_to_save(joint: _JointGraph, needed: list[fx.Node], saved: set[fx.Node]) -> list[fx.Node]:
    """The numbers that the backward reads, and each symbol that a size in it could be made of."""
    reached, pending = set(needed), list(needed)
    while pending:
        node = pending.pop()
        if node not in saved and not is_number(node):
            fresh = [operand for operand in node.all_input_nodes if operand not in reached]
            reached.update(fresh)
            pending += fresh
    numbers = [node for node in joint.graph.nodes if node in reached and is_number(node)]
    if not joint.rewriter.has_symbols:
        return numbers
    joint.rewriter.move_to(joint.rewriter.output)
    sizes = Sizes(joint.rewriter.emit)
    for node in [*numbers, *joint.graph.nodes]:
        if not is_backward(node):
            sizes.observe(node)
    for expr, (*_, number) in list(sizes.sources.items()):
        if expr.is_Symbol and isinstance(number, torch.SymInt):
            numbers.append(sizes.build(expr, backward=False))
    return list(dict.fromkeys(numbers))


def _copy_with_layout(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Adds a copy of a tensor that keeps its strides, even where they leave gaps or overlap."""
    tensor, emit = value(node), functools.partial(_add_call, graph)

    def call(op: Any, *args: Any) -> fx.Node:
        with on_fake_tensors(tensor.fake_mode, symbolic=bool(symbols(tensor))):
            return emit(op, args, op(*fx.node.map_arg(args, value)))

    if is_dense(tensor) or tensor.layout != torch.strided:
        return call(aten.clone.default, node)
    known = Sizes(emit)
    known.observe(node)

    def number(size: int | torch.SymInt) -> object:
        return size if isinstance(size, int) else known.build(expression(size), backward=True)

    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    length = 0 if any(size == 0 for size in tensor.shape if type(size) is int) else number(extent)
    sizes, strides = [*map(number, tensor.shape)], [*map(number, tensor.stride())]
    flat = call(aten.clone.default, call(aten.as_strided.default, node, [length], [1]))
    return call(aten.as_strided.default, flat, sizes, strides)


def _finish(graph: fx.Graph, attributes: dict[str, Any], outputs: Iterable[Any]) -> Rewriter:
    output = graph.output(tuple(outputs))
    for node in list(graph.nodes):
        node.meta.pop("backward", None)
        node.meta.pop("recompute", None)
        if node.target is aten.copy_.default:
            output.prepend(node)
    return Rewriter(graph, attributes)


def _forward(joint: _JointGraph, saved: Sequence[fx.Node], channels_last: Container[int]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in joint.graph.nodes:
        if node.op != "output" and not is_backward(node):
            copies[node] = copy_node(graph, node, copies)
    volatile = {node for node in joint.volatile if not is_number(node)}
    kept = [_copy_with_layout(graph, copies[node]) if node in volatile else copies[node] for node in saved]
    kept = [reorder(graph, node, 1, -1) if position in channels_last else node for position, node in enumerate(kept)]
    rewriter = _finish(graph, joint.attributes, [*fx.node.map_arg(joint.outputs, copies.__getitem__), *kept])
    rewriter.remove_dead_code()
    overlap_collectives(graph)
    return rewriter.module()


class _BackwardBuilder:
    """Builds a backward. A value of the forward is recomputed just before its first use, to keep it short-lived."""

    def __init__(
        self, joint: _JointGraph, saved: Sequence[fx.Node], positions: dict[fx.Node, int], channels_last: Container[int]
    ) -> None:
        self._joint, self._graph = joint, fx.Graph()
        self._sizes = Sizes(functools.partial(_add_call, self._graph))
        self.extra_inputs: list[int] = []
        vals = {position: value(node) for node, position in positions.items()}
        vals = {position: vals.get(position, value(node)) for position, node in enumerate(saved)}
        inputs = [
            self._input(f"saved_{i}", reordered_value(val, 1, -1) if i in channels_last else val)
            for i, val in vals.items()
        ]
        self._copies: dict[fx.Node, Any] = {node: self._input(node.name, value(node)) for node in joint.backward_inputs}
        inputs = [
            reorder(self._graph, node, -1, 1, vals[i]) if i in channels_last else node for i, node in enumerate(inputs)
        ]
        self._copies.update({node: inputs[position] for node, position in positions.items()})
        self._own_inputs = {self._copies[node] for node in joint.backward_inputs}
        self._after_extras = self._copies[joint.backward_inputs[0]] if joint.backward_inputs else None

        for node in joint.backward_nodes():
            self._fetch(node)
        rewriter = _finish(self._graph, joint.attributes, fx.node.map_arg(joint.backward_outputs, self._result))
        rewriter.sweep((merge_equal_calls,))
        rewriter.remove_dead_code()
        overlap_collectives(self._graph)
        self.module = rewriter.module()

    def _input(self, name: str, val: object) -> fx.Node:
        node = self._graph.placeholder(name)
        node.target, node.meta["val"] = node.name, val
        self._sizes.observe(node)
        return node

    def _extra_input(self, original: fx.Node) -> fx.Node:
        self.extra_inputs.append(self._joint.inputs.index(original))
        place = self._after_extras or next((node for node in self._graph.nodes if node.op != "placeholder"), None)
        with self._graph.inserting_before(place) if place else contextlib.nullcontext():
            return self._input(original.name, value(original))

    def _result(self, node: fx.Node) -> fx.Node:
        """A gradient may be accumulated into in place, so it must not share memory with a saved value."""
        result = self._fetch(node)
        if isinstance(value(node), torch.Tensor) and (
            base(result).op != "call_function" or is_reordering(base(result))
        ):
            return result if base(result) in self._own_inputs else _copy_with_layout(self._graph, result)
        return result

    def _fetch(self, wanted: fx.Node) -> Any:
        pending = [wanted]
        while pending:
            node = pending[-1]
            if node in self._copies:
                pending.pop()
            elif node.op == "placeholder":
                self._copies[node] = self._extra_input(node)
            elif has_effect(node) and not is_backward(node):
                raise MissingValue(f"the result of {node.target} was not saved, and cannot be computed again")
            elif not self._recall_size(node):
                pending += reversed([operand for operand in node.all_input_nodes if operand not in self._copies])
                if pending[-1] is node:
                    self._copies[node] = copy_node(self._graph, node, self._copies)
        return self._copies[wanted]

    def _recall_size(self, node: fx.Node) -> bool:
        """A size of a tensor in the forward can usually be had from the saved symbols, without the tensor."""
        if is_backward(node) or not lookup(node.target).query:
            return False
        size = value(node)
        with contextlib.suppress(UnknownNumber):
            self._copies[node] = size if isinstance(size, int) else self._sizes.build(expression(size), backward=True)
        return node in self._copies


def _number_values(joint: _JointGraph, names: dict[Hashable, int]) -> dict[fx.Node, int]:
    """Numbers the forward's nodes so that two of them, in any graphs, get one number only if they are equal."""
    numbers: dict[fx.Node, int] = {}
    effects = 0
    for node in joint.graph.nodes:
        if node.op == "output" or is_backward(node):
            continue
        name: Hashable
        if node.op == "placeholder":
            name = joint.inputs.index(node)
        elif node.op == "get_attr":
            name = _fingerprint(joint.attributes[node.target])
        elif has_effect(node):
            name = effects = effects + 1
        else:
            name = node.target, key(fx.node.map_arg((node.args, node.kwargs), lambda arg: ("node", numbers[arg])))
        numbers[node] = names.setdefault((node.op, name), len(names))
    return numbers


def _fingerprint(attribute: object) -> Hashable:
    if not isinstance(attribute, torch.Tensor):
        return None  # A subgraph: the call that uses it is told apart by its place among the effects.
    with on_real_tensors():
        contents = attribute.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return key(attribute), hashlib.sha256(contents).digest()
