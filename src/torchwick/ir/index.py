"""Index arithmetic: sums of loop variables and floor divisions, with bounds.

There is no remainder: `x % n` is `x - n * (x // n)`. Splitting a dimension and joining it again therefore cancels by
plain addition, which is what lets any chain of views collapse into one address.

Extents, coefficients, divisors and so bounds may be symbolic. A rule then applies only where it is known to hold.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torchwick.ir.interned import Interned
from torchwick.ir.sizes import exact_quotient, is_multiple, known_at_most, known_equal, typical
from torchwick.ir.symbolic import apply, divided
from torchwick.ir.types import Size

Data = Any  # a `Scalar`. Those are built from indices, so this file knows only that they have `vars`.


class Atom(metaclass=Interned):
    """One term of an index. `low` and `high` are inclusive bounds."""

    low: int
    high: int
    vars: frozenset[Var]
    text: str

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)

    def __repr__(self) -> str:
        return self.text


def _last(extent: Size) -> Size:
    return max(extent - 1, 0) if type(extent) is int else extent - 1


def _floor(bound: Size, divisor: Size) -> Size:
    """`bound // divisor`, as a polynomial where the next number is a multiple, as it is after a flattened range."""
    following = None if type(bound) is type(divisor) is int else exact_quotient(bound + 1, divisor)
    return 0 if known_equal(bound, 0) else bound // divisor if following is None else following - 1


class Var(Atom):
    """A loop variable that counts from 0 up to `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.text = name
        self.extent = extent
        self.low = 0
        self.high = _last(extent)
        self.vars = frozenset([self])


class Quotient(Atom):
    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend = dividend
        self.divisor = divisor
        self.low = _floor(dividend.low, divisor)
        self.high = _floor(dividend.high, divisor)
        self.vars = dividend.vars
        self.text = f"({dividend})//{_enclosed(divisor)}"


class Computed(Atom):
    """A position that comes from data. Its maker has already forced it below `extent`."""

    def __init__(self, value: Data, extent: Size) -> None:
        self.value = value
        self.extent = extent
        self.low = 0
        self.high = _last(extent)
        self.vars = value.vars
        self.text = f"data<{extent}"


class Index(metaclass=Interned):
    """`constant` plus each atom times its coefficient."""

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms = terms
        self.constant = constant
        self.vars: frozenset[Var] = frozenset().union(*(atom.vars for atom, _ in terms))

    @functools.cached_property
    def low(self) -> Size:
        return self._bound("min")

    @functools.cached_property
    def high(self) -> Size:
        return self._bound("max")

    def _bound(self, kind: str) -> Size:
        total = self.constant
        for atom, factor in self.terms:
            rises = known_at_most(0, factor)
            if rises or known_at_most(factor, 0):
                total += factor * (atom.high if rises == (kind == "max") else atom.low)
            else:
                total += apply(kind, factor * atom.low, factor * atom.high)
        return total

    def is_within(self, extent: Size) -> bool:
        """Whether it is known to lie in `range(extent)`."""
        return known_at_most(0, self.low) and known_at_most(self.high + 1, extent)

    @property
    def is_static(self) -> bool:
        return type(self.low) is type(self.high) is type(self.constant) is int and all(
            type(factor) is int for _, factor in self.terms
        )

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
        factors: dict[Atom, int] = {}
        for atom, factor in terms:
            factors[atom] = factors.get(atom, 0) + factor
        kept = [term for term in factors.items() if type(term[1]) is not int or term[1]]
        return Index(tuple(sorted(kept, key=lambda term: term[0].text)), constant)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return Index.of(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, scale: int) -> Index:
        return combine([self], [scale])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if (carry := rest._only_quotient(divisor)) is not None:
            return whole + carry
        # (a * g + b) // (n * g) is a // n when 0 <= b < g.
        commons = {_common_factor(factor, divisor) for _, factor in rest.terms} - {1}
        for common in sorted(commons, key=lambda common: (typical(common), repr(common)), reverse=True):
            coarse, fine = rest._split(common)
            if fine.is_within(common):
                return whole + coarse // (divisor // common)
        # (x // m + c) // n is (x + c * m) // (m * n).
        inner, factor = rest.terms[0] if len(rest.terms) == 1 else (None, 0)
        if isinstance(inner, Quotient) and known_equal(factor, 1):
            return whole + (inner.dividend + rest.constant * inner.divisor) // (inner.divisor * divisor)
        return whole + Quotient(rest, divisor).index

    def _only_quotient(self, divisor: Size) -> Size | None:
        """The quotient, if it is known to be the same at every point."""
        if type(divisor) is int and self.is_static:
            return self.low // divisor if self.low // divisor == self.high // divisor else None
        if not self.terms and not self.is_within(divisor):
            return self.constant // divisor
        return next((carry for carry in (0, -1, 1) if (self - carry * divisor).is_within(divisor)), None)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that self is `whole * divisor + rest`."""
        quotients = [(atom, factor, exact_quotient(factor, divisor)) for atom, factor in self.terms]
        whole = tuple((atom, quotient) for atom, _, quotient in quotients if quotient is not None)
        rest = tuple((atom, factor) for atom, factor, quotient in quotients if quotient is None)
        split: Any = divmod if type(self.constant) is type(divisor) is int else divided
        times, left = split(self.constant, divisor)
        return Index(whole, times), Index(rest, left)

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves the index, or None when the steps are uneven."""
        if any(atom is not var and var in atom.vars for atom, _ in self.terms):
            return None
        return next((factor for atom, factor in self.terms if atom is var), 0)

    def is_contiguous(self, var: Var) -> bool:
        """Whether steps of `var` move it by one, or not at all."""
        stride = self.stride(var)
        return type(stride) is int and stride in (0, 1)

    def is_uniform(self, var: Var, count: int) -> bool:
        """Whether it keeps one value over each run of `count` steps of `var` that starts at a multiple of `count`."""

        def holds(atom: Atom) -> bool:
            if not isinstance(atom, Quotient) or not is_multiple(atom.divisor, count):
                return False
            rest = atom.dividend - var.index
            return var not in rest.vars and rest._split(count)[1] is ZERO

        return all(holds(atom) for atom, _ in self.terms if var in atom.vars)

    def substitute(self, values: Mapping[Var, Index], on_data: Callable[[Data], Data] | None = None) -> Index:
        """Replaces variables, and passes each scalar that the index depends on through `on_data`."""

        def replace(atom: Atom) -> Index:
            if isinstance(atom, Quotient):
                return atom.dividend.substitute(values, on_data) // atom.divisor
            if isinstance(atom, Computed):
                return Computed(on_data(atom.value), atom.extent).index if on_data else atom.index
            assert isinstance(atom, Var)
            return values.get(atom, atom.index)

        if not values and all(type(atom) is Var for atom, _ in self.terms):
            return self
        return combine([replace(atom) for atom, _ in self.terms], [factor for _, factor in self.terms], self.constant)

    def data(self) -> list[Data]:
        """The scalars that this index depends on."""
        found = []
        for atom, _ in self.terms:
            if isinstance(atom, Quotient):
                found += atom.dividend.data()
            elif isinstance(atom, Computed):
                found.append(atom.value)
        return found

    def __repr__(self) -> str:
        parts = [atom.text if known_equal(n, 1) else f"{_enclosed(n)}*{atom.text}" for atom, n in self.terms]
        return " + ".join(parts if parts and known_equal(self.constant, 0) else [*parts, str(self.constant)])


def _enclosed(number: Size) -> str:
    return f"({number})" if " " in str(number) else str(number)


def _common_factor(factor: Size, divisor: Size) -> Size:
    if type(factor) is type(divisor) is int:
        return math.gcd(factor, divisor)
    return factor if known_at_most(1, factor) and exact_quotient(divisor, factor) is not None else 1


ZERO = Index((), 0)
Point = tuple[Index, ...]


def combine(point: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    """The address of an element in strided memory."""
    terms = [(atom, factor * stride) for index, stride in zip(point, strides) for atom, factor in index.terms]
    return Index.of(terms, offset + sum(index.constant * stride for index, stride in zip(point, strides)))


def locate(address: Index, shape: Sequence[Size], strides: Sequence[Size]) -> Point:
    """The inverse of `combine`, for a layout without overlap."""
    point = [ZERO] * len(shape)
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[dim]):
        point[dim] = address // strides[dim]
        address = address - point[dim] * strides[dim]
    return tuple(point)


def volume(variables: Iterable[Var]) -> Size:
    return math.prod(var.extent for var in variables)
