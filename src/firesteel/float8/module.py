"""What every float8 layer has: a configuration, the buffers that it calls for, and one float8 product."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from firesteel.float8 import checkpoints
from firesteel.float8.autograd import UNSPLIT, Float8Product, Split
from firesteel.float8.casts import Groups
from firesteel.float8.config import CastPlan, Float8LinearConfig, ScalingType, adopted
from firesteel.float8.float8_tensor import Float8Tensor, ToFloat8
from firesteel.float8.sharding import is_dtensor, sharded_product
from firesteel.float8.stored_scales import FirstScale, StoredScale, unusable_buffers, warn_of_unusable, world
from firesteel.torch_private.float8 import buffers_of, local_shard

Layer = TypeVar("Layer", bound=nn.Module)


class Float8Module(nn.Module):
    """A module that multiplies by one weight in float8, with `float8_linear`. It owns the scales, not the weight."""

    _observer: Callable[..., None] | None = None  # Set while a diagnosis runs.
    _gathered_weight_amax: Tensor | None = None  # Of this rank's shard, when FSDP casts the weight for us.
    _unmeasured_roles: tuple[str, ...] = ()  # Those with no history after the first step, such as when it overflowed.

    def __init__(self, config: Float8LinearConfig | None = None) -> None:
        nn.Module.__init__(self)
        self.configure(config or Float8LinearConfig())

    def configure(self, config: Float8LinearConfig, device: torch.device | None = None) -> None:
        if not isinstance(config := adopted(config), Float8LinearConfig):
            raise TypeError(f"config must be a Float8LinearConfig, not {config!r}: see from_recipe_name")
        self.config = config
        self._plan = CastPlan(config)
        self.reset_scales(device)

    def reset_scales(self, device: torch.device | None = None) -> None:
        """Forget every amax, so that the next step is a first step."""
        self.is_amax_initialized = False
        self.amax_and_scale_synced = True
        self._unmeasured_roles = ()
        for name, value in self._initial_scales().items():
            if name in buffers_of(self) and device is None:
                self.scale_buffer(name).copy_(value)
            else:
                self.register_buffer(name, value.to(device or torch.get_default_device()))

    def mend_scales(self) -> None:
        """Make every buffer float32 again, and forget each scale that cannot be used, with a warning."""
        buffers, initial = self.scale_buffers(), self._initial_scales()
        for name, buffer in buffers.items():
            if buffer.dtype != torch.float32:
                buffers_of(self)[name] = buffers[name] = buffer.float()
        for role in self._plan.roles:
            if unusable := unusable_buffers(buffers, role):
                warn_of_unusable(unusable[0])
                for name in unusable:
                    buffers[name].copy_(initial[name])
                self._unmeasured_roles = tuple(dict.fromkeys((*self._unmeasured_roles, role)))

    def _initial_scales(self) -> dict[str, Tensor]:
        full = functools.partial(torch.full, dtype=torch.float32, device="cpu")
        values = {}
        for role, uses in self._plan.roles.items():
            if uses.scaling_type is ScalingType.STATIC:
                values[f"fp8_static_scale_{role}"] = full((1,), uses.static_scale)
            elif uses.scaling_type is ScalingType.DELAYED:
                values[f"fp8_amax_{role}"] = full((1,), 0.0)
                values[f"fp8_amax_history_{role}"] = full((self.config.delayed_scaling_config.history_len,), 0.0)
                values[f"fp8_scale_{role}"] = full((1,), 1.0)
        return values

    def scale_buffer(self, name: str) -> Tensor:
        """Tensor-parallel styles turn every buffer into a replicated DTensor; scales work on the local copy."""
        return local_shard(buffers_of(self)[name])

    def scale_buffers(self) -> dict[str, Tensor]:
        return {name: self.scale_buffer(name) for name in self._initial_scales()}

    def float8_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear(x, weight, bias)`, with all three products in float8."""
        x = autocast_input(x)
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise RuntimeError(f"this layer takes {weight.shape[1]} features, but its input has shape {tuple(x.shape)}")
        if is_dtensor(weight):
            result = sharded_product(self._local_product, x, weight)
        else:
            result = self._local_product(x, weight, UNSPLIT)
        return result if bias is None else result + bias.to(result.dtype)

    def _local_product(self, x: Tensor, weight: Tensor, split: Split) -> Tensor:
        plan = self._plan
        has_grad = torch.is_grad_enabled()
        is_matrix = x.dim() == 2
        rows = x if is_matrix else x.flatten(0, -2) if x.dim() > 2 else x.unsqueeze(0)
        left, right, grad_scale = rows, weight, None
        tokens, outputs, inputs = split
        recording = self.begin_recording() if plan.delayed_roles else False
        if plan.input.is_stored:
            left = self._cast("input", rows, self.stored_scale("input", recording, tokens + inputs))
        if plan.weight.is_stored:
            right = self._cast("weight", weight, self.stored_scale("weight", recording, outputs + inputs))
        if plan.grad_output.is_stored:
            grad_scale = self.stored_scale("grad_output", recording, tokens + outputs)
        result = Float8Product.apply(left, right, plan, grad_scale, split, has_grad)
        if self._observer is not None:
            self._observer(self, rows, weight, result)
        return result if is_matrix else result.view(*x.shape[:-1], weight.shape[0])

    def begin_recording(self) -> bool:
        """Whether this call belongs to a training step, whose amaxes count. Evaluation leaves no trace."""
        if not (self.training and torch.is_grad_enabled()):
            return False
        self.amax_and_scale_synced = False
        return True

    def stored_scale(self, role: str, recording: bool, groups: Groups = ()) -> StoredScale:
        """The delayed or static scale for a tensor that is split across `groups`."""
        uses = self._plan.roles[role]
        if uses.static_scale is not None:
            return StoredScale(self.scale_buffer(f"fp8_static_scale_{role}"))
        step_amax = self.scale_buffer(f"fp8_amax_{role}") if recording else None
        scale = self.scale_buffer(f"fp8_scale_{role}")
        stored = StoredScale(scale, step_amax, role == "weight")
        if not self.is_amax_initialized:
            groups = world() if recording else groups
        elif role not in self._unmeasured_roles and scale.dtype == torch.float32:  # Else it may have overflowed.
            return stored
        return FirstScale(stored, uses.first, self.config.delayed_scaling_config, groups)

    def _cast(self, role: str, tensor: Tensor, stored: StoredScale) -> Tensor:
        if isinstance(tensor, Float8Tensor):
            if role == "weight" and self._gathered_weight_amax is not None:
                stored.record(self._gathered_weight_amax)
            return tensor
        with torch.no_grad():
            scale = stored.for_tensor(tensor)
        return ToFloat8.apply(tensor, scale, self._plan.roles[role].dtype, self._plan.emulate)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Scales follow the module from device to device, but stay float32, and start afresh when they leave `meta`."""
        before = self.scale_buffers()
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = buffers_of(self)[name]
            if old.is_meta:
                self.reset_scales(new.device)
                break
            if new is not old:
                buffers_of(self)[name] = old.to(new.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: buffer.detach() for name, buffer in self.scale_buffers().items()})
        checkpoints.after_saving(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, int], *args: Any
    ) -> None:
        buffers_of(self).update(self.scale_buffers())
        checkpoints.before_loading(self, state_dict, prefix, metadata)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


def autocast_input(x: Tensor) -> Tensor:
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def recast(module: nn.Module, cls: type[Layer]) -> Layer:
    """A twin of `module`, with the same parameters, children, hooks and attributes, whose methods `cls` overrides."""
    twin = _new_instance(cls, type(module))
    vars(twin).update({name: _own(value) for name, value in vars(module).items()})
    return twin


def _own(value: object) -> object:
    return copy.copy(value) if isinstance(value, dict | set) else value


def _new_instance(cls: Any, original: Any) -> Any:
    return object.__new__(cls if issubclass(cls, original) else blend(cls, original))


@functools.cache
def blend(cls: type, original: type) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:  # Pickle cannot find this class by its name.
        return _new_instance, (cls, original), self.__getstate__()

    # transformers picks a module's initialiser, among other things, by looking at its class's name.
    return type(f"Float8{original.__name__}", (cls, original), {"__reduce_ex__": reduce, "__module__": cls.__module__})
