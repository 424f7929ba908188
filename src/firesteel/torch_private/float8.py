"""The private PyTorch names that the float8 library needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

assert_async = torch._assert_async
copy_each = torch._foreach_copy_
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
scaled_mm = torch._scaled_mm
CPU_TAKES_ROW_SCALES = bool(torch.__version__ >= "2.13")


def dispatch_mode_is_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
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
    model._ddp_params_and_buffers_to_ignore = [*exempt, *names]
