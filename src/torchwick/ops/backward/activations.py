"""The gradients of the activation functions. At a kink, or at NaN, each takes the side of eager's vector loop."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchwick.ir.scalar import FLOATS, Number, Scalar, const, where
from torchwick.ir.symint import type_of
from torchwick.ops import strides, vmath
from torchwick.ops.activations import sigmoid
from torchwick.ops.movement import contiguous_as, copied_as, shaped_like
from torchwick.ops.pointwise import pointwise
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten, composite, require, wrap_dim


@pointwise(aten.threshold_backward.default, dtypes=FLOATS, follows_last=True)
def threshold_backward(grad: Scalar, x: Scalar, limit: Number = 0) -> Scalar:
    return where(x <= limit, 0, grad)


@pointwise(aten.sigmoid_backward.default, dtypes=FLOATS)
def sigmoid_backward(grad: Scalar, result: Scalar) -> Scalar:
    return grad * (1 - result) * result


@pointwise(aten.tanh_backward.default, dtypes=FLOATS)
def tanh_backward(grad: Scalar, result: Scalar) -> Scalar:
    return grad * vmath.fma(-result, result, 1)


@pointwise(aten.silu_backward.default, dtypes=FLOATS)
def silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise(aten.gelu_backward.default, dtypes=FLOATS)
def gelu_backward(grad: Scalar, x: Scalar, *, approximate: str = "none") -> Scalar:
    """GELU is `x` times a distribution function, so its slope is that function plus `x` times the density."""
    if approximate == "tanh":
        steepness = math.sqrt(2 / math.pi)
        cubic = 0.044715
        odd = vmath.tanh(steepness * (x + cubic * x * x * x))
        density = 0.5 * steepness * (1 - odd * odd) * (1 + 3 * cubic * x * x)
    else:
        odd = vmath.erf(x * math.sqrt(0.5))
        density = vmath.exp_of_nonpositive(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + odd) + x * density)


@pointwise(aten.hardtanh_backward.default, dtypes=FLOATS)
def hardtanh_backward(grad: Scalar, x: Scalar, low: Number = -1, high: Number = 1) -> Scalar:
    return where((x > low) & (x < high), grad, 0)


@pointwise(aten.leaky_relu_backward.default, dtypes=FLOATS, follows_last=True)
def leaky_relu_backward(grad: Scalar, x: Scalar, slope: Number = 0.01, is_result: bool = False) -> Scalar:
    return where(x > 0, grad, grad * slope)


@pointwise(aten.elu_backward.default, dtypes=FLOATS)
def elu_backward(
    grad: Scalar, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1, is_result: bool = False, x: Any = None
) -> Scalar:
    floor = const(alpha, x.dtype) * scale
    slope = x + floor if is_result else floor * vmath.exp(x * input_scale)
    return where(x > 0, grad * scale, grad * input_scale * slope)


@pointwise(aten.softplus_backward.default, dtypes=FLOATS)
def softplus_backward(grad: Scalar, x: Scalar, beta: Number = 1, threshold: Number = 20) -> Scalar:
    odds = vmath.exp(x * beta)
    return where(x * beta > threshold, grad, grad * odds / (odds + 1))


@pointwise(aten.mish_backward.default, dtypes=FLOATS)
def mish_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = vmath.tanh(vmath.log1p(vmath.exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise(aten.hardsigmoid_backward.default, dtypes=FLOATS)
def hardsigmoid_backward(grad: Scalar, x: Scalar) -> Scalar:
    return where(abs(x) < 3, grad * (1 / 6), 0)


@pointwise(aten.hardswish_backward.default, dtypes=FLOATS)
def hardswish_backward(grad: Scalar, x: Scalar) -> Scalar:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@pointwise(aten.hardshrink_backward.default, aten.softshrink_backward.default, dtypes=FLOATS[:2])
def shrink_backward(grad: Scalar, x: Scalar, limit: Number = 0.5) -> Scalar:
    return where(abs(x) > limit, grad, 0)


@pointwise(aten.logit_backward.default, dtypes=FLOATS[:2])
def logit_backward(grad: Scalar, x: Scalar, eps: float | None = None) -> Scalar:
    slope = grad / (x * (1 - x))
    if eps is None or eps < 0:
        return where((x < 0) | (x > 1), math.nan, slope)
    return where((x >= eps) & (x <= 1 - const(eps, x.dtype)), slope, 0)


@composite(aten._prelu_kernel_backward.default)
def prelu_backward(grad: torch.Tensor, x: torch.Tensor, slope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slope's gradient has the shape of `x`, and autograd sums it."""
    require(x.dtype in FLOATS and grad.dtype == x.dtype == slope.dtype)
    type = strides.elementwise(x.dtype, [type_of(part) for part in (x, slope, grad)])
    return copied_as(torch.where(x > 0, grad, grad * slope), type), copied_as(torch.where(x > 0, 0, grad * x), type)


@composite(aten.glu_backward.default)
def glu_backward(grad: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    require(x.ndim and x.numel() and x.shape[wrap_dim(dim, x.ndim)] % 2 == 0 and grad.dtype == x.dtype)
    values, gates = widened(x).chunk(2, dim)
    require(grad.shape == values.shape)
    gates = gates.sigmoid()
    return contiguous_as(x, torch.cat([gates * grad, (1 - gates) * gates * values * grad], dim))


@composite(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(grad: torch.Tensor, x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    require(grad.shape == x.shape == decay.shape and grad.dtype == x.dtype == decay.dtype)
    lesser = widened(decay) / (widened(decay) + 1)
    return shaped_like(grad, torch.where(x < 0, 1 - lesser, lesser) * grad)


@composite(aten.native_dropout_backward.default)
def dropout_backward(grad: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return grad * mask * scale
