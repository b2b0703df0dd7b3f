"""Picks the float32 convolutions that Winograd's F(2x2, 3x3) does with 16 products in place of 36."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.ir.scalar import Scalar, dot
from torchwick.ir.sizes import typical
from torchwick.ir.symint import type_of
from torchwick.ir.types import TensorType
from torchwick.ops import strides
from torchwick.ops.correlation import correlate, is_depthwise_with_channels_last, pixel_at, pixels_by_channels
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import At, Call, Kind, Operand, Tiling, primitive
from torchwick.ops.windows import Setting

_ONES = 1, 1
_WIDEST_VECTOR = 16
# These repay the transforms: of the image and the result, and of the weights, which is done in every call.
_LEAST_CHANNELS = 48
_LEAST_PIXELS = 128


def correlated(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Setting, dilation: Setting, groups: int, *flags: bool
) -> Any:
    """`correlate`, by the faster way."""
    images, channels, *plane = type_of(x).shape
    shape = type_of(weight).shape
    is_plain = x.dtype == torch.float32 and groups == 1 and tuple(stride) == tuple(dilation) == _ONES
    if is_plain and all(type(size) is int for size in (channels, *plane, *shape)) and shape[2:] == (3, 3):
        is_whole = channels % _WIDEST_VECTOR == 0 and not any(size % 2 for size in plane)
        pixels = typical(images) * math.prod(size - 2 for size in plane)
        if is_whole and min(shape[:2]) >= _LEAST_CHANNELS and pixels >= _LEAST_PIXELS:
            return winograd(x.movedim(1, -1).contiguous(), weight, bias, *flags)
    if is_depthwise_with_channels_last(shape, groups, flags[-1]):
        weight = weight.movedim(0, -1).contiguous().movedim(-1, 0)
    return correlate(x, weight, bias, stride, dilation, groups, *flags)


@PrimitiveOp
def winograd(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, mirrored: bool, last: bool) -> Any:
    """`correlate`, of an image that is given as [N, H, W, C]."""
    return correlate.run(x.movedim(-1, 1), weight, bias, _ONES, _ONES, 1, mirrored, last)


@primitive(winograd, kind=Kind.MATMUL)
class Winograd:
    """Pixels are the rows, and output channels the columns. The element is that of the direct sum."""

    @staticmethod
    def rule(call: Call, x: TensorType, weight: TensorType, bias: Any, mirrored: bool, last: bool) -> TensorType:
        images, height, width, _ = x.shape
        return strides.formatted(x.dtype, (images, weight.shape[mirrored], height - 2, width - 2), last)

    @staticmethod
    def element(at: At, x: Operand, weight: Operand, bias: Operand | None, mirrored: bool, last: bool) -> Scalar:
        image, channel, *place = at.point
        variables = [at.new_var(size) for size in (x.shape[-1], 3, 3)]
        source, *taps = (var.index for var in variables)
        factor = weight[source, channel, *(2 - tap for tap in taps)] if mirrored else weight[channel, source, *taps]
        total = dot(variables, x[image, *pixel_at(place, taps, _ONES, _ONES), source], factor)
        return total if bias is None else total + bias[[channel]]

    @staticmethod
    def tiling(at: At, *args: Any) -> Tiling:
        return pixels_by_channels(at)
