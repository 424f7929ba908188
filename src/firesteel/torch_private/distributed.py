"""Recognising PyTorch's distributed classes without importing them."""

import sys
from typing import Any

import torch


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _extends(cls: type, base: Any) -> bool:
    return base is not None and base in cls.__mro__


def is_dtensor(cls: type) -> bool:
    return cls is _loaded("torch.distributed.tensor._api", "DTensor")


def is_placement(cls: type) -> bool:
    """Whether a class is one of PyTorch's own, immutable placements."""
    return hasattr(cls, "is_shard") and cls.__module__ == "torch.distributed.tensor.placement_types"


def is_mesh(cls: type) -> bool:
    return _extends(cls, _loaded("torch.distributed.device_mesh", "DeviceMesh"))


def is_fully_sharded(cls: type) -> bool:
    return _extends(cls, _loaded("torch.distributed.fsdp", "FSDPModule"))


def is_process_group(cls: type) -> bool:
    return _extends(cls, getattr(torch.distributed, "ProcessGroup", None))


def likely_gradient(fake: Any) -> Any:
    """A real DTensor like the gradient that a fake one will probably get, or None if its sizes vary."""
    local = fake._local_tensor
    if not all(type(size) is int for size in (*fake.shape, *local.shape)):
        return None
    replicate = _loaded("torch.distributed.tensor.placement_types", "Replicate")
    placements = [replicate() if where.is_partial() else where for where in fake.placements]
    shard = torch.empty(local.shape, dtype=local.dtype, device=local.device)
    return type(fake).from_local(shard, fake.device_mesh, placements, shape=fake.shape, stride=fake.stride())


def only_fsdp_hooks(module: Any) -> Any:
    """FSDP2's two hooks, if calling the module runs no others; else None."""
    shared = torch.nn.modules.module
    others = (module._backward_hooks, module._backward_pre_hooks, module._forward_hooks_always_called)
    if any(others) or shared._has_any_global_hook():
        return None
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    names = [getattr(hook, "__qualname__", "") for hook in hooks]
    return hooks if names == ["FSDPState._pre_forward", "FSDPState._post_forward"] else None


ACTIVE_DDP = "_active_ddp_module"  # The attribute of DistributedDataParallel that names the one now in its forward.
