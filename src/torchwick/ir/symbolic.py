"""Symbolic numbers: sizes, and the scalars that a program computes from them.

A `Symbolic` stands wherever a size may, and acts as the number that it has in the example being traced. A comparison
that its bounds cannot settle is answered from the example, and leaves a guard. So shape rules need no symbolic version.
Integers are kept as polynomials over opaque atoms, which is enough to undo a flatten or a change of view.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Monomial = tuple["Symbolic", ...]
Terms = dict[Monomial, int]

_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_INFIX |= {"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}

# The names that an expression's text may use, besides its symbols. These also work on PyTorch's symbolic numbers.
FUNCTIONS: dict[str, Any] = {"max": torch.sym_max, "min": torch.sym_min, "float": torch.sym_float, "abs": abs}
FUNCTIONS |= {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "round": round}
FUNCTIONS |= {name: getattr(math, name) for name in ("cos", "sin", "tanh", "sqrt", "exp", "log")}
FUNCTIONS |= {"inf": math.inf, "nan": math.nan}


class Scope:
    """The symbols of one trace, and what has been assumed about them."""

    def __init__(self, on_guard: Callable[[Symbolic], None]) -> None:
        self.on_guard = on_guard
        self._count = 0
        self._assumed: set[str] = set()
        self.facts: dict[str, Symbolic] = {}  # the conditions assumed, in order and by their text
        self.shown: set[str] = set()  # the text of the numbers that the program has turned into strings
        self.results: dict[tuple[Any, ...], Any] = {}  # of operations on integers, which repeat a great deal
        # While this is a set, new sizes join it and may be 0 or 1 too, and nothing is assumed about its members.
        self.unchecked: set[Symbolic] | None = None

    def symbol(self, example: Any, low: float = -math.inf) -> Any:
        is_unchecked = self.unchecked is not None and low >= 0
        symbol = Symbolic(self, f"s{self._count}", example, (), (0 if is_unchecked else low, math.inf))
        self._count += 1
        symbol.symbols = frozenset([symbol])
        if self.unchecked is not None and is_unchecked:
            self.unchecked.add(symbol)
        return symbol

    @property
    def has_symbols(self) -> bool:
        return self._count > 0

    def assume(self, condition: Symbolic) -> None:
        if condition.text not in self._assumed and not (self.unchecked and self.unchecked & condition.symbols):
            self._assumed.add(condition.text)
            self.facts[condition.text] = condition
            self.on_guard(condition)

    def ask_again(self, condition: Symbolic) -> None:
        self._assumed.discard(condition.text)


def _arithmetic(op: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        name = other if type(other) is int else other.text if type(other) is Symbolic else None
        key = (op, name, self.text) if swapped else (op, self.text, name)
        if key in self.scope.results and getattr(other, "scope", self.scope) is self.scope:  # `apply` has been here
            return self.scope.results[key]
        return apply(op, other, self) if swapped else apply(op, self, other)

    return method


def _decided(op: str) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if op == "eq" and type(other) is Symbolic and is_same(self, other):
            return self.scope is other.scope
        return bool(apply(op, self, other)) if isinstance(other, _NUMBERS) else NotImplemented

    return method


class Symbolic:
    """`text` is a Python expression. It is canonical, so it also serves as the identity."""

    __slots__ = ("_hash", "bounds", "comparison", "example", "operation", "scope", "symbols", "terms", "text")

    def __init__(
        self, scope: Scope, text: str, example: Any, parts: Iterable[Any], bounds: tuple[float, float] | None = None
    ) -> None:
        self.scope = scope
        self.text = text
        self.example = example
        self.bounds = bounds or (-math.inf, math.inf)
        self.symbols: frozenset[Symbolic] = frozenset().union(*(p.symbols for p in parts if type(p) is Symbolic))
        self.terms: Terms | None = None  # of a polynomial that is more than one atom
        self.comparison: tuple[str, Any, Any] | None = None  # of integers
        self.operation: tuple[str, tuple[Any, ...]] | None = None  # of what is neither a symbol nor a polynomial
        self._hash = hash((id(scope), text))

    @property
    def is_symbol(self) -> bool:
        return self.text.isidentifier()

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", swapped=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", swapped=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", swapped=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_decided, ("lt", "le", "gt", "ge", "eq", "ne"))

    def __neg__(self) -> Any:
        return apply("mul", self, -1)

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __ceil__(self) -> Any:
        return apply("ceil", self)

    def __bool__(self) -> bool:
        if type(self.example) is not bool:
            return bool(apply("ne", self, 0))
        self.scope.assume(self if self.example else negated(self))
        return self.example

    def __index__(self) -> int:
        return int(specialised(self))

    def __float__(self) -> float:
        return float(specialised(self))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self.text


_NUMBERS = Symbolic, int, float


def example_of(number: Any) -> Any:
    """Leaves no guard."""
    return number.example if type(number) is Symbolic else number


def specialised(number: Any) -> Any:
    """The example, with a guard that it is the value."""
    bool(apply("eq", number, example_of(number)))
    return example_of(number)


def is_same(first: Any, second: Any) -> bool:
    """Whether two sizes are equal whatever their symbols are."""
    return bool(first == second) if type(first) is type(second) is int else repr(first) == repr(second)


def negated(condition: Any) -> Any:
    if type(condition) is Symbolic and condition.comparison:
        op, left, right = condition.comparison
        return apply(_OPPOSITES[op], left, right)
    return apply("eq", condition, False)


def apply(op: str, *operands: Any) -> Any:
    """An operator of the `operator` module or one of `FUNCTIONS`. Unlike `<`, a comparison here stays symbolic."""
    examples = [operand.example if type(operand) is Symbolic else operand for operand in operands]
    example = (getattr(operator, op) if op in _INFIX else FUNCTIONS[op])(*examples)
    scope = next((operand.scope for operand in operands if type(operand) is Symbolic), None)
    if scope is None:
        return example
    if op in _ON_INTEGERS and type(examples[0]) is type(examples[1]) is int:
        key = op, *[operand.text if type(operand) is Symbolic else operand for operand in operands]
        if key not in scope.results:
            scope.results[key] = _ON_INTEGERS[op](scope, op, example, *operands)
        return scope.results[key]
    if op in ("and_", "or_") and bool in map(type, operands) and type(example) is bool:
        known, other = operands if type(operands[0]) is bool else operands[::-1]
        return other if known == (op == "and_") else known
    return _opaque(scope, op, example, operands)


def substituted(number: Any, values: Mapping[Symbolic, Any]) -> Any:
    """With some symbols replaced."""
    if type(number) is not Symbolic or number.symbols.isdisjoint(values):
        return number
    if number.terms:
        products = ((factor, *(substituted(atom, values) for atom in atoms)) for atoms, factor in number.terms.items())
        return sum(map(math.prod, products))
    if number.operation:
        return apply(number.operation[0], *(substituted(operand, values) for operand in number.operation[1]))
    return values.get(number, number)


def text_with_names(number: Any, name_of: Callable[[Symbolic], str]) -> str:
    """Its text, with other names for its symbols."""

    def enclosed(part: Any) -> str:
        text = text_with_names(part, name_of)
        return text if repr(part).isalnum() else f"({text})"

    if type(number) is not Symbolic:
        return repr(number)
    if number.terms:
        return _text_of_sum(number.terms.items(), enclosed)
    if number.operation is None:
        return name_of(number)
    op, operands = number.operation
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(map(enclosed, operands))
    return f"{op}({', '.join(text_with_names(operand, name_of) for operand in operands)})"


def _opaque(scope: Scope, op: str, example: Any, operands: Any, bounds: tuple[float, float] | None = None) -> Symbolic:
    text = f" {_INFIX[op]} ".join(map(_enclosed, operands)) if op in _INFIX else f"{op}({str(list(operands))[1:-1]})"
    result = Symbolic(scope, text, example, operands, bounds)
    result.operation = op, tuple(operands)
    return result


def _enclosed(number: Any) -> str:
    return repr(number) if repr(number).isalnum() else f"({number!r})"


# Polynomials


def _terms(number: Any) -> Terms:
    return (number.terms or {(number,): 1}) if type(number) is Symbolic else {(): number}


def _bounds(number: Any) -> tuple[float, float]:
    return number.bounds if type(number) is Symbolic else (number, number)


def _text_of_sum(terms: Iterable[tuple[Monomial, int]], text_of: Callable[[Any], str]) -> str:
    products = []
    for monomial, factor in terms:
        shown = [str(factor)] if factor != 1 or not monomial else []
        products.append("*".join([*shown, *map(text_of, monomial)]))
    return " + ".join(products).replace("+ -", "- ")


def _polynomial(scope: Scope, summands: Iterable[tuple[Monomial, int]]) -> Any:
    terms: Terms = {}
    for monomial, factor in summands:
        terms[monomial] = terms.get(monomial, 0) + factor
    kept = sorted((term for term in terms.items() if term[1]), key=lambda term: (not term[0], repr(term[0])))
    if not kept or not kept[0][0]:
        return terms.get((), 0)
    if len(kept) == 1 and len(kept[0][0]) == kept[0][1] == 1:
        return kept[0][0][0]
    example = sum(factor * math.prod(atom.example for atom in monomial) for monomial, factor in kept)
    text = _text_of_sum(kept, _enclosed)
    polynomial = Symbolic(scope, text, example, [atom for monomial, _ in kept for atom in monomial], _range_of(kept))
    polynomial.terms = dict(kept)
    return polynomial


def _range_of(terms: list[tuple[Monomial, int]]) -> tuple[float, float]:
    """Expands each atom as its least value plus an excess. If no term then falls, no excess gives the least."""
    if any(atom.bounds[0] == -math.inf for monomial, _ in terms for atom in monomial):
        return -math.inf, math.inf
    excesses: dict[tuple[str, ...], float] = {}
    for monomial, factor in terms:
        for picks in itertools.product((False, True), repeat=len(monomial)):
            key = tuple(atom.text for atom, pick in zip(monomial, picks) if pick)
            weight = math.prod(int(atom.bounds[0]) for atom, pick in zip(monomial, picks) if not pick)
            excesses[key] = excesses.get(key, 0) + factor * weight
    corner = excesses.pop(())
    rises, falls = max(excesses.values()) > 0, min(excesses.values()) < 0
    return -math.inf if falls else corner, math.inf if rises else corner


def _sum(scope: Scope, op: str, example: int, left: Any, right: Any) -> Any:
    if type(right) is int and right == 0:
        return left
    signed = [(monomial, factor if op == "add" else -factor) for monomial, factor in _terms(right).items()]
    return _polynomial(scope, [*_terms(left).items(), *signed])


def _product(scope: Scope, op: str, example: int, left: Any, right: Any) -> Any:
    for one, other in ((left, right), (right, left)):
        if type(one) is int and one == 1:
            return other
    pairs = itertools.product(_terms(left).items(), _terms(right).items())
    return _polynomial(scope, [(tuple(sorted(a + b, key=repr)), m * n) for (a, m), (b, n) in pairs])


def divided(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """A quotient and a rest. The quotient has the terms that the divisor goes into exactly."""
    scope = (dividend if type(dividend) is Symbolic else divisor).scope
    key = "divided", repr(dividend), repr(divisor)
    if key not in scope.results:
        scope.results[key] = (_by_sum if len(_terms(divisor)) > 1 else _by_term)(scope, dividend, divisor)
    parts: tuple[Any, Any] = scope.results[key]
    return parts


def _by_sum(scope: Scope, dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """Long division, kept only if it comes out even."""
    leading = max(_terms(divisor).items(), key=lambda term: (len(term[0]), [atom.text for atom in term[0]]))
    whole, rest = 0, dividend
    while not is_same(part := _by_term(scope, rest, _polynomial(scope, [leading]))[0], 0):
        whole, rest = whole + part, rest - part * divisor
    return (whole, 0) if is_same(rest, 0) else (0, dividend)


def _by_term(scope: Scope, dividend: Any, divisor: Any) -> tuple[Any, Any]:
    ((atoms, step),) = _terms(divisor).items()
    whole, rest = [], []
    for monomial, factor in _terms(dividend).items():
        if factor % step == 0 and Counter(atoms) <= Counter(monomial):
            whole.append((tuple((Counter(monomial) - Counter(atoms)).elements()), factor // step))
        else:
            rest.append((monomial, factor))
    return _polynomial(scope, whole), _polynomial(scope, rest)


def _division(scope: Scope, op: str, example: int, dividend: Any, divisor: Any) -> Any:
    whole, rest = divided(dividend, divisor)
    least, most = _bounds(divisor)
    if least < 1:
        return _opaque(scope, op, example, (dividend, divisor))
    if type(rest) is int and (type(divisor) is int or 0 <= rest < least):
        return whole + rest // int(least) if op == "floordiv" else rest % int(least)
    if op == "mod":
        return _opaque(scope, op, example, (rest, divisor), (0, most - 1))
    low = _bounds(rest)[0]
    low = low // divisor if type(divisor) is int and low > -math.inf else 0 if low >= 0 else -math.inf
    return whole + _opaque(scope, op, example - example_of(whole), (rest, divisor), (low, math.inf))


def _sign_bounds(scope: Scope, left: Any, right: Any) -> tuple[float, float]:
    """Bounds on a number with the sign of `left - right`. Dividing out what is positive shows that a*b > a."""
    if type(right) is int:
        return _bounds(left)[0] - right, _bounds(left)[1] - right
    difference = left - right
    common = Counter(atom for atom in next(iter(_terms(difference))) if atom.bounds[0] > 0)
    for monomial in _terms(difference):
        common &= Counter(monomial)
    return _bounds(divided(difference, math.prod(common.elements()))[0] if common else difference)


def _comparison(scope: Scope, op: str, example: bool, left: Any, right: Any) -> Any:
    low, high = (0, 0) if is_same(left, right) else _sign_bounds(scope, left, right)
    test = getattr(operator, op)
    if all(test(value, 0) == example for value in (low, high, min(max(low, 0), high))):
        return example
    condition = _opaque(scope, op, example, (left, right))
    condition.comparison = op, left, right
    return condition


def _extreme(scope: Scope, op: str, example: int, left: Any, right: Any) -> Any:
    low, high = _sign_bounds(scope, left, right)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (op == "max") else right
    low, high = map(max if op == "max" else min, _bounds(left), _bounds(right))
    return _opaque(scope, op, example, (left, right), (low, high))


_ON_INTEGERS: dict[str, Any] = {
    name: simplify
    for names, simplify in [
        (("add", "sub"), _sum),
        (("mul",), _product),
        (("floordiv", "mod"), _division),
        (("min", "max"), _extreme),
        (tuple(_OPPOSITES), _comparison),
    ]
    for name in names
}
