"""Walks a graph once, and makes each node a view, loops, a device's routine or lines of Python."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core import ir
from firesteel.core.emitter import tuple_text
from firesteel.core.layout import Layout
from firesteel.core.loop_body.indexing import ZERO
from firesteel.core.loop_body.program import CannotLower, Runtime, Value
from firesteel.core.loop_body.tensors import Body, Buffer, View, dtype_name
from firesteel.core.nodes import argument, is_control_flow, is_frozen, is_reordering, item_index, node_argument
from firesteel.loops.calls import RoutineStep, ScalarArguments, Statement, function_text
from firesteel.loops.device import Device, DeviceFinder, Match
from firesteel.loops.few_rows import lower_product
from firesteel.loops.growth import GROWS, grow
from firesteel.loops.outputs import finish
from firesteel.loops.patching import find_patches
from firesteel.loops.routines import (
    allocate_results,
    hand_over,
    note_relaid_operands,
    order_for_readers,
    prepare_operand,
)
from firesteel.loops.schedule import Schedule
from firesteel.loops.state import GraphState, fill, leaves
from firesteel.loops.symbols import SymbolScope, Undefined
from firesteel.operators import lookup
from firesteel.operators.site import Position, Site
from firesteel.torch_private.schemas import positional

aten = torch.ops.aten


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or lookup(node.target).aliases


def _draws_in_loops(node: fx.Node) -> bool:
    return lookup(node.target).seeded and lookup(node.target).has_loops


def _pinned_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose strides and aliasing must be eager's, since an output or `as_strided` exposes them."""
    pinned: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output":
            pinned.update(node.all_input_nodes)
        elif (node in pinned and _is_view(node)) or lookup(node.target).reads_storage:
            pinned.update(node.all_input_nodes[:1])
    return pinned


class Translation(GraphState):
    """`schedule_subgraph` schedules a branch or a loop body.

    A translation with `outer` symbols is one of those: it accepts inputs of any strides, and returns none of their
    memory.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        find_device: DeviceFinder,
        schedule_subgraph: Callable[[fx.GraphModule, DeviceFinder, SymbolScope], Schedule],
        outer: SymbolScope | None = None,
        fused_random: bool = False,
    ) -> None:
        super().__init__(find_device, outer)
        self._module = module
        self._schedule_subgraph = schedule_subgraph
        self._fused_random = fused_random
        self._nested = outer is not None
        self._early: set[fx.Node] = set()  # numbers that need no tensor's contents
        self._pinned = _pinned_nodes(module.graph)
        self._patches = find_patches(module.graph, self._pinned, _is_view)
        self.journalled = bool(self._patches)
        self._seeds: dict[torch.device, tuple[Buffer, int]] = {}
        self._writes: list[fx.Node] = []
        self._prologue = Statement([], barrier=True)
        self.items.append(self._prologue)
        self._placeholders([node for node in module.graph.nodes if node.op == "placeholder"])
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._attribute(node)
            elif node.op == "output":
                finish(self, node, self._writes, module.meta.get("private_outputs", ()))
            elif node.op != "placeholder":
                first = len(self.items)
                self._call(node)
                self.once.update(self.items[first:] if is_frozen(node) else ())

    def _site(self, node: fx.Node, tensors: Sequence[torch.Tensor], operands: Sequence[View] = ()) -> Site:
        results = [Layout(dtype_name(t.dtype), self.symbols.sizes(t), self.symbols.strides(t)) for t in tensors]
        pinned, source = node in self._pinned, node.meta.get("source")
        return Site(str(node.target), tensors[0].device, results, self.names, pinned, operands, source=source)

    def _private(self, node: fx.Node, view: View) -> View:
        """A copy of a tensor that must not be handed out, if the node leads to an output."""
        if node not in self._pinned:
            return view
        if not view.buffer.opaque and not self._nested:
            return self.as_in_eager(self.copy(view), node.meta["val"])
        return self.python(f"{self.view_text(view)}.clone()", node.meta["val"], [view.buffer])

    # Nodes

    def _placeholders(self, nodes: Sequence[fx.Node]) -> None:
        self.inputs = [next(self.names) for _ in nodes]
        for _ in range(2):  # A size such as `s0 + s1` may come before the input that gives `s0`.
            for name, node in zip(self.inputs, nodes):
                self._prologue.lines += self.symbols.define(name, node.meta.get("val"))
        self.symbols.close_inputs()
        for name, node in zip(self.inputs, nodes):
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                view = self.values[node] = self.external(name, value)
                self.shared.add(view.buffer)
                if self._nested and not view.buffer.opaque:
                    self._prologue.conformed.append(view.buffer)
            else:
                self.values[node], self.variables[node] = self.number(name, value), name
                self._early.add(node)
        if self._nested:
            for node in nodes:
                if isinstance(self.values[node], View):
                    self.values[node] = self._private(node, self.values[node])

    def _attribute(self, node: fx.Node) -> None:
        value = operator.attrgetter(str(node.target))(self._module)
        if isinstance(value, torch.Tensor):
            name = next(self.names)
            self.bound.append((name, len(self.constants)))
            self.constants.append(value)
            node.meta.setdefault("val", value)
            self.values[node] = self._private(node, self.external(name, value))
        elif isinstance(value, fx.GraphModule):
            self.values[node] = value
        else:
            self.variables[node] = self.keep(value)
            self.values[node] = Runtime(self.variables[node], "object")

    def _call(self, node: fx.Node) -> None:
        target, name = node.target, str(node.target)
        if target is operator.getitem and isinstance(self.values[node_argument(node)], list):
            value = self.values[node] = self.values[node_argument(node)][item_index(node)]
            if isinstance(value, str):
                self.values[node], self.variables[node] = self.number(value, node.meta["val"]), value
        elif node.meta.get(GROWS) and grow(self, node, self._prologue.lines):
            return
        elif node in self._patches:
            self._patch(node, self._patches[node])
        elif is_reordering(node):
            self._reordering(node)
        elif target is aten.copy_.default:
            self._writes.append(node)
            self.values[node] = self.values[node_argument(node)]
        elif (query := lookup(target).query) and query != "storage_offset":
            self._size_query(node, query)
        elif name == "aten._assert_scalar.default":
            test, message = (self.text(arg, []) for arg in positional(target, node.args, node.kwargs)[0])
            self._state(node, [f"if not {test}: raise RuntimeError({message})"], early=False)
        elif name == "aten._assert_tensor_metadata.default":
            self.values[node] = None  # Tracing checked it, and guards keep it true.
        elif target in (aten._assert_async.default, aten._assert_async.msg):
            self._assertion(node)
        elif is_control_flow(node):
            self._control_flow(node)
        elif lookup(target).op is None:
            self._arithmetic(node)
        elif not self._compile(node):
            self._library(node)

    def _reordering(self, node: fx.Node) -> None:
        view = self.values[node_argument(node)].permute(argument(node, "dims"))
        if node in self._pinned:
            view = self.as_in_eager(view, node.meta["val"])
        else:
            view.buffer.relaid = True
        self.values[node] = view

    def _state(self, node: fx.Node, lines: list[str], early: bool) -> None:
        """Adds lines that involve no tensor, up front where they can go, so as not to break up a run of kernels."""
        if early or not self.has_statements:
            self._prologue.lines += lines
            self._early.add(node)
        else:
            self.items.append(Statement(lines, barrier=True))

    def _assign(self, node: fx.Node, expression: str, early: bool) -> None:
        name = self.variables[node] = next(self.names)
        value = node.meta.get("val")
        self._state(node, [f"{name} = {expression}", *self.symbols.define(name, value)], early)
        self.values[node] = self.number(name, value)

    def _assertion(self, node: fx.Node) -> None:
        """A check inside a kernel. It need not come first: no kernel's safety rests on a tensor's values."""
        view = self.values[node_argument(node)]
        message = argument(node, "assert_msg") if len(node.args) > 1 else ir.ERRORS[ir.ASSERTION][1]
        device = self.device(view.buffer.device)
        if device is None or view.buffer.opaque or any(size != 1 for size in view.sizes):
            return self._library(node)
        code = ir.ASSERTION + 1 + self.messages.setdefault(message, len(self.messages)) if device.host else message

        def verdict(body: Body, at: Position) -> Value:
            holds = body.read(view, [ZERO] * len(view.sizes)).to("bool")
            body.check(holds, code)
            return holds

        site = Site(str(node.target), view.buffer.device, (), self.names, source=node.meta.get("source"))
        self.verdicts.append(site.compute(verdict, site.allocate("bool", ())).buffer)
        self.items += site.loops

    def _size_query(self, node: fx.Node, query: str) -> None:
        tensor = node_argument(node).meta["val"]
        size = self.symbols.size(getattr(tensor, query)(*node.args[1:]))
        self.values[node], self.variables[node] = size, f"({size})"
        if isinstance(size, int) or self.symbols.are_inputs(size):
            self._early.add(node)

    def _arithmetic(self, node: fx.Node) -> None:
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves(node.meta.get("val"))):
            raise NotImplementedError(f"cannot compile a call of {node.target}")
        arguments = ", ".join(self.text(arg, []) for arg in node.args)
        early = all(source in self._early for source in node.all_input_nodes)
        self._assign(node, f"{function_text(node.target, self.keep)}({arguments})", early)

    def _compile(self, node: fx.Node) -> bool:
        """Whether the node became loops, views or a device's routine."""
        entry, tensors = lookup(node.target), leaves(node.meta.get("val"))
        if entry.returns != "tensors" or entry.written or not tensors or any(map(self.is_opaque, tensors)):
            return False
        device = self.device(tensors[0].device)
        assert device is not None
        operands = [value for value in map(self.values.get, node.all_input_nodes) if isinstance(value, View)]
        if any(view.buffer.opaque for view in operands):
            return False
        try:
            site = self._site(node, tensors, operands)
            site.order = order_for_readers(node, device)
            note_relaid_operands(self, node)
            match = None if self._fused_random and _draws_in_loops(node) else device.match(node)
            results = self._match(site, match) if match else self._lower(node, site, device)
        except (CannotLower, Undefined):
            return False
        self.values[node] = fill(node.meta["val"], iter(results))
        return True

    def _lower(self, node: fx.Node, site: Site, device: Device) -> list[View]:
        lower = lookup(node.target).lowering
        if lookup(node.target).routine == "gemm" and not device.host:
            results = lower_product(site, node, self.values)
            self.items += site.loops
            return results
        if lower is None or (_draws_in_loops(node) and not self._fused_random):
            raise CannotLower

        def operand(source: fx.Node) -> Any:
            value = self.values[source]
            if isinstance(value, Runtime) and value.dtype == "object":
                raise CannotLower
            if not isinstance(value, View) or value.buffer.device == site.device:
                return value
            pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if value.sizes or value.buffer.device.type != "cpu" or not pointwise:
                raise CannotLower
            example = 0.0 if source.meta["val"].is_floating_point() else False if value.dtype == "bool" else 0
            return self.number(self.python(f"{self.view_text(value)}.item()", example, [value.buffer]), example)

        args, kwargs = positional(node.target, *fx.map_arg((node.args, node.kwargs), operand))
        if _draws_in_loops(node):
            site.seed = self._seed(site.device)
        results = leaves(lower(site, *args, **kwargs))
        for loop in site.loops:
            if any(step.op in ir.MATH and step.op not in device.math for step in loop.instructions):
                raise CannotLower
            if loop.scans and not device.host:
                raise CannotLower
        self.items += site.loops
        return results

    def _seed(self, device: torch.device) -> View:
        """Under `fused_random`, one draw from PyTorch's generator seeds all the random loops of a device."""
        if device not in self._seeds:
            count = 2 * sum(_draws_in_loops(node) for node in self._module.graph.nodes)
            buffer = Buffer(next(self.names), "int64", device, (count,), (1,), external=True)
            self._prologue.lines.append(f"{buffer.name} = torch.randint(1 << 32, ({count},), device={str(device)!r})")
            self._prologue.writes.append(buffer)
            self._seeds[device] = buffer, 0
        buffer, used = self._seeds[device]
        self._seeds[device] = buffer, used + 2
        return buffer.whole.narrow(0, used, 2)

    def _match(self, site: Site, match: Match) -> list[View]:
        operands = [prepare_operand(self, site, operand) for operand in match.operands]
        results = allocate_results(site, match)
        step = RoutineStep(match, site.device, operands, results, site.use)
        self.items += site.loops
        if match.library:
            self.library_ops.add(site.operator)
        if match.native:
            self.items.append(step)
        else:
            scalars = ScalarArguments()
            self.functions.append((str(site.device), step.routine(scalars)))
            arguments = ", ".join([*map(self.view_text, operands), *scalars.texts])
            names = tuple_text([view.buffer.name for view in results])
            lines = [f"{names} = functions[{len(self.functions) - 1}]({arguments})"]
            for view in results:
                view.buffer.external = True
            self.add_statement(Statement(lines, step.reads, step.writes, conformed=step.writes))
        return hand_over(self, site, results)

    # Python

    def _result(self, node: fx.Node, expression: str, reads: list[Buffer], aliases: bool = False) -> None:
        example = node.meta.get("val")
        value = self.values[node] = self.python(expression, example, reads, aliases)
        if isinstance(value, str):
            self.values[node], self.variables[node] = self.number(value, example), value

    def _library(self, node: fx.Node) -> None:
        reads: list[Buffer] = []
        arguments = [self.text(arg, reads) for arg in node.args]
        if node.kwargs:
            arguments.append("**{" + ", ".join(f"{k!r}: {self.text(v, reads)}" for k, v in node.kwargs.items()) + "}")
        name = str(node.target)
        if lookup(node.target).aliases:
            self.aliased.update(reads)
        if lookup(node.target).collective == "wait":  # Until now the collective may still be reading its operands.
            self.text(node_argument(node).all_input_nodes, reads)
        if name == "aten._local_scalar_dense.default":
            return self._result(node, f"{arguments[0]}.item()", reads)
        self.library_ops.add(name)
        self._result(node, f"operators[{name!r}]({', '.join(arguments)})", reads, lookup(node.target).aliases)
        if lookup(node.target).aliases:
            self.shared.update(view.buffer for view in leaves(self.values[node]) if isinstance(view, View))

    def _patch(self, node: fx.Node, inner: fx.Node | None) -> None:
        """Writes in place. The result is the operand under a new name, so that its readers wait for the write."""
        old = self.values[node_argument(node)]
        reads, lines = [old.buffer], []
        if inner is not None:
            reads.append(self.values[inner].buffer)
        else:
            # Writing through a new tensor does not bump the input's version counter, which the caller does.
            target = f"reinterpret({old.buffer.name}, {old.sizes}, {old.strides}, {old.offset})"
            arguments = ", ".join([target, *[self.text(arg, reads) for arg in node.args[1:]]])
            lines.append(f"journal.{str(node.target).split('.')[1]}({arguments})")
            self.library_ops.add(str(node.target))
        buffer = dataclasses.replace(old.buffer, name=next(self.names))
        self.shared.add(buffer)
        self.add_statement(Statement([*lines, f"{buffer.name} = {old.buffer.name}"], reads, [buffer]))
        self.values[node] = old._replace(buffer=buffer)

    def _subgraph(self, node: fx.Node) -> str:
        module = self.values[node]
        schedule = self._schedule_subgraph(module, self.find_device, self.symbols)
        borrowed = schedule.inputs[sum(each.op == "placeholder" for each in module.graph.nodes) :]
        self.subgraphs.append(schedule)
        self.library_ops.update(schedule.library_ops)
        call = f"subgraphs[{len(self.subgraphs) - 1}]"
        return f"with_sizes({call}, {', '.join(borrowed)})" if borrowed else call

    def _control_flow(self, node: fx.Node) -> None:
        reads: list[Buffer] = []
        arguments = [
            self._subgraph(arg)
            if isinstance(arg, fx.Node) and isinstance(self.values.get(arg), fx.GraphModule)
            else self.text(arg, reads)
            for arg in node.args
        ]
        self._result(node, f"run_{node.target}({', '.join(arguments)})", reads)
