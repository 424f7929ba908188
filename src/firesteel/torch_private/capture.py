"""What capture needs to know of PyTorch's thread state, tensor base class and operator objects."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._device import DeviceContext

_C: Any = torch._C  # Its type stubs lack several of these names.
tree_flatten = _pytree.tree_flatten
device_mode = DeviceContext
TensorBase = _C.TensorBase
FunctionBase = _C._FunctionBase
OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)

disabled_torch_function = _C._disabled_torch_function_impl
without_torch_function = _C.DisableTorchFunction
without_subclass_overrides = _C.DisableTorchFunctionSubclass
torch_function_state = _C._get_torch_function_state
set_torch_function_state = _C._set_torch_function_state
TORCH_FUNCTION_ON = _C._TorchFunctionState.ENABLED
SUBCLASSES_OFF = _C._TorchFunctionState.SUBCLASSES_DISABLED
TORCH_FUNCTION_OFF = _C._TorchFunctionState.ALL_DISABLED
function_mode_count = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
set_grad_enabled = _C._set_grad_enabled
any_autocast = _C._is_any_autocast_enabled
deterministic = _C._get_deterministic_algorithms
dispatch_mode_count = _C._len_torch_dispatch_stack
transforms_active = _C._are_functorch_transforms_active
jit_tracing = _C._is_tracing
forward_ad_state = vars(forward_ad)
alias = torch.ops.aten.alias.default

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")


def function_modes() -> list[object]:
    """The outermost first."""
    return [*map(function_mode_at, range(function_mode_count()))]


def plain_attribute(tensor: torch.Tensor, name: str) -> Any:
    with without_torch_function():
        if name == "grad" and not (tensor.is_leaf or tensor.retains_grad):
            return None  # without PyTorch's warning, which the guards would repeat
        member = getattr(TensorBase, name)
        return member(tensor) if callable(member) else member.__get__(tensor)


def set_grad(tensor: torch.Tensor, gradient: Any) -> None:
    with without_torch_function():
        TensorBase.grad.__set__(tensor, gradient)


def autocast_state() -> tuple[Any, ...]:
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    devices = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _AUTOCAST_DEVICES]
    return depth, torch.is_autocast_cache_enabled(), *devices


def set_autocast_state(state: tuple[Any, ...]) -> None:
    depth, cached, *devices = state
    for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, devices):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(cached)
    current = torch.autocast_increment_nesting()
    while current != depth:
        current = torch.autocast_decrement_nesting() if current > depth else torch.autocast_increment_nesting()
    if depth == 0:
        torch.clear_autocast_cache()


def attention_state() -> tuple[Any, ...]:
    flags = [getattr(_C, f"_get_{kernel}_sdp_enabled")() for kernel in _ATTENTION_KERNELS]
    return tuple(_C._get_sdp_priority_order()), _C._get_math_sdp_allow_fp16_bf16_reduction(), *flags


def set_attention_state(state: tuple[Any, ...]) -> None:
    _C._set_sdp_priority_order(list(state[0]))
    _C._set_math_sdp_allow_fp16_bf16_reduction(state[1])
    for kernel, enabled in zip(_ATTENTION_KERNELS, state[2:]):
        getattr(_C, f"_set_sdp_use_{kernel}")(enabled)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hide this thread's `saved_tensors_hooks`, which expect real tensors."""
    hidden = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        hidden.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(hidden):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_foreign_saved_tensor_hooks() -> bool:
    """Whether hooks are on, other than those of PyTorch's own checkpointing and offloading."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and not str(getattr(hooks[0], "__module__", "")).startswith("torch.")


def is_schema_part(cls: type) -> bool:
    return cls in (_C.FunctionSchema, _C.Argument, _C._AliasInfo)


def is_binding(cls: type) -> bool:
    """Whether a builtin function with a `__self__` of this class is a free function bound by pybind11."""
    return cls.__name__ == "PyCapsule" or cls.__name__.startswith("pybind11_detail_function_record")


def is_native_enum(cls: type) -> bool:
    return type(cls).__name__ == "pybind11_type" and hasattr(cls, "__entries")


def has_torch_dispatch(cls: type) -> bool:
    return getattr(cls, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been written, or -1 for an inference tensor, which does not count."""
    with without_torch_function():
        return -1 if tensor.is_inference() else tensor._version


def is_fake_class(cls: type) -> bool:
    return issubclass(cls, FakeTensor)


def tensor_hooks(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple((tensor._post_accumulate_grad_hooks or {}).values())
