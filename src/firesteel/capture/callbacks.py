"""Python that PyTorch calls back while it records: `autograd.Function`s, hooks and subclass dispatch.

A backward reads Python state when it runs, so it is traced apart from its forward, with guards and effects of its own.
Its way in is the *context*: the list of objects that one run of the forward gave to autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.capture.history import History
from firesteel.capture.rebuild import Rebuilder
from firesteel.capture.tracer import Tracer
from firesteel.core.emitter import indented, tuple_text
from firesteel.core.expressions import Binding
from firesteel.core.guards import GuardedFunction
from firesteel.torch_private import capture as private
from firesteel.torch_private import transforms
from firesteel.tracing.recording import Recorder


class Callbacks:
    """The recorder's way into the interpreter, and the owner of the forward's tracer."""

    def __init__(self, history: History, kind: type[Tracer] = Tracer) -> None:
        recorder = self.recorder = Recorder(self)
        self.forward: Tracer | None = kind(recorder, history, recorder.add_tensor, recorder.add_number)
        self.roots: list[Any] = []
        self.last_root = 0  # the id of the root whose backward was entered last
        self._backwards: list[Backward] = []
        self._backward_history = History(None)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        backward = self._backwards[-1] if self._backwards else None
        tracer = backward.tracer if backward else self.forward
        assert tracer is not None
        contexts = transforms.contexts_in(args[0]) if args else []
        if backward:
            self.last_root = id(contexts[-1] if contexts else function)
            function = backward.current(function)
        if contexts:
            self._enter_context(contexts.pop(), tracer, backward)
        for wrapper in contexts:
            tracer.heap.make(wrapper)
        lift, depth = tracer.tensors.lift, len(tracer.modes.scopes)
        named = {key: lift(arg) for key, arg in (kwargs or {}).items()}
        try:
            result = tracer.run(function, tuple(map(lift, args)), named)
        finally:
            tracer.modes.unwind(depth)  # before the native caller puts its own thread state back
        return tracer.tensors.lower_result(result)

    def begin_backward(
        self, context: list[Any] | None, add_tensor: Callable[[Any], Any], add_number: Callable[[Any], Any]
    ) -> Backward:
        earlier = self.forward.heap if context is None and self.forward else None
        tracer = Tracer(self.recorder, self._backward_history, lambda real, _: add_tensor(real), add_number, earlier)
        tracer.locks = None
        current = [_state_of(root) for root in self.roots] if context is None else context
        self._backwards.append(Backward(tracer, self.roots, current, self._backwards))
        return self._backwards[-1]

    def emit_context(self, builder: Rebuilder) -> str:
        """The expression for one run's context. The trace's placeholders stay in it, for the backward to find."""
        assert self.forward is not None
        self.roots = [root for root, _ in self.forward.backward_roots.values()]
        builder.keep_placeholders = True
        states = [_state_of(root) for root in self.roots]
        for state in states:
            if type(state) is dict:
                self.forward.heap.make(state)
        return tuple_text(map(builder.value, states))

    @staticmethod
    def _enter_context(ctx: Any, tracer: Tracer, backward: Backward | None) -> None:
        if id(ctx) in tracer.heap.made:
            return
        tracer.heap.make(ctx)
        if backward and (state := backward.current(ctx)) is not ctx:
            tracer.heap.dicts[id(ctx)] = state
        else:
            tracer.backward_roots[id(ctx)] = ctx, tracer.step()


def _state_of(root: Any) -> Any:
    return vars(root) if isinstance(root, private.FunctionBase) else root


@dataclass
class BackwardPython:
    """The Python of one backward. `function(context)` gives its extra inputs, and what commits its effects."""

    outputs: Sequence[Any]
    function: GuardedFunction


class Backward:
    """One trace of a backward."""

    def __init__(self, tracer: Tracer, roots: list[Any], context: list[Any], active: list[Backward]) -> None:
        self.tracer = tracer
        self._places = {id(root): index for index, root in enumerate(roots)}
        self._context, self._active = context, active

    def current(self, root: Any) -> Any:
        """What stands for an object of the forward's trace in the run that is being differentiated."""
        index = self._places.get(id(root))
        if index is None:
            return root
        return self.tracer.guards.adopt(self._context[index], Binding("context").item(index), f"vars(ctx{index})")

    def abandon(self) -> None:
        if self in self._active:
            self._active.remove(self)

    def finish(self) -> BackwardPython:
        self.abandon()
        tracer, guards = self.tracer, self.tracer.guards
        builder = Rebuilder(tracer)
        builder.commit()
        tracer.sharing.require_unnoticed(builder.outputs)
        guards.finish()
        guards.history.advance()
        inputs = tuple_text(guards.text(origin.read) for origin in tracer.tensors.inputs)
        commit = ["def commit(out):", *indented(builder.lines or ["pass"])]
        function = guards.function(["context"], [*commit, f"return {inputs}, commit"])
        return BackwardPython(builder.outputs, function)


def needs_backward(outputs: Sequence[Any]) -> bool:
    return any(isinstance(output, torch.Tensor) and output.requires_grad for output in outputs)
