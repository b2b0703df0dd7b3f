"""The gradients of views, and of the ops that copy elements to places known at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.scalar import FLOATS, Scalar, both, masked, reduce, within, working_dtype
from torchwick.ir.symint import type_of
from torchwick.ir.types import Size, TensorType
from torchwick.ops import strides
from torchwick.ops.movement import contiguous_as, copied_as
from torchwick.ops.reductions import widened
from torchwick.ops.table import (
    At,
    Call,
    Kind,
    Operand,
    aten,
    composite,
    none_negative,
    primitive,
    replaced,
    require,
    wrap_dim,
)
from torchwick.ops.views import slice_end, unfold


def _padded(x: torch.Tensor, dim: int, before: Size, after: Size) -> torch.Tensor:
    """With zeros at the ends of one dimension. A negative amount cuts instead."""
    margins = [0, 0] * (x.ndim - 1 - dim) + [before, after]
    if before > 0 or after > 0:
        return torch.constant_pad_nd(x, margins)
    return x.narrow(dim, -before, x.shape[dim] + before + after)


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
    before = slice_end(start, shape[dim], 0)
    return contiguous_as(grad, _padded(grad, dim, before, shape[dim] - grad.shape[dim] - before))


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


@primitive(aten.unfold_backward.default, kind=Kind.REDUCTION)
class UnfoldBackward:
    @staticmethod
    def rule(call: Call, grad: TensorType, shape: Sequence[Size], dim: int, size: int, step: int) -> TensorType:
        require(grad.dtype in FLOATS and grad.numel and none_negative(*shape))
        result = TensorType.dense(grad.dtype, shape)
        require(unfold(result, dim, size, step).shape == grad.shape)
        return result

    @staticmethod
    def element(at: At, grad: Operand, shape: Sequence[Size], dim: int, size: int, step: int) -> Scalar:
        """Counts back from the last window that starts at or before the element."""
        dim %= len(shape)
        back = at.new_var((size + step - 1) // step)
        window = at.point[dim] // step - back.index
        place = at.point[dim] - window * step
        inside = both(within(window, grad.shape[dim]), within(place, size))
        term = grad[(*replaced(at.point, dim, window), place)].to(working_dtype(grad.dtype))
        return reduce("add", [back], masked(inside, term, 0)).to(grad.dtype)


def _edge_padding_backward(op: Any, forward: Any, reflects: bool) -> None:
    def fold(margin: torch.Tensor, dim: int) -> torch.Tensor:
        return margin.flip(dim) if reflects else margin.sum(dim, True)

    @composite(op)
    def backward(grad: torch.Tensor, x: torch.Tensor, pad: Sequence[Size]) -> Any:
        """Folds each margin back onto the elements that it copied, one dimension at a time."""
        require(forward(x, pad).shape == grad.shape and grad.dtype == x.dtype)
        grad = widened(grad)
        for dim, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2]):
            total = _padded(grad, dim, -before, -after)
            size = x.shape[dim]
            if before > 0:
                margin = fold(grad.narrow(dim, 0, before), dim)
                total = total + _padded(margin, dim, int(reflects), size - margin.shape[dim] - int(reflects))
            if after > 0:
                margin = fold(grad.narrow(dim, -after, after), dim)
                total = total + _padded(margin, dim, size - margin.shape[dim] - int(reflects), int(reflects))
            grad = total
        return copied_as(grad, strides.formatted(x.dtype, type_of(x).shape, type_of(x).looks_channels_last))


for _rank in (1, 2, 3):
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        _ops = getattr(aten, f"{_name}_backward").default, getattr(aten, _name).default
        _edge_padding_backward(*_ops, reflects=_name.startswith("reflection"))
