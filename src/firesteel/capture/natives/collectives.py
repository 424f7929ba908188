"""The collectives of `torch.distributed` that write their arguments."""

from __future__ import annotations

import inspect
import json
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import Break
from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.core.collectives import COLLECTIVE
from firesteel.torch_private import distributed as private

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

# Each writes its first argument, except `gather`, which writes its second.
_FUNCTIONS = """
    all_reduce reduce broadcast all_gather all_gather_single all_gather_into_tensor gather scatter
    reduce_scatter reduce_scatter_single reduce_scatter_tensor all_to_all all_to_all_single
"""


def _describe(group: Any) -> str | None:
    """The name of a group that this rank is in."""
    found = torch.distributed.group.WORLD if group is None else group
    return found.group_name if found is not None and private.is_process_group(type(found)) else None


def _reduction_name(op: object) -> str | None:
    members = torch.distributed.ReduceOp.RedOpType.__members__
    return next(
        (name for name, member in members.items() if op is member or type(op) is type(member) and op == member), None
    )


@python("torch.distributed.distributed_c10d", _FUNCTIONS)
def _collective(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, given = function.__name__, tracer.real(inspect.signature(function).bind, *args, **kwargs).arguments

    def refusal(reason: str) -> Break:
        return Break("native-call", f"torch.distributed.{name} {reason}")

    if tracer.concrete(given.pop("async_op", False)):
        raise refusal("returns a handle to work in progress")
    if (group := tracer.observe(_describe, given.pop("group", None), exact=True)) is None or tracer.exporting:
        raise refusal("is called in an export, or without a process group that this rank is in")
    tensors: list[Any] = []

    def plain(arg: Any) -> Any:
        if values.is_tensor(arg):
            fake = tracer.tensors.fake(arg)
            if tracer.tensors.is_wrapper(fake) or tracer.tensors.overriding((arg,)):
                raise refusal("is given a tensor subclass")
            if fake.requires_grad and torch.is_grad_enabled():
                raise refusal("is given a tensor that requires grad, and has no gradient")
            tensors.append(fake)
            return {"tensor": len(tensors) - 1}
        if type(arg) in (list, tuple):
            return [*map(plain, tracer.heap.contents(arg))]
        if (known := tracer.concrete(arg)) is None or type(known) is int:
            return known
        if (op := tracer.observe(_reduction_name, known, exact=True)) is None:
            raise refusal(f"is given a {type(known).__name__}")
        return {"op": op}

    target = "gather_list" if name == "gather" else next(iter(given))
    arguments = {target: plain(given.pop(target, None))}
    written = len(tensors)
    arguments.update({parameter: plain(arg) for parameter, arg in given.items()})
    return tracer.tensors.call(_record, (tuple(tensors), written, name, json.dumps(arguments), group), {})


def _record(tensors: tuple[torch.Tensor, ...], written: int, *call: str) -> None:
    for tensor, result in zip(tensors, COLLECTIVE(tensors, written, *call)):
        tensor.copy_(result)
