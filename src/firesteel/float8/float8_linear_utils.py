"""Conversion under the names that torchao and float8_experimental give it."""

import copy
import enum
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from firesteel.float8.config import Float8LinearConfig, Float8LinearRecipeName
from firesteel.float8.conversion import Filter, convert, convert_to_float8_training
from firesteel.float8.float8_dynamic_linear import Float8DynamicLinear
from firesteel.float8.float8_linear import Float8Linear
from firesteel.float8.sync import get_float8_layers, sync_float8_amax_and_scale_history

__all__ = [
    "LinearType",
    "_auto_filter_for_recipe",
    "convert_to_float8_training",
    "filter_out_small_unaligned_layers",
    "get_float8_layers",
    "get_float8_linear",
    "linear_requires_sync",
    "swap_linear_with_float8_linear",
    "sync_float8_amax_and_scale_history",
]


class LinearType(enum.Enum):
    DELAYED = enum.auto()
    DYNAMIC = enum.auto()


def get_float8_linear(
    linear_type: LinearType, linear_ref: nn.Linear, emulate: bool = False, use_activation_hooks: bool = False
) -> Float8Linear:
    """A float8 layer with a copy of `linear_ref`'s parameters."""
    cls = Float8Linear if linear_requires_sync(linear_type) else Float8DynamicLinear
    return cls.from_float(copy.deepcopy(linear_ref), emulate=emulate)


def linear_requires_sync(linear_type: LinearType) -> bool:
    return linear_type is LinearType.DELAYED


def swap_linear_with_float8_linear(
    module: nn.Module,
    module_cls: type[Float8Linear],
    *,
    skip_fqn_list: list[str] | None = None,
    emulate: bool = False,
    use_activation_hooks: bool = False,
    linear_layer_filter: Callable[[nn.Linear], bool] | None = None,
) -> nn.Module:
    """Convert every `nn.Linear` to `module_cls`, in place. A skipped name covers everything under it."""
    skipped = tuple(f"{name}." for name in skip_fqn_list or ())

    def keep(layer: nn.Module, name: str) -> bool:
        if not isinstance(layer, nn.Linear) or f"{name}.".startswith(skipped):
            return False
        return linear_layer_filter is None or linear_layer_filter(layer)

    config = replace(Float8LinearConfig.from_recipe_name(module_cls._default_recipe), emulate=emulate)
    return convert(module, keep, config, linear_class=module_cls)


def _is_aligned(layer: nn.Linear) -> bool:
    return layer.in_features % 16 == 0 and layer.out_features % 16 == 0


def filter_out_small_unaligned_layers(size_limit: int) -> Callable[[nn.Linear], bool]:
    return lambda layer: _is_aligned(layer) and min(layer.in_features, layer.out_features) >= size_limit


def _auto_filter_for_recipe(recipe: Float8LinearRecipeName | str, filter_fqns: list[str]) -> Filter:
    """torchao's filter: it keeps the aligned `nn.Linear`s that are large enough to gain on an H100."""
    one_scale = Float8LinearRecipeName(recipe) in (Float8LinearRecipeName.TENSORWISE, Float8LinearRecipeName.DELAYED)

    def keep(layer: nn.Module, name: str) -> bool:
        if not isinstance(layer, nn.Linear) or not _is_aligned(layer) or any(part in name for part in filter_fqns):
            return False
        inputs, outputs = layer.in_features, layer.out_features
        if one_scale:
            return inputs > 4096 or outputs > 1024
        return outputs > 2048 and inputs > 1024 and (outputs > 4096 or inputs > 2048)

    return keep
