"""The trigonometric functions and their inverses. `tools/fit_polynomials.py` gives the tables."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import Scalar, apply, const, or_library, where
from torchwick.ops.vmath.parts import PI, by_dtype, copysign, exact_product, exact_sum, fma, in_parts, polynomial, sqrt

# (sin(r) - r) / r^3 and (cos(r) - 1) / r^2, in terms of r^2
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9)]
_COS_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(1, 9)]
# (f(x) - x) / x^3 in terms of x^2, up to x = 1 for atan, and 1/2 for asin
_SHORT_ATAN = (
    -0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688043, 0.0625016944, -0.035871539, 0.0135077714,
    -0.00238699732,
)  # fmt: skip
_ATAN = (
    -0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799, -0.09090908969557403,
    0.07692305354678655, -0.06666636435777692, 0.05882074956371294, -0.05261265735709454, 0.04752086773576656,
    -0.04308119655330471, 0.03872640214042632, -0.033750132001619734, 0.027567942297344678, -0.020238706986393518,
    0.012756172907694298, -0.006575683344151699, 0.002622977891906089, -0.0007518472526973822,
    0.0001368724853148122, -1.1832505417555694e-05,
)  # fmt: skip
_SHORT_ASIN = (
    0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236,
)  # fmt: skip
_ASIN = (
    0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247, 0.02237217294214989,
    0.017352392720869973, 0.013971212973552933, 0.011479177415184906, 0.01032281435018578, 0.005457506718640358,
    0.01740087944269402, -0.014851887071247204, 0.028757851367421566,
)  # fmt: skip


def _in_first_octant(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The nearest number of quarter turns, and the sine and cosine of what is left."""
    first, second, third = in_parts(PI / 2, x, 3)
    turns = apply("rint", x * (2 / math.pi))
    middle, middle_low = exact_product(turns, const(-second, x.dtype))
    rest, rest_low = exact_sum(fma(turns, -first, x), middle)
    rest_low = fma(turns, -third, rest_low + middle_low)
    square = rest * rest
    sine = rest + fma(rest * square, polynomial(square, _SIN_SERIES[: by_dtype(x, 4, 8)]), rest_low)
    cosine = 1 + fma(square, polynomial(square, _COS_SERIES[: by_dtype(x, 5, 8)]), -rest * rest_low)
    return turns.to(torch.int32), where(x.eq(0), x, sine), cosine


def _unless_huge(name: str, result: Scalar, x: Scalar) -> Scalar:
    """Three parts of pi are enough up to here."""
    return or_library(name, abs(x) < by_dtype(x, 2.0**19, 2.0**30), result, x)


def _turned_sine(x: Scalar, more_turns: int) -> Scalar:
    turns, sine, cosine = _in_first_octant(x)
    size = where(((turns + more_turns) & 1).eq(0), sine, cosine)
    return where(((turns + more_turns) & 2).eq(0), size, -size)


def sin(x: Scalar) -> Scalar:
    return _unless_huge("sin", _turned_sine(x, 0), x)


def cos(x: Scalar) -> Scalar:
    return _unless_huge("cos", _turned_sine(x, 1), x)


def tan(x: Scalar) -> Scalar:
    turns, sine, cosine = _in_first_octant(x)
    is_even = (turns & 1).eq(0)
    return _unless_huge("tan", where(is_even, sine, -cosine) / where(is_even, cosine, sine), x)


def _subtracted_from(quarter_turns: int, angle: Scalar) -> Scalar:
    high, low = in_parts(PI / 2 * quarter_turns, angle)
    return high - (angle - low)


def _atan_up_to_one(x: Scalar) -> Scalar:
    return fma(x * (x * x), polynomial(x * x, by_dtype(x, _SHORT_ATAN, _ATAN)), x)


def atan(x: Scalar) -> Scalar:
    is_steep = abs(x) > 1
    angle = _atan_up_to_one(where(is_steep, 1 / abs(x), abs(x)))
    return copysign(where(is_steep, _subtracted_from(1, angle), angle), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    is_steep = abs(y) > abs(x)
    slope = where(is_steep, abs(x), abs(y)) / where(is_steep, abs(y), abs(x))
    angle = _atan_up_to_one(where(abs(y).eq(abs(x)), x.ne(0).to(x.dtype), slope))  # two zeros, or two infinities
    angle = where(is_steep, _subtracted_from(1, angle), angle)
    return copysign(where(copysign(1, x) < 0, _subtracted_from(2, angle), angle), y)


def _small_arcsine(x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether |x| is above 1/2. If so, half its arccosine, and if not its arcsine."""
    is_large = abs(x) > 0.5
    square = where(is_large, fma(abs(x), -0.5, 0.5), x * x)
    sine = where(is_large, sqrt(square), abs(x))
    return is_large, fma(sine * square, polynomial(square, by_dtype(x, _SHORT_ASIN, _ASIN)), sine)


def asin(x: Scalar) -> Scalar:
    is_large, angle = _small_arcsine(x)
    return copysign(where(is_large, _subtracted_from(1, angle * 2), angle), x)


def acos(x: Scalar) -> Scalar:
    is_large, angle = _small_arcsine(x)
    near_an_end = where(x < 0, _subtracted_from(2, angle * 2), angle * 2)
    return where(is_large, near_an_end, _subtracted_from(1, copysign(angle, x)))
