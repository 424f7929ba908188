"""PyTorch's modes and flags, and the markers that models use to talk to a compiler."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import modes, twins
from firesteel.capture.breaks import TORCH_FOLDER, Break, title
from firesteel.capture.heap import Effect
from firesteel.capture.natives.distributed import bound_in_cpp
from firesteel.capture.natives.stdlib import query
from firesteel.capture.natives.table import Args, Handler, Kwargs, members, native, python
from firesteel.core import markers
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def uses(setting: modes.Setting | None) -> Handler:
    def handler(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
        with contextlib.nullcontext() if setting is None else tracer.modes.using(setting):
            return tracer.heap.fresh(tracer.real(function, *tracer.plain(args), **kwargs))

    return handler


_AUTOCAST = [
    *[f"{verb}_autocast_{device}dtype" for verb in ("get", "set") for device in ("", "cpu_", "gpu_")],
    *[f"{verb}_autocast_{device}enabled" for verb in ("is", "set") for device in ("", "cpu_", "cache_")],
    *"autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache".split(),
]
_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_ATTENTION = [f"_get_{kernel}_sdp_enabled _set_sdp_use_{kernel}" for kernel in _KERNELS]

native("torch.is_grad_enabled", "torch._C._set_grad_enabled")(uses(modes.GRAD))
native(*[f"torch.{name}" for name in _AUTOCAST], "torch._C._is_any_autocast_enabled")(uses(modes.AUTOCAST))
native(*members("torch._C", " ".join(_ATTENTION) + " _get_sdp_priority_order _set_sdp_priority_order"))(
    uses(modes.ATTENTION)
)
native(
    *members("torch._C", "_get_torch_function_state _set_torch_function_state"),
    *members("torch._C", "_is_torch_function_enabled _is_torch_function_all_disabled"),
)(uses(modes.OVERRIDES))
# Every segment is guarded on these, or they never change.
native(
    *members("torch", "get_default_dtype is_inference_mode_enabled"),
    *members("torch._C", "_get_deterministic_algorithms _is_tracing _get_tracing_state _is_autocast_available"),
    *members("torch._C", "_are_functorch_transforms_active _len_torch_dispatch_stack _get_privateuse1_backend_name"),
    *members("torch._C", "_autocast_supported_devices _log_api_usage_once"),
)(uses(None))
native(
    *members("torch", "get_num_threads is_anomaly_enabled is_anomaly_check_nan_enabled"),
    *members("torch._C", "_get_mkldnn_enabled _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic"),
    *members("torch._C", "_get_cudnn_allow_tf32 _get_cublas_allow_tf32 _get_float32_matmul_precision"),
    *members("torch._C", "_get_deterministic_algorithms_warn_only _get_default_device"),
    *members("torch._C", "_accelerator_getAccelerator _cuda_getDevice _cuda_isCurrentStreamCapturing"),
    *members("torch._C", "_cuda_getDeviceCount _get_warnAlways _get_cpu_capability"),
    *members("torch._C", "_get_fp32_precision_getter _get_deterministic_fill_uninitialized_memory"),
    "torch._C._autograd._profiler_enabled",
)(query)
python("torch.cuda", "is_available device_count current_device get_device_capability is_bf16_supported")(query)
python("firesteel.torch_private.float8", "observed")(query)
python("torch.cuda.graphs", "is_current_stream_capturing")(query)
python("torch.accelerator", "is_available current_accelerator")(query)
python("torch.distributed", "is_available")(query)
python("torch.distributed.distributed_c10d", "is_initialized get_rank get_world_size")(query)
python("torch.overrides", "get_default_nowrap_functions")(query)


@native("builtins.*", "torch._C.*", "pybind11_builtins.pybind11_type.__getattribute__")
def enum_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The methods of PyTorch's C++ enums and the fields of operator schemas have no names to be listed by."""
    if function.__name__ == "" and len(args) == 1 and private.is_schema_part(type(args[0])):
        return tracer.observe(function, *args)
    if function.__name__ == "__getattribute__" and isinstance(args[0], type):
        return tracer.observe(getattr, *args)
    is_method = function.__name__.startswith("__") or function.__name__ in ("", "name")
    if not is_method or not any(private.is_native_enum(type(arg)) for arg in args[:2]):
        return bound_in_cpp(tracer, function, args, kwargs)
    return tracer.heap.fresh(tracer.real(function, *map(tracer.concrete, args)), Call(function, args))


@python("torch.autograd.grad_mode", "inference_mode.__enter__ inference_mode.__exit__")
def _inference_mode(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The trace enters the mode, so that its fakes are inference tensors. The program marks its results to match."""
    scopes = tracer.modes.scopes
    if function.__name__ == "__exit__":
        tracer.modes.leave_scope(args[0])
        return None
    mode = tracer.read_attribute(args[0], "mode")
    # Autograd can give no result its history while the caller is in inference mode.
    if type(mode) is not bool or (not mode and tracer.modes.inference_on_entry):
        return MISSING
    scopes.append(modes.Scope(args[0], tracer.step()))
    scopes[-1].entered.enter_context(torch.inference_mode(mode))
    return None


@native("torch._C._is_multithreading_enabled")
def _autograd_flag(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`inference_mode` sets this, so inside one the guards, which run outside it, have nothing to check."""
    if any(type(scope.manager) is torch.inference_mode for scope in tracer.modes.scopes):
        return function()
    return query(tracer, function, args, kwargs)


@native("torch._C._is_torch_function_mode_enabled")
def _function_mode_is_on(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.tensors.function_mode_is_on()


@native(*members("torch._C", "_len_torch_function_stack _get_function_stack_at"))
@native(*members("torch._C", "_push_on_torch_function_stack _pop_torch_function_stack"))
def _function_mode_stack(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    stack, name = tracer.modes.function_modes, function.__name__
    if name == "_len_torch_function_stack":
        return len(stack)
    if name == "_get_function_stack_at":
        return tracer.real(stack.__getitem__, tracer.concrete(args[0]))
    return stack.append(args[0]) if name == "_push_on_torch_function_stack" else tracer.real(stack.pop)


@native(*[f"torch._C.DisableTorchFunction{kind}.{how}" for kind in ("", "Subclass") for how in ("__call__", "__new__")])
def _disable_overrides(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls = function if isinstance(function, type) else function.__self__
    return Call(twins.OverridesOff, (cls.__name__ == "DisableTorchFunctionSubclass",))


@native("torch.device.__enter__", "torch.device.__exit__")
def _device_context(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.enter_device if function.__name__ == "__enter__" else twins.exit_device, args[:1])


@python("torch.autograd.profiler", "record_function.__enter__ record_function.__exit__")
def _profiler_label(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A label means nothing once its operators are fused."""
    if function.__name__ == "__exit__":
        tracer.modes.leave_scope(args[0])
        return None
    tracer.modes.scopes.append(modes.Scope(args[0], tracer.step()))
    return args[0]


def _called_from(tracer: Tracer, folder: str) -> bool:
    caller = tracer.caller()
    return caller is not None and caller.code.co_filename.startswith(folder)


@python("torch.compiler", "is_compiling is_dynamo_compiling")
def _is_compiling(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    # Optimizers answer True with float32 step arithmetic, which rounds otherwise than their eager code.
    if _called_from(tracer, os.path.join(TORCH_FOLDER, "optim")):
        return False
    if _called_from(tracer, os.path.join(TORCH_FOLDER, "nn", "attention")):  # or `flex_attention` would start Dynamo
        return True
    return function.__name__ == "is_compiling" or not _called_from(tracer, TORCH_FOLDER)


@python("torch.compiler", "is_exporting")
def _is_exporting(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.exporting


@python("torch.nn.modules.lazy", "LazyModuleMixin._infer_parameters")
def _initialise_lazy_module(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise Break("unsupported-tensor", "a lazy module makes its parameters, once", silent=True)


@python("firesteel.core.markers", "graph_break")
@python("torch._dynamo.decorators", "graph_break")
def _graph_break(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if _called_from(tracer, TORCH_FOLDER):
        return None
    raise Break("explicit-break", "graph_break() is called")


@python("firesteel.core.markers", "disable.<locals>.disabled")
@python("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn")
@python("torch._compile", "_disable_dynamo.<locals>.inner")
def _disabled(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    wrapped = _free_variable(tracer, function, "fn")
    if str(getattr(wrapped, "__module__", "")).startswith("torch.") and function.__globals__ is not vars(markers):
        return Call(wrapped, args, kwargs)
    raise Break("disabled-function", f"{title(wrapped)} is marked to run uncompiled")


def inline_compiled(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A compiled function that is called from compiled code becomes part of its caller's graph."""
    return Call(tracer.read_attribute(_free_variable(tracer, function, "dispatcher"), "function"), args, kwargs)


@python("torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper")
def _compiled_by_torch(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(_free_variable(tracer, function, "fn"), args, kwargs)


def _free_variable(tracer: Tracer, function: Any, name: str) -> Any:
    cells = tracer.read_field(function, "__closure__")
    return tracer.read_cell(cells[function.__code__.co_freevars.index(name)])


@python("firesteel.core.markers", "mark_dynamic")
@python("torch._dynamo.decorators", "mark_dynamic maybe_mark_dynamic mark_static mark_static_address")
def _mark(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Marks matter on inputs, so they are set on the real tensor, if there is one to outlive the graph."""
    if args and not tracer.is_placeholder(args[0]) and function.__name__ in ("mark_dynamic", "maybe_mark_dynamic"):
        tracer.heap.effects.append(Effect(Call(function, args, kwargs), writes=True, step=tracer.step()))
    return None
