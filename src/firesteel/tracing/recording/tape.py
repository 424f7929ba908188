"""The recorded program: functional operations on values, grouped in blocks."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.torch_private.fakes import LazyFakeMode
from firesteel.tracing.recording.inference import Inference
from firesteel.tracing.recording.sources import BackwardSources

if TYPE_CHECKING:
    # A circle: symbols are nodes of the tape, which makes its `Symbols` on first use because that imports sympy.
    from firesteel.tracing.recording.symbols import Symbols

PLACEHOLDER, CONSTANT = "placeholder", "constant"


class TapeBlock:
    """The forward program, one trace of a backward, or the body of a branch or loop."""

    def __init__(self, parent: "TapeBlock | None", *, backward: bool = False, branch: bool = False) -> None:
        self.parent = parent
        self.backward: bool = backward or (parent is not None and parent.backward)
        self.branch = branch
        self.open = True
        self.effects: list[Node] = []
        self.undo: list[Callable[[], None]] = []  # restores what the block changed outside itself, last first


class Node:
    """One operation. `result` is a Spec, a number, None, or a list or tuple of these."""

    __slots__ = (
        "op",
        "args",
        "kwargs",
        "result",
        "inputs",
        "block",
        "serial",
        "source",
        "recompute",
        "path",
        "same_as",
    )

    def __init__(self, tape: "Tape", op: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.op, self.args, self.kwargs, self.result = op, args, kwargs, result
        self.inputs: list[Node] = [a for a in leaves((args, kwargs)) if type(a) is Node]
        self.block, self.serial = tape.block, tape.count
        self.source = tape.backward_sources.find(tape.source) if tape.block.backward else tape.source
        self.recompute = tape.recomputing
        self.path = ""  # of a placeholder: a Python expression for its value, with the names of inputs in braces
        self.same_as: Node | None = None  # another node that stands for this one from now on
        tape.count += 1

    def __repr__(self) -> str:
        return f"%{self.serial}:{self.op}"


@dataclass(eq=False)
class Subgraph:
    """A branch or loop body. Its parameters may be nodes of the graph around it."""

    parameters: list[Node]
    outputs: list[Any]
    effects: list[Node]


class Tape:
    def __init__(self, mode: LazyFakeMode) -> None:
        self.mode = mode
        self.inference = Inference(mode, lambda: self.symbols)
        self.top = self.block = TapeBlock(None)
        self.count = 0
        self._source: tuple[str, int] | None = None
        self.backward_sources = BackwardSources()
        self.recomputing = 0  # in a checkpointed region, one more than the serial of its first node
        self.sealed = False  # whether the forward graph has been made, so that nothing can be added to it
        self.fallible: list[Node] = []  # operations that raise for some data, and so must run even if unused
        self.drawing: dict[Node, list[Node]] = {}  # operations that may draw random numbers, with their tensors
        self.zeros: set[Node] = set()  # those that stand for a ZeroTensor
        self.has_duals = False  # whether any tensor may carry a tangent of forward-mode autodiff
        self.elements: dict[tuple[Node, int], Any] = {}  # numbers that have been read from vectors, by their index
        self._symbols: Symbols | None = None
        self._shared: dict[Any, Node] = {}

    @property
    def source(self) -> tuple[str, int] | None:
        return self._source

    @source.setter
    def source(self, source: tuple[str, int] | None) -> None:
        self._source = source
        self.backward_sources.note(source, self.block.backward)

    @property
    def symbolic(self) -> bool:
        return self._symbols is not None

    @property
    def symbols(self) -> "Symbols":
        if self._symbols is None:
            from firesteel.tracing.recording.symbols import Symbols  # the circle explained above

            self._symbols = Symbols(self)
            self.mode.shape_env = self._symbols.env
        return self._symbols

    def generator_devices(self) -> tuple[torch.device, ...]:
        """The devices whose default generators the operations so far may move."""
        results = leaves([each.result for node in self.drawing for each in (node, *node.inputs)])
        devices = [torch.device("cpu")] * bool(self.drawing) + [each.device for each in results if type(each) is Spec]
        return tuple(device for device in dict.fromkeys(devices) if device.type != "meta")

    def placeholder(self, result: Any, path: str = "") -> Node:
        node = Node(self, PLACEHOLDER, (), {}, result)
        node.path = path
        return node

    def append(self, op: Any, args: Any, kwargs: Any, result: Any, *, effect: bool = False) -> Node:
        """Adds an operation whose result is already known."""
        node = Node(self, op, args, kwargs, result)
        if effect:
            self.block.effects.append(node)
        return node

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a functional operator on nodes and numbers."""
        if self._symbols is not None:
            args, kwargs = mapped(self.operand, args), mapped(self.operand, kwargs)
        result = self.inference.result(op, mapped(result_of, args), mapped(result_of, kwargs))
        entry = lookup(op)
        random = entry.draws_random(args, kwargs)
        node = self.append(op, args, kwargs, result, effect=random or not entry.builtin or entry.returns == "nothing")
        if random or not entry.pure:
            self.drawing[node] = [node] if type(result) is Spec else []
        if self._symbols is not None:
            self._symbols.bind_results(node)
        can_fail = entry.fails_on == "index" or (entry.fails_on and not result.dtype.is_floating_point)
        if self.block is self.top and can_fail:
            self.fallible.append(node)
        return node

    def call_once(self, op: Any, operand: Node) -> Node:
        """Like `call`, but a repeat gives the same node, and so the same data-dependent symbols."""
        known = self._shared.get((op, operand))
        if known is None or not known.block.open:
            known = self._shared[op, operand] = self.call(op, operand)
        return known

    def operand(self, arg: Any) -> Any:
        """The node that computes a symbolic number; anything else stays as it is."""
        return self.symbols.node(arg) if isinstance(arg, SYMBOLIC) else arg

    def item(self, node: Node, index: int) -> Node:
        part = self.append(operator.getitem, (node, index), {}, node.result[index])
        if node in self.drawing and type(part.result) is Spec:
            self.drawing[node].append(part)
        return part

    def unpack(self, node: Node) -> Any:
        """One node for each tensor or number among the results of `node`, in the same nesting."""
        if not isinstance(node.result, (list, tuple)):
            return node
        items = [None if part is None else self.unpack(self.item(node, i)) for i, part in enumerate(node.result)]
        return items if isinstance(node.result, list) else tuple(items)

    def constant(self, tensor: torch.Tensor, spec: Any) -> Node:
        return Node(self, CONSTANT, (tensor,), {}, spec)

    @contextlib.contextmanager
    def inside(self, *, backward: bool = False, branch: bool = False) -> Iterator[TapeBlock]:
        outer = self.block
        block = self.block = TapeBlock(outer, backward=backward, branch=branch)
        try:
            yield block
        finally:
            while block.undo:
                block.undo.pop()()
            block.open = False
            self.block = outer

    @contextlib.contextmanager
    def reopened(self, block: TapeBlock) -> Iterator[None]:
        """Lets nodes be added to another block, such as a body that has been traced."""
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer


def result_of(arg: Any) -> Any:
    return arg.result if type(arg) is Node else arg


def ancestors(roots: Iterable[Any], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes among `roots` and all that they need, in the order recorded. It looks no further than a `stop`."""
    seen: set[Node] = set()
    pending = [root for root in roots if type(root) is Node]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not stop(node):
                pending += node.inputs if node.same_as is None else [node.same_as]
    return sorted(seen, key=lambda node: node.serial)
