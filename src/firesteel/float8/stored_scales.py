"""Scales that live in a layer's buffers: delayed ones, which follow a history of amaxes, and static ones."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from firesteel.float8.casts import (
    Cast,
    Groups,
    ScaledMatrix,
    amax_of,
    is_usable,
    reduce_amax,
    scale_and_cast,
    scale_for,
)
from firesteel.float8.config import DelayedScalingConfig
from firesteel.torch_private.float8 import assert_async

_FORGOTTEN_SYNC = (
    "a float8 layer's weight changed, but its delayed scales were not updated: "
    "call sync_float8_amax_and_scale_history(model) once a step, after backward"
)


class ForgottenSyncError(AssertionError, RuntimeError):
    """A new step began on delayed scales that the last step left behind."""


def world() -> Groups:
    group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    return () if group is None else (group.group_name,)


def delayed_scale(amax: Tensor, cast: Cast, config: DelayedScalingConfig) -> Tensor:
    scale = scale_for(amax, cast.dtype, cast.rounding)
    return scale * 2.0**-config.margin if config.margin else scale


def unusable_buffers(buffers: dict[str, Tensor], role: str) -> list[str]:
    """The names of a role's scale and history, if the scale is zero, infinite or NaN, or the history is not finite."""
    static, scale, history = (f"fp8_{kind}_{role}" for kind in ("static_scale", "scale", "amax_history"))
    if static in buffers:
        return [] if buffers[static].is_meta or is_usable(buffers[static]) else [static]
    if scale not in buffers or history not in buffers or buffers[scale].is_meta:
        return []
    is_sound = is_usable(buffers[scale]) and (is_usable(buffers[history]) | (buffers[history] == 0)).all()
    # A scale that has no history behind it is the initial one, unless the history was flushed to zero.
    return [] if is_sound and (buffers[history].any() or buffers[scale] == 1) else [scale, history]


def warn_of_unusable(name: str) -> None:
    remedy = "the configured scale is used" if "static" in name else "it is measured again at the next step"
    warnings.warn(
        f"the float8 scale {name}, or its history, is zero, infinite or NaN, as after a cast to float16: {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


class StoredScale:
    """The scale for one cast. If `step_amax` is given, the cast also leaves its amax there for the next sync."""

    def __init__(self, scale: Tensor, step_amax: Tensor | None = None, is_weight: bool = False) -> None:
        self.scale = scale.float()
        self.step_amax = step_amax
        self.is_weight = is_weight

    def for_tensor(self, tensor: Tensor) -> Tensor:
        if self.step_amax is not None:
            self.record(amax_of(tensor))
        return self.scale

    def operand(self, matrix: Tensor, dtype: torch.dtype) -> ScaledMatrix:
        scale = self.for_tensor(matrix)
        return ScaledMatrix(scale_and_cast(matrix, scale, dtype), scale.reciprocal())

    def record(self, amax: Tensor) -> None:
        if self.step_amax is None:
            return
        if self.is_weight:
            _check_same_step(self.step_amax, amax)
        torch.maximum(self.step_amax, amax, out=self.step_amax)  # Harmless to repeat, as checkpointing does.


class FirstScale(StoredScale):
    """A delayed scale with no history yet, which is therefore measured from the tensor on every rank of `groups`."""

    def __init__(self, stored: StoredScale, cast: Cast, config: DelayedScalingConfig, groups: Groups) -> None:
        super().__init__(stored.scale, stored.step_amax, stored.is_weight)
        self.cast = cast
        self.config = config
        self.groups = groups

    def for_tensor(self, tensor: Tensor) -> Tensor:
        amax = amax_of(tensor)
        self.record(amax)
        return delayed_scale(reduce_amax(amax, self.groups), self.cast, self.config)


def _check_same_step(recorded: Tensor, amax: Tensor) -> None:
    """A layer may run any number of times between syncs, but only on the same weight.

    Comparing the weight's amaxes tells accumulation from a forgotten sync with no counter for a compiler to guard.
    """
    changed = is_usable(recorded) & (recorded != amax.to(recorded.dtype))
    if torch.compiler.is_compiling() or type(changed) is not Tensor or changed.device.type != "cpu":
        assert_async(~changed, _FORGOTTEN_SYNC)
    elif changed:
        raise ForgottenSyncError(_FORGOTTEN_SYNC)
