"""The state of one graph's translation: what each node stands for, and the steps made so far."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from firesteel.core import ir
from firesteel.core.emitter import tuple_text
from firesteel.core.expressions import Binding
from firesteel.core.layout import same_strides
from firesteel.core.loop_body.program import Runtime
from firesteel.core.loop_body.tensors import Buffer, Loop, View, dtype_name
from firesteel.core.size import Size, symbol
from firesteel.loops.calls import RoutineStep, Statement, literal_text
from firesteel.loops.device import Device, DeviceFinder, Operand
from firesteel.loops.schedule import Schedule
from firesteel.loops.symbols import SymbolScope, Undefined
from firesteel.operators.site import Site

Item = Loop | Statement | RoutineStep


def leaves(value: object) -> list[Any]:
    if isinstance(value, list | tuple) and not isinstance(value, View | Runtime):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def fill(template: object, parts: Iterator[object]) -> Any:
    """`template` with its leaves taken from an iterator."""
    if isinstance(template, list | tuple):
        return [fill(part, parts) for part in template]
    return None if template is None else next(parts)


class GraphState:
    """`items` come in an order in which they can run; `updates` are the loops among them that overwrite inputs."""

    def __init__(self, find_device: DeviceFinder, outer: SymbolScope | None) -> None:
        self.find_device = find_device
        self.devices: dict[torch.device, Device | None] = {}
        self.symbols = SymbolScope(outer)
        self.names: Iterator[str] = (f"t{number}" for number in itertools.count())
        self.values: dict[fx.Node, Any] = {}
        self.variables: dict[fx.Node, str] = {}  # of the nodes that are not tensors
        self.has_statements = False
        self.borrows_inputs = False  # whether the caller holds them throughout

        self.inputs: list[str] = []
        self.items: list[Item] = []
        self.updates: list[Loop] = []
        self.once: set[Item] = set()  # the items that depend on frozen weights alone
        self.prepared: dict[Operand, View] = {}
        self.constants: list[object] = []
        self.bound: list[tuple[str, int]] = []
        self.functions: list[tuple[str, ir.Routine]] = []
        self.subgraphs: list[Schedule] = []
        self.library_ops: set[str] = set()
        self.messages: dict[str, int] = {}
        self.verdicts: list[Buffer] = []  # results of assertions; the last step reads them to keep their loops alive

        self.aliased: set[Buffer] = set()  # operands of views that PyTorch makes
        self.shared: set[Buffer] = set()  # the results of those, and inputs
        self.viewed: set[Buffer] = set()  # buffers that lines of Python reinterpret, relying on their strides
        self.grown: set[Buffer] = set()  # buffers that `growth` allocates, and that are returned with gaps
        self.escaping: set[Buffer] = set()  # buffers that may be returned to the user

    def view_text(self, view: View) -> str:
        if view.is_whole:
            return view.buffer.name
        self.viewed.add(view.buffer)
        return f"reinterpret({view.buffer.name}, {view.sizes}, {view.strides}, {view.offset})"

    def device(self, device: torch.device) -> Device | None:
        if device not in self.devices:
            self.devices[device] = self.find_device(device)
        return self.devices[device]

    def is_opaque(self, tensor: torch.Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_conj():
            return True
        device = self.device(tensor.device)
        return device is None or dtype_name(tensor.dtype) not in device.dtypes

    def external(self, name: str, tensor: torch.Tensor) -> View:
        sizes = self.symbols.sizes(tensor)
        strides = self.symbols.strides(tensor) if tensor.layout == torch.strided else (0,) * len(sizes)
        opaque = self.is_opaque(tensor)
        return Buffer(name, dtype_name(tensor.dtype), tensor.device, sizes, strides, external=True, opaque=opaque).whole

    def number(self, name: str, value: object) -> Size | Runtime:
        """What a lowering gets for the number in the variable `name`."""
        if isinstance(value, bool | torch.SymBool):
            return Runtime(name, "bool")
        if isinstance(value, float | torch.SymFloat):
            return Runtime(name, "float64")
        if isinstance(value, torch.SymInt):
            try:
                return self.symbols.size(value)
            except (Undefined, NotImplementedError):
                return symbol(Binding(name), 2)
        return symbol(Binding(name), value) if isinstance(value, int) else Runtime(name, "object")

    def keep(self, value: object) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"

    def copy(self, view: View, strides: Sequence[Size] | None = None) -> View:
        site = Site("aten.clone.default", view.buffer.device, (), self.names)
        copy = site.copy(view, site.allocate(view.dtype, view.sizes, strides))
        self.items += site.loops
        return copy

    def as_in_eager(self, view: View, tensor: torch.Tensor) -> View:
        if view.buffer.opaque:
            return view
        strides = self.symbols.strides(tensor)
        if same_strides(view.sizes, view.strides, strides):
            return view._replace(strides=strides)
        shown = [(1 if stride == 0 else size) for size, stride in zip(view.sizes, strides)]
        return self.copy(view._replace(sizes=tuple(shown)), strides)._replace(sizes=view.sizes)

    def add_statement(self, statement: Statement) -> None:
        self.items.append(statement)
        self.has_statements = True

    def text(self, argument: object, reads: list[Buffer]) -> str:
        """Python for an argument of a node. Adds the buffers that it names to `reads`."""
        if isinstance(argument, list | tuple):
            return f"[{', '.join(self.text(part, reads) for part in argument)}]"
        if not isinstance(argument, fx.Node):
            return literal_text(argument, self.keep)
        if argument in self.variables:
            return self.variables[argument]
        return self._tensors_text(self.values[argument], argument.meta.get("val"), reads)

    def _tensors_text(self, value: object, example: Any, reads: list[Buffer]) -> str:
        if isinstance(value, list):
            return f"[{', '.join(self._tensors_text(*pair, reads) for pair in zip(value, example))}]"
        if not isinstance(value, View):
            return str(value)
        view = self.as_in_eager(value, example)
        reads.append(view.buffer)
        return self.view_text(view)

    def python(self, expression: str, example: object, reads: list[Buffer], aliases: bool = False) -> Any:
        """Runs an expression whose value is like `example`. Returns views for its tensors, and names for the rest."""
        names = [next(self.names) for _ in leaves(example)]

        def pattern(part: list[Any] | str | None) -> str:
            return tuple_text([pattern(each) for each in part]) if isinstance(part, list) else part or "_"

        target = pattern(fill(example, iter(names)))
        statement = Statement([f"{target} = {expression}" if names else expression], reads)
        definitions = [line for pair in zip(names, leaves(example)) for line in self.symbols.define(*pair)]
        statement.lines += definitions
        values: list[View | str] = []
        for name, leaf in zip(names, leaves(example)):
            if not isinstance(leaf, torch.Tensor):
                values.append(name)
                continue
            view = self.external(name, leaf)
            values.append(view)
            statement.writes.append(view.buffer)
            if leaf.layout == torch.strided and not (aliases and view.buffer.opaque):
                statement.conformed.append(view.buffer)
        statement.barrier = bool(definitions) or len(statement.writes) < max(len(names), 1)
        self.add_statement(statement)
        return fill(example, iter(values))
