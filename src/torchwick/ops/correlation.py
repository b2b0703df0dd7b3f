"""The primitives of convolution and its gradients. Their windows never leave the operand, which is padded beforehand.

An address is then a sum of one part for the pixel and one for the tap, and no read needs a mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchwick.ir.index import Index, Var, locate
from torchwick.ir.scalar import Scalar, dot, working_dtype
from torchwick.ir.types import Shape, TensorType, dense_strides
from torchwick.ops import strides
from torchwick.ops.primitives import PrimitiveOp
from torchwick.ops.table import At, Call, Kind, Operand, Tiling, aten, primitive
from torchwick.ops.windows import Setting, Window, formatted


@PrimitiveOp
def correlate(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Setting,
    dilation: Setting,
    groups: int,
    mirrored: bool,
    last: bool,
) -> torch.Tensor:
    """A convolution. If `mirrored`, the weight's taps are reversed and its two kinds of channel change places."""
    if mirrored:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.ndim)))
    zeros = [0] * len(stride)
    return formatted(torch.convolution(x, weight, bias, stride, zeros, dilation, False, zeros, groups), last)


@PrimitiveOp
def weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, size: Setting, stride: Setting, dilation: Setting, groups: int, last: bool
) -> torch.Tensor:
    weight = x.new_empty((grad.shape[1], x.shape[1] // groups, *size))
    zeros = [0] * len(size)
    settings = stride, zeros, dilation, False, zeros, groups
    return formatted(aten.convolution_backward(grad, x, weight, None, *settings, [False, True, False])[1], last)


def is_depthwise_with_channels_last(weight: Shape, groups: int, last: bool) -> bool:
    """Its vectors may have to run along the channels, so it is given a copy of the weight with those innermost."""
    return bool(last and groups > 1 and weight[1] == 1 and weight[0] == groups)


def pixel_at(places: Sequence[Index], taps: Sequence[Index], stride: Setting, dilation: Setting) -> list[Index]:
    return [place * step + tap * gap for place, tap, step, gap in zip(places, taps, stride, dilation)]


def pixels_by_channels(at: At) -> Tiling:
    """For a product whose vectors run along the output channels."""
    images, channels, *plane = at.type.shape
    if not plane:
        row, column = map(at.new_var, (images, channels))
        return Tiling((), row, column, (row.index, column.index))
    image, row, column = map(at.new_var, (images, math.prod(plane), channels))
    return Tiling((image,), row, column, (image.index, column.index, *locate(row.index, plane, dense_strides(plane))))


def _indices(variables: Sequence[Var]) -> list[Index]:
    return [var.index for var in variables]


@primitive(correlate, kind=Kind.MATMUL)
class Correlate:
    """Output channels are the rows, and pixels the columns."""

    @staticmethod
    def rule(call: Call, x: TensorType, weight: TensorType, bias: TensorType | None, *settings: Any) -> TensorType:
        stride, dilation, groups, mirrored, last = settings
        plane = Window.of(x.ndim - 2, weight.shape[2:], stride, [0], dilation).positions(x.shape)
        channels = weight.shape[1] * groups if mirrored else weight.shape[0]
        return strides.formatted(x.dtype, (x.shape[0], channels, *plane), last)

    @staticmethod
    def element(at: At, x: Operand, weight: Operand, bias: Operand | None, *settings: Any) -> Scalar:
        stride, dilation, groups, mirrored, _ = settings
        image, channel, *place = at.point
        variables = [at.new_var(size) for size in (x.shape[1] // groups, *weight.shape[2:])]
        (source, *taps) = _indices(variables)
        per_group = at.type.shape[1] // groups
        incoming = channel // per_group * variables[0].extent + source
        if mirrored:
            factor = weight[incoming, channel % per_group, *taps]
            taps = [size - 1 - tap for size, tap in zip(weight.shape[2:], taps)]
        else:
            factor = weight[channel, source, *taps]
        dtype = working_dtype(x.dtype)
        total = dot(variables, factor.to(dtype), x[image, incoming, *pixel_at(place, taps, stride, dilation)].to(dtype))
        return (total if bias is None else total + bias[[channel]].to(dtype)).to(x.dtype)

    @staticmethod
    def tiling(at: At, x: Operand, weight: Operand, bias: Operand | None, *settings: Any) -> Tiling:
        images, channels, *plane = at.type.shape
        groups = settings[2]
        image, group, row, column = map(at.new_var, (images, groups, channels // groups, math.prod(plane)))
        pixel = locate(column.index, plane, dense_strides(plane))
        return Tiling((image, group), row, column, (image.index, group.index * row.extent + row.index, *pixel))


@primitive(weight_gradient, kind=Kind.MATMUL)
class WeightGradient:
    """Output channels are the rows, and the depth is every pixel of every image."""

    @staticmethod
    def rule(call: Call, grad: TensorType, x: TensorType, size: Setting, *settings: Any) -> TensorType:
        *_, groups, last = settings
        return strides.formatted(x.dtype, (grad.shape[1], x.shape[1] // groups, *size), last)

    @staticmethod
    def element(at: At, grad: Operand, x: Operand, size: Setting, *settings: Any) -> Scalar:
        stride, dilation, groups, _ = settings
        channel, source, *taps = at.point
        variables = [at.new_var(extent) for extent in (grad.shape[0], *grad.shape[2:])]
        (image, *place) = _indices(variables)
        dtype = working_dtype(x.dtype)
        incoming = channel // (grad.shape[1] // groups) * at.type.shape[1] + source
        sample = x[image, incoming, *pixel_at(place, taps, stride, dilation)]
        return dot(variables, grad[image, channel, *place].to(dtype), sample.to(dtype)).to(x.dtype)

    @staticmethod
    def tiling(at: At, grad: Operand, x: Operand, size: Setting, *settings: Any) -> Tiling:
        (channels, *rest) = at.type.shape
        groups = settings[2]
        group, row, column = map(at.new_var, (groups, channels // groups, math.prod(rest)))
        order = [dim - 1 for dim in at.type.order if dim]
        inner = locate(column.index, rest, dense_strides(rest, order))
        return Tiling((group,), row, column, (group.index * row.extent + row.index, *inner))


def matrix_sizes(op: Any, result: TensorType, args: Sequence[Any]) -> Shape:
    """The rows and columns of each matrix in the result of a matmul primitive."""
    if op is correlate or op is weight_gradient:
        channels, *rest = result.shape[op is correlate :]
        return channels // args[5], math.prod(rest)
    return result.shape[-2:]
