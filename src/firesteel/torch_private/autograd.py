"""The autograd engine, its nodes and version counters."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]  # not in the type stubs
FunctionNode = torch.autograd.function.BackwardCFunction
any_autocast = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
set_grad_enabled = torch._C._set_grad_enabled
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
running_pass = torch._C._current_graph_task_id
bump_versions = torch._C._increment_version
version_counter: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # raises for an inference tensor
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
hooks_of: Callable[[torch.Tensor], object] = operator.attrgetter("_backward_hooks")
function_of: Callable[[object], Any] = operator.attrgetter("_forward_cls")  # the Function that made a node
node_class_of: Callable[[type], type] = operator.attrgetter("_backward_cls")  # of a Function
is_view, is_zero_tensor = torch.Tensor._is_view, torch.Tensor._is_zerotensor
untracked_view = torch.ops.aten._unsafe_view.default  # differentiable, but no view as far as autograd knows


class tracing:
    """Keeps the user's saved-tensor hooks off the fakes, and differentiates writes to views without `as_strided`."""

    def __enter__(self) -> None:
        self._before = torch._C._is_view_replay_enabled()
        torch._C._set_view_replay_enabled(True)
        self._hooks = torch._C._autograd._saved_tensors_hooks_set_tracing(True)

    def __exit__(self, *_: object) -> None:
        torch._C._set_view_replay_enabled(self._before)
        torch._C._autograd._saved_tensors_hooks_set_tracing(self._hooks)


def run_engine(
    roots: Sequence[Any], grads: Sequence[Any], inputs: Sequence[Any], retain: bool, create: bool, allow_unused: bool
) -> tuple[Any, ...]:
    """`torch.autograd.grad` on this thread, with no checks in Python."""
    with torch.autograd.set_multithreading_enabled(False):
        engine = torch.autograd.Variable._execution_engine
        return engine.run_backward(tuple(roots), tuple(grads), retain, create, tuple(inputs), allow_unused, False)


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def before_hooks_on_saved(function: Any, notify: Callable[[Any], None]) -> None:
    """Has `notify(node)` called when a node of `function` hands out its saved tensors for hooks to be put on them."""
    slot = vars(torch._C._FunctionBase)["_raw_saved_tensors"]

    def hand_out(node: Any) -> Any:
        notify(node)
        return slot.__get__(node)

    function._backward_cls._raw_saved_tensors = property(hand_out)


def hides_saved_tensors(node: Any) -> bool:
    """Whether a node may hold tensors that `saved_tensors` cannot find: a write to a view, or a C++ Function."""
    return type(node).__name__ in ("CopySlices", "CppFunction")


def raw_apply(function: type) -> Any:
    """`function.apply` without its Python preamble."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]


def skip_backward_preamble(function: Any) -> None:
    """Has the engine call `function.backward` itself, not the Python that looks it up on every call."""
    function._backward_cls.apply = function.backward


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that flows into `node`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # said of a leaf that torch.autograd.grad was asked about
        return True


def is_registered_formula(node: Any) -> bool:
    """Whether a Function's node is the one that `torch.library.register_autograd` makes for an operator."""
    return str(node._forward_cls.__name__).startswith("GeneratedBackwardFor_")


def creation_order(node: Any) -> int:
    """A node leads only to nodes with a lower number."""
    return -1 if isinstance(node, AccumulateGrad) else int(node._sequence_nr())


def requested_inputs() -> Sequence[Any]:
    """The `inputs` of the running `torch.autograd.grad` or `backward`. The engine tells no node of them."""
    entry = torch.autograd.graph._engine_run_backward.__code__

    def search(frame: Any) -> Any:
        while frame is not None and frame.f_code is not entry:
            frame = frame.f_back
        return None if frame is None else frame.f_locals["args"][3]

    if (inputs := search(sys._getframe())) is not None:
        return inputs
    # On a device's own thread the caller is among the other threads.
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return [item for frame in others for item in search(frame) or ()]


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether a gradient stands for many, as under `is_grads_batched`, and so has no memory of its own."""
    functorch = torch._C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor))


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@functools.lru_cache(maxsize=1024)
def _saved_slots(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node holds for its backward, unchecked; nothing once it has been freed."""
    for name in _saved_slots(type(node)):  # type: ignore[arg-type]
        try:
            slot = getattr(node, name)
        except RuntimeError:
            continue
        for saved in slot if isinstance(slot, tuple) else (slot,):
            if saved is not None and isinstance(tensor := saved.data, torch.Tensor):
                yield tensor


def with_autograd() -> Any:
    """A context for an operator's kernel, in which autograd works although the dispatcher is past it."""
    keys, included = torch._C.DispatchKey, torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(included, excluded)
