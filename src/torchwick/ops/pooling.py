"""Average pooling over two dimensions. Its gradients gather from the windows that hold each pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwick.ir.index import Index
from torchwick.ir.scalar import FLOATS, TRUE, Scalar, apply, both, masked, nonneg, reduce, value_of
from torchwick.ir.scalar import working_dtype as working
from torchwick.ir.types import Shape, TensorType
from torchwick.ops import strides
from torchwick.ops.table import At, Call, Kind, Operand, aten, primitive, require
from torchwick.ops.windows import Setting, Window


def pooled_type(x: TensorType, plane: Shape) -> TensorType:
    require(x.ndim in (3, 4) and x.numel and x.dtype in FLOATS and all(size > 0 for size in plane))
    return strides.formatted(x.dtype, (*x.shape[:-2], *plane), x.looks_channels_last)


def pooling_window(size: Setting, stride: Setting = (), padding: Setting = (0,), dilation: Setting = (1,)) -> Window:
    window = Window.of(2, size, stride or size, padding, dilation)
    require(all(2 * pad <= length for pad, length in zip(window.padding, window.size)))
    return window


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
        return pooled_type(x, pooling_window(size, stride, padding).positions(x.shape, ceil_mode))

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
        window = pooling_window(size, stride, padding)
        taps, pixel, inside = window.sweep(at, x)
        total = reduce("add", taps, masked(inside, x[*at.point[:-2], *pixel].to(working(x.dtype)), 0))
        return _averaged(total, window, at.point[-2:], x.shape, count_padding, divisor).to(x.dtype)


def _averaged(
    total: Scalar, window: Window, place: Sequence[Index], shape: Shape, count_padding: bool, divisor: int | None
) -> Scalar:
    if divisor is not None:
        return total / divisor
    for position, length, width, step, pad, _ in zip(place, shape[-2:], *window):
        start = value_of(position * step - pad)
        margin = pad if count_padding else 0
        count = apply("min", start + width, length + margin) - apply("max", start, -margin)
        total = total / count.to(total.dtype)
    return total


def _bin(place: Index, length: int, bins: int) -> tuple[Index, Index]:
    return place * length // bins, (place * length + length + bins - 1) // bins


@primitive(aten._adaptive_avg_pool2d.default, kind=Kind.REDUCTION)
class AdaptiveAveragePool:
    @staticmethod
    def rule(call: Call, x: TensorType, plane: Setting) -> TensorType:
        require(len(plane) == 2)
        return pooled_type(x, tuple(plane))

    @staticmethod
    def element(at: At, x: Operand, plane: Setting) -> Scalar:
        taps = []
        inside = TRUE
        counts = []
        pixel: list[Index] = []
        for place, length, bins in zip(at.point[-2:], x.shape[-2:], plane):
            start, stop = _bin(place, length, bins)
            taps.append(at.new_var(length // bins + 2 * bool(length % bins)))
            pixel.append(start + taps[-1].index)
            inside = both(inside, nonneg(stop - 1 - pixel[-1]))
            counts.append(value_of(stop - start).to(working(x.dtype)))
        total = reduce("add", taps, masked(inside, x[*at.point[:-2], *pixel].to(working(x.dtype)), 0))
        return (total / (counts[0] * counts[1])).to(x.dtype)


def _gradient_type(grad: TensorType, x: TensorType, pooled: TensorType) -> TensorType:
    require(grad.shape == pooled.shape and grad.dtype == x.dtype)
    return pooled_type(x, x.shape[-2:])


@primitive(aten.avg_pool2d_backward.default, kind=Kind.REDUCTION)
class AveragePoolBackward:
    @staticmethod
    def rule(call: Call, grad: TensorType, x: TensorType, *settings: Any) -> TensorType:
        return _gradient_type(grad, x, AveragePool.rule(call, x, *settings))

    @staticmethod
    def element(at: At, grad: Operand, x: Operand, *settings: Any) -> Scalar:
        window = pooling_window(*settings[:3])
        variables, place, _, holds = window.cover(at, grad.shape[-2:])
        share = _averaged(grad[*at.point[:-2], *place].to(working(x.dtype)), window, place, x.shape, *settings[4:])
        return reduce("add", variables, masked(holds, share, 0)).to(x.dtype)


@primitive(aten._adaptive_avg_pool2d_backward.default, kind=Kind.REDUCTION)
class AdaptiveAveragePoolBackward:
    @staticmethod
    def rule(call: Call, grad: TensorType, x: TensorType) -> TensorType:
        require(grad.ndim == x.ndim)
        return _gradient_type(grad, x, pooled_type(x, grad.shape[-2:]))

    @staticmethod
    def element(at: At, grad: Operand, x: Operand) -> Scalar:
        variables = []
        holds = TRUE
        counts = []
        place: list[Index] = []
        for pixel, length, bins in zip(at.point[-2:], x.shape[-2:], grad.shape[-2:]):
            variables.append(at.new_var(1 if length % bins == 0 else bins // length + 2))
            place.append(pixel * bins // length + variables[-1].index)
            start, stop = _bin(place[-1], length, bins)
            holds = both(holds, nonneg(pixel - start))
            counts.append(value_of(stop - start).to(working(x.dtype)))
        share = grad[*at.point[:-2], *place].to(working(x.dtype))
        share = share / (counts[0] * counts[1])
        return reduce("add", variables, masked(holds, share, 0)).to(x.dtype)
