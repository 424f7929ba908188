"""PyTorch's thread state: guarded on entry to a segment, followed during the trace, and applied on exit."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.capture.breaks import Break
from firesteel.capture.guards import Guards, show
from firesteel.core.expressions import Operation, Reference, call
from firesteel.interpreter import Call
from firesteel.torch_private import capture as private
from firesteel.torch_private import global_state, transforms


@dataclass(frozen=True)
class Setting:
    """State that operators consult. A trace changes it for real, and puts it back at the end."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    shared: bool = False  # by all threads, so that a change during a trace need not be the trace's own


@dataclass(frozen=True)
class Scope:
    """A context that only the trace is in. If a break would leave it open, it is entered for real at `step`."""

    manager: Any  # or, for a level of a transform, the name of the function that leaves it
    step: int
    entered: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # what the trace did to the thread


GRAD = Setting("grad mode", torch.is_grad_enabled, private.set_grad_enabled)
AUTOCAST = Setting("the state of autocast", private.autocast_state, private.set_autocast_state)
OVERRIDES = Setting("the state of __torch_function__", private.torch_function_state, private.set_torch_function_state)
ATTENTION = Setting("the choice of attention kernels", private.attention_state, private.set_attention_state, True)
FORWARD_GRAD = Setting("forward grad mode", transforms.forward_grad_enabled, transforms.set_forward_grad_enabled)
NEW_LEAVES = Setting("requires_grad_ in a transform", transforms.may_require_grad, transforms.set_may_require_grad)
HOOKS = Setting("the ban on saved_tensors_hooks", transforms.why_hooks_are_refused, transforms.refuse_hooks)

_CONSULTED = {
    "the default dtype": torch.get_default_dtype,
    "inference mode": torch.is_inference_mode_enabled,
    "autocast": private.any_autocast,
    "deterministic mode": private.deterministic,
    "anomaly mode": global_state.anomaly_mode,
}
_UNSUPPORTED = {
    "a TorchDispatchMode": private.dispatch_mode_count,
    "a torch.func transform": private.transforms_active,
    "torch.jit.trace": private.jit_tracing,
}


def unsupported_mode(fullgraph: bool) -> str | None:
    """The name of a mode that is active in this thread and has to see every operator.

    The user's saved-tensor hooks would be given other tensors than in eager, and anomaly mode would not show the line
    that made a failing node. Only `fullgraph` asks for that.
    """
    if not fullgraph and global_state.anomaly_mode():
        return "anomaly detection"
    if not fullgraph and private.has_foreign_saved_tensor_hooks():
        return "saved_tensors_hooks"
    if private.forward_ad_state["_current_level"] >= 0:
        return "forward-mode autodiff"
    return next((name for name, active in _UNSUPPORTED.items() if active()), None)


class Modes:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._initial: dict[Setting, Any] = {}
        self._left: dict[Setting, Any] = {}  # shared settings, as the trace's last change left them
        self.function_modes: list[Any] = []
        self.modes_on_entry: list[Any] = []
        self.scopes: list[Scope] = []
        self.inference_on_entry = torch.is_inference_mode_enabled()
        self.last_transform: int | None = None  # the step that entered the latest outermost transform
        self._on_entry = {FORWARD_GRAD: FORWARD_GRAD.read()}  # which PyTorch's C++ may change before it is first read

    def depend_on(self, setting: Setting) -> None:
        if setting not in self._initial:
            state = self._initial[setting] = self._on_entry.get(setting, setting.read())
            read = call(setting.read)
            self._guards.require(read.equals(state), setting.name, show(state), read)

    @contextlib.contextmanager
    def using(self, setting: Setting) -> Iterator[None]:
        """Around a call of the program's that reads or changes a setting."""
        self.depend_on(setting)
        before = setting.read()
        try:
            yield
        finally:
            if setting.shared and (after := setting.read()) != before:
                self._left[setting] = after

    def _now(self, setting: Setting) -> Any:
        return self._left.get(setting, self._initial[setting]) if setting.shared else setting.read()

    def _require_same(self, read: Callable[[], Any], name: str) -> None:
        self._guards.require_same(call(read), read(), name)

    def in_transform(self) -> bool:
        return any(type(scope.manager) is str for scope in self.scopes)

    def enter_transform(self, scope: Scope) -> None:
        self.depend_on(FORWARD_GRAD)
        if not self.in_transform():
            self.last_transform = scope.step
        self.scopes.append(scope)

    def leave_scope(self, manager: Any) -> Scope:
        if not self.scopes or self.scopes[-1].manager is not manager:
            raise Break("unsupported-mode", "a context that was entered for real is left", silent=True)
        self.scopes[-1].entered.close()
        return self.scopes.pop()

    def unwind(self, depth: int = 0) -> None:
        """Undo what the scopes from `depth` on did to the thread. They stay open, and so still cause their break."""
        for scope in reversed(self.scopes[depth:]):
            scope.entered.close()

    def changes(self) -> list[Call]:
        """The calls that take the thread from its state on entry to its state now."""
        if self.scopes:
            raise Break("unsupported-mode", "a context outlives the graph", silent=True, step=self.scopes[0].step)
        now = [(setting, self._now(setting)) for setting in self._initial]
        calls = [Call(setting.write, (state,)) for setting, state in now if state != self._initial[setting]]
        if list(map(id, self.function_modes)) != list(map(id, self.modes_on_entry)):
            calls += [Call(private.pop_function_mode, ()) for _ in self.modes_on_entry]
            calls += [Call(private.push_function_mode, (mode,)) for mode in self.function_modes]
        return calls

    def restore(self) -> None:
        self.unwind()
        for setting, state in self._initial.items():
            if self._now(setting) != state:
                setting.write(state)
        self._left.clear()

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        """Guard the state that every operator consults, and leave the thread as it was found."""
        guards = self._guards
        self.depend_on(GRAD)
        for name, read in _CONSULTED.items():
            self._require_same(read, name)
        for name, read in global_state.kernel_settings(torch.cuda.is_available()).items():
            guards.require_equal(call(read), read(), name)
        if private.deterministic():
            self._require_same(global_state.fills_empty_tensors, "fill_uninitialized_memory")
        if global_state.anomaly_mode():
            self._require_same(global_state.checks_for_nan, "anomaly mode's check_nan")
        level = Reference(private.forward_ad_state).item("_current_level")
        active = Operation("or", *map(call, _UNSUPPORTED.values()), Operation(">=", level, 0))
        guards.require(Operation("not", active), "a mode that sees every operator", "absent")
        if torch.is_grad_enabled():
            self._require_same(private.has_foreign_saved_tensor_hooks, "the presence of saved_tensors_hooks")
            self._require_same(global_state.skips_autograd, "dispatch below autograd")
        if private.any_autocast():
            self.depend_on(AUTOCAST)
        modes = private.function_modes()
        guards.require_equal(call(private.function_mode_count), len(modes), "the number of function modes")
        for index, mode in enumerate(modes):
            guards.adopt(mode, call(private.function_mode_at, index), f"function mode {index}")
        # Function modes are the user's Python, so the interpreter runs them in PyTorch's place.
        self.function_modes, self.modes_on_entry = modes.copy(), modes
        with set_aside():
            try:
                yield
            finally:
                self.restore()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Keep the user's function modes and saved-tensor hooks from seeing the compiler's own operators."""
    modes = private.function_modes()
    try:
        for _ in modes:
            private.pop_function_mode()
        with private.without_saved_tensor_hooks():
            yield
    finally:
        for mode in modes[private.function_mode_count() :]:
            private.push_function_mode(mode)
