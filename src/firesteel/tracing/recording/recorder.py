"""The recorder: what the bytecode capture calls for everything that concerns tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from firesteel.core.emitter import Emitter
from firesteel.core.guards import GuardedFunction
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.torch_private import autograd, fakes, transforms
from firesteel.torch_private.subclasses import is_wrapper
from firesteel.tracing.recording import control, gradients, looping, natives
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.inputs import Inputs

aten = torch.ops.aten


class BackwardPlan(Protocol):
    """The guards and effects of the Python in one trace of a backward pass."""

    outputs: Sequence[Any]
    function: GuardedFunction


class BackwardScope(Protocol):
    def finish(self) -> BackwardPlan: ...

    def abandon(self) -> None: ...


class RecorderHost(Protocol):
    """Runs the user's Python that PyTorch calls back."""

    def call(self, function: Any, args: Any, kwargs: Any) -> Any: ...

    def begin_backward(
        self, context: Any, add_tensor: Callable[..., Any], add_number: Callable[..., Any]
    ) -> BackwardScope: ...


class Recorder:
    """One trace. Operators on its fakes are recorded only inside its methods."""

    def __init__(self, python: RecorderHost) -> None:
        self.python = python
        self.dispatcher = OperatorDispatcher(self.callback)
        self.tape = self.dispatcher.tape
        self.names = Emitter("t")
        self.inputs = Inputs(self.dispatcher, self.names, "i")
        self.bodies: list[control.TracedBody] = []  # the branches and loop bodies being traced, innermost last
        self.hooked: set[Any] = set()  # autograd nodes with a hook of the user's
        self.freed: set[Any] = set()  # autograd nodes whose saved tensors a backward in the graph has used up
        self.before_callback: Callable[[], None] | None = None
        self.substitute: Callable[[Any], Any] | None = None  # takes a call's (args, kwargs), and gives those to use
        self._stand_ins: dict[type, Any] = {}

    @property
    def source(self) -> tuple[str, int] | None:
        """The user's file and line, which the nodes recorded from now on carry."""
        return self.tape.source

    @source.setter
    def source(self, source: tuple[str, int] | None) -> None:
        self.tape.source = source

    @property
    def input_count(self) -> int:
        return len(self.inputs.variables)

    @property
    def node_count(self) -> int:
        return self.tape.count

    def add_tensor(self, real: torch.Tensor, dynamic_dims: frozenset[int] = frozenset()) -> torch.Tensor:
        with self._at_top():
            return self.inputs.add_tensor(real, dynamic_dims)

    def add_number(self, value: int | float) -> Any:
        with self._at_top():
            return self.inputs.add_number(value)

    @contextlib.contextmanager
    def _at_top(self) -> Iterator[None]:
        with self.tape.reopened(self.tape.top), transforms.suspended():
            yield

    def owns(self, tensor: Any) -> bool:
        """Whether `tensor` is a fake of this trace, or a wrapper around some."""
        if type(tensor) is fakes.FakeTensor:
            return tensor.fake_mode is self.dispatcher.mode
        if not isinstance(tensor, torch.Tensor):
            return False
        if not is_wrapper(tensor):
            return transforms.is_wrapped(tensor) and self.owns(transforms.unwrapped(tensor))
        state = vars(tensor)
        if "_firesteel_mode" in state:
            return state["_firesteel_mode"] is self.dispatcher.mode
        slots = [getattr(tensor, name, None) for name in getattr(type(tensor), "__slots__", ())]
        return any(self.owns(part) for part in (*state.values(), *slots) if part is not tensor)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        dispatcher = self.dispatcher
        before, dispatcher.recording = dispatcher.recording, True
        try:
            with dispatcher.mode, fakes.python_dispatcher(self.tape.symbolic), autograd.tracing():
                yield
        except RuntimeError as error:
            if self.tape.symbolic:
                self.tape.symbols.explain(error)
            raise
        finally:
            dispatcher.recording = before

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a native torch function on fakes. If it cannot be captured, it leaves no write behind."""
        memory, effects = self.dispatcher.memory, self.tape.block.effects
        writes, effect_count = len(memory.journal), len(effects)
        try:
            with self.recording():
                if self.substitute is not None:
                    args, kwargs = self.substitute((args, kwargs))
                if not self.bodies:
                    result = natives.call(self, function, args, kwargs)
                else:
                    body = self.bodies[-1]
                    result = natives.call(self, function, body.localised(args), body.localised(kwargs))
                    for part in leaves(result):
                        body.claim(part)
                if isinstance(function, (fakes.OpOverload, fakes.OpOverloadPacket)) and torch.is_grad_enabled():
                    gradients.adopt_registered_backward(self, result)
        except Unsupported:
            memory.roll_back(writes)
            del effects[effect_count:]
            raise
        if getattr(function, "__name__", "") == "_make_wrapper_subclass":
            vars(result)["_firesteel_mode"] = self.dispatcher.mode
        return result

    def callback(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the user's Python, outside the fake mode."""
        source = self.source
        try:
            with fakes.no_fake_mode():
                if self.before_callback is not None:
                    self.before_callback()
                return self.python.call(function, args, kwargs)
        finally:
            self.source = source

    def arithmetic(self, op: Any, *args: Any) -> Any:
        """`op` on numbers that may be symbolic, with Python's meaning."""
        return self.tape.symbols.arithmetic(op, *args) if any(isinstance(a, SYMBOLIC) for a in args) else op(*args)

    def decide(self, number: Any) -> Any:
        """The value of a number, which becomes a condition of the program."""
        return self.tape.symbols.decide(number) if isinstance(number, SYMBOLIC) else number

    def check(self, condition: Any, message: str | None = None) -> None:
        """Asserts whenever the graph runs, and takes it as a fact from here on."""
        message = message or "Expected cond to be True, but got False"
        if isinstance(condition, torch.Tensor):
            if self.decide(condition.numel() != 1):
                raise RuntimeError("Boolean value of Tensor with more than one value is ambiguous")
            with transforms.suspended():  # Under vmap, it has to hold for every sample.
                whole = transforms.unwrapped(condition)
                whole = whole if whole is condition else self.call(torch.all, (whole,), {})
                self.call(aten._assert_async.msg, (whole, message), {})
        elif isinstance(condition := self.arithmetic(bool, condition), SYMBOLIC):
            self.tape.symbols.check(condition, message)
        elif self.tape.block.branch and not condition:
            self.tape.append(aten._assert_scalar.default, (False, message), {}, None, effect=True)
        elif not condition:
            raise RuntimeError(message)

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function.apply(*args, **kwargs)`, for an `autograd.Function`."""
        if function not in self._stand_ins:
            self._stand_ins[function] = gradients.stand_in(self, function)
        given = gradients.positional_arguments(function, args, kwargs)
        return self.call(self._stand_ins[function].apply, given, {})

    def add_hook(self, tensor: torch.Tensor, hook: Any) -> Any:
        def register(fake: torch.Tensor) -> Any:
            handle = torch.Tensor.register_hook(fake, lambda grad: self.callback(hook, (grad,), {}))
            self.hooked.add(fake.grad_fn)
            return handle

        if tensor.is_leaf or any(tensor is t.fake and tensor.grad_fn is t.grad_fn for t in self.inputs.tensors):
            if tensor.requires_grad:
                raise Unsupported("unsupported-operator", "a hook on an input or a leaf outlives the call")
        return self.call(register, (tensor,), {})

    def backward(
        self,
        roots: Sequence[torch.Tensor],
        grads: Sequence[Any] | None,
        inputs: Sequence[torch.Tensor] | None,
        retain_graph: bool | None,
        create_graph: bool,
        allow_unused: bool,
    ) -> tuple[Any, ...]:
        """`torch.autograd.grad` in the graph. With no `inputs`: (leaf, gradient) for every leaf that gets one."""
        retain = bool(create_graph if retain_graph is None else retain_graph)
        args = (self, list(roots), grads, inputs, retain, bool(create_graph), bool(allow_unused))
        return self.call(gradients.backward, args, {})

    def checkpoint(self, thunk: Callable[[], Any]) -> Any:
        """Runs `thunk`, and marks what it records to be computed again in backward rather than saved."""
        if not torch.is_grad_enabled():
            return thunk()
        before, self.tape.recomputing = self.tape.recomputing, self.tape.recomputing or self.tape.count + 1
        try:
            return thunk()
        finally:
            self.tape.recomputing = before

    def cond(self, predicate: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
        return control.cond(self, predicate, true_fn, false_fn, operands)

    def while_loop(self, cond_fn: Any, body_fn: Any, carried: Sequence[Any]) -> Any:
        return looping.while_loop(self, cond_fn, body_fn, carried)

    def scan(self, function: Callable[..., Any], first: Sequence[Any], sliced: Sequence[Any]) -> Any:
        return looping.scan(self, function, first, sliced)
