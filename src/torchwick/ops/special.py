"""The less common element-wise functions."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import DTYPES, FLOATS, Scalar, apply, const, where
from torchwick.ops import vmath
from torchwick.ops.pointwise import WIDE_DTYPES, is_nan, pointwise
from torchwick.ops.table import aten, composite, require


@pointwise(aten.fmax.default)
def fmax(a: Scalar, b: Scalar) -> Scalar:
    return where(is_nan(a) | (b > a), b, a)


@pointwise(aten.fmin.default)
def fmin(a: Scalar, b: Scalar) -> Scalar:
    return where(is_nan(a) | (b < a), b, a)


@pointwise(aten.heaviside.default)
def heaviside(x: Scalar, at_zero: Scalar) -> Scalar:
    return where(x.eq(0), at_zero, (x > 0).to(x.dtype))


@pointwise(aten.signbit.default, compares=True)
def signbit(x: Scalar) -> Scalar:
    return (apply("copysign", 1, x) if x.dtype in FLOATS else x) < 0


@pointwise(aten.isposinf.default, compares=True)
def is_positive_infinity(x: Scalar) -> Scalar:
    return x.eq(math.inf) if x.dtype in FLOATS else x.ne(x)


@pointwise(aten.isneginf.default, compares=True)
def is_negative_infinity(x: Scalar) -> Scalar:
    return x.eq(-math.inf) if x.dtype in FLOATS else x.ne(x)


@pointwise(aten.angle.default)
def angle(x: Scalar) -> Scalar:
    return where(is_nan(x), x, where(x < 0, const(math.pi, x.dtype), 0))


@composite(aten.deg2rad.default)
def to_radians(x: torch.Tensor) -> torch.Tensor:
    require(x.dtype in FLOATS)
    return x * (math.pi / 180)


@composite(aten.rad2deg.default)
def to_degrees(x: torch.Tensor) -> torch.Tensor:
    require(x.dtype in FLOATS)
    return x * (180 / math.pi)


@pointwise(aten.round.decimals, dtypes=FLOATS[:2])
def round_to(x: Scalar, *, decimals: int = 0) -> Scalar:
    scale = 10.0 ** min(abs(decimals), 308)
    return apply("rint", x * scale) / scale if decimals >= 0 else apply("rint", x / scale) * scale


@pointwise(aten.sinc.default)
def sinc(x: Scalar) -> Scalar:
    return where(x.eq(0), 1, vmath.sin(x * math.pi) / (x * math.pi))


@pointwise(aten.lgamma.default, dtypes=DTYPES - {torch.float64})
def lgamma(x: Scalar) -> Scalar:
    return vmath.lgamma(x)


@pointwise(aten.digamma.default)
def digamma(narrow: Scalar) -> Scalar:
    """Stirling's series ten steps up, where it is exact to float64, and the reflection formula below zero."""
    x = narrow.to(torch.float64)
    positive = where(x < 0, 1 - x, x)
    far = positive + 10
    inverse = 1 / far
    series = const(0, x.dtype)
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * (inverse * inverse)
    # The steps' reciprocals as one fraction, as divisions are slow. Beyond the limit they are lost in the rounding.
    near = where(positive > 1e20, 1e20, positive)
    above, below = const(1, x.dtype), near + 1
    for step in range(2, 10):
        above, below = vmath.fma(above, near + step, below), below * (near + step)
    total = vmath.log(far) - 0.5 * inverse - series - above / below - 1 / positive
    fraction = x - apply("trunc", x)
    reflected = where(fraction.eq(0), math.nan, total - math.pi / vmath.tan(math.pi * fraction))
    return where(x < 0, reflected, total)


@pointwise(aten.nextafter.default, dtypes=FLOATS[:2])
def nextafter(a: Scalar, b: Scalar) -> Scalar:
    return vmath.nextafter(a, b)


@pointwise(aten.logit.default, dtypes=WIDE_DTYPES)
def logit(x: Scalar, eps: float | None = None) -> Scalar:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - const(eps, x.dtype), 1 - const(eps, x.dtype), x))
    return vmath.log(x / (1 - x))


@pointwise(aten.logaddexp.default)
def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    return where(_is_same_infinity(a, b), a, apply("max", a, b) + vmath.log1p(vmath.exp(-abs(a - b))))


@pointwise(aten.logaddexp2.default)
def logaddexp2(a: Scalar, b: Scalar) -> Scalar:
    return where(_is_same_infinity(a, b), a, apply("max", a, b) + vmath.log1p(vmath.exp2(-abs(a - b))) / math.log(2))


def _is_same_infinity(a: Scalar, b: Scalar) -> Scalar:
    return a.eq(b) & abs(a).eq(math.inf)


@pointwise(aten.xlogy.Tensor)
def xlogy(x: Scalar, y: Scalar) -> Scalar:
    return where(x.eq(0) & ~is_nan(y), 0, x * vmath.log(y))


@pointwise(aten.special_xlog1py.default)
def xlog1py(x: Scalar, y: Scalar) -> Scalar:
    return where(x.eq(0) & ~is_nan(y), 0, x * vmath.log1p(y))


@pointwise(aten.special_entr.default)
def entropy(x: Scalar) -> Scalar:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * vmath.log(x)))
