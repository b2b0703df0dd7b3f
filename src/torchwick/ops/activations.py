"""Activation functions."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import FLOATS, Number, Scalar, apply, where
from torchwick.ops import vmath
from torchwick.ops.movement import shaped_like
from torchwick.ops.pointwise import Rounding, pointwise
from torchwick.ops.reductions import widened
from torchwick.ops.table import aten, composite, require, wrap_dim


@pointwise(aten.relu.default)
def relu(x: Scalar) -> Scalar:
    return where(x < 0, 0, x)


@pointwise(aten.sigmoid.default)
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + vmath.exp(-x))


@composite(aten.silu.default)
def silu(x: torch.Tensor) -> torch.Tensor:
    wide = widened(x)
    return (wide * wide.sigmoid()).to(x.dtype)


@pointwise(aten.gelu.default)
def gelu(x: Scalar, *, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        return 0.5 * x * (1 + vmath.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + vmath.erf(x * math.sqrt(0.5)))


@pointwise(aten.softplus.default)
def softplus(x: Scalar, beta: Number = 1, threshold: Number = 20) -> Scalar:
    return where(x * beta > threshold, x, vmath.log1p(vmath.exp(x * beta)) / beta)


@pointwise(aten.mish.default)
def mish(x: Scalar) -> Scalar:
    return x * vmath.tanh(vmath.log1p(vmath.exp(x)))


@pointwise(aten.leaky_relu.default)
def leaky_relu(x: Scalar, slope: Number = 0.01) -> Scalar:
    return where(x > 0, x, x * slope)


@pointwise(aten.elu.default)
def elu(x: Scalar, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Scalar:
    return where(x < 0, vmath.expm1(x * input_scale) * (alpha * scale), x * scale)


@pointwise(aten.hardsigmoid.default)
def hardsigmoid(x: Scalar) -> Scalar:
    return vmath.clamp(x + 3, 0, 6) / 6


@pointwise(aten.hardswish.default)
def hardswish(x: Scalar) -> Scalar:
    return x * vmath.clamp(x + 3, 0, 6) / 6


@composite(aten.hardtanh.default)
def hardtanh(x: torch.Tensor, low: Number = -1, high: Number = 1) -> torch.Tensor:
    require(x.dtype in FLOATS and low <= high)
    return shaped_like(x, x.clamp(low, high))


@pointwise(aten.celu.default)
def celu(x: Scalar, alpha: Number = 1) -> Scalar:
    return elu(x, alpha, 1, 1 / alpha)


@pointwise(aten.threshold.default, rounding=Rounding.TENSORS)
def threshold(x: Scalar, limit: Scalar, value: Scalar) -> Scalar:
    return where(x <= limit, value, x)


@pointwise(aten.hardshrink.default, dtypes=FLOATS[:2])
def hardshrink(x: Scalar, limit: Number = 0.5) -> Scalar:
    return where(abs(x) <= limit, 0, x)


@pointwise(aten.softshrink.default, dtypes=FLOATS[:2])
def softshrink(x: Scalar, limit: Number = 0.5) -> Scalar:
    return where(abs(x) <= limit, x * 0, x - apply("copysign", limit, x))


@pointwise(aten._prelu_kernel.default)
def prelu(x: Scalar, slope: Scalar) -> Scalar:
    return where(x > 0, x, x * slope)


@composite(aten.glu.default)
def glu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    require(x.ndim and x.numel() and x.shape[wrap_dim(dim, x.ndim)] % 2 == 0)
    values, gates = widened(x).chunk(2, dim)
    return (values * gates.sigmoid()).to(x.dtype)


@composite(aten.log_sigmoid_forward.default)
def log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The second result serves the backward pass."""
    wide = widened(x.contiguous())
    decay = (-wide.abs()).exp()
    return (wide.clamp(max=0) - decay.log1p()).to(x.dtype), decay.to(x.dtype)
