"""Convolution, its transpose and their gradients, in terms of the primitives in `correlation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.scalar import FLOATS, working_dtype
from torchwick.ir.symint import for_torch, type_of
from torchwick.ir.types import Shape, TensorType
from torchwick.ops.correlation import weight_gradient
from torchwick.ops.phases import spread
from torchwick.ops.table import aten, composite, per_dimension, require
from torchwick.ops.views import unsqueeze
from torchwick.ops.windows import Window, with_margins
from torchwick.ops.winograd import correlated


class _Layer(NamedTuple):
    """The window slides over the fine side, and each place is a pixel of the coarse side."""

    window: Window
    groups: int
    last: bool  # whether results have their channels last
    result: Shape
    reorders: bool  # whether results are made contiguous, and then get their channels last

    def in_format(self, result: torch.Tensor) -> torch.Tensor:
        return result.mT.contiguous().mT if self.reorders else result

    def to_coarse(self, fine: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        _, stride, padding, dilation = self.window
        before, after = list(padding), list(padding)
        for dim, (first, last) in enumerate(self.window.idle_taps(type_of(fine).shape)):
            if first or last:
                weight = weight.narrow(2 + dim, first, weight.shape[2 + dim] - first - last)
                before[dim] -= first * dilation[dim]
                after[dim] -= last * dilation[dim]
        padded = with_margins(fine, before, after)
        return correlated(padded, weight, bias, stride, dilation, self.groups, False, self.last)

    def to_fine(self, coarse: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, plane: Shape) -> Any:
        if bias is None:
            return spread(coarse, weight, self.window, self.groups, plane, self.last)
        dtype = working_dtype(coarse.dtype)  # so that the sum is rounded once
        total = spread(coarse.to(dtype), weight.to(dtype), self.window, self.groups, plane, self.last)
        return (total + bias.view(-1, *[1] * len(plane))).to(coarse.dtype)

    def to_weight(self, coarse: torch.Tensor, fine: torch.Tensor) -> Any:
        size, stride, padding, dilation = self.window
        padded = with_margins(fine, padding, padding)
        return weight_gradient(coarse, padded, size, stride, dilation, self.groups, self.last)


def _layer(input: torch.Tensor, kernel: torch.Tensor, *settings: Any) -> _Layer:
    stride, padding, dilation, transposed, output_padding, groups = settings
    x, weight = type_of(input), type_of(kernel)
    require(x.ndim == weight.ndim and x.ndim in (3, 4, 5) and x.dtype == weight.dtype and x.dtype in FLOATS)
    require(x.numel and weight.numel and groups > 0 and weight.shape[0] % groups == 0)
    require(x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups))
    rank = x.ndim - 2
    window = Window.of(rank, *([int(n) for n in part] for part in (weight.shape[2:], stride, padding, dilation)))
    extra = [int(amount) for amount in per_dimension(output_padding, rank)]
    last = x.looks_channels_last or weight.looks_channels_last
    # Outside two dimensions, whether eager keeps channels last depends on the library that it picks.
    require(x.ndim == 4 or (weight.is_contiguous and not last))
    if transposed:
        require(all(0 <= amount < step for amount, step in zip(extra, window.stride)))
        sides = zip(x.shape[2:], extra, *window)
        plane = [(n - 1) * step + gap * (size - 1) + 1 + more - 2 * pad for n, more, size, step, pad, gap in sides]
        require(all(length > 0 for length in plane))
        result = (x.shape[0], weight.shape[1] * groups, *plane)
    else:
        require(not any(extra))
        result = (x.shape[0], weight.shape[0], *window.positions(x.shape))
    return _Layer(window, int(groups), last, tuple(map(for_torch, result)), _has_lines_last(x, weight))


def _has_lines_last(x: TensorType, weight: TensorType) -> bool:
    """Eager convolves a line as an image of one row. Where a size is 1, a contiguous one may pass for channels last."""
    if x.ndim != 3:
        return False
    lines = [x, weight] if x.is_contiguous else [weight]
    return any(unsqueeze(line, 2).looks_channels_last for line in lines)


@composite(aten.convolution.default, internal=True)
def convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> Any:
    layer = _layer(x, weight, *settings)
    transposed = settings[3]
    require(bias is None or (tuple(bias.shape) == layer.result[1:2] and bias.dtype == x.dtype))
    result = layer.to_fine(x, weight, bias, layer.result[2:]) if transposed else layer.to_coarse(x, weight, bias)
    return layer.in_format(result)


@composite(aten.convolution_backward.default, internal=True)
def convolution_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias_shape: Sequence[int] | None, *settings: Any
) -> tuple[Any, Any, Any]:
    layer = _layer(x, weight, *settings[:-1])
    transposed = settings[3]
    wanted = settings[-1]
    require(tuple(grad.shape) == layer.result and grad.dtype == x.dtype)
    of_input = of_weight = None
    if wanted[0]:
        plane = tuple(x.shape[2:])
        of_input = layer.to_coarse(grad, weight, None) if transposed else layer.to_fine(grad, weight, None, plane)
        of_input = layer.in_format(of_input)
    if wanted[1]:
        of_weight = layer.in_format(layer.to_weight(x, grad) if transposed else layer.to_weight(grad, x))
    return of_input, of_weight, grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None
