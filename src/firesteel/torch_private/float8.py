"""The private PyTorch names that the float8 library needs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OpOverload", "tree_leaves", "tree_map_only"]

assert_async = torch._assert_async
copy_each = torch._foreach_copy_
no_torch_function: Any = torch._C._disabled_torch_function_impl
scaled_mm = torch._scaled_mm
scaled_grouped_mm = torch._scaled_grouped_mm
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
STATE_METADATA = "_metadata"  # The attribute of a `state_dict` that holds a dict for each module.
PREPARE_INPUT = "_prepare_input_arg"  # The method of `PrepareModuleInput` that converts one argument.
CPU_TAKES_ROW_SCALES = bool(torch.__version__ >= "2.13")

Wrapper = TypeVar("Wrapper", bound=torch.Tensor)


def wrapper_like(cls: type[Wrapper], inner: torch.Tensor, dtype: torch.dtype) -> Wrapper:
    """An instance of a tensor subclass, with the geometry of `inner` and no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(
        cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=dtype, device=inner.device
    )


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The table itself: a write to it calls no hook."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """Unlike `named_children`, with a shared child under each of its names."""
    return module._modules


def observed(function: Callable[[torch.device], int | None], device: torch.device) -> int | None:
    """Asks something of a device. A trace guards the answer, and does not look inside the function."""
    return function(device)


def dispatch_mode_is_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def written_arguments(op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> list[torch.Tensor]:
    """The tensors that this call of an ATen operator writes to."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args), **kwargs)
    names = [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    return tree_leaves([given[name] for name in names if name in given])


def all_reduce_max(tensor: torch.Tensor, group_name: str) -> torch.Tensor:
    """The largest value across a process group, by an operator that a compiler can record."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "max", group_name))


def all_gather_rows(tensor: torch.Tensor, group_size: int, group_name: str) -> torch.Tensor:
    """Every rank's tensor, joined along the first dimension."""
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, group_size, group_name))


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor wraps (`to_local` may give a view of it); any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def exempt_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Tell DistributedDataParallel not to broadcast these buffers of `model`."""
    exempt = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*exempt, *names]
