"""What a back end may ask about a size without leaving a guard: what is certain, and what is likely."""

from __future__ import annotations

import math
from typing import Any

from torchwick.ir.symbolic import Symbolic, apply, divided

# The example may be tiny while later calls are large, or the reverse, so costs take every symbol to be this.
_TYPICAL_ATOM = 16


def known_equal(first: Any, second: Any) -> bool:
    """For numbers, and tuples of them. Different expressions hash differently, so they are never compared."""
    return hash(first) == hash(second) and bool(first == second)


def known_at_most(first: Any, second: Any) -> bool:
    return first <= second if type(first) is type(second) is int else apply("le", first, second) is True


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """None unless the division is known to leave nothing."""
    if type(dividend) is type(divisor) is int:
        return None if dividend % divisor else dividend // divisor
    whole, rest = divided(dividend, divisor)
    return whole if known_equal(rest, 0) else None


def is_multiple(number: Any, step: int) -> bool:
    return exact_quotient(number, step) is not None


def typical(size: Any) -> int:
    """A magnitude for costs and orders of preference. Nothing that must be true may rest on it."""
    if type(size) is not Symbolic:
        return abs(int(size))
    if size.terms is None:
        return _TYPICAL_ATOM
    return max(2, abs(sum(factor * math.prod(map(typical, atoms)) for atoms, factor in size.terms.items())))
