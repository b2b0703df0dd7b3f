"""Exponentials, logarithms and powers."""

from __future__ import annotations

import math
from fractions import Fraction

import torch

from torchwick.ir.scalar import FALSE, Scalar, apply, const, or_library, where
from torchwick.ops.vmath.parts import (
    LN2,
    LN10,
    by_dtype,
    clamp,
    copysign,
    exact_product,
    exact_sum,
    fields,
    fma,
    in_parts,
    polynomial,
)

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2. The short one is a minimax fit that is just close enough for `exp`.
_EXP_SERIES = [1 / math.factorial(n) for n in range(2, 14)]
_SHORT_EXP = (0.499999935, 0.166665204, 0.0416683822, 0.00836874868, 0.00138152225)
# (log(1 + r) - r) / r^2 for sqrt(1/2) <= 1 + r <= sqrt(2), likewise
_SHORT_LOG = (-0.499999883, 0.333333255, -0.250015869, 0.200019888, -0.166089949)
_SHORT_LOG_HIGHER = (0.141814712, -0.132433864, 0.129069744, -0.0762396074)
# (log(1 + r) - 2s) / s^3 in terms of s^2, where s = r / (2 + r)
_LOG_SERIES = [2 / n for n in range(3, 27, 2)]


def _in_two_parts(number: Fraction, x: Scalar) -> list[float]:
    """The first has few enough bits that its product with an exponent is exact."""
    return in_parts(number, x, spare_bits=by_dtype(x, 8, 11))


def _power_of_two(exponent: Scalar, like: Scalar) -> Scalar:
    integer, fraction_bits, bias = fields(like)
    return ((exponent + bias).to(integer) << fraction_bits).bits_as(like.dtype)


def _scaled(mantissa: Scalar, whole: Scalar) -> Scalar:
    """Two factors reach the subnormals and infinity, which one exponent field cannot."""
    exponent = whole.to(torch.int32)
    half = exponent >> 1
    return mantissa * _power_of_two(half, whole) * _power_of_two(exponent - half, whole)


def _clamped(x: Scalar) -> Scalar:
    """Beyond these, the exponential is zero or infinite."""
    return clamp(x, *by_dtype(x, (-104, 89), (-746, 710)))


def _reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """`whole` and `rest`, with x = whole * ln(2) + rest."""
    high, low = _in_two_parts(LN2, x)
    whole = apply("rint", x * math.log2(math.e))
    return whole, fma(whole, -low, fma(whole, -high, x))


def _exp_series(rest: Scalar) -> Scalar:
    return polynomial(rest, _EXP_SERIES[: by_dtype(rest, 6, 12)])


def _exp_near_zero(rest: Scalar) -> Scalar:
    return fma(polynomial(rest, by_dtype(rest, _SHORT_EXP, _EXP_SERIES)), rest * rest, rest) + 1


def exp(x: Scalar) -> Scalar:
    whole, rest = _reduced(_clamped(x))
    return _scaled(_exp_near_zero(rest), whole)


def exp_of_nonpositive(x: Scalar) -> Scalar:
    """A cheaper `exp` for softmax weights. It gives zero for subnormals, which would slow the matmul that follows."""
    whole, rest = _reduced(x)
    return where(x < by_dtype(x, -87, -708), 0, _exp_near_zero(rest) * _power_of_two(whole.to(torch.int32), x))


def exp_of_sum(high: Scalar, low: Scalar) -> Scalar:
    """Only its last addition rounds noticeably, so a power such as 10 ** 2 comes out exact."""
    bounded = _clamped(high)
    ln2_high, ln2_low = _in_two_parts(LN2, high)
    whole = apply("rint", bounded * math.log2(math.e))
    rest, rest_low = exact_sum(fma(whole, -ln2_high, bounded), fma(whole, -ln2_low, where(bounded.eq(high), low, 0)))
    first, first_low = exact_sum(const(1, high.dtype), rest)
    return _scaled(first + fma(_exp_series(rest), rest * rest, fma(rest_low, first, first_low)), whole)


def exp2(x: Scalar) -> Scalar:
    x = clamp(x, *by_dtype(x, (-151, 129), (-1076, 1025)))
    whole = apply("rint", x)
    series = [math.log(2) ** n / math.factorial(n) for n in range(by_dtype(x, 8, 14))]
    return _scaled(polynomial(x - whole, series), whole)


def expm1(x: Scalar) -> Scalar:
    whole, rest = _reduced(clamp(x, -40, by_dtype(x, 89, 710)))
    near = fma(_exp_series(rest), rest * rest, rest)
    half = _power_of_two(whole.to(torch.int32) - 1, x)  # the whole power may be infinite where the result is not
    return copysign(where(whole.eq(0), near, fma(half, near, half - 0.5) * 2), x)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """`whole` and `rest`, with x = 2**whole * (1 + rest), and that factor between sqrt(1/2) and sqrt(2)."""
    integer, fraction_bits, _ = fields(x)
    subnormal = x < torch.finfo(x.dtype).tiny
    bits = where(subnormal, x * 2.0**fraction_bits, x).bits_as(integer)
    exponent = (bits - const(math.sqrt(0.5), x.dtype).bits_as(integer)) >> fraction_bits
    whole = exponent.to(torch.int32).to(x.dtype) - where(subnormal, const(fraction_bits, x.dtype), 0)
    return whole, (bits - (exponent << fraction_bits)).bits_as(x.dtype) - 1


def _log_tail(rest: Scalar, more: Scalar | float) -> Scalar:
    """log(1 + rest) - rest + more"""
    if rest.dtype == torch.float32:
        return fma(polynomial(rest, _SHORT_LOG + _SHORT_LOG_HIGHER), rest * rest, more)
    ratio = rest / (rest + 2)
    square = ratio * ratio
    return fma(ratio, fma(square, polynomial(square, _LOG_SERIES[:10]), -rest), more)


def _if_in_domain(x: Scalar, logarithm: Scalar) -> Scalar:
    return where((x > 0) & (x < math.inf), logarithm, where(x.eq(0), -math.inf, where(x < 0, math.nan, x)))


def log(x: Scalar) -> Scalar:
    whole, rest = _split(x)
    high, low = _in_two_parts(LN2, x)
    return _if_in_domain(x, fma(whole, high, _log_tail(rest, whole * low) + rest))


def _log_to_base(x: Scalar, log_of_base: Fraction) -> Scalar:
    """It is exact for a power of the base."""
    whole, rest = _split(x)
    per_bit, per_bit_low = _in_two_parts(LN2 / log_of_base, x)
    factor, factor_low = in_parts(1 / log_of_base, x)
    small = fma(_log_tail(rest, 0), factor, fma(rest, factor_low, whole * per_bit_low))
    return _if_in_domain(x, fma(whole, per_bit, fma(rest, factor, small)))


def log2(x: Scalar) -> Scalar:
    return _log_to_base(x, LN2)


def log10(x: Scalar) -> Scalar:
    return _log_to_base(x, LN10)


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return where(x.eq(0), x, log(rounded) + where(lost.eq(lost), lost, 0))


def _log_in_two_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """With a dozen more bits, as a power multiplies its error by up to the largest exponent."""
    whole, rest = _split(x)
    divisor, divisor_low = exact_sum(const(2, x.dtype), rest)
    inverse = 1 / divisor
    ratio = rest * inverse
    ratio_low = fma(-ratio, divisor_low, fma(-ratio, divisor, rest)) * inverse
    square, square_low = exact_product(ratio, ratio)
    cube, cube_low = exact_product(square, ratio)
    cube_low = fma(square_low, ratio, fma(square * 3, ratio_low, cube_low))
    leading, leading_low = in_parts(Fraction(2, 3), x)
    higher = square * polynomial(square, _LOG_SERIES[1 : by_dtype(x, 6, 12)])
    series, series_low = exact_sum(const(leading, x.dtype), higher)
    tail, tail_low = exact_product(cube, series)
    tail_low = fma(cube, series_low + leading_low, fma(cube_low, series, tail_low))

    ln2_high, ln2_low = _in_two_parts(LN2, x)
    total, first_low = exact_sum(whole * ln2_high, ratio * 2)
    total, second_low = exact_sum(total, tail)
    return total, fma(whole, ln2_low, fma(ratio_low, 2, tail_low)) + (first_low + second_low)


def power(x: Scalar, y: Scalar) -> Scalar:
    if not (x.vars or y.vars):  # as twice for each weight in Adam. The long formula would only be thrown away.
        return or_library("pow", FALSE, x, x, y)
    logarithm, logarithm_low = _log_in_two_parts(abs(x))
    exponent, exponent_low = exact_product(logarithm, y)
    size = exp_of_sum(exponent, fma(logarithm_low, y, exponent_low))
    size = where(x.eq(0), where(y < 0, math.inf, y.eq(0).to(x.dtype)), size)
    is_whole = apply("rint", y).eq(y)
    is_odd = is_whole & apply("rint", y * 0.5).ne(y * 0.5)
    result = where((x < 0) & ~is_whole, math.nan, where(is_odd, copysign(size, x), size))
    return or_library("pow", (abs(x) < math.inf) & (abs(y) < math.inf), result, x, y)
