"""Loss functions."""

from __future__ import annotations

import torch

from torchwick.ops import primitives
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten, composite, require

NONE, MEAN, SUM = range(3)  # PyTorch's numbers for the reductions


def operands(
    x: torch.Tensor, target: torch.Tensor, *weights: torch.Tensor | None, strides_show: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each loss has its own habits about mixed dtypes, and about strides wherever they show in its result."""
    given = [x, target, *(weight for weight in weights if weight is not None)]
    require(x.shape == target.shape and all(part.dtype == x.dtype for part in given))
    require(not strides_show or all(part.is_contiguous() for part in given))
    return widened(x), widened(target)


def _reduced(losses: torch.Tensor, x: torch.Tensor, reduction: int) -> torch.Tensor:
    require(losses.shape == x.shape and reduction in (NONE, MEAN, SUM))
    losses = losses.to(x.dtype)  # eager stores them before it reduces them
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def weighted(losses: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return losses if weight is None else losses * weight


@composite(aten.mse_loss.default)
def squared_error(x: torch.Tensor, target: torch.Tensor, reduction: int = MEAN) -> torch.Tensor:
    return _reduced(torch.sub(*operands(x, target, strides_show=reduction == NONE)).square(), x, reduction)


@composite(aten.huber_loss.default)
def huber(x: torch.Tensor, target: torch.Tensor, reduction: int = MEAN, delta: float = 1.0) -> torch.Tensor:
    require(delta > 0)
    gap = torch.sub(*operands(x, target, strides_show=reduction == NONE)).abs()
    return _reduced(torch.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), x, reduction)


@composite(aten.smooth_l1_loss.default)
def smooth_l1(x: torch.Tensor, target: torch.Tensor, reduction: int = MEAN, beta: float = 1.0) -> torch.Tensor:
    require(beta >= 0)
    gap = torch.sub(*operands(x, target, strides_show=reduction == NONE)).abs()
    return _reduced(torch.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), x, reduction)


@composite(aten.soft_margin_loss.default)
def soft_margin(x: torch.Tensor, target: torch.Tensor, reduction: int = MEAN) -> torch.Tensor:
    return _reduced(torch.mul(*operands(x, target, strides_show=reduction == NONE)).neg().exp().log1p(), x, reduction)


@composite(aten.binary_cross_entropy.default)
def cross_entropy(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, reduction: int = MEAN
) -> torch.Tensor:
    chances, labels = operands(x, target, weight, strides_show=reduction == NONE)
    primitives.check(((chances >= 0) & (chances <= 1) & (labels >= 0) & (labels <= 1)).all())
    losses = (labels - 1) * (-chances).log1p().clamp(min=-100) - labels * chances.log().clamp(min=-100)
    return _reduced(weighted(losses, weight), x, reduction)


@composite(aten.binary_cross_entropy_with_logits.default)
def logistic(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    positive_weight: torch.Tensor | None = None,
    reduction: int = MEAN,
) -> torch.Tensor:
    logits, labels = operands(x, target, weight, positive_weight, strides_show=reduction == NONE)
    likelihood = torch.nn.functional.logsigmoid(logits)
    likelihood = likelihood if positive_weight is None else likelihood * ((positive_weight - 1) * labels + 1)
    return _reduced(weighted((1 - labels) * logits - likelihood, weight), x, reduction)


def class_dim(x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> int:
    """The dimension of the scores that a target picks from."""
    classes = min(x.ndim - 1, 1)
    require(x.ndim in (1, 2, 4) and target.dtype == torch.int64)
    require(target.shape == x.shape[:classes] + x.shape[classes + 1 :])
    require(weight is None or (weight.shape == (x.shape[classes],) and weight.dtype == x.dtype))
    return classes


@composite(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def negative_likelihood(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also gives the total weight of the targets, which eager leaves at zero when it reduces nothing."""
    classes = class_dim(x, target, weight)
    counts = (target != ignored).contiguous()
    chosen = torch.where(counts, target, 0)
    scores = widened(x).gather(classes, chosen.unsqueeze(classes)).squeeze(classes)
    weights = (
        counts.to(scores.dtype)
        if weight is None
        else torch.where(counts, widened(weight).index_select(0, chosen.flatten()).view(chosen.shape), 0)
    )
    losses = torch.where(counts, -scores * weights, 0)
    total = weights.sum()
    if reduction == NONE and classes:
        return losses.to(x.dtype), x.new_zeros(())
    return (losses.sum() / total if reduction == MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)
