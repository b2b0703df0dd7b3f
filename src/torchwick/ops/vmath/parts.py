"""What the functions are built from: polynomials, the fields of a float, and sums that lose nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import torch

from torchwick.ir.scalar import Scalar, apply, const, where

T = TypeVar("T")
U = TypeVar("U")

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628773")


class Fields(NamedTuple):
    integer: torch.dtype  # of the same size
    fraction_bits: int
    bias: int


def by_dtype(x: Scalar, single: T, double: U) -> T | U:
    return single if x.dtype == torch.float32 else double


def fields(x: Scalar) -> Fields:
    return by_dtype(x, Fields(torch.int32, 23, 127), Fields(torch.int64, 52, 1023))


def fma(a: Scalar, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, b, c)


def sqrt(x: Scalar) -> Scalar:
    return apply("sqrt", x)


def copysign(magnitude: Scalar | float, sign: Scalar) -> Scalar:
    return apply("copysign", magnitude, sign)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    """Keeps NaN, and is one instruction per bound."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The constant term comes first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def saturating(x: Scalar, limit: float, above: Sequence[float], below: Sequence[float]) -> Scalar:
    """An odd function as a ratio of polynomials in x^2, up to the point where it rounds to 1."""
    square = x * x
    ratio = clamp(x * polynomial(square, above) / polynomial(square, below), -1, 1)
    return where(abs(x) > limit, copysign(1, x), ratio)


def in_parts(number: Fraction, x: Scalar, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Floats like `x` that add up to the number. The first leaves some bits free, for a product to be exact."""
    parts: list[float] = []
    for position in range(count):
        bits = fields(x).fraction_bits + 1 - (0 if position else spare_bits)
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        parts.append(float(round(number / unit) * unit))
        number -= Fraction(parts[-1])
    return parts


def exact_sum(larger: Scalar, smaller: Scalar) -> tuple[Scalar, Scalar]:
    """The sum, and what its rounding lost. The first may be the smaller if it has no bit below the other's last."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_product(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    product = a * b
    return product, fma(a, b, -product)
