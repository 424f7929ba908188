"""What is cast to float8, and how: the configuration classes and the named recipes."""

import enum
import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from firesteel.float8.casts import FORMAT_MAX, MX_BLOCK, WHOLE, Cast

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass
class Float8TypeConfig:
    """The default formats, under torchao's names."""

    e4m3_dtype = E4M3
    e5m2_dtype = E5M2


type_config = Float8TypeConfig()
e4m3_dtype, e5m2_dtype = E4M3, E5M2


class _Choice(enum.Enum):
    """It can also be looked up by another library's member with the same value."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls(value.value) if isinstance(value, enum.Enum) else None


class ScalingType(_Choice):
    """Where a cast's scale comes from."""

    DYNAMIC = "dynamic"
    DISABLED = "disabled"
    DELAYED = "delayed"
    STATIC = "static"


class ScalingGranularity(_Choice):
    """Which values share a scale."""

    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"
    BLOCKWISE = "blockwise"
    MX = "mx"


class Float8LinearRecipeName(_Choice):
    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"
    DELAYED = "delayed"
    BLOCKWISE = "blockwise"
    MXFP8 = "mxfp8"

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if isinstance(value, enum.Enum):
            return super()._missing_(value)
        raise ValueError(f"unknown float8 recipe {value!r}: choose from {', '.join(name.value for name in cls)}")


@dataclass(frozen=True)
class CastConfig:
    """How one operand of one product is cast. `target_dtype=None` means e5m2 for gradients, and e4m3 otherwise."""

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None
    static_scale: Any = None  # A number or a one-element tensor, kept as a float.

    def __post_init__(self) -> None:
        object.__setattr__(self, "scaling_type", ScalingType(self.scaling_type))
        object.__setattr__(self, "scaling_granularity", ScalingGranularity(self.scaling_granularity))
        if self.target_dtype is not None and self.target_dtype not in FORMAT_MAX:
            raise ValueError(f"target_dtype must be a float8 dtype, not {self.target_dtype}")
        tensorwise = self.scaling_granularity is ScalingGranularity.TENSORWISE
        if self.scaling_type is not ScalingType.DYNAMIC and not tensorwise:
            raise ValueError(f"{self.scaling_granularity.value} scales must be dynamic, not {self.scaling_type.value}")
        if (self.scaling_type is ScalingType.STATIC) != (self.static_scale is not None):
            raise ValueError("give static_scale if, and only if, scaling_type is ScalingType.STATIC")
        if self.static_scale is not None:
            object.__setattr__(self, "static_scale", float(self.static_scale))
            if not 0 < self.static_scale < math.inf:
                raise ValueError(f"static_scale must be positive and finite, not {self.static_scale}")


@dataclass(frozen=True)
class Float8GemmConfig:
    """`use_fast_accum` lets a GPU accumulate a product at reduced precision. It changes nothing on a CPU."""

    use_fast_accum: bool = False


@dataclass(frozen=True)
class DelayedScalingConfig:
    """How a history of amaxes becomes a scale: `format's max / amax / 2**margin`."""

    history_len: int = 16
    scale_fn_name: str = "max"
    margin: int = 0

    def __post_init__(self) -> None:
        if self.history_len < 1:
            raise ValueError(f"history_len must be at least 1, not {self.history_len}")
        if self.scale_fn_name not in ("max", "most_recent"):
            raise ValueError(f"scale_fn_name must be 'max' or 'most_recent', not {self.scale_fn_name!r}")


# For each tensor, the field for its first use and the field for its second.
USES = {
    "input": ("cast_config_input", "cast_config_input_for_grad_weight"),
    "weight": ("cast_config_weight", "cast_config_weight_for_grad_input"),
    "grad_output": ("cast_config_grad_output", "cast_config_grad_output_for_grad_weight"),
}
_PRODUCTS = {
    "output": ("cast_config_input", "cast_config_weight"),
    "grad_input": ("cast_config_grad_output", "cast_config_weight_for_grad_input"),
    "grad_weight": ("cast_config_grad_output_for_grad_weight", "cast_config_input_for_grad_weight"),
}
_STORED = (ScalingType.DELAYED, ScalingType.STATIC)


@dataclass(frozen=True)
class Float8LinearConfig:
    """The casts of a linear layer's three products. Each `_for_` field defaults to the field before it."""

    cast_config_input: CastConfig = CastConfig()
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = CastConfig()
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = CastConfig()
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = Float8GemmConfig(use_fast_accum=True)
    gemm_config_grad_input: Float8GemmConfig = Float8GemmConfig()
    gemm_config_grad_weight: Float8GemmConfig = Float8GemmConfig()
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False  # Ignored: operands are always padded where a device needs it.
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False  # Ignored, as in torchao.
    round_scales_to_power_of_2: bool = False
    delayed_scaling_config: DelayedScalingConfig = DelayedScalingConfig()
    mx_rounding: str = "rceil"

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, adopted(getattr(self, field.name)))
        for role, (first_field, second_field) in USES.items():
            first = getattr(self, first_field)
            second = getattr(self, second_field) or first
            first = replace(first, target_dtype=first.target_dtype or (E5M2 if role == "grad_output" else E4M3))
            second = replace(second, target_dtype=second.target_dtype or first.target_dtype)
            if first.target_dtype != second.target_dtype:
                raise ValueError(f"both casts of {role} must have the same target_dtype")
            if first != second and (first.scaling_type in _STORED or second.scaling_type in _STORED):
                raise ValueError(f"{role} has a delayed or static scale, so both its casts must be the same")
            object.__setattr__(self, first_field, first)
            object.__setattr__(self, second_field, second)
        for product, operands in _PRODUCTS.items():
            _check_operands(product, *(getattr(self, operand) for operand in operands))
        if self.mx_rounding not in ("rceil", "floor"):
            raise ValueError(f"mx_rounding must be 'rceil' or 'floor', not {self.mx_rounding!r}")
        if self.enable_fsdp_float8_all_gather and not Plan(self).weight.is_tensorwise:
            raise ValueError("enable_fsdp_float8_all_gather needs one scale for the whole weight, in both its casts")

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> "Float8LinearConfig":
        """The configuration of a named recipe. Change its other fields with `dataclasses.replace`."""
        return _RECIPES[Float8LinearRecipeName(recipe_name).value]

    def describe(self) -> str:
        """The name of the recipe with these casts, else "static" or "custom"."""
        casts = [field for pair in USES.values() for field in pair]
        for name, recipe in _RECIPES.items():
            if all(getattr(self, field) == getattr(recipe, field) for field in casts):
                return name
        return "static" if all(getattr(self, field).static_scale for field in casts) else "custom"


def adopted(config: Any) -> Any:
    """Our form of a configuration that has the name and fields of one of ours, as torchao's do. Else the argument."""
    for cls in (Float8LinearConfig, CastConfig, Float8GemmConfig):
        if type(config).__name__ == cls.__name__ and is_dataclass(config) and not isinstance(config, cls):
            given = {field.name: getattr(config, field.name) for field in fields(config)}
            if unknown := given.keys() - {field.name for field in fields(cls)}:
                raise TypeError(f"this {cls.__name__} has fields that firesteel lacks: {', '.join(sorted(unknown))}")
            return cls(**given)
    return config


def _check_operands(product: str, left: CastConfig, right: CastConfig) -> None:
    if (left.scaling_type is ScalingType.DISABLED) != (right.scaling_type is ScalingType.DISABLED):
        raise ValueError(f"the operands of the {product} product must both be float8, or both be disabled")
    kinds = {left.scaling_granularity, right.scaling_granularity}
    if len(kinds) > 1 and kinds & {ScalingGranularity.BLOCKWISE, ScalingGranularity.MX}:
        raise ValueError(f"one operand of the {product} product is scaled in blocks, so the other must be scaled alike")


class Uses:
    """The casts of one tensor in its two products; None leaves it in high precision."""

    def __init__(self, config: Float8LinearConfig, role: str) -> None:
        first, second = (getattr(config, field) for field in USES[role])
        self.scaling_type: ScalingType = first.scaling_type
        self.dtype: torch.dtype = first.target_dtype
        self.static_scale: float | None = first.static_scale
        self.is_stored = first.scaling_type in _STORED
        self.first = _cast_of(config, first, role)
        self.second = _cast_of(config, second, role)
        # The products contract different dimensions, so one cast serves both only if its groups are square.
        self.is_shared = self.first == self.second and (self.first is None or len(set(self.first.block)) == 1)
        self.is_tensorwise = self.is_shared and self.first is not None and self.first.block == (WHOLE, WHOLE)


class CastPlan:
    """A configuration, worked out once into what a layer needs at every call."""

    def __init__(self, config: Float8LinearConfig) -> None:
        self.input = Uses(config, "input")
        self.weight = Uses(config, "weight")
        self.grad_output = Uses(config, "grad_output")
        self.roles = {role: getattr(self, role) for role in USES}
        self.delayed_roles = [role for role, uses in self.roles.items() if uses.scaling_type is ScalingType.DELAYED]
        self.emulate = config.emulate
        self.fast_output = config.gemm_config_output.use_fast_accum
        self.fast_grad_input = config.gemm_config_grad_input.use_fast_accum
        self.fast_grad_weight = config.gemm_config_grad_weight.use_fast_accum


Plan = CastPlan  # Pickled layers may name it so.


def _cast_of(config: Float8LinearConfig, cast: CastConfig, role: str) -> Cast | None:
    if cast.scaling_type is ScalingType.DISABLED or cast.target_dtype is None:
        return None
    block = {
        ScalingGranularity.TENSORWISE: (WHOLE, WHOLE),
        ScalingGranularity.AXISWISE: (1, WHOLE),
        ScalingGranularity.BLOCKWISE: (128 if role == "weight" else 1, 128),
        ScalingGranularity.MX: (1, MX_BLOCK),
    }[cast.scaling_granularity]
    if cast.scaling_granularity is ScalingGranularity.MX:
        return Cast(cast.target_dtype, block, config.mx_rounding)
    return Cast(cast.target_dtype, block, "power_of_2" if config.round_scales_to_power_of_2 else "none")


def _uniform(cast: CastConfig) -> Float8LinearConfig:
    return Float8LinearConfig(cast_config_input=cast, cast_config_weight=cast, cast_config_grad_output=cast)


def _in_e4m3(granularity: ScalingGranularity) -> Float8LinearConfig:
    return _uniform(CastConfig(scaling_granularity=granularity, target_dtype=E4M3))


_ROWWISE = replace(_in_e4m3(ScalingGranularity.AXISWISE), round_scales_to_power_of_2=True)
_RECIPES = {
    "tensorwise": Float8LinearConfig(),
    "rowwise": _ROWWISE,
    "rowwise_with_gw_hp": replace(
        _ROWWISE,
        cast_config_weight_for_grad_input=CastConfig(),
        cast_config_input_for_grad_weight=CastConfig(ScalingType.DISABLED),
        cast_config_grad_output_for_grad_weight=CastConfig(ScalingType.DISABLED),
    ),
    "delayed": _uniform(CastConfig(ScalingType.DELAYED)),
    "blockwise": _in_e4m3(ScalingGranularity.BLOCKWISE),
    "mxfp8": _in_e4m3(ScalingGranularity.MX),
}
