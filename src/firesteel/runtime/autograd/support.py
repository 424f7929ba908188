"""What the generated code of a forward or a backward calls when it runs."""

from collections.abc import Callable
from typing import TypeVar

import torch

from firesteel.torch_private import autograd
from firesteel.torch_private.subclasses import plain

T = TypeVar("T")
_AFTER_GRAPH = "_firesteel_after_graph"


def quietly(graph: Callable[..., T], *inputs: object) -> T:
    """Runs a back end's graph with grad mode and autocast off."""
    enabled = torch.is_grad_enabled()
    autograd.set_grad_enabled(False)
    try:
        if not autograd.any_autocast():
            return graph(*inputs)
        with autograd.no_autocast():
            return graph(*inputs)
    finally:
        autograd.set_grad_enabled(enabled)


def _unexpanded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    for dim, step in enumerate(like.stride()):
        if step == 0 and like.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def overwrite(target: torch.Tensor, contents: torch.Tensor) -> None:
    """A write that neither autograd nor the version counter sees."""
    _unexpanded(target.data, target).copy_(_unexpanded(contents, target))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A differentiable copy with the same strides."""
    copy = tensor.clone()
    if copy.stride() != tensor.stride():
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
        _unexpanded(copy, tensor).copy_(_unexpanded(tensor, tensor))
    return copy


def in_mode(inference: bool, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.inference_mode(inference), torch.no_grad():
        return make()


def copy_in_mode(tensor: torch.Tensor, inference: bool) -> torch.Tensor:
    """A copy with the same strides and no history, as an inference tensor or an ordinary one."""
    return in_mode(inference, lambda: snapshot(tensor))


def mark_after_graph(error: BaseException) -> None:
    vars(error)[_AFTER_GRAPH] = True


def raised_after_graph(error: BaseException) -> bool:
    """Whether a forward had done its writes when `error` arose, as in a saved-tensor hook."""
    return bool(vars(error).pop(_AFTER_GRAPH, False))


def versions(*tensors: torch.Tensor) -> list[int]:
    try:
        return [*map(autograd.version_counter, tensors)]
    except RuntimeError:
        return [*map(autograd.version, tensors)]


def check_version(tensor: torch.Tensor, expected: int) -> None:
    try:
        found = autograd.version_counter(tensor)
    except RuntimeError:  # an inference tensor has none
        found = autograd.version(tensor)
    if found != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {found}; expected version {expected} instead."
        )


def conform(grad: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    """A gradient as a plain dense tensor, its dimensions nested in `order`; None means contiguous."""
    if type(grad) is not torch.Tensor:
        grad = plain(grad)
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    if grad.is_conj() or grad.is_neg() or autograd.is_zero_tensor(grad):
        grad = grad.clone()
    if order is None:
        return grad.contiguous()
    return grad.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


CALLED = (quietly, overwrite, snapshot, in_mode, copy_in_mode, mark_after_graph, versions, check_version)
