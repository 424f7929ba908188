"""What a trace runs in place of FSDP2's hooks, so that a sharded model is one graph. The interpreter runs this file.

A call of a sharded module gathers all its parameters in one collective, runs on them, and puts the shards back. The
gather's gradient is one reduce-scatter. `passes/saving.py` repeats the gather in the backward pass, and
`passes/overlap.py` moves both kinds apart from their waits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firesteel.torch_private import distributed as private
from firesteel.torch_private.float8 import all_gather_rows, parameters_of, tree_map_only

_ALIGNMENT = 16  # bytes


def call_gathered(
    module: nn.Module, settings: tuple[Any, ...], is_root: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`settings` are those of `private.sharding_of`."""
    names, param_dtype, reduce_dtype, output_dtype, casts_inputs, reshards = settings
    places = [[(module.get_submodule(path), name) for path, name in aliases] for aliases in names]
    shards: list[Any] = [parameters_of(owner)[name] for (owner, name), *_ in places]
    gather = functools.partial(_gathered, module, places, shards, param_dtype, reduce_dtype)
    # Like FSDP2, keep the root's parameters for the backward pass, which needs them first.
    gathered = (
        [] if not shards else gather() if reshards is False or (is_root and reshards is None) else regathered(gather)
    )
    if casts_inputs:
        args, kwargs = _cast((args, kwargs), param_dtype)
    try:
        _install(places, gathered)
        return _cast(module.forward(*args, **kwargs), output_dtype)
    finally:
        _install(places, shards)


def regathered(gather: Any) -> Any:
    """Under a trace, marks what `gather` records to be repeated in the backward pass."""
    return gather()


def _install(places: list[list[tuple[nn.Module, str]]], tensors: Any) -> None:
    for aliases, tensor in zip(places, tensors):
        for owner, name in aliases:
            parameters_of(owner)[name] = tensor


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree) if dtype else tree


def _gathered(module: nn.Module, places: Any, shards: list[Any], param_dtype: Any, reduce_dtype: Any) -> Any:
    mesh, local = shards[0].device_mesh, [shard.to_local() for shard in shards]
    parts: list[Tensor] = []
    finishers: list[Callable[[Tensor], Tensor] | None] = []
    with torch.no_grad():
        for ((owner, _), *_), shard, own in zip(places, shards, local):
            dtype = param_dtype if param_dtype and shard.is_floating_point() else shard.dtype
            if hasattr(own, "fsdp_pre_all_gather"):  # FSDP2's protocol for a tensor that is gathered in another form
                details = shard.shape, shard.stride(), owner, private.precision_policy(module)
                is_detailed = own.fsdp_pre_all_gather.__code__.co_argcount > 2
                (part,), metadata = own.fsdp_pre_all_gather(mesh, *(details if is_detailed else ()))
                finishers.append(functools.partial(_finish, own, metadata, dtype))
            else:
                part = own.detach().to(dtype)
                finishers.append(None)
            parts.append(part)
    group = mesh.size(), mesh.get_group().group_name
    return _Gather.apply((parts, finishers, [shard.shape[0] for shard in shards]), group, reduce_dtype, *local)


def _finish(shard: Any, metadata: Any, dtype: torch.dtype, whole: Tensor) -> Tensor:
    return shard.fsdp_post_all_gather((whole,), metadata, dtype)[0]


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor


class _Gather(torch.autograd.Function):
    """From each rank's rows of some parameters to the whole parameters. The last ranks may have fewer rows."""

    @staticmethod
    def forward(ctx: Any, what: Any, group: tuple[int, str], reduce_dtype: Any, *local: Tensor) -> tuple[Tensor, ...]:
        (parts, finishers, lengths), ranks = what, group[0]
        ctx.set_materialize_grads(False)
        ctx.settings = group, reduce_dtype, [(own.shape[0], own.dtype) for own in local]
        parts = [_with_rows(part, -(-rows // ranks)) for part, rows in zip(parts, lengths)]
        pieces = [part.reshape(-1).view(torch.uint8) for part in parts]
        sizes = [piece.shape[0] + -piece.shape[0] % _ALIGNMENT for piece in pieces]
        flat = all_gather_rows(torch.cat([*map(_with_rows, pieces, sizes)]), *group)
        results = []
        for columns, piece, part, rows, finish in zip(
            flat.view(ranks, -1).split(sizes, 1), pieces, parts, lengths, finishers
        ):
            whole = columns[:, : piece.shape[0]].view(part.dtype).reshape(-1, *part.shape[1:])[:rows]
            results.append(finish(whole) if finish else whole)
        ctx.mark_non_differentiable(*[result for result, own in zip(results, local) if not own.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (ranks, name), reduce_dtype, shards = ctx.settings
        given = {place: grad for place, grad in enumerate(grads) if grad is not None}
        results: list[Tensor | None] = [None] * len(grads)
        if given:
            blocks = [
                _with_rows(grad, grad.shape[0] + -grad.shape[0] % ranks).reshape(ranks, -1) for grad in given.values()
            ]
            flat = torch.cat(blocks, 1).view(-1)
            mean = private.reduce_scatter(flat.to(reduce_dtype or flat.dtype) / ranks, ranks, name)
            for (place, grad), part in zip(given.items(), mean.split([block.shape[1] for block in blocks])):
                rows, dtype = shards[place]
                results[place] = part.view(-1, *grad.shape[1:])[:rows].to(dtype)
        return None, None, None, *results
