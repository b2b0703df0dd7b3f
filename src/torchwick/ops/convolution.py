"""Convolution, as a matrix product: output channels are the rows, and pixels the columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchwick.ir.index import Index, Var, locate
from torchwick.ir.scalar import FLOATS, TRUE, Scalar, both, dot, masked, within, working_dtype
from torchwick.ir.types import Shape, TensorType, dense_strides
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, Operand, Tiling, aten, per_dimension, primitive, require


class Window(NamedTuple):
    """A window that slides over the last dimensions of a tensor."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(rank: int, *settings: Sequence[int]) -> Window:
        window = Window(*(per_dimension(setting, rank) for setting in settings))
        require(min(window.size + window.stride + window.dilation) > 0 and min(window.padding) >= 0)
        return window

    def positions(self, shape: Shape, ceil_mode: bool = False) -> Shape:
        """How many places the window takes along each dimension."""
        counts = []
        for length, size, stride, padding, dilation in zip(shape[-len(self.size) :], *self):
            room = length + 2 * padding - dilation * (size - 1) - 1
            require(room >= 0)
            count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
            # A window that rounding up added must still start inside the input.
            counts.append(count - int(ceil_mode and (count - 1) * stride >= length + padding))
        return tuple(counts)

    def sweep(self, at: At, x: Operand) -> tuple[list[Var], list[Index], Scalar]:
        """Variables over the window at `at`, the input pixel that they pick, and whether it is inside `x`."""
        rank = len(self.size)
        taps = [at.new_var(size) for size in self.size]
        pixel, inside = [], TRUE
        for tap, place, length, _, stride, padding, dilation in zip(taps, at.point[-rank:], x.shape[-rank:], *self):
            pixel.append(place * stride + tap.index * dilation - padding)
            inside = both(inside, within(pixel[-1], length))
        return taps, pixel, inside


@primitive(aten.convolution.default, kind=Kind.MATMUL)
class Convolution:
    @staticmethod
    def rule(call: Call, x: TensorType, weight: TensorType, bias: TensorType | None, *settings: Any) -> TensorType:
        stride, padding, dilation, transposed, output_padding, groups = settings
        require(not transposed and not any(output_padding) and x.ndim == weight.ndim and x.ndim in (3, 4, 5))
        require(x.dtype == weight.dtype and x.dtype in FLOATS and x.numel and weight.numel)
        require(groups > 0 and x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0)
        require(bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype))
        window = Window.of(x.ndim - 2, weight.shape[2:], stride, padding, dilation)
        last = x.looks_channels_last or weight.looks_channels_last
        # Outside two dimensions, whether eager keeps channels last depends on the library that it picks.
        require(x.ndim == 4 or (weight.is_contiguous and not last))
        return strides.formatted(x.dtype, (x.shape[0], weight.shape[0], *window.positions(x.shape)), last)

    @staticmethod
    def element(at: At, x: Operand, weight: Operand, bias: Operand | None, *settings: Any) -> Scalar:
        image, channel = at.point[:2]
        taps, pixel, inside = Window.of(x.type.ndim - 2, weight.shape[2:], *settings[:3]).sweep(at, x)
        source = at.new_var(weight.shape[1])
        group = channel // (weight.shape[0] // settings[-1])
        dtype = working_dtype(x.dtype)
        factor = weight[channel, source.index, *(tap.index for tap in taps)].to(dtype)
        sample = masked(inside, x[image, group * source.extent + source.index, *pixel], 0).to(dtype)
        total = dot([source, *taps], factor, sample)
        return (total if bias is None else total + bias[[channel]].to(dtype)).to(x.dtype)

    @staticmethod
    def tiling(at: At, x: Operand, weight: Operand, bias: Operand | None, *settings: Any) -> Tiling:
        images, channels, *plane = at.type.shape
        groups = settings[-1]
        image, group, row, column = map(at.new_var, (images, groups, channels // groups, math.prod(plane)))
        pixel = locate(column.index, plane, dense_strides(plane))
        return Tiling((image, group), row, column, (image.index, group.index * row.extent + row.index, *pixel))
