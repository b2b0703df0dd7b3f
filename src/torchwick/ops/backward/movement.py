"""The gradients of views, and of the ops that copy elements to places known at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.types import Size
from torchwick.ops.movement import contiguous_as
from torchwick.ops.table import aten, composite, replaced, require, wrap_dim
from torchwick.ops.views import slice_end


@composite(aten.slice_backward.default)
def slice_backward(
    grad: torch.Tensor, shape: Sequence[Size], dim: int, start: Size, stop: Size, step: Size
) -> torch.Tensor:
    """Padding, where it serves, needs no buffer of its own."""
    zeros = grad.new_zeros(shape)
    require(aten.slice.Tensor(zeros, dim, start, stop, step).shape == grad.shape)
    dim = wrap_dim(dim, len(shape))
    if not grad.numel():
        return zeros
    if step != 1:
        return torch.slice_scatter(zeros, grad, dim, start, stop, step)
    if grad.shape[dim] == shape[dim]:
        return contiguous_as(grad, grad)
    before = slice_end(start, shape[dim], 0)
    margins = [0, 0] * (len(shape) - 1 - dim) + [before, shape[dim] - grad.shape[dim] - before]
    return torch.constant_pad_nd(grad, margins).contiguous()


@composite(aten.select_backward.default)
def select_backward(grad: torch.Tensor, shape: Sequence[Size], dim: int, position: Size) -> torch.Tensor:
    dim = wrap_dim(dim, len(shape))
    require(shape and grad.shape == replaced(shape, dim) and -shape[dim] <= position < shape[dim])
    places = torch.arange(shape[dim]).view(-1, *[1] * (len(shape) - 1 - dim))
    chosen = places == (position + shape[dim] if position < 0 else position)
    return contiguous_as(grad, torch.where(chosen, grad.unsqueeze(dim), grad.new_zeros(())))


@composite(aten.diagonal_backward.default)
def diagonal_backward(grad: torch.Tensor, shape: Sequence[Size], *where: Any) -> torch.Tensor:
    return torch.diagonal_scatter(grad.new_zeros(shape), grad, *where)
