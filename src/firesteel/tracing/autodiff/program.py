"""Builds the callable of a finished trace."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel import passes
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.torch_private import autograd
from firesteel.tracing.autodiff import calls, code, support
from firesteel.tracing.autodiff.backward import Derivative
from firesteel.tracing.autodiff.code import listed
from firesteel.tracing.autodiff.joint import Joint
from firesteel.tracing.autodiff.keeping import Kept
from firesteel.tracing.autodiff.results import ForwardResults, gained_history, plain_parts, was_rebound
from firesteel.tracing.autodiff.tracing import BackwardTrace, Outside
from firesteel.tracing.recording import Recorder, Unsupported
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.gradients import edge_of, reachable
from firesteel.tracing.recording.inputs import overlap_condition
from firesteel.tracing.recording.names import Condition
from firesteel.tracing.recording.tape import ancestors

# Eager reports these when backward runs, if it ever does, and so must the program.
_ERRORS_OF_BACKWARD = ("modified by an inplace operation", "a second time", "is not implemented", "no autograd formula")
_AFTER_GRAPH = "_firesteel_after_graph"


def raised_after_graph(error: BaseException) -> bool:
    """Whether `Program.run` had done its writes when `error` arose, as in a saved-tensor hook."""
    return bool(vars(error).pop(_AFTER_GRAPH, False))


class Program:
    """`run(context, *inputs)` returns the outputs. `graphs` grows as backward graphs are compiled."""

    def __init__(
        self,
        run: Callable[..., Sequence[Any]],
        variables: Sequence[str],
        conditions: Sequence[tuple[int | None, Condition]],
        namespace: dict[str, Any],
        graphs: list[tuple[str, fx.GraphModule, CompiledGraph]],
    ) -> None:
        self.run, self.namespace, self.graphs = run, namespace, graphs
        self._variables, self._conditions = variables, conditions

    def conditions(self, names: Sequence[str]) -> list[tuple[int | None, str, str]]:
        """(input or None, expression, description) for all that the inputs must meet, to be checked in order."""
        variables = dict(zip(self._variables, names))
        return [(index, c.template.format_map(variables), c.description) for index, c in self._conditions]


def build(rec: Recorder, outputs: Sequence[Any], backend: Backend, optimise: bool) -> Program:
    """`outputs` are tensors and numbers of the trace. Without `optimise`, the graph stays as it was recorded."""
    try:
        with autograd.no_autocast(), torch.inference_mode(False), torch.no_grad():
            return _Builder(rec, outputs, backend, optimise).program()
    except RuntimeError as error:
        if "is a view and its base or another view of its base has been modified" not in str(error):
            raise
        raise Unsupported("unsupported-tensor", "a view outlives the graph that autograd no longer allows") from None
    finally:
        rec.tape.sealed = True
        rec.inputs.release()


class _Builder:
    def __init__(self, rec: Recorder, outputs: Sequence[Any], backend: Backend, optimise: bool) -> None:
        self.rec, self.outputs, self.names = rec, outputs, rec.names
        self.joint = Joint(rec, backend, optimise, graphs=[])
        self.prologue: list[str] = []
        self.attach: list[str] = []
        self.stand_ins: dict[Any, str] = {}  # what the graph is given for an input that is written after it
        self.derivative: Derivative | None = None
        self.trace: BackwardTrace | None = None

    def program(self) -> Program:
        rec, joint, names = self.rec, self.joint, self.names
        with rec.recording():
            joint.results = ForwardResults(rec, self.outputs)
        if joint.results.roots:
            graph = self._differentiate()
        else:
            results = joint.results
            graph = emit(rec.tape, rec.inputs.placeholders, results.graph_outputs, rec.tape.top.effects, results.writes)
            graph = passes.optimise(graph) if joint.optimise else graph
        compiled = joint.compile("forward", graph)
        conditions = self._conditions()
        if self.derivative is not None and self.trace is not None:
            self.derivative.add(self.trace, joint.partition.backward)

        results, variables = joint.results, rec.inputs.variables
        arguments = [
            self.stand_ins.get(node, node.path + ".data" * (node in results.unversioned))
            for node in rec.inputs.placeholders
        ]
        lines = [*self.prologue, *code.call_graph(names, "graph", arguments)]
        if epilogue := [*results.before, *self.attach, *results.after]:
            lines += ["try:", *(f"    {line}" for line in epilogue)]
            lines += ["except Exception as error:", f"    error.{_AFTER_GRAPH} = True", "    raise"]
        lines.append(f"return ({listed(results.expressions)})")
        if results.needs_grad_mode:
            switch = names.of(autograd.set_grad_enabled)
            guarded = [f"    {line}" for line in lines]
            lines = [f"enabled = {names.of(torch.is_grad_enabled)}()", f"{switch}(True)", "try:", *guarded]
            lines += ["finally:", f"    {switch}(enabled)"]
        scope = {"graph": compiled.run, "derivative": self.derivative}
        run = code.define("run", ["context", *variables], lines, {name: name for name in variables}, names, **scope)
        return Program(run, variables, conditions, dict(names.namespace), joint.graphs)

    def _conditions(self) -> list[tuple[int | None, Condition]]:
        rec = self.rec
        conditions = list(rec.inputs.final_conditions())
        tensors = list(rec.inputs.plain_tensors())
        written = [tensor for tensor in tensors if tensor.storage.writes]
        if written and len(tensors) > 1:
            others = [tensor for tensor in tensors if not tensor.storage.writes]
            conditions.append((None, overlap_condition(written, others, self.names)))
        if rec.tape.symbolic:
            variables = dict.fromkeys(rec.inputs.variables, "")
            found = {c.template: c for c in rec.tape.symbols.conditions(self.names)}
            ours = [c for template, c in found.items() if code.mentions_only(template, variables)]
            self.joint.conditions = {c.template for c in ours}
            conditions += [(None, c) for c in ours]
        return conditions

    def _differentiate(self) -> fx.GraphModule:
        """Traces the backward that is expected, writes the code that attaches it, and returns the forward graph."""
        rec, joint = self.rec, self.joint
        roots = [fake for fake, _ in joint.results.roots]
        self.derivative = derivative = Derivative(joint, roots, [edge for edge, _ in self._edges(roots)])
        kept = Kept(rec, derivative.nodes - {edge.node for edge in derivative.edges}, derivative.has_python)
        inputs = [t for t in rec.inputs.plain_tensors() if t in kept.read and not (gained_history(t) or was_rebound(t))]
        joint.outside = [Outside(tensor.storage, tensor.path) for tensor in inputs]
        made = [Outside(storage, "") for storage in joint.results.sharers if not storage.is_input]
        for position, place in enumerate(made):
            place.path = f"call.anchors[{position}]"

        trace = BackwardTrace(rec, 0, derivative.expected(), None)
        try:
            if any(trace.request.kinds):
                grads = derivative.likely_gradients
                trace.run(roots, grads, derivative.edges, joint.outside + made, rec.inputs.by_identity)
                self.trace = trace
        except RuntimeError as error:
            if not any(text in str(error) for text in _ERRORS_OF_BACKWARD):
                raise
        anchored = [place for place in made if self.trace and place in trace.touched]
        joint.outside += anchored
        with rec.recording():
            joint.results = ForwardResults(rec, self.outputs, [place.storage for place in anchored])
        forward = joint.split(self.trace)
        self._write_attachment(roots, kept, [*map(dict(zip(anchored, joint.results.anchors)).get, made)])
        return forward

    def _edges(self, roots: Sequence[torch.Tensor]) -> list[tuple[Any, str]]:
        """Where gradients leave the program, and code for the real tensor there."""
        found = []
        with self.rec.recording():
            for tensor in self.rec.inputs.tensors:
                if tensor.grad_fn is not None:
                    found.append((torch.autograd.graph.GradientEdge(tensor.grad_fn, 0), tensor.original))
                elif tensor.fake.requires_grad and tensor.fake.grad_fn is None:
                    found.append((edge_of(tensor.fake), tensor.original))
            found += [(edge_of(fake), variable) for fake, variable in self.joint.results.leaves]
            nodes = reachable(edge_of(root).node for root in roots)
        return [(edge, path) for edge, path in found if edge.node in nodes]

    def _write_attachment(self, roots: Sequence[torch.Tensor], kept: Kept, anchors: Sequence[str | None]) -> None:
        rec, joint, name = self.rec, self.joint, self.names.of
        results, positions = joint.results, {node: i for i, node in enumerate(rec.inputs.placeholders)}
        sinks = [rec.dispatcher.read(part) for root in roots for part in plain_parts(root)]
        relevant = set(ancestors([*sinks, *self.trace.sinks])) if self.trace else set()
        old, replaced = [], {}
        for tensor in rec.inputs.plain_tensors():
            copy = f"old{positions[tensor.node]}"  # type: ignore[index]
            if gained_history(tensor):
                # The input is about to point at this node, which must not point back. The copy keeps its old history.
                self.prologue.append(f"{copy} = {name(support.snapshot)}({tensor.path})")
                replaced[tensor.original], self.stand_ins[tensor.node] = copy, f"{copy}.detach()"
            elif tensor.storage.writes and tensor.node in relevant:
                self.prologue.append(f"{copy} = {name(support.snapshot)}({tensor.path}.detach())")
            elif was_rebound(tensor):
                self.prologue.append(f"{copy} = {tensor.path}.detach()")
            else:
                continue
            joint.copied.add(positions[tensor.node])  # type: ignore[index]
            old.append(f"({positions[tensor.node]}, {copy})")  # type: ignore[index]

        args, originals = self._write_inputs(kept, replaced)
        joint.reads_live = kept.is_guess
        inner = {tensor.original for tensor in rec.inputs.tensors if tensor.grad_fn is not None}
        edges = listed(
            replaced.get(path, f"{name(calls.history_of)}({path})" if path in inner else path)
            for _, path in self._edges(roots)
        )
        watched = [place.path for place in joint.outside if place.storage.is_input] + results.anchors
        first = len(results.graph_outputs)
        end = first + joint.partition.saved_tensors
        saved = self._saved_tensors(first, kept)
        self.attach = [
            f"call = {name(calls.Call)}(context, ({args}), ({originals}), dict([{listed(old)}]),",
            f"    ({listed(map(str, anchors))}), {name(support.versions)}({listed(watched)}), r[{end}:], ({edges}))",
            f"d = derivative.attach(call, ({listed(data for _, data in results.roots)}), ({saved}))",
        ]

    def _saved_tensors(self, first: int, kept: Kept) -> str:
        """Code for the saved tensors. An input is saved as an alias, whose data nobody can replace."""
        joint, inputs = self.joint, self.rec.inputs
        aliases = {f"{{{variable}}}": f"call.args[{i}]" for i, variable in enumerate(inputs.variables)}
        held = {tensor.node for tensor in kept.read}
        saved = {node: f"r[{first + i}]" for i, node in enumerate(joint.saved_nodes())}
        given = zip(joint.partition.forward.graph.find_nodes(op="placeholder"), inputs.placeholders)
        for position, (node, source) in enumerate(given):
            if node in saved:
                is_kept = source in held and source.path in aliases and position not in joint.copied
                saved[node] = aliases[source.path] if is_kept else f"{saved[node]}.detach()"
        return listed(saved[node] for node in joint.saved_nodes())

    def _write_inputs(self, kept: Kept, replaced: dict[str, str]) -> tuple[str, str]:
        """Code for `Call.args` and `Call.originals`."""
        name, inputs = self.names.of, self.rec.inputs
        tensors = {tensor.original: tensor for tensor in inputs.tensors}
        args, originals = [], []
        for position, variable in enumerate(inputs.variables):
            if (tensor := tensors.get(path := f"{{{variable}}}")) is None:
                args.append(path)
            elif tensor not in kept.read:
                args.append("None")
            else:
                source, ordinary = replaced.get(path, path), tensor.value is not None and tensor.path == path
                args.append(f"{source}.detach()" if ordinary else f"{name(calls.alias)}({source})")
                if path in replaced or was_rebound(tensor):
                    continue
                if tensor.value is not None and not (tensor.requires_grad and tensor.grad_fn is None):
                    self.joint.packable.append(position)
                if tensor in kept.saved:
                    originals.append(f"({position}, {path})")
                elif kept.is_guess:
                    originals.append(f"({position}, {name(weakref.ref)}({path}))")
        return listed(args), listed(originals)
