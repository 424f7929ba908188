"""Weights that FSDP2 all-gathers as float8."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firesteel.float8.casts import Cast, Groups, amax_of, reduce_amax, scale_and_cast, scale_for
from firesteel.float8.float8_tensor import Float8Tensor
from firesteel.float8.sharding import is_dtensor, sharding_groups
from firesteel.torch_private.float8 import (
    OpOverload,
    local_shard,
    no_torch_function,
    parameters_of,
    tree_map_only,
    wrapper_like,
    written_arguments,
)

aten = torch.ops.aten

# What FSDP and DTensor do to a parameter on its way to being a shard.
_KEEP_WRAPPER = {
    *(aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default, aten._pin_memory.default),
    *(aten.empty_like.default, aten.new_zeros.default, aten.new_empty.default),
    *(aten.slice.Tensor, aten.view.default, aten.as_strided.default, aten.split.Tensor),
}


class Float8GatheredWeight(Tensor):
    """A high-precision weight, or a shard of one, that FSDP2 casts to float8 before it all-gathers it."""

    _tensor: Tensor
    _known: dict[str, Tensor]  # A precomputed scale. Views share this, and a write through any of them empties it.

    __torch_function__ = no_torch_function

    def __new__(cls, tensor: Tensor, known: dict[str, Tensor] | None = None) -> Self:
        self = wrapper_like(cls, tensor, tensor.dtype)
        self._tensor = tensor
        self._known = {} if known is None else known
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Float8GatheredWeight({self._tensor})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_tensor"], None

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: None, outer_size: object, outer_stride: object
    ) -> Tensor:
        return Float8GatheredWeight(inner["_tensor"])

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        written = written_arguments(op, args, kwargs or {})
        for target in written:
            if isinstance(target, cls):
                target._known.clear()
        plain_args, plain_kwargs = tree_map_only(cls, lambda weight: weight._tensor, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if len(written) == 1 and isinstance(result, Tensor):
            return written[0]
        if op in _KEEP_WRAPPER:
            return tree_map_only(Tensor, lambda part: cls(part, args[0]._known if op.is_view else None), result)
        return result

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        uses, shard = module._plan.weight, self._tensor
        groups = sharding_groups(module.weight)
        if uses.is_stored:
            # FSDP calls this with gradients off, so only the layer can tell whether the amax should be recorded.
            module._gathered_weight_amax = amax_of(shard)
            scale = module.stored_scale("weight", False, groups).for_tensor(shard).clone()
        elif "scale" in self._known:
            scale = self._known["scale"].to(shard.device)
        else:
            scale = scale_for(reduce_amax(amax_of(shard), groups), uses.dtype, uses.first.rounding)
        data = scale_and_cast(shard, scale, uses.dtype).view(torch.uint8)  # As bytes: gloo rejects float8 dtypes.
        if shard.shape[1] == outer_size[1]:
            data = F.pad(data, (0, 0, 0, -(-outer_size[0] // mesh.size()) - shard.shape[0]))
        elif mesh.size() > 1:
            raise NotImplementedError("float8 all-gather needs weights that FSDP shards along their first dimension")
        return (data,), (scale.reshape(()), uses.dtype, module.config.emulate)

    def fsdp_post_all_gather(
        self, all_gather_outputs: tuple[Tensor], metadata: Any, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Float8Tensor, tuple[Tensor]] | None:
        scale, dtype, emulate = metadata
        if out is not None:
            vars(local_shard(out))["_scale"] = scale
            return None
        (data,) = all_gather_outputs
        return Float8Tensor(data.view(dtype), scale, param_dtype, emulate), (data,)


def without_gather_wrapper(weight: Tensor) -> Tensor:
    """The same values and memory as an ordinary tensor or DTensor, so that checkpoints name no class of ours."""
    shard = local_shard(weight)
    if not isinstance(shard, Float8GatheredWeight):
        return weight
    if not is_dtensor(weight):
        return shard._tensor
    mesh, placements = weight.device_mesh, weight.placements
    return type(weight).from_local(shard._tensor, mesh, placements, shape=weight.shape, stride=weight.stride())


@torch.no_grad()
def precompute_float8_dynamic_scale_for_fsdp(module: nn.Module) -> None:
    """Find the scales of all float8-gathered weights with one collective, instead of one for each weight.

    Call it after the optimizer's step. A scale is dropped when its weight changes, so a missed call costs only time.
    """
    by_groups: dict[Groups, list[tuple[Cast, Float8GatheredWeight]]] = {}
    for layer in module.modules():
        weight = parameters_of(layer).get("weight")
        if weight is not None and isinstance(shard := local_shard(weight), Float8GatheredWeight):
            if not (uses := vars(layer)["_plan"].weight).is_stored:
                by_groups.setdefault(sharding_groups(weight), []).append((uses.first, shard))
    for groups, shards in by_groups.items():
        amaxes = reduce_amax(torch.stack([amax_of(shard._tensor).float() for _, shard in shards]), groups)
        for (cast, shard), amax in zip(shards, amaxes):
            shard._known["scale"] = scale_for(amax, cast.dtype, cast.rounding)


torch.serialization.add_safe_globals([Float8GatheredWeight])
