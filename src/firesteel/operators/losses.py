"""Loss functions and their gradients."""

from typing import Any

import torch
from torch import Tensor

from firesteel.core.registry import decomposition, define

_NO_REDUCTION, _MEAN = 0, 1  # values of the `reduction` argument

define(
    "binary_cross_entropy_with_logits huber_loss huber_loss_backward smooth_l1_loss", from_table=True, dtypes="float"
)
define("nll_loss_forward nll_loss2d_forward", fails_on="index", integers="indices")
define("nll_loss_backward nll_loss2d_backward", integers="indices")
define("nll_loss_forward nll_loss_backward mse_loss mse_loss_backward", inference="miniature")


@decomposition("nll_loss_forward.default nll_loss2d_forward.default", dtypes="indexed")
def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if target.dtype != torch.int64 or x.dim() != target.dim() + 1:
        return NotImplemented
    axis = min(1, x.dim() - 1)
    counted = target != ignore_index
    chosen = torch.where(counted, target, 0)
    losses = -x.gather(axis, chosen.unsqueeze(axis)).squeeze(axis)
    if weight is None:
        shares = counted.to(x.dtype)
    else:
        shares = torch.where(counted, weight.index_select(0, chosen.reshape(-1)).view(chosen.shape), 0)
        losses = losses * shares
    losses = torch.where(counted, losses, 0)
    if reduction == _NO_REDUCTION and x.dim() > 1:
        return losses, x.new_zeros(())
    total = shares.sum()
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


@decomposition("nll_loss_backward.default nll_loss2d_backward.default", dtypes="indexed")
def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Any:
    """Compares each class with the target in place of scattering, so that it fuses with the softmax's backward."""
    if target.dtype != torch.int64 or x.dim() != target.dim() + 1:
        return NotImplemented
    axis = min(1, x.dim() - 1)
    along_classes = [x.shape[axis]] + [1] * (x.dim() - axis - 1)
    classes = torch.arange(x.shape[axis], device=x.device).view(along_classes)
    grad = -(grad / total if reduction == _MEAN else grad)
    if reduction == _NO_REDUCTION:
        grad = grad.unsqueeze(axis)
    if weight is not None:
        grad = grad * weight.view(along_classes)
    return torch.where(classes == torch.where(target == ignore_index, -1, target).unsqueeze(axis), grad, 0)


@decomposition("mse_loss.default", dtypes="float")
def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    squares = (x - target) ** 2
    return squares if reduction == _NO_REDUCTION else squares.mean() if reduction == _MEAN else squares.sum()


@decomposition("mse_loss_backward.default", dtypes="float")
def _mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (2 / x.numel() if reduction == _MEAN else 2) * (x - target) * grad


@decomposition("smooth_l1_loss_backward.default", dtypes="float")
def _smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    if beta == 0:
        return NotImplemented
    slope = ((x - target) / beta).clamp(-1, 1)
    return (slope / x.numel() if reduction == _MEAN else slope) * grad
