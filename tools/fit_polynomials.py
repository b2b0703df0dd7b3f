"""Prints the coefficients in `torchwick.ops.vmath` that no short Taylor series gives. It needs mpmath, as PyTorch does.

Each polynomial interpolates its function at Chebyshev nodes, which is within a bit or two of the minimax fit.
"""

from mpmath import mp

mp.dps = 50
ERFC_CENTRE = 3


def odd_tail(function):
    """(f(x) - x) / x^3, in terms of x^2."""
    return lambda square: (function(mp.sqrt(square)) / mp.sqrt(square) - 1) / square


def scaled_erfc(t):
    """erfc(x) exp(x^2) (1 + 2x), in terms of t = (x - c) / (x + c)."""
    x = ERFC_CENTRE * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


FITS = {
    "ATAN": (odd_tail(mp.atan), (0, 1), {"float32": 9, "float64": 21}),
    "ASIN": (odd_tail(mp.asin), (0, 0.25), {"float32": 5, "float64": 13}),
    "ERFC": (scaled_erfc, (-1, 0.81), {"float32": 11, "float64": 23}),
    "ERF": (lambda square: mp.erf(mp.sqrt(square)) / mp.sqrt(square) - 1, (0, 1), {"float64": 12}),
}

for name, (function, interval, counts) in FITS.items():
    for dtype, count in counts.items():
        coefficients, error = mp.chebyfit(function, interval, count, error=True)
        digits = 9 if dtype == "float32" else 17
        listed = ", ".join(repr(float(mp.nstr(coefficient, digits))) for coefficient in reversed(coefficients))
        print(f"{name} {dtype} ({listed})  # within {mp.nstr(error, 2)}")
