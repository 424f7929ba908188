"""From a trace to an `ExportedProgram`: every tensor becomes a named input, and every write an output."""

from __future__ import annotations

import re
import traceback
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec

from firesteel.capture import values
from firesteel.exporting.constants import lift_constants
from firesteel.exporting.modules import CallNames, CallSite, ModuleCall
from firesteel.exporting.operators import restate_calls
from firesteel.exporting.sizes import assert_guards, ranges_of, read_sizes_from_tensors
from firesteel.exporting.tracing import ExportTrace
from firesteel.torch_private import exported as private
from firesteel.torch_private.subclasses import plain_parts
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.tape import Node

_STATE_PREFIXES = {InputKind.PARAMETER: "p", InputKind.BUFFER: "b", InputKind.CONSTANT_TENSOR: "c"}
_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}
_ARGUMENTS = {
    torch.SymInt: signature.SymIntArgument,
    torch.SymFloat: signature.SymFloatArgument,
    torch.SymBool: signature.SymBoolArgument,
}


def assemble(traced: ExportTrace) -> ExportedProgram:
    return _Assembly(traced).program()


class _Assembly:
    def __init__(self, traced: ExportTrace) -> None:
        self.traced, self.recorder = traced, traced.tracer.recorder
        self.graph = fx.Graph()
        self.inputs: list[InputSpec] = []
        self.by_tensor: dict[int, tuple[fx.Node, InputSpec]] = {}
        self.state: dict[str, torch.Tensor] = {}
        self.constants: dict[str, Any] = {}
        self.subgraphs: dict[str, fx.GraphModule] = {}
        self.modules = dict(traced.root.named_modules()) if traced.root is not None else {}
        self.by_node: dict[Node, fx.Node] = {}  # the placeholders
        self.calls = CallNames(traced.root)

    def program(self) -> ExportedProgram:
        traced, tape = self.traced, self.recorder.tape
        tape.source = None
        results, out_spec = traced.tracer.recorded(traced.result)
        writes = self._writes()
        outputs = [*(new for _, new in writes), *results]
        borders = [part for call in traced.tracer.preserved_calls() for part in call.border if type(part) is Node]
        effects = [*tape.top.effects, *assert_guards(tape, [size for _, size in traced.tracer.sizes])]
        recorded = emit(tape, self.recorder.inputs.placeholders, [*outputs, *borders], effects)
        literals = lift_constants(recorded)

        self.restate = private.Restater(tape.symbols.env if tape.symbolic else None)
        in_spec = self._add_placeholders(literals)
        self._copy_nodes(recorded, literals)
        module = fx.GraphModule(self.subgraphs, self.graph)
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                restate_calls(part, self.restate)
                part.recompile()
        made: Any = self.graph.output_node().args[0]
        self.graph.output_node().args = (tuple(made[: len(outputs)]),)
        specs = [self._mutation(real, node) for (real, _), node in zip(writes, made)]
        returned = made[len(writes) : len(outputs)]
        specs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(node), None) for node in returned]
        whole = ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec, traced.argument_names))
        return ExportedProgram(
            root=module,
            graph=self.graph,
            graph_signature=signature.ExportGraphSignature(self.inputs, specs),
            state_dict=self.state,
            range_constraints=ranges_of(tape, traced.tracer.sizes),
            module_call_graph=[whole, *self._call_entries(dict(zip(borders, made[len(outputs) :])))],
            example_inputs=traced.example,
            constants=self.constants,
            verifiers=[private.TrainingIRVerifier],
        )

    def _call_entries(self, borders: dict[Node, fx.Node]) -> list[ModuleCallEntry]:
        def signature_of(call: ModuleCall) -> ModuleCallSignature | None:
            if call.inputs is None or call.outputs is None:
                return None
            (inputs, in_spec), (outputs, out_spec) = call.inputs, call.outputs
            named = ([_argument(borders[p] if type(p) is Node else p) for p in side] for side in (inputs, outputs))
            return ModuleCallSignature(next(named), next(named), in_spec, out_spec)

        signatures = {name: None for name in self.modules if name}
        calls = {name: signature_of(call) for call, name in self.calls.names.items()}
        return [ModuleCallEntry(*entry) for entry in (signatures | calls).items()]

    def _used(self) -> list[tuple[torch.Tensor, Any]]:
        """Each real tensor that the trace read, with the recorder's input for it."""
        parameters = self.traced.root.parameters() if self.traced.root is not None else ()
        unwrapped = {id(parameter) for parameter in parameters if plain_parts("", parameter)}
        pairs = [pair for key, pair in self.traced.used.items() if key not in unwrapped]
        for real, given in pairs:
            if given.value is None:
                raise TypeError(f"a {type(real).__name__} cannot be an input, buffer or constant of an export")
        return pairs

    def _writes(self) -> list[tuple[torch.Tensor, Any]]:
        writes = {id(real): (real, given.storage.node) for real, given in self._used() if given.storage.writes}
        for name, new in self.traced.rebound.items():
            real = self.traced.root.get_buffer(name)  # type: ignore[union-attr]
            writes[id(real)] = real, self.traced.tracer.recorded(new)[0][0]
        return list(writes.values())

    def _add_placeholders(self, literals: list[torch.Tensor]) -> Any:
        root, example = self.traced.root, self.traced.example
        if root is not None:
            persistent = root.state_dict(keep_vars=True)
            inner: list[tuple[str, torch.Tensor]] = []
            for name, parameter in root.named_parameters(remove_duplicate=False):
                if parts := plain_parts(name, parameter):  # A quantised weight, say, is its values and its scales.
                    inner += parts
                else:
                    self._add_state(InputKind.PARAMETER, name, parameter, self.state)
            for name, part in inner:
                self._add_state(InputKind.BUFFER, name, part, self.state)
            for name, buffer in root.named_buffers(remove_duplicate=False):
                self._add_state(InputKind.BUFFER, name, buffer, self.state if name in persistent else self.constants)
        given = set(map(id, self.traced.inputs))
        attributes = {
            id(value): f"{prefix}.{name}".lstrip(".")
            for prefix, module in self.modules.items()
            for name, value in vars(module).items()
        }
        for tensor in [*(real for real, _ in self._used()), *literals]:
            if id(tensor) not in self.by_tensor and id(tensor) not in given:
                name = attributes.get(id(tensor), f"lifted_tensor_{len(self.constants)}")
                self._add_state(InputKind.CONSTANT_TENSOR, name, tensor, self.constants)
        arguments = zip(self.traced.argument_names, [*example[0], *example[1].values()])
        paths = [(name, path) for name, arg in arguments for path, _ in private.pytree.tree_flatten_with_path(arg)[0]]
        for position, ((name, path), leaf) in enumerate(zip(paths, self.traced.inputs)):
            node = self._add_input(InputKind.USER_INPUT, name + private.pytree.keystr(path), leaf)
            self.restate.name_symbols(position, node.meta["val"])
        return private.pytree.tree_structure(example)

    def _add_state(self, kind: InputKind, target: str, tensor: torch.Tensor, home: dict[str, Any]) -> None:
        home[target] = tensor.detach() if kind is InputKind.CONSTANT_TENSOR else tensor
        if kind is InputKind.PARAMETER and not isinstance(tensor, torch.nn.Parameter):  # as in a TorchScript module
            home[target] = torch.nn.Parameter(tensor, tensor.requires_grad)
        persistent = home is self.state if kind is InputKind.BUFFER else None
        self._add_input(kind, f"{_STATE_PREFIXES[kind]}_{target}", tensor, target, persistent)

    def _add_input(
        self, kind: InputKind, name: str, value: Any, target: str | None = None, persistent: bool | None = None
    ) -> fx.Node:
        node = self.graph.placeholder(re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "input")
        node.target = node.name
        tape = self.recorder.tape
        read = self.traced.used[id(value)][1].node if id(value) in self.traced.used else None
        node.meta["val"] = self.restate(tape.inference.fake(read.result) if read else value)
        is_constant = not isinstance(value, torch.Tensor | torch.SymInt)
        argument = signature.ConstantArgument(node.name, value) if is_constant else _argument(node)
        self.inputs.append(InputSpec(kind, argument, target, persistent))
        if values.is_tensor(value):
            self.by_tensor.setdefault(id(value), (node, self.inputs[-1]))
        for source in self.recorder.inputs.placeholders if isinstance(value, torch.SymInt) else [read]:
            if source is not None and (source is read or source.result is value):
                self.by_node.setdefault(source, node)
        return node

    def _copy_nodes(self, recorded: fx.GraphModule, literals: list[torch.Tensor]) -> None:
        kept = read_sizes_from_tensors(recorded.graph, self.recorder.inputs.placeholders)
        inputs = [*(self.by_node[node] for node in kept), *(self.by_tensor[id(tensor)][0] for tensor in literals)]
        made = dict(zip(recorded.graph.find_nodes(op="placeholder", sort=True), inputs, strict=True))
        for node in recorded.graph.nodes:
            if node.op == "get_attr":  # `unflatten` gives a subgraph to the module that its operator is in.
                node.meta["source"] = next(iter(node.users)).meta.get("source")
            if node.op != "placeholder":
                made[node] = self._annotated(self.graph.node_copy(node, made.__getitem__))
            if node.op == "get_attr":
                self.subgraphs[node.target] = self._subgraph(getattr(recorded, node.target))

    def _subgraph(self, module: fx.GraphModule) -> fx.GraphModule:
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
                self._annotated(node)
        return module

    def _annotated(self, node: fx.Node) -> fx.Node:
        place, value = node.meta.get("source"), node.meta.get("val")
        node.meta = {"val": self.restate(value)} if "val" in node.meta else {}
        if node.op in ("call_function", "get_attr"):
            node.meta["nn_module_stack"] = self.calls.stack(place.calls if isinstance(place, CallSite) else [])
            if isinstance(place, CallSite):
                node.meta["stack_trace"] = _stack_trace(place)
        return node

    def _mutation(self, real: torch.Tensor, new: fx.Node) -> OutputSpec:
        node, given = self.by_tensor[id(real)]
        if given.kind not in _MUTATIONS:
            raise TypeError(f"the program writes to {given.target}, which is no buffer: register it as one")
        return OutputSpec(_MUTATIONS[given.kind], _argument(new), given.target or node.name)


def _argument(value: Any) -> Any:
    if not isinstance(value, fx.Node):
        return signature.ConstantArgument("", value)
    return _ARGUMENTS.get(type(value.meta["val"]), signature.TensorArgument)(value.name)


def _stack_trace(place: CallSite) -> str:
    """The frames of the model's own code, without those that only pass a call on."""
    plumbing = (private.MODULE_CALL_BODY.co_filename, __file__.rpartition("exporting")[0])
    frames = [(*frame, None) for frame in place.stack if not frame[0].startswith(plumbing)]
    return "".join(traceback.StackSummary.from_list(frames).format()).strip()
