"""Convolution, its transpose and their gradients, in terms of the primitives in `correlation`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchwick.ir.scalar import FLOATS, working_dtype
from torchwick.ir.symint import for_torch, type_of
from torchwick.ir.types import Shape
from torchwick.ops.correlation import correlate, overlap_add, weight_gradient
from torchwick.ops.table import aten, composite, per_dimension, require
from torchwick.ops.windows import Setting, Window


class _Layer(NamedTuple):
    """The window slides over the fine side, and each place is a pixel of the coarse side."""

    window: Window
    groups: int
    last: bool  # whether results have their channels last
    result: Shape

    def to_coarse(self, fine: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        _, stride, padding, dilation = self.window
        padded = _with_margins(fine, padding, padding)
        return correlate(padded, weight, bias, stride, dilation, self.groups, False, self.last)

    def to_fine(self, coarse: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, plane: Shape) -> Any:
        size, stride, padding, dilation = self.window
        ones = (1,) * len(size)
        if stride == ones:
            before = [gap * (taps - 1) - pad for taps, pad, gap in zip(size, padding, dilation)]
            after = [want + pad - have for want, pad, have in zip(plane, padding, coarse.shape[2:])]
            padded = _with_margins(coarse, before, after)
            return correlate(padded, weight, bias, ones, dilation, self.groups, True, self.last)
        # Each coarse pixel gives a patch, by a plain product. So nothing is multiplied by the zeros between pixels.
        dtype = working_dtype(coarse.dtype)
        flat = weight.to(dtype).reshape(weight.shape[0], weight.shape[1] * math.prod(size), *ones)
        patches = correlate(coarse.to(dtype), flat, None, ones, ones, self.groups, True, False)
        total = overlap_add(patches, plane, *self.window, self.last)
        return (total if bias is None else total + bias.view(-1, *ones)).to(coarse.dtype)

    def to_weight(self, coarse: torch.Tensor, fine: torch.Tensor) -> Any:
        size, stride, padding, dilation = self.window
        padded = _with_margins(fine, padding, padding)
        return weight_gradient(coarse, padded, size, stride, dilation, self.groups, self.last)


def _with_margins(x: torch.Tensor, before: Setting, after: Setting) -> torch.Tensor:
    """A negative margin crops."""
    for dim, (first, second) in enumerate(zip(before, after), 2):
        if first < 0 or second < 0:
            length = x.shape[dim] + min(first, 0) + min(second, 0)
            require(length > 0)
            x = x.narrow(dim, max(-first, 0), length)
    margins = [max(margin, 0) for pair in zip(before[::-1], after[::-1]) for margin in pair]
    return torch.constant_pad_nd(x, margins) if any(margins) else x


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
    return _Layer(window, int(groups), last, tuple(map(for_torch, result)))


@composite(aten.convolution.default)
def convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> Any:
    layer, transposed = _layer(x, weight, *settings), settings[3]
    require(bias is None or (tuple(bias.shape) == layer.result[1:2] and bias.dtype == x.dtype))
    return layer.to_fine(x, weight, bias, layer.result[2:]) if transposed else layer.to_coarse(x, weight, bias)


@composite(aten.convolution_backward.default)
def convolution_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias_shape: Sequence[int] | None, *settings: Any
) -> tuple[Any, Any, Any]:
    layer, transposed, wanted = _layer(x, weight, *settings[:-1]), settings[3], settings[-1]
    require(tuple(grad.shape) == layer.result and grad.dtype == x.dtype)
    of_input = of_weight = None
    if wanted[0]:
        plane = tuple(x.shape[2:])
        of_input = layer.to_coarse(grad, weight, None) if transposed else layer.to_fine(grad, weight, None, plane)
    if wanted[1]:
        of_weight = layer.to_weight(x, grad) if transposed else layer.to_weight(grad, x)
    return of_input, of_weight, grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None
