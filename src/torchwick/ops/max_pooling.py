"""Max pooling and its gradient. Both pad their operands first, since masks would cost more than all the rest."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.ir.scalar import Scalar, both, reduce, value_of, where, within
from torchwick.ir.scalar import working_dtype as working
from torchwick.ir.symint import for_torch, type_of
from torchwick.ir.types import Shape, TensorType
from torchwick.ops import strides
from torchwick.ops.pooling import pooled_type, pooling_window
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import At, Call, Kind, Operand, aten, composite, primitive, require
from torchwick.ops.windows import Setting, Window, formatted, with_margins

_MOST_PIXELS = 2**30  # positions are compared as 32-bit numbers


@PrimitiveOp
def window_maximum(padded: torch.Tensor, plane: Shape, ceil_mode: bool, last: bool, *window: Setting) -> Any:
    """Max pooling of the `plane` that lies inside the padding."""
    image = padded.narrow(-2, window[2][0], plane[0]).narrow(-1, window[2][1], plane[1])
    return aten.max_pool2d_with_indices(formatted(image, last), *window, ceil_mode)


@PrimitiveOp
def route(grad: torch.Tensor, winners: torch.Tensor, plane: Shape, last: bool, *window: Setting) -> torch.Tensor:
    """Each pixel gets the gradient of the windows that it won. The window's size counts windows, not pixels."""
    total = grad.new_zeros((*grad.shape[:-2], math.prod(plane)))
    return formatted(total.scatter_add(-1, winners.flatten(-2).long(), grad.flatten(-2)).unflatten(-1, plane), last)


def _checked(x: TensorType, *settings: Any) -> tuple[Window, TensorType]:
    window = pooling_window(*([int(n) for n in setting] for setting in settings[:4]))
    require(x.ndim >= 3 and (window.dilation == (1, 1) or window.padding == (0, 0)))
    require(x.shape[-2] * x.shape[-1] < _MOST_PIXELS)
    return window, pooled_type(x, window.positions(x.shape, ceil_mode=any(settings[4:])))


@composite(aten.max_pool2d_with_indices.default, internal=True)
def max_pool(x: torch.Tensor, *settings: Any) -> Any:
    window = _checked(type_of(x), *settings)[0]
    ceil_mode = any(settings[4:])
    after = [pad + (step - 1) * ceil_mode for pad, step in zip(window.padding, window.stride)]
    padded = with_margins(x, window.padding, after, -math.inf)
    return window_maximum(padded, tuple(x.shape[-2:]), ceil_mode, type_of(x).looks_channels_last, *window)


@composite(aten.max_pool2d_with_indices_backward.default, internal=True)
def max_pool_backward(grad: torch.Tensor, x: torch.Tensor, *settings: Any) -> Any:
    window, pooled = _checked(type_of(x), *settings[:-1])
    indices = settings[-1]
    require(tuple(grad.shape) == tuple(indices.shape) == tuple(map(for_torch, pooled.shape)))
    require(grad.dtype == x.dtype and indices.dtype == torch.int64)
    turns, after = [], []
    for size, step, pad, gap in zip(*window):
        turns.append(gap * (size - 1) // step + 1)
        after.append(max(0, -((pad - gap * (size - 1)) // step)))
    before = [count - 1 for count in turns]
    # A margin's gradient is zero, so it does not matter which pixel it names.
    padded = (with_margins(part, before, after) for part in (grad, indices.to(torch.int32)))
    return route(*padded, tuple(x.shape[-2:]), type_of(x).looks_channels_last, turns, window.stride, window.padding)


@primitive(window_maximum, kind=Kind.REDUCTION)
class WindowMaximum:
    @staticmethod
    def rule(call: Call, x: TensorType, plane: Shape, ceil_mode: bool, last: bool, *window: Setting) -> Any:
        values = strides.formatted(x.dtype, (*x.shape[:-2], *Window.of(2, *window).positions(plane, ceil_mode)), last)
        return values, values._replace(dtype=torch.int64)

    @staticmethod
    def element(at: At, x: Operand, plane: Shape, ceil_mode: bool, last: bool, *settings: Setting) -> Scalar:
        window = Window.of(2, *settings)

        def sweep() -> tuple[Any, Any, Scalar]:
            taps, pixel, _ = window.sweep(at, x)
            inner = [position + pad for position, pad in zip(pixel, window.padding)]
            return taps, pixel, x[*at.point[:-2], *inner].to(working(x.dtype))

        taps, _, sample = sweep()
        best = reduce("max", taps, sample)
        if at.output == 0:
            return best.to(x.dtype)
        taps, (row, column), sample = sweep()
        # Eager reports the first maximum, but the last NaN. So NaNs rank by position, and maxima by its complement.
        position = value_of(row * plane[1]).to(torch.int32) + value_of(column).to(torch.int32)
        wins = both(both(within(row, plane[0]), within(column, plane[1])), sample.eq(best))
        rank = reduce("max", taps, where(sample.ne(sample), position, where(wins, ~position, -(2**31))))
        return where(rank < 0, ~rank, rank).to(torch.int64)


@primitive(route, kind=Kind.REDUCTION)
class RouteToWinners:
    @staticmethod
    def rule(call: Call, grad: TensorType, winners: TensorType, plane: Shape, last: bool, *window: Any) -> TensorType:
        return strides.formatted(grad.dtype, (*grad.shape[:-2], *plane), last)

    @staticmethod
    def element(at: At, grad: Operand, winners: Operand, plane: Shape, last: bool, *window: Setting) -> Scalar:
        (*outer, row, column) = at.point
        turns = [at.new_var(count) for count in window[0]]
        place = [
            (pixel + pad) // step + turn.index for pixel, turn, step, pad in zip((row, column), turns, *window[1:])
        ]
        position = value_of(row * plane[1]).to(torch.int32) + value_of(column).to(torch.int32)
        share = where(winners[*outer, *place].eq(position), grad[*outer, *place].to(working(grad.dtype)), 0)
        return reduce("add", turns, share).to(grad.dtype)
