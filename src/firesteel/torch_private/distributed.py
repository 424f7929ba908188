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


def sharding_of(module: Any) -> tuple[Any, ...] | str:
    """What FSDP2 does around a call of the module, as plain data; or why a graph cannot do the same.

    It is the (submodule, attribute) names of each parameter, the dtypes of parameters, reductions and outputs, whether
    inputs are cast, and `reshard_after_forward`.
    """
    state = module._get_fsdp_state()
    policy, groups = state._mp_policy, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    dtypes = policy.param_dtype, policy.reduce_dtype or policy.param_dtype, policy.output_dtype
    if only_fsdp_hooks(module) is None or len(groups) > 1:
        return "has other hooks too, or is sharded in a list or on several meshes"
    if (group := groups[0]) is None:
        return (), *dtypes, policy.cast_forward_inputs, None
    if not group.is_sharded:
        return "still holds gathered parameters: call its reshard method"
    if not group.reduce_grads or group.gradient_divide_factor is not None or group._all_reduce_hook is not None:
        return "has its own way to reduce gradients"
    if getattr(group, "reduce_scatter_unused_params", False) or type(group.offload_policy).__name__ != "OffloadPolicy":
        return "offloads its parameters, or reduces unused ones"
    if any(each.sharded_param.device_mesh.ndim != 1 or each.fsdp_placement.dim != 0 for each in group.fsdp_params):
        return "is sharded on a mesh of several dimensions, or not by rows"
    paths = {inner: path for path, inner in module.named_modules()}
    names = tuple(
        tuple(zip(map(paths.get, (info.module, *info.shared_modules)), (info.param_name, *info.shared_param_names)))
        for info in (each._module_info for each in group.fsdp_params)
    )
    reshards = None if state._auto_reshard_after_forward else group.post_forward_mesh_info is not None
    return names, *dtypes, policy.cast_forward_inputs, reshards


def holds_sharded_modules(module: torch.nn.Module) -> bool:
    return any(is_fully_sharded(type(inner)) for inner in module.modules() if inner is not module)


def precision_policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def process_group(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def reduce_scatter(tensor: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.reduce_scatter_tensor(tensor, "sum", ranks, group))
