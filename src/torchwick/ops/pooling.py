"""Pooling over two dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torchwick.ir.index import Index
from torchwick.ir.scalar import FLOATS, TRUE, Scalar, apply, both, masked, nonneg, reduce, value_of, where
from torchwick.ir.scalar import working_dtype as working
from torchwick.ir.types import Shape, TensorType
from torchwick.ops import strides
from torchwick.ops.convolution import Window
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive, require

Setting = Sequence[int]


def _pooled(x: TensorType, plane: Shape) -> TensorType:
    require(x.ndim in (3, 4) and x.numel and x.dtype in FLOATS and all(size > 0 for size in plane))
    return strides.formatted(x.dtype, (*x.shape[:-2], *plane), x.looks_channels_last)


def _window(size: Setting, stride: Setting = (), padding: Setting = (0,), dilation: Setting = (1,)) -> Window:
    window = Window.of(2, size, stride or size, padding, dilation)
    require(all(2 * pad <= length for pad, length in zip(window.padding, window.size)))
    return window


@primitive(aten.max_pool2d_with_indices.default, kind=Kind.REDUCTION)
class MaxPool:
    @staticmethod
    def rule(call: Call, x: TensorType, *settings: Setting) -> tuple[TensorType, TensorType]:
        window = _window(*settings[:4])
        require(x.ndim >= 3 and (window.dilation == (1, 1) or window.padding == (0, 0)))
        values = _pooled(x, window.positions(x.shape, ceil_mode=any(settings[4:])))
        return values, values._replace(dtype=torch.int64)

    @staticmethod
    def element(at: At, x: Operand, *settings: Setting) -> Scalar:
        window = _window(*settings[:4])
        taps, pixel, inside = window.sweep(at, x)
        best = reduce("max", taps, masked(inside, x[*at.point[:-2], *pixel].to(working(x.dtype)), -math.inf))
        if at.output == 0:
            return best.to(x.dtype)

        def extreme(kind: str, wants_nan: bool, otherwise: int) -> Scalar:
            taps, (row, column), inside = window.sweep(at, x)
            sample = masked(inside, x[*at.point[:-2], row, column].to(best.dtype), 0)
            wins = both(inside, sample.ne(sample) if wants_nan else sample.eq(best))
            return reduce(kind, taps, where(wins, value_of(row * x.shape[-1] + column), otherwise))

        # Eager reports the first maximum, but the last NaN.
        return where(best.ne(best), extreme("max", True, 0), extreme("min", False, x.type.numel))


@primitive(aten.avg_pool2d.default, kind=Kind.REDUCTION)
class AveragePool:
    @staticmethod
    def rule(
        call: Call,
        x: TensorType,
        size: Setting,
        stride: Setting = (),
        padding: Setting = (0,),
        ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> TensorType:
        require(x.ndim >= 3 and divisor != 0)
        return _pooled(x, _window(size, stride, padding).positions(x.shape, ceil_mode))

    @staticmethod
    def element(
        at: At,
        x: Operand,
        size: Setting,
        stride: Setting = (),
        padding: Setting = (0,),
        ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Scalar:
        window = _window(size, stride, padding)
        taps, pixel, inside = window.sweep(at, x)
        total = reduce("add", taps, masked(inside, x[*at.point[:-2], *pixel].to(working(x.dtype)), 0))
        if divisor is not None:
            return (total / divisor).to(x.dtype)
        for place, length, width, step, pad, _ in zip(at.point[-2:], x.shape[-2:], *window):
            start, margin = value_of(place * step - pad), pad if count_padding else 0
            count = apply("min", start + width, length + margin) - apply("max", start, -margin)
            total = total / count.to(total.dtype)
        return total.to(x.dtype)


@primitive(aten._adaptive_avg_pool2d.default, kind=Kind.REDUCTION)
class AdaptiveAveragePool:
    @staticmethod
    def rule(call: Call, x: TensorType, plane: Setting) -> TensorType:
        require(len(plane) == 2)
        return _pooled(x, tuple(plane))

    @staticmethod
    def element(at: At, x: Operand, plane: Setting) -> Scalar:
        taps, inside, counts = [], TRUE, []
        pixel: list[Index] = []
        for place, length, bins in zip(at.point[-2:], x.shape[-2:], plane):
            start, stop = place * length // bins, (place * length + length + bins - 1) // bins
            taps.append(at.new_var(length // bins + 2 * bool(length % bins)))
            pixel.append(start + taps[-1].index)
            inside = both(inside, nonneg(stop - 1 - pixel[-1]))
            counts.append(value_of(stop - start))
        total = reduce("add", taps, masked(inside, x[*at.point[:-2], *pixel].to(working(x.dtype)), 0))
        return (total / (counts[0] * counts[1]).to(total.dtype)).to(x.dtype)
