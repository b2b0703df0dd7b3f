"""Index arithmetic: sums of loop variables and floor divisions, with bounds.

There is no remainder: `x % n` is `x - n * (x // n)`. Splitting a dimension and joining it again therefore cancels by
plain addition, which is what lets any chain of views collapse into one address.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torchwick.ir.interned import Interned
from torchwick.ir.types import Size

if TYPE_CHECKING:
    from torchwick.ir.scalar import Scalar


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


class Var(Atom):
    """A loop variable that counts from 0 up to `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.text, self.extent = name, extent
        self.low, self.high = 0, max(extent - 1, 0)
        self.vars = frozenset([self])


class Quotient(Atom):
    def __init__(self, dividend: Index, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.low, self.high = dividend.low // divisor, dividend.high // divisor
        self.vars, self.text = dividend.vars, f"({dividend})//{divisor}"


class Computed(Atom):
    """A position that comes from data. Its maker has already forced it below `extent`."""

    def __init__(self, value: Scalar, extent: Size) -> None:
        self.value, self.extent = value, extent
        self.low, self.high = 0, max(extent - 1, 0)
        self.vars, self.text = value.vars, f"data<{extent}"


class Index(metaclass=Interned):
    """`constant` plus each atom times its coefficient."""

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.low = constant + sum(factor * (atom.low if factor > 0 else atom.high) for atom, factor in terms)
        self.high = constant + sum(factor * (atom.high if factor > 0 else atom.low) for atom, factor in terms)
        self.vars: frozenset[Var] = frozenset().union(*(atom.vars for atom, _ in terms))

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
        factors: dict[Atom, int] = {}
        for atom, factor in terms:
            factors[atom] = factors.get(atom, 0) + factor
        kept = sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].text)
        return Index(tuple(kept), constant)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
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
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        # (a * g + b) // (n * g) is a // n when 0 <= b < g.
        for common in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            coarse, fine = rest._split(common)
            if fine.low >= 0 and fine.high < common:
                return whole + coarse // (divisor // common)
        # (x // m + c) // n is (x + c * m) // (m * n).
        inner, factor = rest.terms[0]
        if len(rest.terms) == 1 and factor == 1 and isinstance(inner, Quotient):
            return whole + (inner.dividend + rest.constant * inner.divisor) // (inner.divisor * divisor)
        return whole + Quotient(rest, divisor).index

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that self is `whole * divisor + rest`."""
        whole = tuple((atom, factor // divisor) for atom, factor in self.terms if factor % divisor == 0)
        rest = tuple((atom, factor) for atom, factor in self.terms if factor % divisor)
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves the index, or None when the steps are uneven."""
        if any(atom is not var and var in atom.vars for atom, _ in self.terms):
            return None
        return next((factor for atom, factor in self.terms if atom is var), 0)

    def substitute(self, values: Mapping[Var, Index], on_data: Callable[[Scalar], Scalar] | None = None) -> Index:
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

    def data(self) -> list[Scalar]:
        """The scalars that this index depends on."""
        found = []
        for atom, _ in self.terms:
            if isinstance(atom, Quotient):
                found += atom.dividend.data()
            elif isinstance(atom, Computed):
                found.append(atom.value)
        return found

    def __repr__(self) -> str:
        parts = [atom.text if factor == 1 else f"{factor}*{atom.text}" for atom, factor in self.terms]
        return " + ".join([*parts, str(self.constant)] if self.constant or not parts else parts)


ZERO = Index((), 0)
Point = tuple[Index, ...]


def combine(point: Sequence[Index], strides: Sequence[Size], offset: Size = 0) -> Index:
    """The address of an element in strided memory."""
    terms = [(atom, factor * stride) for index, stride in zip(point, strides) for atom, factor in index.terms]
    return Index.of(terms, offset + sum(index.constant * stride for index, stride in zip(point, strides)))


def locate(address: Index, shape: Sequence[Size], strides: Sequence[Size]) -> Point:
    """The inverse of `combine`, for a layout without overlap."""
    point = [ZERO] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        if shape[dim] > 1:
            point[dim] = address // strides[dim]
            address = address - point[dim] * strides[dim]
    return tuple(point)


def volume(variables: Iterable[Var]) -> Size:
    return math.prod(var.extent for var in variables)
