"""Writes the function that runs a forward graph and attaches its autograd node."""

import weakref

import torch
from torch import fx

from firesteel.core.emitter import indented, tuple_text
from firesteel.core.wrappers import SavedValues, WrapperSpec
from firesteel.torch_private import autograd
from firesteel.tracing.autodiff.backward_code import describe_backward
from firesteel.tracing.autodiff.conditions import size_conditions
from firesteel.tracing.autodiff.joint import Joint
from firesteel.tracing.autodiff.results import gained_history, plain_parts, was_rebound
from firesteel.tracing.recording.tape import Node, ancestors


def describe(joint: Joint, saved: SavedValues | None = None, backward: fx.GraphModule | None = None) -> WrapperSpec:
    """`saved` and `backward` come from the partition of a differentiable graph. This follows code generation."""
    rec, results, variables = joint.rec, joint.results, joint.rec.inputs.variables
    attachment = _Attachment(joint)
    attach = attachment.lines(saved) if saved else []
    arguments = [
        attachment.stand_ins.get(node, node.path + ".data" * (node in results.unversioned))
        for node in rec.inputs.placeholders
    ]
    lines = [*attachment.prologue, *results.graph_call(arguments)]
    if after := [*results.before, *attach, *results.after]:
        lines += ["try:", *indented(after), "except Exception as error:", "    mark_after_graph(error)", "    raise"]
    lines.append(f"return {tuple_text(results.expressions)}")
    if results.needs_grad_mode:
        switch = rec.names.name(autograd.set_grad_enabled)
        lines = [f"enabled = {rec.names.name(torch.is_grad_enabled)}()", f"{switch}(True)", "try:", *indented(lines)]
        lines += ["finally:", f"    {switch}(enabled)"]
    own = {name: name for name in variables}
    run = rec.names.function("run", ["context", *variables], [line.format_map(own) for line in lines])
    if saved is None or backward is None:
        return WrapperSpec(run)
    joint.checked_sizes = set(size_conditions(rec, own))
    expected = describe_backward(joint, 0, joint.expected, saved, backward, ()) if joint.expected else None
    packable = None if joint.kept.is_guess else tuple(attachment.packable)
    return WrapperSpec(run, joint.nodes[0].spec, expected, packable, joint.with_offsets)


class _Attachment:
    """The code that keeps what a backward may need, in a `SavedCall`, and makes the outputs differentiable."""

    def __init__(self, joint: Joint) -> None:
        self._joint, self._inputs = joint, joint.rec.inputs
        self.prologue: list[str] = []  # runs before the graph
        self.stand_ins: dict[Node | None, str] = {}  # what the graph is given for an input that is written after it
        self.packable: list[int] = []
        self._replaced: dict[str, str] = {}  # the copy that keeps the old history of an input

    def lines(self, saved: SavedValues) -> list[str]:
        joint, results, old = self._joint, self._joint.results, self._copy_inputs()
        args, originals = self._keep_inputs()
        inner = {tensor.original for tensor in self._inputs.tensors if tensor.grad_fn is not None}
        paths = joint.edges().values()
        edges = tuple_text(self._replaced.get(path, f"history_of({path})" if path in inner else path) for path in paths)
        watched = ", ".join([place.path for place in joint.outside if place.storage.is_input] + results.anchors)
        anchors = tuple_text(map(str, joint.anchors))
        return [
            f"call = SavedCall(context, {args}, {originals}, {{{{{', '.join(old)}}}}},",
            f"    {anchors}, versions({watched}), r[{joint.outputs + saved.tensors}:], {edges})",
            f"d = derivative.attach(call, {tuple_text(data for _, data in results.roots)}, {self._saved(saved)})",
        ]

    def _copy_inputs(self) -> list[str]:
        """Copies the inputs whose old contents or history a backward needs. Returns the items of `SavedCall.old`."""
        joint, positions = self._joint, {node: i for i, node in enumerate(self._inputs.placeholders)}
        sinks = [joint.rec.dispatcher.read(part) for root in joint.nodes[0].roots for part in plain_parts(root)]
        relevant = set(ancestors([*sinks, *joint.expected.sinks])) if joint.expected else set()
        for tensor in self._inputs.plain_tensors():
            assert tensor.node is not None
            copy = f"old{positions[tensor.node]}"
            if gained_history(tensor):
                # The input is about to point at this node, which must not point back. The copy keeps its old history.
                self.prologue.append(f"{copy} = snapshot({tensor.path})")
                self._replaced[tensor.original], self.stand_ins[tensor.node] = copy, f"{copy}.detach()"
            elif tensor.storage.writes and tensor.node in relevant:
                self.prologue.append(f"{copy} = snapshot({tensor.path}.detach())")
            elif was_rebound(tensor):
                self.prologue.append(f"{copy} = {tensor.path}.detach()")
            else:
                continue
            joint.copied.add(positions[tensor.node])
        return [f"{position}: old{position}" for position in sorted(joint.copied)]

    def _saved(self, saved: SavedValues) -> str:
        """Code for the saved tensors. An input is saved as an alias, whose data nobody can replace."""
        joint = self._joint
        aliases = {f"{{{variable}}}": f"call.args[{i}]" for i, variable in enumerate(self._inputs.variables)}
        held = {tensor.node for tensor in joint.kept.read}
        codes = [f"r[{joint.outputs + index}]" for index in range(saved.tensors)]
        for index, position in saved.inputs:
            source = self._inputs.placeholders[position]
            is_kept = source in held and source.path in aliases and position not in joint.copied
            codes[index] = aliases[source.path] if is_kept else f"{codes[index]}.detach()"
        return tuple_text(codes)

    def _keep_inputs(self) -> tuple[str, str]:
        """Code for `SavedCall.args` and `SavedCall.originals`."""
        kept, tensors = self._joint.kept, {tensor.original: tensor for tensor in self._inputs.tensors}
        args, originals = [], []
        for position, variable in enumerate(self._inputs.variables):
            if (tensor := tensors.get(path := f"{{{variable}}}")) is None:
                args.append(path)
            elif tensor not in kept.read:
                args.append("None")
            else:
                source, ordinary = self._replaced.get(path, path), tensor.value is not None and tensor.path == path
                args.append(f"{source}.detach()" if ordinary else f"alias({source})")
                if path in self._replaced or was_rebound(tensor):
                    continue
                if tensor.value is not None and not (tensor.requires_grad and tensor.grad_fn is None):
                    self.packable.append(position)
                if tensor in kept.saved:
                    originals.append(f"({position}, {path})")
                elif kept.is_guess:
                    originals.append(f"({position}, {self._joint.rec.names.name(weakref.ref)}({path}))")
        return tuple_text(args), tuple_text(originals)
