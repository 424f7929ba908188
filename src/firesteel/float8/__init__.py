"""Float8 for PyTorch models, in eager or compiled: see docs/float8.md and docs/float8-inference.md."""

from firesteel.float8.checkpoints import plain_state_dict
from firesteel.float8.config import (
    CastConfig,
    DelayedScalingConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    ScalingGranularity,
    ScalingType,
)
from firesteel.float8.conversion import (
    conversion_report,
    convert_to_float8_training,
    recommended_filter,
    register_layer_kind,
)
from firesteel.float8.diagnostics import diagnose
from firesteel.float8.float8_dynamic_linear import Float8DynamicLinear
from firesteel.float8.float8_linear import Float8Linear
from firesteel.float8.float8_linear_utils import _auto_filter_for_recipe, swap_linear_with_float8_linear
from firesteel.float8.float8_tensor import Float8Tensor
from firesteel.float8.fsdp_utils import precompute_float8_dynamic_scale_for_fsdp
from firesteel.float8.inference import convert_to_float8_inference
from firesteel.float8.module import Float8Module
from firesteel.float8.sync import sync_float8_amax_and_scale_history, sync_on_step

Float8TrainingTensor = Float8Tensor  # Its name in torchao.

__all__ = [
    "CastConfig",
    "DelayedScalingConfig",
    "Float8DynamicLinear",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "Float8Module",
    "Float8Tensor",
    "Float8TrainingTensor",
    "ScalingGranularity",
    "ScalingType",
    "_auto_filter_for_recipe",
    "conversion_report",
    "convert_to_float8_inference",
    "convert_to_float8_training",
    "diagnose",
    "plain_state_dict",
    "precompute_float8_dynamic_scale_for_fsdp",
    "recommended_filter",
    "register_layer_kind",
    "swap_linear_with_float8_linear",
    "sync_float8_amax_and_scale_history",
    "sync_on_step",
]
