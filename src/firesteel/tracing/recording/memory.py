"""Functionalisation: turns writes and views into operations on values, as they are recorded.

A `TracedStorage` has the node that holds its present contents. A `TracedValue` says where a tensor lies in a
storage, by the chain of views that led to it. Reading replays the chain on the present contents; writing runs it
backwards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.core.layout import Spec
from firesteel.core.size import TracedSize, identity
from firesteel.operators import lookup
from firesteel.operators.views import ViewWrite
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.tape import Node, Tape, ancestors

aten = torch.ops.aten


class TracedStorage:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.block, self.root_serial = node.block, node.serial
        self.root = TracedValue(self, node.result)
        self.writes = 0
        self.peers: list[
            tuple[TracedStorage, int]
        ] = []  # inputs that overlap this one, and how many bytes later they start
        self.is_input = False
        self.is_inference = torch.is_inference_mode_enabled()  # which its views are too, wherever they are made
        self.offset_matters = False


class TracedValue:
    __slots__ = ("storage", "spec", "parent", "op", "args", "kwargs", "index", "node", "read_from")

    def __init__(self, storage: TracedStorage, spec: Spec) -> None:
        self.storage, self.spec = storage, spec
        self.parent: TracedValue | None = None
        self.op: Any = None  # None below the root means the same elements again, as after detach
        self.args: Any = ()
        self.kwargs: Any = {}
        self.index: int | None = None  # which result, of an operator that makes several views
        self.node: Node | None = None
        self.read_from: Node | None = None

    def view(
        self, spec: Spec, op: Any = None, args: Sequence[Any] = (), kwargs: Any = None, index: int | None = None
    ) -> "TracedValue":
        made = TracedValue(self.storage, spec)
        made.parent, made.op, made.args, made.kwargs, made.index = self, op, args, kwargs or {}, index
        return made

    def steps_from(self, ancestor: "TracedValue") -> "list[TracedValue] | None":
        """The views that lead from `ancestor` to this value, or None if it is no ancestor."""
        steps, value = [], self
        while value is not ancestor:
            if value.parent is None:
                return None
            steps.append(value)
            value = value.parent
        return steps[::-1]


def value_of(tensor: torch.Tensor) -> TracedValue:
    try:
        return tensor.__dict__["_firesteel_value"]
    except KeyError:
        raise Unsupported("unsupported-tensor", "an operator was given a tensor that the trace did not see") from None


def has_value(tensor: object) -> bool:
    return "_firesteel_value" in getattr(tensor, "__dict__", ())


def is_uninitialised(tensor: torch.Tensor) -> bool:
    """Whether nothing has been written to its memory since `torch.empty` or its like made that."""
    entry = lookup(value_of(tensor).storage.node.op)
    return entry.uninitialised and not entry.reads_storage


def set_value(tensor: torch.Tensor, value: TracedValue) -> None:
    tensor.__dict__["_firesteel_value"] = value


def check_overlap(target: torch.Tensor, source: Any) -> None:
    """Eager refuses an elementwise write whose dense source partly overlaps its dense target."""
    if not isinstance(source, torch.Tensor):
        return
    mine, theirs = value_of(target), value_of(source)
    distances = {mine.storage: 0, **dict(mine.storage.peers)}
    if theirs.storage not in distances or mine.spec.symbolic or theirs.spec.symbolic:
        return
    if mine.spec.is_empty or theirs.spec.is_empty or not (mine.spec.is_dense() and theirs.spec.is_dense()):
        return

    def span(value: TracedValue) -> tuple[TracedSize, TracedSize]:
        root, size = value.storage.root.spec, value.spec.dtype.itemsize
        start = distances[value.storage] + value.spec.offset * size - root.offset * root.dtype.itemsize
        return start, start + value.spec.span * size

    (a, b), (c, d) = span(mine), span(theirs)
    if (mine.spec.strides != theirs.spec.strides) if (a, b) == (c, d) else (a < d and c < b):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


class Memory:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.journal: list[tuple[TracedStorage, Node, int]] = []  # the storages written, with what they held before
        self._splits: dict[tuple[Node, int], tuple[Node, Any]] = {}

    def read(self, value: TracedValue) -> Node:
        contents = value.storage.node
        stale = []
        while value.parent is not None and not (value.read_from is contents and value.node.block.open):  # type: ignore
            stale.append(value)
            value = value.parent
        node: Any = contents if value.parent is None else value.node
        for step in reversed(stale):
            node = step.node = self._replay(step, node)
            step.read_from = contents
        return node

    def _replay(self, step: TracedValue, parent: Node) -> Node:
        tape = self.tape
        if step.op is None:
            return parent
        assert step.parent is not None
        if step.op is aten.as_strided.default:
            shift = step.spec.offset - step.parent.spec.offset
            if identity(shift) == 0:
                return tape.call(step.op, parent, step.spec.sizes, step.spec.strides)
            step.storage.offset_matters = True
            return tape.call(step.op, parent, step.spec.sizes, step.spec.strides, parent.result.offset + shift)
        if step.index is None:
            if tape.symbolic and parent.result.key == step.parent.spec.key:
                return tape.append(step.op, (parent, *map(self._operands, step.args)), step.kwargs, step.spec)
            return tape.call(step.op, parent, *step.args, **step.kwargs)
        known = self._splits.get((parent, id(step.args)))
        if known is None or not known[0].block.open:
            known = self._splits[parent, id(step.args)] = tape.call(step.op, parent, *step.args), step.args
        return tape.item(known[0], step.index)

    def _operands(self, arg: Any) -> Any:
        return [*map(self.tape.operand, arg)] if isinstance(arg, (list, tuple)) else self.tape.operand(arg)

    def write(self, value: TracedValue, new: Node) -> None:
        """Makes `new`, which has the sizes of `value` and is nobody else's, its contents."""
        tape, storage = self.tape, value.storage
        if tape.block.branch and storage.block is not tape.block:
            raise Unsupported("unsupported-operator", "a branch or loop body writes to a tensor made outside it")
        outside = storage.root_serial < tape.recomputing - 1 or (tape.recomputing and storage.is_input)
        if outside and not self._is_running_maximum(storage, new):
            reason = "a checkpointed region writes to a tensor from outside it, which eager would do again in backward"
            raise Unsupported("repeated-side-effect", reason)
        if new.result.dtype != value.spec.dtype or new.result.device != value.spec.device:
            new = tape.call(aten._to_copy.default, new, dtype=value.spec.dtype, device=value.spec.device)
        steps = value.steps_from(storage.root) or []
        # Past a view that has no inverse, or in which elements coincide, only addresses say what was written.
        by_address = storage.root.spec.may_overlap or any(map(_is_irreversible, steps))
        for step in reversed(steps):
            if by_address and (_same_elements(step.spec, storage.root.spec) or _is_irreversible(step)):
                new = self._scatter(storage, step.spec, new)
                break
            if step.parent is not None and (invert := lookup(step.op).inverse):
                old = functools.partial(self.read, step.parent)
                new = invert(
                    ViewWrite(tape.call, step.op, step.args, step.index, step.spec, step.parent.spec, old, new)
                )
        self.replace(storage, self._laid_out(new, storage))
        for peer, distance in storage.peers:
            self.propagate(storage, peer, distance)

    def _is_running_maximum(self, storage: TracedStorage, new: Node) -> bool:
        """Whether `new` raises the contents to a value that does not depend on them: a write that may be repeated."""
        if new.op is not aten.maximum.default or new.args[0] is not storage.node:
            return False
        versions = [storage.node]
        while versions[-1].op is aten.maximum.default:
            versions.append(versions[-1].args[0])
        return set(versions).isdisjoint(ancestors([new.args[1]], stop=lambda node: not node.recompute))

    def replace(self, storage: TracedStorage, node: Node, *, counts: bool = True) -> None:
        before = storage.node, storage.writes
        self.journal.append((storage, *before))
        if storage.block is not self.tape.block:
            self.tape.block.undo.append(lambda: vars(storage).update(node=before[0], writes=before[1]))
        storage.node = node
        storage.writes += counts

    def roll_back(self, length: int) -> None:
        while len(self.journal) > length:
            storage, node, writes = self.journal.pop()
            storage.node, storage.writes = node, writes

    def _laid_out(self, new: Node, storage: TracedStorage) -> Node:
        if new.result.same_layout(storage.root.spec):
            return new
        if storage.root.spec.is_expanded:
            return self._scatter(storage, storage.root.spec, new)
        return self.tape.call(aten.copy.default, storage.node, new)

    def _scatter(self, storage: TracedStorage, spec: Spec, new: Node) -> Node:
        """The contents of `storage` with `new` at the addresses of `spec`."""
        root = storage.root.spec
        if not _same_elements(spec, root):
            raise Unsupported("unsupported-operator", "a write goes through a strided view of another dtype")
        shift = spec.offset - root.offset
        if root.is_dense() and identity(storage.node.result.offset) == 0 and not storage.is_input:
            new, spec = self._unexpanded(new, spec)
            return self.tape.call(aten.as_strided_scatter.default, storage.node, new, spec.sizes, spec.strides, shift)
        return self._overlay([(storage.node, root, 0), (new, spec, shift)])

    def propagate(self, source: TracedStorage, peer: TracedStorage, distance: int) -> None:
        """Shows `peer`, an input that overlaps `source` and starts `distance` bytes later, what was written."""
        mine, theirs = source.root.spec, peer.root.spec
        if mine.dtype != theirs.dtype or distance % mine.dtype.itemsize or mine.conj != theirs.conj:
            raise Unsupported("unsupported-tensor", "a written input overlaps an input of another dtype")
        shift = distance // mine.dtype.itemsize
        layers = [(peer.node, theirs, max(shift, 0)), (source.node, mine, max(-shift, 0))]
        self.replace(peer, self._overlay(layers), counts=False)

    def _overlay(self, layers: list[tuple[Node, Spec, Any]]) -> Node:
        """Lays tensors over each other in flat memory, each at its start, and reads the first one back."""
        tape, (_, first, origin) = self.tape, layers[0]
        length = torch.sym_max(*[start + spec.span for _, spec, start in layers])
        flat = tape.call(aten.zeros.default, [length], dtype=first.dtype, device=first.device)
        for node, spec, start in layers:
            node, spec = self._unexpanded(node, spec)
            flat = tape.call(aten.as_strided_scatter.default, flat, node, spec.sizes, spec.strides, start)
        return tape.call(aten.as_strided.default, flat, first.sizes, first.strides, origin)

    def _unexpanded(self, node: Node, spec: Spec) -> tuple[Node, Spec]:
        size = list(spec.sizes)
        for dim, step in enumerate(spec.strides):
            if identity(step) == 0 and identity(size[dim]) not in (0, 1):
                node, size[dim] = self.tape.call(aten.slice.Tensor, node, dim, 0, 1), 1
        return node, spec.viewed(size, spec.strides, spec.offset)


def _same_elements(a: Spec, b: Spec) -> bool:
    return (a.dtype, a.conj, a.neg) == (b.dtype, b.conj, b.neg)


def _is_irreversible(view: TracedValue) -> bool:
    if view.op is aten.expand.default:
        return view.spec.is_expanded
    return view.op is not None and lookup(view.op).inverse is None
