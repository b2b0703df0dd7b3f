"""The functions of the math library as straight-line arithmetic, which vectorises, in float32 and float64.

Each polynomial is closer to its function than rounding is, so results are within a few units in the last place. The few
arguments that a formula does not cover, such as the sine of 1e30, go to the C library.
"""

from torchwick.ops.vmath.algebraic import fmod, hypot, nextafter
from torchwick.ops.vmath.exponential import exp, exp2, exp_of_nonpositive, expm1, log, log1p, log2, log10, power
from torchwick.ops.vmath.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from torchwick.ops.vmath.parts import clamp, fma
from torchwick.ops.vmath.statistical import erf, erfc, lgamma
from torchwick.ops.vmath.trigonometric import acos, asin, atan, atan2, cos, sin, tan

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "clamp", "cos", "cosh", "erf", "erfc", "exp", "exp2",
    "exp_of_nonpositive", "expm1", "fma", "fmod", "hypot", "lgamma", "log", "log1p", "log2", "log10", "nextafter",
    "power", "sin", "sinh", "tan", "tanh",
]  # fmt: skip
