"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import Scalar, or_library, where
from torchwick.ops.vmath.exponential import exp, expm1, log1p
from torchwick.ops.vmath.parts import by_dtype, copysign, fma, saturating, sqrt

# A minimax fit for float32.
_TANH_ABOVE = (0.999999979, 0.133797196, 0.00349403645, 2.05835102e-05, 1.3319108e-08)
_TANH_BELOW = (1.0, 0.467130348, 0.0258710805, 0.000328309584, 7.76203507e-07)
_LARGE = 1e9  # 1 is lost beside its square


def tanh(x: Scalar) -> Scalar:
    if x.dtype == torch.float32:
        return saturating(x, 9.02, _TANH_ABOVE, _TANH_BELOW)
    growth = expm1(where(abs(x) > 20, 20, abs(x)) * 2)
    return copysign(growth / (growth + 2), x)


def _has_finite_exp(x: Scalar) -> Scalar:
    return abs(x) < by_dtype(x, 88, 709)


def sinh(x: Scalar) -> Scalar:
    growth = expm1(abs(x))
    return or_library("sinh", _has_finite_exp(x), copysign((growth + growth / (growth + 1)) * 0.5, x), x)


def cosh(x: Scalar) -> Scalar:
    growth = exp(abs(x))
    return or_library("cosh", _has_finite_exp(x), fma(growth, 0.5, 0.5 / growth), x)


def _log1p_or_log_of_double(size: Scalar, excess: Scalar) -> Scalar:
    logarithm = log1p(where(size > _LARGE, size - 1, excess))
    return where(size > _LARGE, logarithm + math.log(2), logarithm)


def asinh(x: Scalar) -> Scalar:
    return copysign(_log1p_or_log_of_double(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Scalar) -> Scalar:
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_log_of_double(x, excess + sqrt(fma(excess, excess, excess * 2))))


def atanh(x: Scalar) -> Scalar:
    return copysign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)
