"""The once-a-step update of delayed scales."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from firesteel.float8.casts import Cast, is_usable, reduce_amax
from firesteel.float8.config import DelayedScalingConfig
from firesteel.float8.module import Float8Module
from firesteel.float8.stored_scales import delayed_scale, world
from firesteel.torch_private.float8 import copy_each


def get_float8_layers(model: nn.Module) -> list[Float8Module]:
    """The layers that have delayed scales."""
    return [layer for layer in model.modules() if isinstance(layer, Float8Module) and layer._plan.delayed_roles]


def sync_on_step(model: nn.Module, optimizer: Optimizer) -> RemovableHandle:
    """Sync delayed scales after each step of `optimizer`, for a loop that a trainer owns. `.remove()` ends it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # A trainer's wrapper runs no hooks.
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")

    def sync(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if layers := get_float8_layers(model):  # so that a script can change its recipe and keep this call
            sync_float8_amax_and_scale_history(model, layers)

    return optimizer.register_step_post_hook(sync)


@torch.no_grad()
def sync_float8_amax_and_scale_history(
    model: nn.Module,
    fp8_layers: Iterable[Float8Module] | None = None,
    *,
    group: "torch.distributed.ProcessGroup | None" = None,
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
    batches: dict[tuple[Cast, DelayedScalingConfig, torch.device], list[tuple[Float8Module, str]]] = {}
    for layer in layers:
        for role in layer._plan.delayed_roles:
            device = layer.scale_buffer(f"fp8_amax_{role}").device
            rule = (layer._plan.roles[role].first, layer.config.delayed_scaling_config, device)
            batches.setdefault(rule, []).append((layer, role))

    if not torch.compiler.is_compiling():
        for slots in batches.values():
            _mend(slots)

    device = next(iter(batches))[2]
    amaxes = torch.cat([torch.cat(_buffers(slots, "amax")).to(device) for slots in batches.values()])
    amaxes = reduce_amax(amaxes, world() if group is None else (group.group_name,))
    parts = amaxes.split([len(slots) for slots in batches.values()])
    for ((cast, config, device), slots), part in zip(batches.items(), parts):
        _update(slots, part.to(device).unsqueeze(1), cast, config)

    if not torch.compiler.is_compiling():
        _note_unmeasured([layer for layer in layers if not layer.amax_and_scale_synced])
    for layer in layers:
        layer.is_amax_initialized = layer.is_amax_initialized or not layer.amax_and_scale_synced
        layer.amax_and_scale_synced = True


def _mend(slots: list[tuple[Float8Module, str]]) -> None:
    """Finds buffers that were cast or overwritten. Values are read only on a CPU, where that waits for nothing."""
    buffers = [*_buffers(slots, "scale"), *_buffers(slots, "amax_history")]
    is_sound = all(buffer.dtype == torch.float32 for buffer in buffers)
    if is_sound and buffers[0].is_cpu:
        is_sound = bool(is_usable(torch.cat(buffers[: len(slots)])).all() & torch.cat(buffers).isfinite().all())
    if not is_sound:
        for layer in dict.fromkeys(layer for layer, _ in slots):
            layer.mend_scales()


def _note_unmeasured(layers: list[Float8Module]) -> None:
    """A role goes on measuring its scale until a step gives it a usable amax. After that, nothing is read here."""
    slots = [
        (layer, role)
        for layer in layers
        for role in layer._plan.delayed_roles
        if role in layer._unmeasured_roles or not layer.is_amax_initialized
    ]
    histories = _buffers(slots, "amax_history")
    if not slots or histories[0].is_meta:
        return
    filled = torch.stack([history.any().to(histories[0].device) for history in histories]).tolist()
    empty = {slot for slot, is_filled in zip(slots, filled) if not is_filled}
    for layer, _ in slots:
        layer._unmeasured_roles = tuple(role for role in layer._plan.delayed_roles if (layer, role) in empty)


def _buffers(slots: list[tuple[Float8Module, str]], kind: str) -> list[Tensor]:
    return [layer.scale_buffer(f"fp8_{kind}_{role}") for layer, role in slots]


def _update(slots: list[tuple[Float8Module, str]], amax: Tensor, cast: Cast, config: DelayedScalingConfig) -> None:
    histories, scales = _buffers(slots, "amax_history"), _buffers(slots, "scale")
    history = torch.stack(histories)
    history, usable = torch.where(is_usable(history), history, 0.0), is_usable(amax)
    # An empty history is first seeded with the amax that the first step measured and used.
    newest = torch.where(history[:, :1] > 0, history[:, :1], amax)
    shifted = torch.cat([amax, newest, history[:, 1:]], 1)[:, : config.history_len]
    effective = shifted.amax(1, keepdim=True) if config.scale_fn_name == "max" else amax
    scale = torch.where(usable, delayed_scale(effective, cast, config), torch.stack(scales))
    copy_each(histories, torch.where(usable, shifted, history).unbind())
    copy_each(scales, scale.unbind())
    copy_each(_buffers(slots, "amax"), torch.zeros_like(amax).unbind())
