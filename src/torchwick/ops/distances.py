"""The distances between each row of one matrix and each row of another."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchwick.ir.scalar import FLOATS
from torchwick.ops.table import aten, composite, require

_MOST_ROWS_WITHOUT_A_PRODUCT = 25  # in eager


def _require_rows(a: Tensor, b: Tensor) -> None:
    require(a.ndim >= 2 and b.ndim >= 2 and a.dtype == b.dtype and a.dtype in FLOATS[:2])
    require(a.numel() and b.numel() and a.shape[-1] == b.shape[-1])


@composite(aten._euclidean_dist.default)
def by_a_product(a: Tensor, b: Tensor) -> Tensor:
    _require_rows(a, b)
    squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    return (a @ b.mT * -2 + squares).clamp(min=0).sqrt().contiguous()


@composite(aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    _require_rows(a, b)
    require(order >= 0 and mode in (None, 0, 1, 2))
    if order == 2 and mode != 2 and (mode == 1 or any(x.shape[-2] > _MOST_ROWS_WITHOUT_A_PRODUCT for x in (a, b))):
        return by_a_product(a, b)
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)  # type: ignore[no-any-return]


@composite(aten._cdist_backward.default)
def backward(grad: Tensor, a: Tensor, b: Tensor, order: float, result: Tensor) -> Tensor:
    """For the first operand."""
    _require_rows(a, b)
    require(a.shape[:-2] == b.shape[:-2] and grad.shape == result.shape == (*a.shape[:-1], b.shape[-2]))
    require(order in (1, 2, math.inf) and grad.dtype == result.dtype == a.dtype)
    difference = a.unsqueeze(-2) - b.unsqueeze(-3)
    if order == 2:
        return (difference * torch.where(result == 0, 0, grad / result).unsqueeze(-1)).sum(-2)
    slope = difference.sign() if order == 1 else difference.sign() * (difference.abs() == result.unsqueeze(-1))
    return (slope * grad.unsqueeze(-1)).sum(-2)
