"""Symbolic numbers as a table of operations. Their text, which becomes code, is always made here and never read."""

from __future__ import annotations

import functools
import math
from typing import Any

from torchwick.exporting.saving.constants import decoded_atom, encoded_atom
from torchwick.exporting.saving.reading import field, need, of_type, pick, shown
from torchwick.ir.symbolic import Scope, Symbolic, apply, example_of

_BINARY = """add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge max min round""".split()  # noqa: SIM905
_UNARY = ("float", "abs", "floor", "ceil", "trunc", "round", "sqrt", "exp", "log", "cos", "sin", "tanh")
# These keep the algebra, the generated text and the numbers themselves small.
_HIGHEST_DEGREE = 10
_MOST_TERMS = 128
_LONGEST_TEXT = 8192
_DEEPEST = 48
_WORK_PER_ENTRY = 256  # so that the time to read a table is in proportion to its length


class NumberWriter:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._references: dict[Any, Any] = {}

    def encoded(self, number: Any) -> Any:
        if type(number) is not Symbolic:
            return encoded_atom(number)
        if number.text not in self._references:
            self._references[number.text] = self._defined(number)
        return self._references[number.text]

    def _defined(self, number: Symbolic) -> Any:
        if number.terms:
            factors = ([*map(self.encoded, atoms), factor] for atoms, factor in number.terms.items())
            return self._chained("add", [self._chained("mul", [n for n in each if n != 1] or [1]) for each in factors])
        if number.operation:
            return self._added({"op": number.operation[0], "of": list(map(self.encoded, number.operation[1]))})
        least = {} if number.bounds[0] == -math.inf else {"least": int(number.bounds[0])}
        return self._added({"example": encoded_atom(number.example), **least})

    def _chained(self, op: str, operands: list[Any]) -> Any:
        return functools.reduce(lambda left, right: self._added({"op": op, "of": [left, right]}), operands)

    def _added(self, entry: Any) -> Any:
        self.table.append(entry)
        return {"number": len(self.table) - 1}


class NumberReader:
    def __init__(self, table: list[Any]) -> None:
        self._scope = Scope(lambda condition: None)
        self._numbers: list[Any] = []
        self._measures: dict[str, tuple[int, int]] = {}  # a bound on the degree, and the depth
        self._budget = _WORK_PER_ENTRY * (len(table) + 256)
        for entry in table:
            number = self._operation(entry) if "op" in of_type(dict, entry) else self._symbol(entry)
            need(type(example := example_of(number)) in (bool, int, float), "an expression is not a real number")
            need(type(example) is not int or abs(example) < 2**128, "an expression is too large")
            need(len(repr(number)) <= _LONGEST_TEXT, "an expression is too long")
            self._numbers.append(number)

    def decoded(self, data: Any) -> Any:
        if type(data) is dict and "number" in data:
            return pick(self._numbers, data["number"])
        number = decoded_atom(data)
        need(type(number) in (bool, int, float), f"it has {shown(data)} where a number belongs")
        return number

    def _symbol(self, entry: dict[str, Any]) -> Any:
        example = decoded_atom(entry.get("example"))
        if "least" not in entry:
            return self._scope.symbol(example)
        need(0 <= field(entry, "least", int) <= of_type(int, example), "a symbol's example is below its bound")
        return self._scope.symbol(example, entry["least"])

    def _operation(self, entry: dict[str, Any]) -> Any:
        op = field(entry, "op", str)
        operands = list(map(self.decoded, field(entry, "of", list)))
        need(op in {1: _UNARY, 2: _BINARY}.get(len(operands), ()), f"it has the unknown operation {shown(op)}")
        measures = [self._measures.get(repr(n), (1, 0)) if type(n) is Symbolic else (0, 0) for n in operands]
        degrees = [degree for degree, _ in measures]
        depth = max(depth for _, depth in measures)
        degree = sum(degrees) if op == "mul" else max(degrees)
        are_whole = all(type(example_of(operand)) is not float for operand in operands)
        if len(operands) == 2 and (op == "round" or (op in ("pow", "lshift") and are_whole)):
            need(type(operands[1]) is int and abs(operands[1]) < 64, f"`{op}` is given a large or dynamic amount")
            degree *= max(operands[1], 1) if op == "pow" else 1
        terms = [len(operand.terms or "1") for operand in operands if type(operand) is Symbolic]
        is_polynomial = op in ("add", "sub", "mul") and all(type(example_of(operand)) is int for operand in operands)
        depth += not is_polynomial
        is_small = (math.prod if op == "mul" else sum)(terms) <= _MOST_TERMS and depth <= _DEEPEST
        need(is_small and (degree <= _HIGHEST_DEGREE or not are_whole), "an expression is too intricate")
        if op in ("floordiv", "mod") and len(terms) == 2:  # long division multiplies out the divisor
            self._spend(terms[0] * terms[1] ** _degree_of(operands[0]))
        factors = list(map(_degree_of, operands))
        self._spend(math.prod(terms) * 2 ** sum(factors) if op == "mul" else sum(terms) * 2 ** max(factors))
        number = apply(op, *operands)
        self._measures.setdefault(repr(number), (degree if type(example_of(number)) is not float else 1, depth))
        return number

    def _spend(self, work: int) -> None:
        self._budget -= work
        need(self._budget >= 0, "its expressions are too intricate")


def _degree_of(number: Any) -> int:
    return max(map(len, number.terms)) if getattr(number, "terms", None) else int(type(number) is Symbolic)
