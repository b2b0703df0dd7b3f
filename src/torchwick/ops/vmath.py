"""Transcendental functions as straight-line arithmetic, which vectorises.

The float32 coefficients are minimax fits for relative error (Lawson's iteration), each below 3e-8 on its interval,
so rounding dominates: results are within a few units in the last place. Float64 goes to the C library.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torchwick.ir.scalar import Scalar, apply, call, const, where

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.499999935, 0.166665204, 0.0416683822, 0.00836874868, 0.00138152225)
# (log(1 + r) - r) / r^2 for sqrt(1/2) <= 1 + r <= sqrt(2)
_LOG = (-0.499999883, 0.333333255, -0.250015869, 0.200019888, -0.166089949)
_LOG_HIGHER = (0.141814712, -0.132433864, 0.129069744, -0.0762396074)
# f(x) / x as a ratio of polynomials in x^2, up to the point where f rounds to 1
_TANH_ABOVE = (0.999999979, 0.133797196, 0.00349403645, 2.05835102e-05, 1.3319108e-08)
_TANH_BELOW = (1.0, 0.467130348, 0.0258710805, 0.000328309584, 7.76203507e-07)
_ERF_ABOVE = (1.12837915, 0.190406959, 0.0527487929, 0.00376563932, 0.000284883437, 2.05008622e-06)
_ERF_BELOW = (1.0, 0.502076515, 0.114109319, 0.0149692612, 0.00116254132, 3.80917413e-05)


def fma(a: Scalar, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, b, c)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    """Keeps NaN, and is one instruction per bound."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Scalar) -> Scalar:
    return ((exponent + 127) << 23).bits_as(torch.float32)


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """`mantissa` and `exponent`, with exp(x) = mantissa * 2**exponent."""
    whole = apply("rint", x * math.log2(math.e))
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return fma(_polynomial(rest, _EXP), rest * rest, rest) + 1, whole.to(torch.int32)


def exp(x: Scalar) -> Scalar:
    if x.dtype != torch.float32:
        return call("exp", x)
    mantissa, exponent = _exp_parts(clamp(x, -104, 89))
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    half = exponent >> 1
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_nonpositive(x: Scalar) -> Scalar:
    """A cheaper `exp` for softmax weights. It gives zero for subnormals, which would slow the matmul that follows."""
    if x.dtype != torch.float32:
        return call("exp", x)
    mantissa, exponent = _exp_parts(x)
    return where(x < -87, 0, mantissa * _power_of_two(exponent))


def log(x: Scalar) -> Scalar:
    if x.dtype != torch.float32:
        return call("log", x)
    subnormal = x < torch.finfo(torch.float32).tiny
    bits = where(subnormal, x * 2.0**23, x).bits_as(torch.int32)
    exponent = (bits - const(math.sqrt(0.5), x.dtype).bits_as(torch.int32)) >> 23
    rest = (bits - (exponent << 23)).bits_as(torch.float32) - 1
    whole = exponent.to(x.dtype) - where(subnormal, const(23, x.dtype), 0)
    small_part = fma(_polynomial(rest, _LOG + _LOG_HIGHER), rest * rest, whole * _LN2_LOW)
    result = fma(whole, _LN2_HIGH, small_part + rest)
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def _saturating(x: Scalar, limit: float, above: Sequence[float], below: Sequence[float]) -> Scalar:
    square = x * x
    ratio = clamp(x * _polynomial(square, above) / _polynomial(square, below), -1, 1)
    return where(abs(x) > limit, apply("copysign", 1, x), ratio)


def tanh(x: Scalar) -> Scalar:
    return _saturating(x, 9.02, _TANH_ABOVE, _TANH_BELOW) if x.dtype == torch.float32 else call("tanh", x)


def erf(x: Scalar) -> Scalar:
    return _saturating(x, 3.92, _ERF_ABOVE, _ERF_BELOW) if x.dtype == torch.float32 else call("erf", x)


def log1p(x: Scalar) -> Scalar:
    if x.dtype != torch.float32:
        return call("log1p", x)
    # The second factor corrects for what rounding 1 + x lost.
    rounded = x + 1
    return where(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))
