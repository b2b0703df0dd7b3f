"""Builds one function of the loop IR, in its final form: no optimiser follows.

k = Builder("axpy")
count, x, y = k.parameter("count"), k.parameter("x", FLOATS), k.parameter("y", FLOATS)
with k.loop(0, count) as i:
    y[i] = x[i] * 2.0 + y[i]
function = k.finish()
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchwick.ir.symbolic import Symbolic
from torchwick.kernels.ir.statements import (
    Callee,
    Carried,
    Compound,
    Function,
    If,
    Loop,
    ParallelLoop,
    Prototype,
    Return,
    Team,
    targets,
)
from torchwick.kernels.ir.values import BYTES, INT, Condition, Integer, Range, Type, Value, pointer


class Builder:
    def __init__(self, name: str, read_number: Callable[[Symbolic], Value] | None = None) -> None:
        """A symbolic number becomes a parameter when it is first used, unless `read_number` has another way."""
        self._name = name
        self._parameters: list[Value] = []
        self._numbers: dict[Symbolic, Value] = {}
        self._read_number = read_number
        self._longest: dict[Range, int] = {}  # of the ranges that `limited` has been told of
        self.entry = Compound(0)
        self.block = self.entry

    def parameter(self, name: str, type: Type = INT) -> Value:
        self._parameters.append(Value(self, "parameter", type, (), name))
        return self._parameters[-1]

    def parameters(self, *names: str, type: Type = INT) -> list[Value]:
        return [self.parameter(name, type) for name in names]

    def finish(self, result: Value | None = None) -> Function:
        parameters = [*self._parameters, *self._numbers.values()]
        types = tuple(parameter.type for parameter in parameters)
        signature = Prototype(types, None if result is None else result.type, list(self._numbers))
        function = Function(self._name, signature, parameters, self.entry, result)
        vars(self).clear()  # every value points here, so this frees them without the garbage collector
        return function

    # Values

    def emit(self, op: str, type: Type | None, operands: Sequence[Value], detail: Any = None) -> Value:
        value = Value(self, op, type, operands, detail)
        self.block.statements.append(value)
        return value

    def constant(self, number: Any, type: Type) -> Value:
        """One number fills every lane, and a sequence has one for each."""
        return Value(self, "constant", type, (), number)

    def operand(self, number: Any, model: Type) -> Value:
        if type(number) is Symbolic:
            number = self.size(number)
        return number if type(number) is Value else Value(self, "constant", model, (), number)

    def given(self, number: Symbolic) -> Value:
        """The 64 bits of a number that Python works out for each call."""
        if self._read_number is not None:
            return self._at_entry(("given", number), functools.partial(self._read_number, number))
        if number not in self._numbers:
            self._numbers[number] = Value(self, "parameter", INT, (), f"n{len(self._numbers)}")
        return self._numbers[number]

    def size(self, number: Any) -> Integer:
        """Anything symbolic becomes a value. A polynomial is worked out here, from atoms that are given."""
        if type(number) is not Symbolic:
            return number  # type: ignore[no-any-return]
        if (terms := number.terms) is None:
            return self.given(number)
        products = (functools.reduce(operator.mul, map(self.size, atoms), factor) for atoms, factor in terms.items())
        return self._at_entry(number, lambda: sum(products))

    def _at_entry(self, key: Any, make: Callable[[], Any]) -> Value:
        if key not in self.entry.memo:
            with self.inside(self.entry):
                self.entry.memo[key] = make()
        return self.entry.memo[key]  # type: ignore[no-any-return]

    def min(self, first: Integer, second: Integer) -> Integer:
        return self._extreme("min", min, first, second)

    def max(self, first: Integer, second: Integer) -> Integer:
        return self._extreme("max", max, first, second)

    def _extreme(self, op: str, fold: Callable[[Any, Any], Any], first: Integer, second: Integer) -> Integer:
        if type(first) is type(second) is int:
            return fold(first, second)  # type: ignore[no-any-return]
        return self.operand(first, INT).apply(op, second)

    def ceil_div(self, count: Integer, step: Integer) -> Integer:
        step = self.size(step)
        return (self.size(count) + (step - 1)) // step

    def equal(self, first: Integer, second: Integer) -> Condition:
        return first == second if type(first) is type(second) is int else self.operand(first, INT).eq(second)

    def select(self, condition: Condition, then: Any, otherwise: Any) -> Any:
        if isinstance(condition, bool):
            return then if condition else otherwise
        model = next((side.type for side in (then, otherwise) if type(side) is Value), INT)
        return self.emit("select", model, (condition, self.operand(then, model), self.operand(otherwise, model)))

    def vector_of(self, scalars: Sequence[Value]) -> Value:
        return self.emit("vector", Type(scalars[0].type.dtype, len(scalars)), scalars)

    def first_lanes(self, count: Integer, lanes: int) -> Value:
        """The mask that has so many lanes on."""
        numbers = self.constant(range(lanes), Type(torch.int32, lanes))
        return numbers < self.operand(count, INT).to(torch.int32).splat(lanes)

    def stack(self, count: int, dtype: torch.dtype) -> Value:
        """Memory that lasts until the function returns."""
        with self.inside(self.entry):
            return self.emit("stack", pointer(dtype), (), count)

    def data(self, numbers: Sequence[int]) -> Value:
        """Memory that holds these, and cannot be written to."""
        return self.emit("data", pointer(torch.int64), (), numbers)

    # Calls

    def function(self, callee: Callee) -> Value:
        return Value(self, "function", BYTES, (), callee)

    def call(self, callee: Callee | Value, *arguments: Any) -> Value:
        """A value as the callee is a `function`, or a `select` among some of one signature."""
        callee = callee if isinstance(callee, Value) else self.function(callee)
        signature = targets(callee)[0].signature
        operands = [self.operand(argument, INT) for argument in arguments]
        return self.emit("call", signature.result, (callee, *operands, *map(self.given, signature.numbers)))

    def call_c(self, name: str, result: Type | None, *arguments: Any) -> Value:
        """A function of the C library, CPython or OpenMP."""
        return self.emit("call_c", result, [self.operand(argument, INT) for argument in arguments], name)

    def c_variable(self, name: str, dtype: torch.dtype) -> Value:
        """The address of memory that the linker knows by this name."""
        return self.emit("c_variable", pointer(dtype), (), name)

    # Statements

    @contextlib.contextmanager
    def inside(self, block: Compound) -> Iterator[None]:
        """Adds to the end of an enclosing block, and so in front of the statement that is still open there."""
        outer = self.block
        self.block = block
        yield
        self.block = outer

    @contextlib.contextmanager
    def loop(
        self,
        start: Integer,
        stop: Integer,
        step: Integer = 1,
        *,
        carry: list[Value] | None = None,
        is_entered: bool = False,
        name: str = "i",
    ) -> Iterator[Value]:
        """Gives the counter. `is_entered` promises at least one pass.

        What the body leaves in the list `carry` is there at the start of the next pass, and after the loop.
        """
        is_entered |= type(start) is type(stop) is int and bool(start < stop)
        bounds = [self.operand(bound, INT) for bound in (start, stop, step)]
        carry = [] if carry is None else carry
        firsts = carry.copy()
        carry[:] = insides = [Value(self, "carried", first.type) for first in firsts]
        counter = Value(self, "counter", INT, (), name)
        with self.inside(body := Compound(self.block.depth + 1)):
            yield counter
        results = [Value(self, "carried", first.type) for first in firsts]
        carried = list(map(Carried, firsts, insides, carry, results))
        self.block.statements.append(Loop(counter, bounds[0], bounds[1], bounds[2], carried, body, is_entered))
        carry[:] = results

    @contextlib.contextmanager
    def blocks(self, whole: Range, size: Integer | None, name: str = "i", is_entered: bool = True) -> Iterator[Range]:
        """Loops over the parts of a range. Without a size it is one part, and there is no loop."""
        if size is None or (type(size) is int and self._longest.get(whole, math.inf) <= size):
            yield whole
            return
        with self.loop(*whole, size, is_entered=is_entered, name=name) as start:
            yield self.limited((start, self.min(start + size, whole[1])), size)

    def limited(self, within: Range, length: Integer) -> Range:
        """Promises that a range is neither empty nor longer, which may spare `blocks` a loop."""
        if type(length) is int:
            self._longest[within] = length
        return within

    @contextlib.contextmanager
    def parallel_loop(self, team: Team, count: Integer, worth_stealing: Integer = 1) -> Iterator[Value]:
        total = self.operand(count, INT)
        least = self.operand(worth_stealing, INT)
        task = Value(self, "counter", INT, (), "task")
        with self.inside(body := Compound(self.block.depth + 1)):
            yield task
        self.block.statements.append(ParallelLoop(task, total, least, team, body))

    @contextlib.contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self.inside(body := Compound(self.block.depth + 1)):
            yield
        if isinstance(condition, Value):
            self.block.statements.append(If(condition, body))

    def leave(self, result: Value | None = None) -> None:
        """Returns early."""
        self.block.statements.append(Return(result))


def either(first: Condition, second: Condition) -> Condition:
    if isinstance(first, bool):
        return first or second
    return (second or first) if isinstance(second, bool) else first | second


def both(first: Condition, second: Condition) -> Condition:
    if isinstance(first, bool):
        return first and second
    return (second and first) if isinstance(second, bool) else first & second


def negated(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition
