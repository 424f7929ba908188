"""PyTorch's global and thread-local settings, by the names of their getters, and why none makes a segment stale.

A program that calls a getter itself is guarded on the answer if `capture` has a handler for it, and otherwise breaks
the graph. This table is about what operators consult without being asked.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import _C


def _names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# Guarded by `capture.modes`: on entry to every segment, or as soon as a trace depends on them.
GUARDED = _names(
    "is_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device",
    "is_anomaly_enabled is_anomaly_check_nan_enabled _is_tracing _get_tracing_state",
    "_get_deterministic_algorithms _get_deterministic_fill_uninitialized_memory",
    "_get_mkldnn_enabled _get_cudnn_enabled _get_cudnn_deterministic",
    # Each of these is another way to read the float32 precision of some back end.
    "_get_fp32_precision_getter _get_float32_matmul_precision _get_cublas_allow_tf32 _get_cudnn_allow_tf32",
    "_is_any_autocast_enabled is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled",
    "is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype",
    "_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled _get_cudnn_sdp_enabled",
    "_get_overrideable_sdp_enabled _get_sdp_priority_order _get_math_sdp_allow_fp16_bf16_reduction",
    "_get_torch_function_state _is_torch_function_enabled _is_torch_function_all_disabled",
    "_is_torch_function_mode_enabled _get_function_stack_at _get_dispatch_mode _get_dispatch_stack_at",
)
# Read on each call by what runs the graph: PyTorch's kernels, its thread pool and its autograd engine. Generated
# kernels have no such choice: they are deterministic on the CPU, and never reduce the precision of a sum.
READ_WHEN_RUN = _names(
    "get_num_threads get_num_interop_threads _is_multithreading_enabled _is_grad_layout_enforcement_enabled",
    "_get_deterministic_algorithms_warn_only _get_mkldnn_deterministic _get_nnpack_enabled _get_onednn_allow_tf32",
    "_get_cudnn_benchmark _get_cudnn_depthwise_kernel _get_miopen_immediate _get_fa3_sdp_enabled _get_qengine",
    "_get_blas_preferred_backend _get_linalg_preferred_backend _get_rocm_fa_preferred_backend",
    "_get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation _get_cpu_allow_fp16_reduced_precision_reduction",
    "_get_sm_carveout_experimental _get_graph_exec_group _is_default_mobile_cpu_allocator_set",
)
# They change no value that a graph computes.
WITHOUT_EFFECT = _names(
    # Only warnings, or the way in which autograd finds the same gradient.
    "_get_warnAlways _get_backcompat_broadcast_warn _get_backcompat_keepdim_warn _get_autograd_fallback_mode",
    "_is_view_replay_enabled",
    # Only inside a level of forward-mode autodiff, where nothing is compiled.
    "_is_fwd_grad_enabled",
    # Only TorchScript, and devices whose tensors are not captured.
    "_get_graph_executor_optimize _get_version_calculator_flag",
    "is_autocast_ipu_enabled is_autocast_xla_enabled get_autocast_ipu_dtype get_autocast_xla_dtype",
    # Only whether DTensor accepts a plain tensor; a trace that it refuses is not kept.
    "_get_dtensor_allow_implicit_replication",
)

_precision = _C._get_fp32_precision_getter
fills_empty_tensors = _C._get_deterministic_fill_uninitialized_memory
is_profiling = _C._autograd._profiler_enabled
anomaly_mode = _C.is_anomaly_enabled


@functools.cache
def kernel_settings(cuda: bool) -> dict[str, Callable[[], Any]]:
    """What decides the operators that PyTorch decomposes a call into, or the kernel that is chosen for one."""
    settings: dict[str, Callable[[], Any]] = {
        "the use of oneDNN": _C._get_mkldnn_enabled,
        "the float32 precision of CPU matrix products": functools.partial(_precision, "mkldnn", "matmul"),
        "the float32 precision of CPU convolutions": functools.partial(_precision, "mkldnn", "conv"),
    }
    if cuda:
        settings |= {
            "the default tensor type's device": _C._get_default_device,
            "the use of cuDNN": _C._get_cudnn_enabled,
            "cuDNN's deterministic mode": _C._get_cudnn_deterministic,
            **{
                f"the float32 precision of CUDA's {kind}": functools.partial(_precision, "cuda", kind)
                for kind in ("matmul", "conv", "rnn")
            },
        }
    return settings


def float32_precisions() -> tuple[str, ...]:
    return tuple([_precision(library, kind) for library in ("mkldnn", "cuda") for kind in ("matmul", "conv")])


def reduces_float32(kind: str) -> bool:
    """Whether the user lets the CPU compute a float32 "matmul" or "conv" in a narrower format."""
    return _precision("mkldnn", kind) not in ("none", "ieee")


def checks_for_nan() -> bool:
    """Whether the autograd engine looks for NaN in the result of every node."""
    return _C.is_anomaly_enabled() and _C.is_anomaly_check_nan_enabled()


def skips_autograd() -> bool:
    """Whether this thread is below autograd, as inside an operator's kernel or in inference mode."""
    return _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)


_AUTOGRAD = _C.DispatchKey.AutogradFunctionality


def tracking_views() -> Any:
    """A context for `__torch_dispatch__`, in which views and writes count although the dispatcher is past that."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)
