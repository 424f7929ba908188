"""A linear layer whose weight is a DTensor runs on its local shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeGuard

from torch import Size, Tensor

from firesteel.float8.autograd import Split
from firesteel.float8.casts import Groups

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    """Without importing `torch.distributed.tensor`, which is slow."""
    return hasattr(tensor, "device_mesh")


def sharding_groups(tensor: Tensor) -> Groups:
    """The process groups across which a DTensor is split; none for any other tensor."""
    if not is_dtensor(tensor):
        return ()
    mesh = tensor.device_mesh
    return tuple(mesh.get_group(i).group_name for i, where in enumerate(tensor.placements) if not where.is_replicate())


def sharded_product(local_product: Callable[[Tensor, Tensor, Split], Tensor], x: Tensor, weight: DTensor) -> Tensor:
    """`x @ weight.T` as a DTensor. The weight stays where it is, and `x` moves if it must."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, DTensor):
        raise RuntimeError(
            "this float8 layer's weight is a DTensor, but its input is not. "
            "Call the module that was given to fully_shard or parallelize_module, not its forward method"
        )
    mesh, last = weight.device_mesh, x.dim() - 1
    tokens: Groups = ()
    outputs: Groups = ()
    inputs: Groups = ()
    # For each mesh dimension, the placements of x, the result, x's gradient and the weight's gradient.
    layouts: list[tuple[Placement, ...]] = []
    for i, (of_x, of_weight) in enumerate(zip(x.placements, weight.placements)):
        group = (mesh.get_group(i).group_name,)
        if of_weight.is_shard(0):
            outputs += group
            layouts.append((Replicate(), Shard(last), Partial(), of_weight))
        elif of_weight.is_shard(1):
            inputs += group
            layouts.append((Shard(last), Partial(), Shard(last), of_weight))
        elif not of_weight.is_replicate():
            raise NotImplementedError(f"a float8 layer's weight cannot have the placement {of_weight}")
        elif of_x.is_shard() and not of_x.is_shard(last):
            tokens += group
            layouts.append((of_x, of_x, of_x, Partial()))
        else:
            layouts.append((Replicate(),) * 4)
    wanted, of_result, of_grad_x, of_grad_weight = zip(*layouts)
    if x.placements != wanted:
        x = x.redistribute(mesh, wanted)
    local_x, local_weight = x.to_local(grad_placements=of_grad_x), weight.to_local(grad_placements=of_grad_weight)
    result = local_product(local_x, local_weight, (tokens, outputs, inputs))
    shape = (*x.shape[:-1], weight.shape[0])
    return DTensor.from_local(result, mesh, of_result, shape=Size(shape), stride=row_major(shape))


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return tuple(strides)
