"""How the results of a functional graph become the tensors that eager would have returned and written."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from firesteel.core.emitter import tuple_text
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.torch_private import autograd, tensor_state
from firesteel.torch_private.subclasses import is_wrapper
from firesteel.tracing.recording import Recorder, Unsupported
from firesteel.tracing.recording.inputs import TensorInput
from firesteel.tracing.recording.memory import TracedStorage, TracedValue, has_value, value_of
from firesteel.tracing.recording.tape import Node, ancestors

aten = torch.ops.aten


class Results:
    """Generates the code that follows a graph, whose results are in `r`.

    The lines in `before` run first. Then `roots`, the results that need a gradient, go through the autograd node and
    into `d`. The lines in `after` run last. This class is enough for a backward graph. `ForwardResults` also rebuilds
    views and writes to inputs, so that autograd sees them as it would in eager.
    """

    def __init__(self, rec: Recorder, differentiable: bool) -> None:
        self.rec, self.name = rec, rec.names.name
        self._differentiable = differentiable
        self.graph_outputs: list[Node] = []
        self.writes: list[tuple[Node, Node]] = []
        self.before: list[str] = []
        self.after: list[str] = []
        self.roots: list[tuple[torch.Tensor, str]] = []
        self.leaves: list[tuple[torch.Tensor, str]] = []  # tensors made in the trace that gather a gradient
        self._positions: dict[Node, int] = {}
        self._data: dict[torch.Tensor, str] = {}
        self._final: dict[torch.Tensor, str] = {}
        self._variables = 0

    def graph_call(self, arguments: Sequence[str]) -> list[str]:
        """Lines that leave the graph's results in `r`."""
        return [
            f"if {self.name(torch.is_grad_enabled)}() or {self.name(autograd.any_autocast)}():",
            f"    r = quietly(graph, {', '.join(arguments)})",
            "else:",
            f"    r = graph({', '.join(arguments)})",
        ]

    def expression(self, value: object) -> str:
        """Code for a tensor, a number or None, valid after all the lines."""
        if not isinstance(value, torch.Tensor):
            return self._argument(value)
        if value not in self._final:
            self._final[value] = self._tensor(value)
        return self._final[value]

    def write(self, path: str, placeholder: Node, storage: TracedStorage) -> bool:
        """Arranges for the present contents of `storage` to reach the real tensor. True if the graph does it."""
        if storage.peers or storage.root.spec.is_expanded:
            if storage.is_inference:
                path = f"{self.name(tensor_state.with_inference)}({path}, False)"
            self.before.append(f"overwrite({path}, {self._output(storage.node)})")
            return False
        self.writes.append((placeholder, storage.node))
        return True

    def _output(self, node: Node) -> str:
        if node not in self._positions:
            self._positions[node] = len(self.graph_outputs)
            self.graph_outputs.append(node)
        return f"r[{self._positions[node]}]"

    def _assign(self, lines: list[str], code: str) -> str:
        self._variables += 1
        lines.append(f"v{self._variables} = {code}")
        return f"v{self._variables}"

    def _argument(self, value: object) -> str:
        if isinstance(value, (list, tuple)):
            return tuple_text(map(self._argument, value))
        if isinstance(value, SYMBOLIC) and type(value := self.rec.tape.operand(value)) is Node:
            return self._output(value)
        return repr(value) if value is None or type(value) in (int, bool) else self.name(value)

    def _tensor(self, fake: torch.Tensor) -> str:
        if not (self._differentiable and fake.requires_grad):
            return self._wrapper(fake, self.after, self.expression) if is_wrapper(fake) else self._contents(fake)
        return self._root(fake, self._contents(fake))

    def _root(self, fake: torch.Tensor, data: str) -> str:
        self.roots.append((fake, data))
        return f"d[{len(self.roots) - 1}]"

    def _contents(self, fake: torch.Tensor) -> str:
        """Code for a tensor with no history, valid before the autograd node."""
        if fake not in self._data:
            self._data[fake] = (
                self._wrapper(fake, self.before, self._contents) if is_wrapper(fake) else self._plain(fake)
            )
        return self._data[fake]

    def _plain(self, fake: torch.Tensor) -> str:
        output = self._output(self.rec.dispatcher.read(fake))
        return self._assign(self.before, f"{output}.detach()") if self._differentiable else output

    def _wrapper(self, fake: Any, lines: list[str], inner: Callable[[torch.Tensor], str]) -> str:
        attributes, metadata = _flatten(fake)
        values = {attribute: getattr(fake, attribute) for attribute in attributes}  # a DTensor's mesh is among them
        codes = {
            key: inner(part) if isinstance(part, torch.Tensor) else self.name(part) for key, part in values.items()
        }
        parts = ", ".join(f"({attribute!r}, {code})" for attribute, code in codes.items())
        size, stride = self._argument(fake.shape), self._argument(fake.stride())
        arguments = f"dict([{parts}]), {self.name(metadata)}, {self.name(torch.Size)}({size}), {stride}"
        call = f"{self.name(type(fake))}.__tensor_unflatten__({arguments})"
        if fake.is_inference() != self.rec.inputs.in_inference_mode:
            call = f"in_mode({fake.is_inference()}, lambda: {call})"
        return self._assign(lines, call)


def _flatten(fake: Any) -> tuple[list[str], object]:
    if not hasattr(fake, "__tensor_flatten__"):
        reason = f"a {type(fake).__name__} outlives the graph, and its class has no __tensor_flatten__"
        raise Unsupported("unsupported-tensor", reason)
    attributes, metadata = fake.__tensor_flatten__()
    if any(isinstance(part, SYMBOLIC) or has_value(part) for part in leaves(metadata)):
        raise Unsupported("unsupported-tensor", f"the metadata of a {type(fake).__name__} holds traced values")
    return attributes, metadata


def plain_parts(value: object) -> Iterator[torch.Tensor]:
    """The plain tensors that a value is, or wraps."""
    if isinstance(value, torch.Tensor):
        if not is_wrapper(value):
            yield value
            return
        for attribute in _flatten(value)[0]:
            yield from plain_parts(getattr(value, attribute))


def gained_history(tensor: TensorInput) -> bool:
    return tensor.fake.grad_fn is not tensor.grad_fn and tensor.fake.grad_fn is not None


def was_rebound(tensor: TensorInput) -> bool:
    return tensor.value is not None and value_of(tensor.fake) is not tensor.value


class ForwardResults(Results):
    """Tensors that share memory are rebuilt as real views of one base, and writes to inputs are carried out.

    The storages in `anchored` are returned whole by the graph even if only a part is wanted.
    """

    def __init__(self, rec: Recorder, outputs: Sequence[object], anchored: Collection[TracedStorage] = ()) -> None:
        super().__init__(rec, differentiable=True)
        tensors = rec.inputs.tensors
        self._inputs = {tensor.fake: tensor for tensor in tensors}
        self._input_storages = {tensor.storage: tensor for tensor in rec.inputs.plain_tensors()}
        self._anchored = anchored
        self._views: dict[Hashable, str] = {}
        self._returned: set[str] = set()  # views that are some output's own object
        rebound = [tensor for tensor in tensors if was_rebound(tensor)]
        escaping = {part: None for output in outputs for part in plain_parts(output) if part not in self._inputs}
        self.sharers = Counter(value_of(fake).storage for fake in (*escaping, *(t.fake for t in rebound)))
        self.unversioned: set[Node] = set()  # placeholders written through `.data`
        self.needs_grad_mode = False
        self._has_backward = any(
            isinstance(output, torch.Tensor) and output.requires_grad for output in outputs
        ) or any(map(gained_history, tensors))
        self._marked: dict[str, str] = {}

        for tensor in tensors:
            self._update(tensor)
        if bumped := [t.path for t in tensors if autograd.version(t.fake) and not gained_history(t)]:
            self.before.append(f"{self.name(autograd.bump_versions)}({tuple_text(bumped)})")
        self.expressions = [*map(self.expression, outputs)]
        self.after += [
            f"{tensor.original}.data = {data}" for tensor, data in [(t, self._plain(t.fake)) for t in rebound]
        ]
        self.anchors = [self._assign(self.before, f"{self._anchor(storage)}.detach()") for storage in anchored]
        self.needs_grad_mode |= bool(self.roots)
        if rec.tape.fallible:
            used = set(ancestors([*self.graph_outputs, *rec.tape.top.effects, *(new for _, new in self.writes)]))
            for node in rec.tape.fallible:
                if node not in used:
                    self._output(leaves(rec.tape.unpack(node))[0])

    def _update(self, tensor: TensorInput) -> None:
        fake = tensor.fake
        if tensor.node is not None and tensor.storage.is_inference and not self.rec.inputs.in_inference_mode:
            self._admit(tensor, tensor.node)
        if gained_history(tensor):
            storages = [value_of(part).storage for part in plain_parts(fake)]
            if was_rebound(tensor) or any(each.peers or each.root.spec.is_expanded for each in storages):
                reason = "a differentiable write goes to an input that overlaps itself or another, or was reshaped"
                raise Unsupported("unsupported-tensor", reason)
            data = (
                self._output(tensor.storage.node) if tensor.value else self._wrapper(fake, self.before, self._contents)
            )
            self.after.append(f"{tensor.path}.copy_({self._root(fake, data)})")
            return
        if tensor.node is not None and tensor.storage.writes:
            if self.write(tensor.path, tensor.node, tensor.storage) and not (
                fake.is_inference() or autograd.version(fake)
            ):
                self.unversioned.add(tensor.node)
        if fake.grad_fn is not tensor.grad_fn:
            self.after.append(f"{tensor.original}.detach_()")
        if fake.requires_grad != (tensor.requires_grad and fake.grad_fn is tensor.grad_fn):
            lines = self.before if tensor.grad_fn is None else self.after
            lines.append(f"{tensor.original}.requires_grad_({fake.requires_grad})")

    def _admit(self, tensor: TensorInput, placeholder: Node) -> None:
        """Outside inference mode, the graph may neither write an inference tensor nor save one for its backward."""
        if tensor.storage.writes:
            placeholder.path = f"{self.name(tensor_state.with_inference)}({tensor.path}, False)"
        elif self._has_backward:  # a copy, since no version counter would tell of a later write
            placeholder.path = f"copy_in_mode({tensor.path}, False)"

    def _mark(self, storage: TracedStorage, output: str) -> str:
        """The graph's output as an inference tensor, if only a part of the program ran in that mode and made it."""
        if not storage.is_inference or self.rec.inputs.in_inference_mode:
            return output
        if output not in self._marked:
            # A backward may have saved the same memory.
            mark = "copy_in_mode" if self._has_backward else self.name(tensor_state.with_inference)
            self._marked[output] = self._assign(self.before, f"{mark}({output}, True)")
        return self._marked[output]

    def _is_shared(self, storage: TracedStorage) -> bool:
        return storage.is_input or self.sharers[storage] > 1

    def _tensor(self, fake: torch.Tensor) -> str:
        if fake in self._inputs:
            return self._inputs[fake].original
        if (viewed := autograd.base_of(fake)) is not None and (steps := self._steps_from(viewed, fake)) is not None:
            base = self._inputs[viewed].path if viewed in self._inputs else self.expression(viewed)
            self.needs_grad_mode |= fake.grad_fn is not None
            view = self._replay(base, steps, self.after, untracked=fake.grad_fn is None and fake.requires_grad)
            is_taken = view == base or view in self._returned
            self._returned.add(view)
            return self._assign(self.after, f"{view}.view_as({view})") if is_taken else view
        if fake.requires_grad and fake.grad_fn is None:
            call = f"{self._contents(fake)}.detach().requires_grad_()"
            if fake.is_inference():
                call = f"in_mode(True, lambda: {call})"
            leaf = self._assign(self.before, call)
            self.leaves.append((fake, leaf))
            return leaf
        return super()._tensor(fake)

    def _steps_from(self, base: torch.Tensor, fake: torch.Tensor) -> list[TracedValue] | None:
        """The views that make `fake` from its base, if they also give it its gradient."""
        if not has_value(fake) or not self._is_shared(value_of(fake).storage):
            return None
        if not has_value(base) or base.requires_grad != fake.requires_grad:
            return None
        if base in self._inputs and was_rebound(self._inputs[base]):
            return None
        node = fake.grad_fn
        while node is not None and node is not base.grad_fn and not isinstance(node, autograd.AccumulateGrad):
            if isinstance(node, autograd.FunctionNode) or node in self.rec.hooked or len(node.next_functions) != 1:
                return None
            node = node.next_functions[0][0]
            if node is None:  # One of the views was taken under no_grad, so no gradient reaches the base.
                return None
        if isinstance(node, autograd.AccumulateGrad) and node.variable is not base:
            return None
        return value_of(fake).steps_from(value_of(base))

    def _contents(self, fake: torch.Tensor) -> str:
        return self._inputs[fake].path if fake in self._inputs and not is_wrapper(fake) else super()._contents(fake)

    def _plain(self, fake: torch.Tensor) -> str:
        value = value_of(fake)
        storage = value.storage
        if not self._is_shared(storage) and storage not in self._anchored:
            return self._mark(storage, self._output(self.rec.dispatcher.read(fake)))
        base = self._anchor(storage)
        if storage.is_input and storage.is_inference:  # Detaching would give it a version counter, and allow writes.
            view = self._replay(base, value.steps_from(storage.root) or [], self.before)
            return self._assign(self.before, f"{view}.view_as({view})")
        if storage.is_input:
            base = self._views.get(storage) or self._views.setdefault(
                storage, self._assign(self.before, f"{base}.detach()")
            )
        view = self._replay(base, value.steps_from(storage.root) or [], self.before)
        return self._assign(self.before, f"{view}.detach()")

    def _anchor(self, storage: TracedStorage) -> str:
        if storage.is_input:
            return self._input_storages[storage].path
        return self._mark(storage, self._output(storage.node))

    def _replay(self, code: str, steps: Sequence[TracedValue], lines: list[str], untracked: bool = False) -> str:
        for step in steps:
            if step.op is None:
                continue
            key = code, id(step.args) if step.index is not None else step, untracked, lines is self.after
            if key not in self._views:
                arguments = [code, *map(self._argument, step.args)]
                if step.op is aten.as_strided.default and step.parent is not None:
                    shift = self._argument(step.spec.offset - step.parent.spec.offset)
                    arguments[3:] = [f"{code}.storage_offset() + {shift}"]
                arguments += [f"{name}={self._argument(value)}" for name, value in step.kwargs.items()]
                call = f"{self.name(step.op)}({', '.join(arguments)})"
                if untracked:
                    call = f"quietly(lambda: {call})"
                self._views[key] = self._assign(lines, call)
            code = self._views[key] if step.index is None else f"{self._views[key]}[{step.index}]"
        return code
