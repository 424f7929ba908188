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
from firesteel.exporting.tracing import CallSite, ExportTrace
from firesteel.torch_private import exported as private
from firesteel.torch_private.sizes import expression_of
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.memory import has_value

aten = torch.ops.aten
_SIZE = re.compile(r"(.+)\.(size|stride)\((\d+)\)")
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
        self.module_names = {id(module): name for name, module in self.modules.items()}

    def program(self) -> ExportedProgram:
        traced, tape = self.traced, self.recorder.tape
        leaves, out_spec = private.pytree.tree_flatten(traced.result)
        results = [self._recorded(leaf) for leaf in leaves]
        writes = self._writes()
        effects = [*tape.top.effects, *self._assumptions()]
        recorded = emit(tape, self.recorder.inputs.placeholders, [*(new for _, new in writes), *results], effects)
        literals = lift_constants(recorded)

        self.restate = private.Restater(tape.symbols.env if tape.symbolic else None)
        in_spec = self._add_placeholders(literals)
        outputs = self._copy_nodes(recorded, literals)
        specs = [self._mutation(real, node) for (real, _), node in zip(writes, outputs)]
        specs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(node), None) for node in outputs[len(writes) :]]
        calls = ModuleCallSignature([], [], in_spec, out_spec, traced.argument_names)
        return ExportedProgram(
            root=self.subgraphs,
            graph=self.graph,
            graph_signature=signature.ExportGraphSignature(self.inputs, specs),
            state_dict=self.state,
            range_constraints=self._ranges(),
            module_call_graph=[ModuleCallEntry("", calls), *(ModuleCallEntry(name) for name in self.modules if name)],
            example_inputs=traced.example,
            constants=self.constants,
        )

    def _recorded(self, value: Any) -> Any:
        """The node of the tape, or the constant, that an output is."""
        value = self.traced.tracer.tensors.fake(value)
        if type(value) in values.SYMBOLS:
            return self.recorder.tape.operand(value)
        if has_value(value):
            return self.recorder.dispatcher.read(value)
        if type(value) not in (int, float, bool, str, type(None)):
            raise TypeError(f"an output is a {type(value).__name__}: export returns pytrees of tensors and constants")
        return value

    def _used(self) -> list[tuple[torch.Tensor, Any]]:
        """Each real tensor that the trace read, with the recorder's input for it."""
        pairs = list(self.traced.used.values())
        for real, given in pairs:
            if given.value is None:
                raise TypeError(f"a {type(real).__name__} cannot be an input, parameter or buffer of an export")
        return pairs

    def _writes(self) -> list[tuple[torch.Tensor, Any]]:
        writes = {id(real): (real, given.storage.node) for real, given in self._used() if given.storage.writes}
        for name, new in self.traced.rebound.items():
            real = self.traced.root.get_buffer(name)  # type: ignore[union-attr]
            writes[id(real)] = real, self._recorded(new)
        return list(writes.values())

    def _assumptions(self) -> list[Any]:
        """Runtime asserts for what the trace assumed of the varying sizes."""
        tape = self.recorder.tape
        conditions = (
            [tape.symbols.env.wrap(guard.expr, bool) for guard in tape.symbols.env.guards] if tape.symbolic else []
        )
        conditions = [condition for condition in conditions if not self._follows_from_ranges(condition)]
        checks = [(tape.operand(condition), f"the export assumed {condition}") for condition in conditions]
        return [tape.append(aten._assert_scalar.default, check, {}, None) for check in checks if check[0] is not True]

    @staticmethod
    def _follows_from_ranges(condition: Any) -> bool:
        expr = expression_of(condition)
        is_bound = expr.is_Relational and expr.rel_op in ("<", "<=", ">", ">=") and expr.rhs.is_number
        return not expr.free_symbols or (is_bound and expr.lhs.is_Symbol)

    def _ranges(self) -> dict[Any, Any]:
        tape = self.recorder.tape
        if not tape.symbolic:
            return {}
        environment = tape.symbols.env
        sizes = {expression_of(size): declared.spec for declared, size in self.traced.tracer.sizes}
        ranges = {
            symbol: environment.var_to_range[symbol]
            for symbol in tape.symbols.bindings
            if not environment.is_backed(symbol)
        }
        for expr, spec in sizes.items():
            if expr.free_symbols:
                known = environment.bound_sympy(expr)
                least = spec.min if known.lower == 2 and spec.min is not None else known.lower
                ranges[expr] = private.ValueRanges(least, known.upper)
        return ranges

    def _add_placeholders(self, literals: list[torch.Tensor]) -> Any:
        root, example = self.traced.root, self.traced.example
        if root is not None:
            persistent = root.state_dict(keep_vars=True)
            for name, parameter in root.named_parameters(remove_duplicate=False):
                self._add_state(InputKind.PARAMETER, name, parameter, self.state)
            for name, buffer in root.named_buffers(remove_duplicate=False):
                self._add_state(InputKind.BUFFER, name, buffer, self.state if name in persistent else self.constants)
        leaves, in_spec = private.pytree.tree_flatten(example)
        given = set(map(id, leaves))
        attributes = {
            id(value): f"{prefix}.{name}".lstrip(".")
            for prefix, module in self.modules.items()
            for name, value in vars(module).items()
        }
        for tensor in [*(real for real, _ in self._used()), *literals]:
            if id(tensor) not in self.by_tensor and id(tensor) not in given:
                name = attributes.get(id(tensor), f"lifted_tensor_{len(self.constants)}")
                self._add_state(InputKind.CONSTANT_TENSOR, name, tensor, self.constants)
        for name, argument in zip(self.traced.argument_names, [*example[0], *example[1].values()]):
            for path, leaf in private.pytree.tree_flatten_with_path(argument)[0]:
                self._add_input(InputKind.USER_INPUT, name + private.pytree.keystr(path), leaf)
        return in_spec

    def _add_state(self, kind: InputKind, target: str, tensor: torch.Tensor, home: dict[str, Any]) -> None:
        home[target] = tensor.detach() if kind is InputKind.CONSTANT_TENSOR else tensor
        persistent = home is self.state if kind is InputKind.BUFFER else None
        self._add_input(kind, f"{_STATE_PREFIXES[kind]}_{target}", tensor, target, persistent)

    def _add_input(
        self, kind: InputKind, name: str, value: Any, target: str | None = None, persistent: bool | None = None
    ) -> None:
        node = self.graph.placeholder(re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "input")
        node.target = node.name
        read = self.traced.used[id(value)][1].node if id(value) in self.traced.used else None
        node.meta["val"] = self.restate(self.recorder.tape.inference.fake(read.result) if read else value)
        argument = _argument(node) if values.is_tensor(value) else signature.ConstantArgument(node.name, value)
        self.inputs.append(InputSpec(kind, argument, target, persistent))
        if values.is_tensor(value):
            self.by_tensor.setdefault(id(value), (node, self.inputs[-1]))

    def _copy_nodes(self, recorded: fx.GraphModule, literals: list[torch.Tensor]) -> list[Any]:
        by_path = {given.path: self.by_tensor[id(real)][0] for real, given in self._used()}
        sources = [*(node.path for node in self.recorder.inputs.placeholders), *literals]
        placeholders = dict(zip(recorded.graph.find_nodes(op="placeholder", sort=True), sources))
        made: dict[fx.Node, fx.Node] = {}
        for node in recorded.graph.nodes:
            source = placeholders.get(node)
            if node.op == "output":
                outputs = list(fx.map_arg(node.args[0], made.__getitem__))
            elif isinstance(source, torch.Tensor):
                made[node] = self.by_tensor[id(source)][0]
            elif source in by_path:
                made[node] = by_path[source]
            elif source is None:
                made[node] = self._annotated(self.graph.node_copy(node, made.__getitem__))
                if node.op == "get_attr":
                    self.subgraphs[node.target] = self._subgraph(getattr(recorded, node.target))
            elif node.users:
                path, part, dim = _SIZE.fullmatch(source).groups()  # type: ignore[union-attr]
                read = aten.sym_size.int if part == "size" else aten.sym_stride.int
                made[node] = self.graph.call_function(read, (by_path[path], int(dim)))
                made[node].meta["val"] = node.meta["val"]
                self._annotated(made[node])
        self.graph.output(tuple(outputs))
        return outputs

    def _subgraph(self, module: fx.GraphModule) -> fx.GraphModule:
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
                self._annotated(node)
        return module

    def _annotated(self, node: fx.Node) -> fx.Node:
        place, value = node.meta.get("source"), node.meta.get("val")
        node.meta = {"val": self.restate(value)} if "val" in node.meta else {}
        if node.op == "call_function":
            modules = [self.traced.root] if self.traced.root is not None else []
            if isinstance(place, CallSite):
                modules += place.modules
                node.meta["stack_trace"] = _stack_trace(place)
            names = {self.module_names[id(m)]: type(m) for m in modules if id(m) in self.module_names}
            node.meta["nn_module_stack"] = {
                f"L__self__{name}": (name, f"{cls.__module__}.{cls.__qualname__}") for name, cls in names.items()
            }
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
    plumbing = (private.MODULE_CALL.co_filename, __file__.rpartition("exporting")[0])
    frames = [(*frame, None) for frame in place.stack if not frame[0].startswith(plumbing)]
    return "".join(traceback.StackSummary.from_list(frames).format()).strip()
