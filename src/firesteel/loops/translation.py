"""Walks a graph once, and makes each node a view, loops, a device's routine or lines of Python."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.calls import (
    Claimed,
    ScalarArguments,
    Statement,
    function_text,
    literal_text,
    tuple_text,
    view_text,
)
from firesteel.loops.claims import allocate_results, prepare_operand
from firesteel.loops.device import Claim, Device, DeviceFinder
from firesteel.loops.lowering import find_lowering
from firesteel.loops.lowering.creation import SEEDED
from firesteel.loops.lowering.site import Expected, Site
from firesteel.loops.program import Runtime, Unsupported
from firesteel.loops.schedule import Schedule
from firesteel.loops.sizes import same_strides, symbol
from firesteel.loops.symbols import Symbols, Undefined
from firesteel.loops.tensors import Buffer, Loop, View, dtype_name
from firesteel.torch_private.schemas import is_operator, makes_tensors, positional, returns_alias

aten = torch.ops.aten
Item = Loop | Statement | Claimed

_SIZE_QUERIES = {"aten.sym_size.int": "size", "aten.sym_stride.int": "stride", "aten.sym_numel.default": "numel"}


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and not isinstance(value, View | Runtime):
        return [leaf for part in value for leaf in _leaves(part)]
    return [] if value is None else [value]


def _fill(template: Any, leaves: Any) -> Any:
    """`template` with its leaves taken from an iterator."""
    if isinstance(template, list | tuple):
        return [_fill(part, leaves) for part in template]
    return None if template is None else next(leaves)


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (is_operator(node.target) and returns_alias(node.target))


def _pinned_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose strides, and whose sharing of memory, can be seen: in an output, or by `as_strided`."""
    pinned: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output":
            pinned.update(node.all_input_nodes)
        elif (node in pinned and _is_view(node)) or "as_strided" in str(node.target):
            pinned.update(node.all_input_nodes[:1])
    return pinned


class Translation:
    """`items` come in an order in which they can run; `updates` are the loops among them that overwrite inputs.

    `schedule_subgraph` schedules a branch or a loop body. A translation with `outer` symbols is one of those: it
    accepts inputs of any strides, and returns none of their memory.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        find_device: DeviceFinder,
        schedule_subgraph: Callable[[fx.GraphModule, DeviceFinder, Symbols], Schedule],
        outer: Symbols | None = None,
    ) -> None:
        self.inputs: list[str] = []
        self.items: list[Item] = []
        self.updates: list[Loop] = []
        self.constants: list[Any] = []
        self.bound: list[tuple[str, int]] = []
        self.functions: list[tuple[str, ir.Routine]] = []
        self.subgraphs: list[Schedule] = []
        self.library_ops: set[str] = set()
        self.escaping: set[Buffer] = set()  # what a user may come to hold
        self.devices: dict[torch.device, Device | None] = {}
        self.symbols = Symbols(outer)
        self._module = module
        self._find_device = find_device
        self._schedule_subgraph = schedule_subgraph
        self._nested = outer is not None
        self._names = (f"t{number}" for number in itertools.count())
        self._values: dict[fx.Node, Any] = {}
        self._variables: dict[fx.Node, str] = {}  # of number nodes
        self._early: set[fx.Node] = set()  # numbers that need no tensor's contents
        self._pinned = _pinned_nodes(module.graph)
        self._aliased: set[Buffer] = set()  # operands of views that PyTorch makes
        self._seeds: dict[torch.device, tuple[Buffer, int]] = {}
        self._writes: list[fx.Node] = []
        self._prologue = Statement([], barrier=True)
        self._has_statements = False
        self.items.append(self._prologue)
        self._placeholders([node for node in module.graph.nodes if node.op == "placeholder"])
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._attribute(node)
            elif node.op == "output":
                self._finish(node)
            elif node.op != "placeholder":
                self._call(node)

    # Values

    def _device(self, device: torch.device) -> Device | None:
        if device not in self.devices:
            self.devices[device] = self._find_device(device)
        return self.devices[device]

    def _is_opaque(self, tensor: torch.Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_conj():
            return True
        device = self._device(tensor.device)
        return device is None or dtype_name(tensor.dtype) not in device.dtypes

    def _external(self, name: str, tensor: torch.Tensor) -> View:
        sizes = self.symbols.sizes(tensor)
        strides = self.symbols.strides(tensor) if tensor.layout == torch.strided else (0,) * len(sizes)
        opaque = self._is_opaque(tensor)
        return Buffer(name, dtype_name(tensor.dtype), tensor.device, sizes, strides, external=True, opaque=opaque).whole

    def _number(self, name: str, value: Any) -> Any:
        """What a lowering gets for the number in the variable `name`."""
        if isinstance(value, bool | torch.SymBool):
            return Runtime(name, "bool")
        if isinstance(value, float | torch.SymFloat):
            return Runtime(name, "float64")
        if isinstance(value, torch.SymInt):
            try:
                return self.symbols.dim(value)
            except (Undefined, NotImplementedError):
                return symbol(name, 2)
        return symbol(name, value) if isinstance(value, int) else Runtime(name, "object")

    def _keep(self, value: Any) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"

    def _site(self, node: fx.Node, tensors: Sequence[torch.Tensor], operands: Sequence[View] = ()) -> Site:
        results = [Expected(dtype_name(t.dtype), self.symbols.sizes(t), self.symbols.strides(t)) for t in tensors]
        return Site(str(node.target), tensors[0].device, results, self._names, node in self._pinned, operands)

    def _copy(self, view: View, strides: Sequence[Any] | None = None) -> View:
        site = Site("aten.clone.default", view.buffer.device, (), self._names)
        copy = site.copy(view, site.allocate(view.dtype, view.sizes, strides))
        self.items += site.loops
        return copy

    def _as_in_eager(self, view: View, tensor: torch.Tensor) -> View:
        if view.buffer.opaque:
            return view
        strides = self.symbols.strides(tensor)
        if same_strides(view.sizes, view.strides, strides):
            return view._replace(strides=strides)
        shown = [(1 if stride == 0 else size) for size, stride in zip(view.sizes, strides)]
        return self._copy(view._replace(sizes=tuple(shown)), strides)._replace(sizes=view.sizes)

    def _private(self, node: fx.Node, view: View) -> View:
        """A copy of a tensor that must not be handed out, if the node leads to an output."""
        if node not in self._pinned:
            return view
        if not view.buffer.opaque and not self._nested:
            return self._as_in_eager(self._copy(view), node.meta["val"])
        return self._python(f"{view_text(view)}.clone()", node.meta["val"], [view.buffer])

    # Nodes

    def _placeholders(self, nodes: Sequence[fx.Node]) -> None:
        self.inputs = [next(self._names) for _ in nodes]
        for _ in range(2):  # A size such as `s0 + s1` may come before the input that gives `s0`.
            for name, node in zip(self.inputs, nodes):
                self._prologue.lines += self.symbols.define(name, node.meta.get("val"))
        self.symbols.close_inputs()
        for name, node in zip(self.inputs, nodes):
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                view = self._values[node] = self._external(name, value)
                if self._nested and not view.buffer.opaque:
                    self._prologue.lines.append(f"{name} = conform({name}, {view.sizes}, {view.strides})")
                    self._prologue.reads.append(view.buffer)
            else:
                self._values[node], self._variables[node] = self._number(name, value), name
                self._early.add(node)
        if self._nested:
            for node in nodes:
                if isinstance(self._values[node], View):
                    self._values[node] = self._private(node, self._values[node])

    def _attribute(self, node: fx.Node) -> None:
        value = operator.attrgetter(str(node.target))(self._module)
        if isinstance(value, torch.Tensor):
            name = next(self._names)
            self.bound.append((name, len(self.constants)))
            self.constants.append(value)
            node.meta.setdefault("val", value)
            self._values[node] = self._private(node, self._external(name, value))
        elif isinstance(value, fx.GraphModule):
            self._values[node] = value
        else:
            self._variables[node] = self._keep(value)
            self._values[node] = Runtime(self._variables[node], "object")

    def _call(self, node: fx.Node) -> None:
        target, name = node.target, str(node.target)
        if target is operator.getitem and isinstance(self._values[node.args[0]], list):
            value = self._values[node] = self._values[node.args[0]][node.args[1]]
            if isinstance(value, str):
                self._values[node], self._variables[node] = self._number(value, node.meta["val"]), value
        elif target is aten.copy_.default:
            self._writes.append(node)
            self._values[node] = self._values[node.args[0]]
        elif name in _SIZE_QUERIES:
            self._size_query(node, _SIZE_QUERIES[name])
        elif name == "aten._assert_scalar.default":
            test, message = (self._text(arg, []) for arg in positional(target, node.args, node.kwargs)[0])
            self._state(node, [f"if not {test}: raise RuntimeError({message})"], early=False)
        elif name == "aten._assert_tensor_metadata.default":
            self._values[node] = None  # Tracing checked it, and guards keep it true.
        elif name in ("cond", "while_loop"):
            self._control_flow(node)
        elif not is_operator(target):
            self._arithmetic(node)
        elif not self._compile(node):
            self._library(node)

    def _state(self, node: fx.Node, lines: list[str], early: bool) -> None:
        """Adds lines that involve no tensor, up front where they can go, so as not to break up a run of kernels."""
        if early or not self._has_statements:
            self._prologue.lines += lines
            self._early.add(node)
        else:
            self.items.append(Statement(lines, barrier=True))

    def _assign(self, node: fx.Node, expression: str, early: bool) -> None:
        name = self._variables[node] = next(self._names)
        value = node.meta.get("val")
        self._state(node, [f"{name} = {expression}", *self.symbols.define(name, value)], early)
        self._values[node] = self._number(name, value)

    def _size_query(self, node: fx.Node, query: str) -> None:
        tensor = node.args[0].meta["val"]
        size = self.symbols.dim(getattr(tensor, query)(*node.args[1:]))
        self._values[node], self._variables[node] = size, f"({size})"
        if isinstance(size, int) or self.symbols.are_inputs(size):
            self._early.add(node)

    def _arithmetic(self, node: fx.Node) -> None:
        if any(isinstance(leaf, torch.Tensor) for leaf in _leaves(node.meta.get("val"))):
            raise NotImplementedError(f"cannot compile a call of {node.target}")
        arguments = ", ".join(self._text(arg, []) for arg in node.args)
        early = all(source in self._early for source in node.all_input_nodes)
        self._assign(node, f"{function_text(node.target, self._keep)}({arguments})", early)

    def _compile(self, node: fx.Node) -> bool:
        """Whether the node became loops, views or a device's routine."""
        tensors = _leaves(node.meta.get("val"))
        if not makes_tensors(node.target) or not tensors or any(map(self._is_opaque, tensors)):
            return False
        device = self._device(tensors[0].device)
        assert device is not None
        operands = [value for value in map(self._values.get, node.all_input_nodes) if isinstance(value, View)]
        if any(view.buffer.opaque for view in operands):
            return False
        try:
            site = self._site(node, tensors, operands)
            claim = device.claim(node)
            results = self._claim(site, claim) if claim else self._lower(node, site, device)
        except (Unsupported, Undefined):
            return False
        self._values[node] = _fill(node.meta["val"], iter(results))
        return True

    def _lower(self, node: fx.Node, site: Site, device: Device) -> list[View]:
        lower = find_lowering(node.target)
        if lower is None:
            raise Unsupported

        def operand(source: fx.Node) -> Any:
            value = self._values[source]
            if isinstance(value, Runtime) and value.dtype == "object":
                raise Unsupported
            if not isinstance(value, View) or value.buffer.device == site.device:
                return value
            if value.sizes or value.buffer.device.type != "cpu" or torch.Tag.pointwise not in node.target.tags:
                raise Unsupported
            example = 0.0 if source.meta["val"].is_floating_point() else False if value.dtype == "bool" else 0
            return self._number(self._python(f"{view_text(value)}.item()", example, [value.buffer]), example)

        args, kwargs = positional(node.target, *fx.map_arg((node.args, node.kwargs), operand))
        if site.operator in SEEDED:
            site.seed = self._seed(site.device)
        results = _leaves(lower(site, *args, **kwargs))
        for loop in site.loops:
            if any(step.op in ir.MATH and step.op not in device.math for step in loop.instructions):
                raise Unsupported
        self.items += site.loops
        return results

    def _seed(self, device: torch.device) -> View:
        """One draw from PyTorch's generator seeds all the random loops of a device."""
        if device not in self._seeds:
            count = 2 * sum(str(node.target) in SEEDED for node in self._module.graph.nodes)
            buffer = Buffer(next(self._names), "int64", device, (count,), (1,), external=True)
            self._prologue.lines.append(f"{buffer.name} = torch.randint(1 << 32, ({count},), device={str(device)!r})")
            self._prologue.writes.append(buffer)
            self._seeds[device] = buffer, 0
        buffer, used = self._seeds[device]
        self._seeds[device] = buffer, used + 2
        return buffer.whole.narrow(0, used, 2)

    def _claim(self, site: Site, claim: Claim) -> list[View]:
        operands = [prepare_operand(site, operand, self._values[operand.node]) for operand in claim.operands]
        results = allocate_results(site, claim)
        step = Claimed(claim, site.device, operands, results, site.operator)
        self.items += site.loops
        if claim.library:
            self.library_ops.add(site.operator)
        if claim.native:
            self.items.append(step)
        else:
            scalars = ScalarArguments()
            self.functions.append((str(site.device), step.routine(scalars)))
            arguments = ", ".join([*map(view_text, operands), *scalars.texts])
            names = tuple_text([view.buffer.name for view in results])
            lines = [f"{names} = functions[{len(self.functions) - 1}]({arguments})"]
            for view in results:
                view.buffer.external = True
                lines.append(f"{view.buffer.name} = conform({view.buffer.name}, {view.sizes}, {view.strides})")
            self._add_statement(Statement(lines, step.reads, step.writes))
        return [
            self._copy(view, expected.strides) if site.pinned and view.buffer.relaid else view
            for view, expected in zip(results, site.results)
        ]

    # Python

    def _add_statement(self, statement: Statement) -> None:
        self.items.append(statement)
        self._has_statements = True

    def _text(self, argument: Any, reads: list[Buffer]) -> str:
        """Python for an argument of a node. Adds the buffers that it names to `reads`."""
        if isinstance(argument, list | tuple):
            return f"[{', '.join(self._text(part, reads) for part in argument)}]"
        if not isinstance(argument, fx.Node):
            return literal_text(argument, self._keep)
        if argument in self._variables:
            return self._variables[argument]
        return self._tensors_text(self._values[argument], argument.meta.get("val"), reads)

    def _tensors_text(self, value: Any, example: Any, reads: list[Buffer]) -> str:
        if isinstance(value, list):
            return f"[{', '.join(self._tensors_text(*pair, reads) for pair in zip(value, example))}]"
        if not isinstance(value, View):
            return str(value)
        view = self._as_in_eager(value, example)
        reads.append(view.buffer)
        return view_text(view)

    def _python(self, expression: str, example: Any, reads: list[Buffer], aliases: bool = False) -> Any:
        """Runs an expression whose value is like `example`. Returns views for its tensors, and names for the rest."""
        names = [next(self._names) for _ in _leaves(example)]

        def pattern(part: Any) -> str:
            return tuple_text([pattern(each) for each in part]) if isinstance(part, list) else part or "_"

        target = pattern(_fill(example, iter(names)))
        statement = Statement([f"{target} = {expression}" if names else expression], reads)
        definitions = [line for pair in zip(names, _leaves(example)) for line in self.symbols.define(*pair)]
        statement.lines += definitions
        values: list[Any] = []
        for name, leaf in zip(names, _leaves(example)):
            if not isinstance(leaf, torch.Tensor):
                values.append(name)
                continue
            view = self._external(name, leaf)
            values.append(view)
            statement.writes.append(view.buffer)
            if leaf.layout == torch.strided and not (aliases and view.buffer.opaque):
                statement.lines.append(f"{name} = conform({name}, {view.sizes}, {view.strides})")
        statement.barrier = bool(definitions) or len(statement.writes) < max(len(names), 1)
        self._add_statement(statement)
        return _fill(example, iter(values))

    def _result(self, node: fx.Node, expression: str, reads: list[Buffer], aliases: bool = False) -> None:
        example = node.meta.get("val")
        value = self._values[node] = self._python(expression, example, reads, aliases)
        if isinstance(value, str):
            self._values[node], self._variables[node] = self._number(value, example), value

    def _library(self, node: fx.Node) -> None:
        reads: list[Buffer] = []
        arguments = [self._text(arg, reads) for arg in node.args]
        if node.kwargs:
            arguments.append("**{" + ", ".join(f"{k!r}: {self._text(v, reads)}" for k, v in node.kwargs.items()) + "}")
        name = str(node.target)
        if returns_alias(node.target):
            self._aliased.update(reads)
        if name == "aten._local_scalar_dense.default":
            return self._result(node, f"{arguments[0]}.item()", reads)
        self.library_ops.add(name)
        self._result(node, f"operators[{name!r}]({', '.join(arguments)})", reads, returns_alias(node.target))

    def _subgraph(self, node: Any) -> str:
        module = self._values[node]
        schedule = self._schedule_subgraph(module, self._find_device, self.symbols)
        borrowed = schedule.inputs[sum(each.op == "placeholder" for each in module.graph.nodes) :]
        self.subgraphs.append(schedule)
        self.library_ops.update(schedule.library_ops)
        call = f"subgraphs[{len(self.subgraphs) - 1}]"
        return f"with_sizes({call}, {', '.join(borrowed)})" if borrowed else call

    def _control_flow(self, node: fx.Node) -> None:
        reads: list[Buffer] = []
        arguments = [
            self._subgraph(arg) if isinstance(self._values.get(arg), fx.GraphModule) else self._text(arg, reads)
            for arg in [tuple(each) if isinstance(each, list) else each for each in node.args]
        ]
        self._result(node, f"run_{node.target}({', '.join(arguments)})", reads)

    # The end

    def _output(self, view: View, shared: bool) -> str:
        """Views of one tensor are made as autograd's views, so that they share a version counter."""
        name = view.buffer.name
        if view.is_whole and view.strides == view.buffer.strides:
            return name
        if not shared:
            return f"reinterpret({name}, {view.sizes}, {view.strides}, {view.offset})"
        return f"{name}.as_strided({view.sizes}, {view.strides}, {name}.storage_offset() + {view.offset})"

    def _finish(self, output: fx.Node) -> None:
        results = list(output.args[0]) if isinstance(output.args[0], list | tuple) else [output.args[0]]
        views = {
            node: self._as_in_eager(self._values[node], node.meta["val"])
            for node in output.all_input_nodes
            if isinstance(self._values.get(node), View)
        }
        uses: dict[Buffer, int] = {}
        for view in views.values():
            uses[view.buffer] = uses.get(view.buffer, view.buffer.name in self.inputs) + 1
        texts = {node: self._output(view, uses[view.buffer] > 1) for node, view in views.items()}
        lines = []
        for node, text in texts.items():
            if not text.isidentifier() and results.count(node) > 1:
                texts[node] = next(self._names)
                lines.append(f"{texts[node]} = {text}")
        parts = [
            texts[node] if isinstance(node, fx.Node) and node in texts else self._text(node, []) for node in results
        ]
        private = self._module.meta.get("private_outputs", ())
        public = [node for place, node in enumerate(results) if place not in private and isinstance(node, fx.Node)]
        self.escaping = {views[node].buffer for node in public if node in views} | self._aliased
        self._write_inputs()
        self.items.append(Statement([*lines, f"return {tuple_text(parts)}"], list(uses)))

    def _write_inputs(self) -> None:
        """Each new value is first computed apart, so that none sees another's write. Fusion removes that detour."""
        staged = []
        for node in self._writes:
            destination, source = self._values[node.args[0]], self._values[node.args[1]]
            if source.buffer.opaque:
                source = self._python(f"{view_text(source)}.clone()", node.args[1].meta["val"], [source.buffer])
            elif source.buffer.external:
                source = self._copy(source)
            staged.append((destination, source))
        if any(destination.buffer in self._aliased for destination, _ in staged):
            self._add_statement(Statement([], barrier=True))
        last = Statement([])
        for destination, source in staged:
            opaque = destination.buffer.opaque or source.buffer.opaque
            if opaque or destination.buffer.device != source.buffer.device:
                last.lines.append(f"{view_text(destination)}.copy_({view_text(source)})")
                last.reads += [destination.buffer, source.buffer]
            else:
                site = Site("aten.copy_.default", destination.buffer.device, (), self._names)
                site.write(destination, lambda body, at, source=source: body.read(source, at))  # type: ignore[misc]
                self.updates += site.loops
        self.items += self.updates
        if last.lines:
            self.items.append(last)
