"""Tensor-parallel styles whose all-gathers carry float8. They need one scale per tensor.

PyTorch's own styles work with every recipe, and gather in high precision.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from firesteel.float8.casts import amax_of, reduce_amax, scale_and_cast, scale_for
from firesteel.float8.config import Uses
from firesteel.float8.float8_tensor import Float8Tensor
from firesteel.float8.module import Float8Module, autocast_input
from firesteel.float8.sharding import row_major, sharding_groups
from firesteel.float8.stored_scales import StoredScale
from firesteel.torch_private.float8 import PREPARE_INPUT, all_gather_rows

__all__ = ["Float8ColwiseParallel", "Float8RowwiseParallel", "PrepareFloat8ModuleInput"]


def _is_gather(tensor: DTensor, source: Sequence[Placement], target: Sequence[Placement]) -> bool:
    """Whether the move is an all-gather of equal shards."""
    if len(source) != 1 or not source[0].is_shard() or not target[0].is_replicate():
        return False
    return tensor.shape[cast(Shard, source[0]).dim] % tensor.device_mesh.size() == 0


def _stored_scale(layer: Float8Module, role: str, tensor: DTensor) -> StoredScale | None:
    if not layer._plan.roles[role].is_stored:
        return None
    return layer.stored_scale(role, layer.begin_recording(), sharding_groups(tensor))


def _gather(tensor: DTensor, uses: Uses, stored: StoredScale | None) -> DTensor:
    """Cast every shard with the same scale, then gather the bytes."""
    mesh, shard, dim = tensor.device_mesh, tensor.to_local(), cast(Shard, tensor.placements[0]).dim
    assert uses.first is not None
    if stored is not None:
        scale = stored.for_tensor(shard)
    else:
        scale = scale_for(reduce_amax(amax_of(shard), sharding_groups(tensor)), uses.dtype, uses.first.rounding)
    data = scale_and_cast(shard, scale, uses.dtype).contiguous().view(torch.uint8)
    data = all_gather_rows(data, mesh.size(), mesh.get_group().group_name)
    if dim != 0:
        data = torch.cat(data.chunk(mesh.size()), dim)
    whole = Float8Tensor(data.view(uses.dtype), scale, tensor.dtype)
    return DTensor.from_local(whole, mesh, (Replicate(),), shape=tensor.shape, stride=row_major(tensor.shape))


class _GatherInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, uses: Uses, stored: StoredScale | None) -> DTensor:
        ctx.placements = x.placements
        return _gather(x, uses, stored)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None]:
        return grad.redistribute(placements=ctx.placements), None, None


class _ScatterOutput(torch.autograd.Function):
    """Reduce and scatter in high precision; in backward, gather the gradient in float8."""

    @staticmethod
    def forward(
        ctx: Any, output: DTensor, placements: Sequence[Placement], uses: Uses, stored: StoredScale | None
    ) -> DTensor:
        ctx.settings = placements, uses, stored
        return output.redistribute(placements=placements)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None, None]:
        placements, uses, stored = ctx.settings
        return _gather(grad.redistribute(placements=placements), uses, stored), None, None, None


def _prepare_input(
    x: Tensor, mesh: DeviceMesh, given: Sequence[Placement], wanted: Sequence[Placement], layer: Float8Module
) -> DTensor:
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, given, run_check=False)
    if _is_gather(x, x.placements, wanted):
        return _GatherInput.apply(autocast_input(x), layer._plan.input, _stored_scale(layer, "input", x))
    return x if x.placements == tuple(wanted) else x.redistribute(placements=wanted)


def _checked(layer: nn.Module, role: str, style: object) -> Float8Module:
    if not isinstance(layer, Float8Module):
        raise ValueError(f"{type(style).__name__} needs a float8 layer, not {type(layer).__name__}: convert it first")
    if not layer._plan.roles[role].is_tensorwise:
        raise ValueError(f"{type(style).__name__} needs one scale per tensor: use PyTorch's style for this recipe")
    return layer


class Float8ColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` that gathers a sharded input in float8."""

    @staticmethod
    def _prepare_input_fn(
        given: Sequence[Placement],
        wanted: Sequence[Placement],
        layer: Float8Module,
        inputs: Sequence[Tensor],
        mesh: DeviceMesh,
    ) -> DTensor:
        return _prepare_input(inputs[0], mesh, given, wanted, layer)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _checked(module, "input", self)
        return super()._apply(module, device_mesh)


class Float8RowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` that gathers the gradient of a sharded output in float8."""

    @staticmethod
    def _prepare_output_fn(
        wanted: Sequence[Placement], use_local: bool, layer: Float8Module, output: DTensor, mesh: DeviceMesh
    ) -> Tensor:
        # A bias takes its gradient from the unquantised one, which must then be what is gathered.
        if layer.bias is None and output.placements[0].is_partial() and _is_gather(output, wanted, (Replicate(),)):
            stored = _stored_scale(layer, "grad_output", output)
            output = _ScatterOutput.apply(output, wanted, layer._plan.grad_output, stored)
        elif output.placements != wanted:
            output = output.redistribute(placements=wanted)
        return output.to_local() if use_local else output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _checked(module, "grad_output", self)
        return super()._apply(module, device_mesh)


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """`PrepareModuleInput` that casts and gathers, once, an input that feeds only float8 layers.

    The cast is that of the layer named `fwd_config_submodule_fqn`, by default the module's first float8 layer.
    """

    def __init__(
        self, *, float8_dtype: torch.dtype | None = None, fwd_config_submodule_fqn: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.float8_dtype = float8_dtype
        self.fwd_config_submodule_fqn = fwd_config_submodule_fqn

    def _prepare_for(
        self, layer: Float8Module, x: Tensor, mesh: DeviceMesh, given: Placement | None, wanted: Placement | None
    ) -> object:
        if given is None:
            return x
        prepared = _prepare_input(x, mesh, (given,), (wanted or given,), layer)
        return prepared.to_local() if self.use_local_output else prepared

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if self.fwd_config_submodule_fqn is None:
            found = next((child for child in module.modules() if isinstance(child, Float8Module)), module)
        else:
            found = module.get_submodule(self.fwd_config_submodule_fqn)
        layer = _checked(found, "input", self)
        if self.float8_dtype not in (None, layer._plan.input.dtype):
            raise ValueError(f"float8_dtype is {self.float8_dtype}, but the layer casts to {layer._plan.input.dtype}")
        # One style may serve many modules, so each gets a copy that knows its layer.
        bound = copy.copy(self)
        setattr(bound, PREPARE_INPUT, partial(self._prepare_for, layer))
        return PrepareModuleInput._apply(bound, module, device_mesh)
