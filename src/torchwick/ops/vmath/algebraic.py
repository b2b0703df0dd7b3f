"""The functions that need no approximation."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import Scalar, apply, const, or_library, where
from torchwick.ops.vmath.parts import copysign, fields, fma, sqrt


def fmod(a: Scalar, b: Scalar) -> Scalar:
    """Exact: the rounded quotient is at most one too large, and the multiply-add rounds nothing."""
    times = apply("trunc", abs(a) / abs(b))
    rest = fma(-times, abs(b), abs(a))
    is_covered = (times < 2 ** fields(a).fraction_bits) & (abs(b) < math.inf)
    return or_library("fmod", is_covered, copysign(where(rest < 0, rest + abs(b), rest), a), a, b)


def hypot(a: Scalar, b: Scalar) -> Scalar:
    limits = torch.finfo(a.dtype)
    squares = fma(a, a, b * b)
    is_covered = ((squares > limits.tiny / limits.eps) & (squares < math.inf)) | (a.eq(0) & b.eq(0))
    return or_library("hypot", is_covered, sqrt(squares), a, b)


def nextafter(a: Scalar, b: Scalar) -> Scalar:
    integer = fields(a).integer
    is_outwards = (a < b).eq(a > 0)
    neighbour = (a.bits_as(integer) + where(is_outwards, const(1, integer), -1)).bits_as(a.dtype)
    least = copysign(const(1, integer).bits_as(a.dtype), b)
    return where(a.ne(a) | b.ne(b), math.nan, where(a.eq(b), b, where(a.eq(0), least, neighbour)))
