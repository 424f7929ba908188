"""The once-a-step update of delayed scales."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from firesteel.float8.casts import Cast, reduce_amax
from firesteel.float8.config import DelayedScalingConfig
from firesteel.float8.module import Float8Module
from firesteel.float8.stored_scales import delayed_scale, world
from firesteel.torch_private.float8 import copy_each


def get_float8_layers(model: nn.Module) -> list[Float8Module]:
    """The layers that have delayed scales."""
    return [layer for layer in model.modules() if isinstance(layer, Float8Module) and layer._plan.delayed_roles]


@torch.no_grad()
def sync_float8_amax_and_scale_history(
    model: nn.Module, fp8_layers: Iterable[Float8Module] | None = None, *, group: Any = None
) -> None:
    """Move this step's amaxes into the histories, and derive the next step's scales. Call it after backward.

    One collective takes the largest amaxes across `group`, by default all ranks. An amax that is zero, infinite or
    NaN, like that of a layer which did not run, leaves its history and its scale as they were.
    """
    layers = get_float8_layers(model) if fp8_layers is None else list(fp8_layers)
    if not layers:
        warnings.warn("sync_float8_amax_and_scale_history found no layer with delayed scaling", stacklevel=3)
        return

    # Scales that follow the same rule are updated together.
    batches: dict[tuple[Any, ...], list[tuple[Float8Module, str]]] = {}
    for layer in layers:
        for role in layer._plan.delayed_roles:
            device = layer.scale_buffer(f"fp8_amax_{role}").device
            rule = (layer._plan.roles[role].first, layer.config.delayed_scaling_config, device)
            batches.setdefault(rule, []).append((layer, role))

    device = next(iter(batches))[2]
    amaxes = torch.cat([torch.cat(_buffers(slots, "amax")).to(device) for slots in batches.values()])
    amaxes = reduce_amax(amaxes, world() if group is None else (group.group_name,))
    parts = amaxes.split([len(slots) for slots in batches.values()])
    for ((cast, config, device), slots), part in zip(batches.items(), parts):
        _update(slots, part.to(device).unsqueeze(1), cast, config)

    for layer in layers:
        layer.is_amax_initialized = layer.is_amax_initialized or not layer.amax_and_scale_synced
        layer.amax_and_scale_synced = True


def _buffers(slots: list[tuple[Float8Module, str]], kind: str) -> list[Tensor]:
    return [layer.scale_buffer(f"fp8_{kind}_{role}") for layer, role in slots]


def _update(slots: list[tuple[Float8Module, str]], amax: Tensor, cast: Cast, config: DelayedScalingConfig) -> None:
    histories, scales = _buffers(slots, "amax_history"), _buffers(slots, "scale")
    history = torch.stack(histories)
    usable = (amax > 0) & (amax < math.inf)
    # An empty history is first seeded with the amax that the first step measured and used.
    newest = torch.where(history[:, :1] > 0, history[:, :1], amax)
    shifted = torch.cat([amax, newest, history[:, 1:]], 1)[:, : config.history_len]
    effective = shifted.amax(1, keepdim=True) if config.scale_fn_name == "max" else amax
    scale = torch.where(usable, delayed_scale(effective, cast, config), torch.stack(scales))
    copy_each(histories, torch.where(usable, shifted, history).unbind())
    copy_each(scales, scale.unbind())
    copy_each(_buffers(slots, "amax"), torch.zeros_like(amax).unbind())
