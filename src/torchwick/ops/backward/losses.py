"""The gradients of the loss functions."""

from __future__ import annotations

import torch

from torchwick.ops.losses import MEAN, NONE, class_dim, operands, weighted
from torchwick.ops.movement import contiguous_as
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten, composite, require


def _chained(grad: torch.Tensor, slopes: torch.Tensor, x: torch.Tensor, reduction: int) -> torch.Tensor:
    require(grad.dtype == x.dtype and grad.shape in ((), x.shape) and slopes.shape == x.shape and x.numel())
    return contiguous_as(x, (slopes / x.numel() if reduction == MEAN else slopes) * grad)


@composite(aten.mse_loss_backward.default)
def squared_error_backward(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    return _chained(grad, 2 * torch.sub(*operands(x, target, strides_show=False)), x, reduction)


@composite(aten.huber_loss_backward.default)
def huber_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, delta: float
) -> torch.Tensor:
    require(delta > 0)
    return _chained(grad, torch.sub(*operands(x, target, strides_show=False)).clamp(-delta, delta), x, reduction)


@composite(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> torch.Tensor:
    require(beta > 0)
    return _chained(grad, (torch.sub(*operands(x, target, strides_show=False)) / beta).clamp(-1, 1), x, reduction)


@composite(aten.soft_margin_loss_backward.default)
def soft_margin_backward(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> torch.Tensor:
    odds = torch.mul(*operands(x, target, strides_show=True)).neg().exp()
    return _chained(grad, -target * odds / (odds + 1), x, reduction)


@composite(aten.binary_cross_entropy_backward.default)
def cross_entropy_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, reduction: int = MEAN
) -> torch.Tensor:
    chances, labels = operands(x, target, weight, strides_show=True)
    slopes = (chances - labels) / ((1 - chances) * chances).clamp(min=1e-12)
    return _chained(grad, weighted(slopes, weight), x, reduction)


@composite(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def negative_likelihood_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Each class asks whether it is the target. Unlike a scatter, that fuses with the softmax's gradient."""
    classes = class_dim(x, target, weight)
    require(grad.shape == (target.shape if reduction == NONE else ()) and total_weight.ndim == 0)
    require(grad.dtype == total_weight.dtype == x.dtype and (x.ndim < 4 or x.is_contiguous()))
    counts = (target != ignored).contiguous()
    weight = x.new_ones(x.shape[classes]) if weight is None else weight  # the look-up also checks the targets
    weights = weight.index_select(0, torch.where(counts, target, 0).flatten()).view(target.shape)
    slopes = -(widened(grad) / total_weight if reduction == MEAN else widened(grad)) * weights
    labels = torch.arange(x.shape[classes]).view(-1, *[1] * (x.ndim - classes - 1))
    chosen = torch.where(counts, target, -1).unsqueeze(classes) == labels
    return contiguous_as(x, torch.where(chosen, slopes.unsqueeze(classes), 0))
