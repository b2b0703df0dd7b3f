"""The error function and the gamma function. `tools/fit_polynomials.py` gives the long tables."""

from __future__ import annotations

import math

import torch

from torchwick.ir.scalar import Scalar, apply, where
from torchwick.ops.vmath.exponential import exp_of_sum, log
from torchwick.ops.vmath.parts import by_dtype, copysign, exact_product, fma, polynomial, saturating
from torchwick.ops.vmath.trigonometric import sin

# A minimax fit for float32.
_ERF_ABOVE = (1.12837915, 0.190406959, 0.0527487929, 0.00376563932, 0.000284883437, 2.05008622e-06)
_ERF_BELOW = (1.0, 0.502076515, 0.114109319, 0.0149692612, 0.00116254132, 3.80917413e-05)
# erf(x) / x - 1 in terms of x^2, up to x = 1
_ERF = (
    0.12837916709551256, -0.3761263890318354, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
    -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
    -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)  # fmt: skip
# erfc(x) exp(x^2) (1 + 2x) in terms of (x - 3) / (x + 3)
_SHORT_ERFC = (
    1.25300808, -0.135620976, -0.0475639967, 0.129641478, -0.119253816, 0.0683390901, -0.0238511187, 0.00241745384,
    0.00202109679, -0.000594872364, -0.000178057114,
)  # fmt: skip
_ERFC = (
    1.2530080582697296, -0.1356211061245807, -0.04756229435344601, 0.12964515870270693, -0.11927366341554653,
    0.06830802734575751, -0.0237705149138926, 0.0025293917890060616, 0.0018886903087594607, -0.0007798320443850716,
    -0.0001051594729330308, 0.000125098185791977, 4.948092861953475e-06, -2.0096744462661272e-05,
    -7.274871705654969e-07, 3.464237127857368e-06, 3.4890113634653304e-07, -6.05314482836576e-07,
    -1.3110966615768804e-07, 9.208593454487262e-08, 3.296891515823686e-08, -8.569093851929107e-09,
    -4.239427932041743e-09,
)  # fmt: skip
_ERFC_VANISHES = 28
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 8


def _upper_tail(x: Scalar) -> Scalar:
    """erfc(|x|)"""
    size = where(abs(x) > _ERFC_VANISHES, _ERFC_VANISHES, abs(x))
    scaled = polynomial((size - 3) / (size + 3), by_dtype(x, _SHORT_ERFC, _ERFC))
    return scaled / fma(size, 2, 1) * exp_of_sum(*exact_product(size, -size))


def erf(x: Scalar) -> Scalar:
    if x.dtype == torch.float32:
        return saturating(x, 3.92, _ERF_ABOVE, _ERF_BELOW)
    return where(abs(x) < 1, fma(x, polynomial(x * x, _ERF), x), copysign(1 - _upper_tail(x), x))


def erfc(x: Scalar) -> Scalar:
    return where(x < 0, 2 - _upper_tail(x), where(x.eq(0), 1, _upper_tail(x)))


def lgamma(narrow: Scalar) -> Scalar:
    """For float32, as the terms cancel near 1 and 2. Stirling's series some steps up, and reflection below zero."""
    x = narrow.to(torch.float64)
    positive = where(x < 0, 1 - x, x)
    is_far = positive > _STIRLING_FROM
    far = where(is_far, positive, positive + _STIRLING_FROM)
    steps = where(is_far, 1, math.prod([positive + step for step in range(1, _STIRLING_FROM)], start=positive))
    inverse = 1 / far
    series = fma(inverse, polynomial(inverse * inverse, _STIRLING), math.log(2 * math.pi) / 2)
    stirling = fma(far - 0.5, log(far), series - far)
    sine = sin(where(x < 0, abs(x - apply("rint", x)), 0) * math.pi)
    total = where(x < 0, -stirling, stirling) - log(where(x < 0, sine / (steps * math.pi), steps))
    return where(abs(x).eq(math.inf), math.inf, where(x.eq(1) | x.eq(2), 0, total)).to(narrow.dtype)
