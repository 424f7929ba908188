"""The machinery beneath `torch.func`: the thread's stack of transforms, and the wrappers that they put on tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.autograd_function import WrappedCtx

_C: Any = torch._C  # Its type stubs lack several of these names.
_functorch = _C._functorch

are_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_wrapped: Callable[[torch.Tensor], bool] = _functorch.is_functorch_wrapped_tensor
forward_grad_enabled, set_forward_grad_enabled = _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled
may_require_grad = _functorch.get_inplace_requires_grad_allowed
set_may_require_grad = _functorch.set_inplace_requires_grad_allowed
why_hooks_are_refused = _C._autograd._saved_tensors_hooks_get_disabled_error_message

# For each function that enters a level, by name: the name of the one that leaves it, and the code of both.
LEVELS: dict[str, tuple[str, Callable[..., int], Callable[[int], object]]] = {
    "_vmap_increment_nesting": (
        "_vmap_decrement_nesting",
        _functorch._vmap_increment_nesting,
        lambda level: _functorch._vmap_decrement_nesting(),
    ),
    "_grad_increment_nesting": (
        "_grad_decrement_nesting",
        _functorch._grad_increment_nesting,
        lambda level: _functorch._grad_decrement_nesting(),
    ),
    "_jvp_increment_nesting": (
        "_jvp_decrement_nesting",
        _functorch._jvp_increment_nesting,
        lambda level: _functorch._jvp_decrement_nesting(),
    ),
    "_enter_dual_level": ("_exit_dual_level", _C._enter_dual_level, lambda level: _C._exit_dual_level(level=level)),
}


def native_function(name: str) -> Callable[..., Any]:
    """The C++ function that `torch._functorch.predispatch` wraps under this name."""
    return getattr(_functorch, name, None) or getattr(torch, name)


def refuse_hooks(message: str | None) -> None:
    """Sets what `why_hooks_are_refused` returns."""
    if message is None:
        _C._autograd._saved_tensors_hooks_enable()
    else:
        _C._autograd._saved_tensors_hooks_disable(message, False)


def layers(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor, and then what each wrapper holds, down to the plain tensor."""
    yield tensor
    while is_wrapped(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return [*layers(tensor)][-1]


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for one sample of a `vmap`."""
    return any(map(_functorch.is_batchedtensor, layers(tensor)))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Takes this thread's transforms off, so that they do not see the compiler's own operators."""
    stack = []
    try:
        while are_active() and _functorch.peek_interpreter_stack() is not None:
            stack.append(_functorch.pop_dynamic_layer_stack())
        yield
    finally:
        while stack:
            _functorch.push_dynamic_layer_stack(stack.pop())


def contexts_in(value: object) -> list[Any]:
    """`value` and the contexts inside it, if it is the `ctx` of a Function. A generated vmap rule wraps that."""
    if issubclass(type(value), WrappedCtx):
        return [value, *contexts_in(vars(value)["_pt_inner_ctx"])]
    return [value] if issubclass(type(value), _C._FunctionBase) else []
