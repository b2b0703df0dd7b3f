"""Scalar expressions: what one element of a tensor is, in terms of elements of other tensors.

Both operands of an operator have one dtype, and nothing is promoted silently. A Python number takes the dtype of the
expression that it meets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from torchwick.ir.index import Index, Point, Var
from torchwick.ir.interned import Interned
from torchwick.ir.sizes import known_at_most
from torchwick.ir.symbolic import Symbolic

Number = bool | int | float

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset([*FLOATS, *INTEGERS, torch.bool])


def _operator(op: str, *, swapped: bool = False, test: bool = False) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def method(self: Scalar, other: Scalar | Number) -> Scalar:
        result = apply(op, other, self) if swapped else apply(op, self, other)
        return Scalar(op, torch.bool, result.args, None) if test else result

    return method


class Scalar(metaclass=Interned):
    """`op` applied to `args`. Besides the arithmetic ops, these carry a `detail`:

    const     the number's text, which keeps -0.0 apart from 0.0
    number    a `Symbolic`, whose value arrives with the call
    index     an `Index`, as a number; `nonneg` tests one
    load      (source, point): an element of a tensor or, once scheduled, a cell of a buffer. Its arg is its mask.
    reduce    (kind, variables); `dot` is a sum of products that keeps its two factors apart
    packed    bits: a `dot`'s factor that is narrow weights. Its args are loads of the start of what they are stored in.
    choose    none: a `where`, of whose sides only the one that is taken must mean anything
    tuple     none: what a kernel stores in neighbouring cells, from its place on
    stored    none: it is its first arg, which is also stored where its second, a load, points
    library   the name of a function of the C math library. See `or_library`.
    """

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Scalar, ...], detail: Any) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.detail = detail
        free: frozenset[Var] = frozenset().union(*(arg.vars for arg in args), *(at.vars for at in self.indices))
        self.vars: frozenset[Var] = free.difference(self.bound)

    @property
    def indices(self) -> Point:
        point: Point = self.detail[1] if self.op == "load" else ()
        return (self.detail,) if self.op in ("index", "nonneg") else point

    @property
    def bound(self) -> tuple[Var, ...]:
        """The variables that a reduction loops over."""
        variables: tuple[Var, ...] = self.detail[1] if self.op in ("reduce", "dot") else ()
        return variables

    def rebuilt(self, on_arg: Callable[[Scalar], Scalar], on_index: Callable[[Index], Index]) -> Scalar:
        detail = self.detail
        if self.op == "load":
            detail = (detail[0], tuple(map(on_index, detail[1])))
        elif self.indices:
            detail = on_index(detail)
        return Scalar(self.op, self.dtype, tuple(map(on_arg, self.args)), detail)

    def walk(self, seen: set[Scalar] | None = None) -> Iterator[Scalar]:
        """Every subexpression once, those inside indices included."""
        seen = set() if seen is None else seen
        pending = [self]
        while pending:
            scalar = pending.pop()
            if scalar not in seen:
                seen.add(scalar)
                yield scalar
                pending += scalar.args
                for index in scalar.indices:
                    pending += index.data()

    def to(self, dtype: torch.dtype) -> Scalar:
        return self if dtype == self.dtype else Scalar("cast", dtype, (self,), None)

    def bits_as(self, dtype: torch.dtype) -> Scalar:
        return Scalar("bitcast", dtype, (self,), None)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", test=True), _operator("lt", swapped=True, test=True)
    __le__, __ge__ = _operator("le", test=True), _operator("le", swapped=True, test=True)
    eq, ne = _operator("eq", test=True), _operator("ne", test=True)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use `where`")

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *([] if self.detail is None else [str(self.detail)])]
        return str(self.detail) if self.op in ("const", "number", "index") else f"{self.op}({', '.join(parts)})"


def const(number: Number | Symbolic, dtype: torch.dtype) -> Scalar:
    """A number converted as C would convert it: integers wrap."""
    if isinstance(number, Symbolic):
        given = Scalar("number", torch.float64 if type(number.example) is float else torch.int64, (), number)
        return given.to(working_dtype(dtype)).to(dtype)
    if dtype == torch.bool:
        number = int(bool(number))
    elif dtype in INTEGERS:
        info = torch.iinfo(dtype)
        number = (int(number) - info.min) % 2**info.bits + info.min
    elif dtype.itemsize == 2:
        return const(number, torch.float32).to(dtype)
    else:
        number = float(number)
    return Scalar("const", dtype, (), repr(number))


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def _unify(operands: Sequence[Scalar | Number]) -> tuple[Scalar, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    return tuple(operand if isinstance(operand, Scalar) else const(operand, dtype) for operand in operands)


def apply(op: str, *operands: Scalar | Number) -> Scalar:
    args = _unify(operands)
    return Scalar(op, args[0].dtype, args, None)


def or_library(function: str, is_covered: Scalar, formula: Scalar, *operands: Scalar) -> Scalar:
    """The formula where it covers the operands. Only elsewhere is the C library's function called."""
    if not any(operand.vars for operand in operands):  # one call is quicker than compiling the formula
        is_covered, formula = FALSE, const(0, formula.dtype)
    return Scalar("library", formula.dtype, (is_covered, formula, *operands), function)


def where(condition: Scalar, then: Scalar | Number, otherwise: Scalar | Number) -> Scalar:
    """Evaluates both sides, and picks one."""
    sides = _unify([then, otherwise])
    if condition is TRUE or condition is FALSE:
        return sides[condition is FALSE]
    return Scalar("where", sides[0].dtype, (condition, *sides), None)


def masked(condition: Scalar, then: Scalar, otherwise: Scalar | Number) -> Scalar:
    """Like `where`, but `then` touches no memory where the condition is false."""
    choice = where(condition, then, otherwise)
    return choice if condition is TRUE or condition is FALSE else Scalar("masked", then.dtype, choice.args, None)


def both(first: Scalar, second: Scalar) -> Scalar:
    if first is FALSE or second is TRUE:
        return first
    return second if second is FALSE or first is TRUE else first & second


def nonneg(index: Index) -> Scalar:
    if known_at_most(0, index.low):
        return TRUE
    return FALSE if known_at_most(index.high, -1) else Scalar("nonneg", torch.bool, (), index)


def within(index: Index, extent: int) -> Scalar:
    return both(nonneg(index), nonneg(extent - 1 - index))


def value_of(index: Index) -> Scalar:
    return Scalar("index", torch.int64, (), index)


def load(source: Hashable, point: Point, dtype: torch.dtype, mask: Scalar = TRUE) -> Scalar:
    return Scalar("load", dtype, (mask,), (source, point))


def identity(kind: str, dtype: torch.dtype) -> Scalar:
    """The result of reducing nothing."""
    if kind in ("add", "mul"):
        return const(kind == "mul", dtype)
    if dtype in INTEGERS:
        return const(torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min, dtype)
    return const(kind == "min" if dtype == torch.bool else math.inf if kind == "min" else -math.inf, dtype)


def reduce(kind: str, variables: Sequence[Var], body: Scalar) -> Scalar:
    """Folds `body` over the variables with the op `kind`: add, mul, min or max."""
    if any(var.extent == 0 for var in variables):
        return identity(kind, body.dtype)
    return Scalar("reduce", body.dtype, (body,), (kind, tuple(variables))) if variables else body


def dot(variables: Sequence[Var], left: Scalar, right: Scalar) -> Scalar:
    if any(var.extent == 0 for var in variables):
        return const(0, left.dtype)
    return Scalar("dot", left.dtype, (left, right), ("add", tuple(variables)))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Arithmetic on 16-bit floats is done in float32, as in eager."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype
