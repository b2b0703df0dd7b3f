"""Typed values. Python's operators on them add instructions to the function that is being built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch


class Type(NamedTuple):
    """A scalar if it has no lanes, or a vector. A pointer counts in elements of its dtype."""

    dtype: torch.dtype
    lanes: int = 0
    is_pointer: bool = False

    def with_dtype(self, dtype: torch.dtype) -> Type:
        return Type(dtype, self.lanes)


def pointer(dtype: torch.dtype) -> Type:
    return Type(dtype, 0, True)


INT = Type(torch.int64)
INT32 = Type(torch.int32)
BOOL = Type(torch.bool)
BYTES = pointer(torch.uint8)

# What is known while the function is built stays a Python number, and Python's own operators fold it.
Integer: TypeAlias = "Value | int"
Condition: TypeAlias = "Value | bool"
Range: TypeAlias = "tuple[Integer, Integer]"


class Sink(Protocol):
    """The function that a value belongs to."""

    def emit(self, op: str, type: Type | None, operands: Sequence[Value], detail: Any = None) -> Value: ...

    def operand(self, number: Any, type: Type) -> Value: ...


def _operator(op: str, neutral: int | None = None, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if type(other) is int and other == neutral and not self.type.dtype.is_floating_point:
            return self
        other = self.sink.operand(other, self.type)
        return self.sink.emit(op, self.type, (other, self) if swapped else (self, other))

    return method


def _comparison(op: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        other = self.sink.operand(other, self.type)
        return self.sink.emit(op, self.type.with_dtype(torch.bool), (other, self) if swapped else (self, other))

    return method


class Value:
    """The result of `op` on `operands`. It is also the instruction, and one that only has an effect has no type.

    Both operands of an operator have one type, and a Python number takes that of the other. `//` and `%` are for
    integers that are not negative. `+` on a pointer moves it.
    """

    __slots__ = ("detail", "op", "operands", "sink", "type")

    def __init__(self, sink: Sink, op: str, type: Any, operands: Sequence[Value] = (), detail: Any = None) -> None:
        self.sink = sink
        self.op = op
        self.type: Type = type
        self.operands = operands
        self.detail = detail

    _add = _operator("add", 0)
    __radd__ = _operator("add", 0, swapped=True)
    __sub__, __rsub__ = _operator("sub", 0), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul", 1), _operator("mul", 1, swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv", 1), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or", 0), _operator("or", 0, swapped=True)
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swapped=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swapped=True)
    eq, ne = _comparison("eq"), _comparison("ne")

    def __add__(self, other: Any) -> Value:
        if not self.type.is_pointer:
            return self._add(other)
        if type(other) is int and other == 0:
            return self
        return self.sink.emit("offset", self.type, (self, self.sink.operand(other, INT)))

    def __invert__(self) -> Value:
        return self ^ (True if self.type.dtype == torch.bool else -1)

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the function runs: use `when` or `select`")

    def apply(self, op: str, *others: Any) -> Value:
        """An op without an operator, such as "sqrt" or "fma"."""
        return self.sink.emit(op, self.type, (self, *[self.sink.operand(other, self.type) for other in others]))

    def to(self, dtype: torch.dtype) -> Value:
        """Converts the number, as C does."""
        return self if dtype == self.type.dtype else self.sink.emit("convert", self.type.with_dtype(dtype), (self,))

    def bits_as(self, type: Type) -> Value:
        return self if type == self.type else self.sink.emit("bitcast", type, (self,))

    # Vectors

    def splat(self, lanes: int) -> Value:
        return self.sink.emit("splat", Type(self.type.dtype, lanes), (self,)) if lanes else self

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes of `other` are numbered after this vector's."""
        operands = (self,) if other is None else (self, other)
        return self.sink.emit("shuffle", Type(self.type.dtype, len(picks)), operands, picks)

    def lane(self, position: int) -> Value:
        return self.sink.emit("extract", Type(self.type.dtype), (self,), position)

    def all(self) -> Value:
        return self.sink.emit("all", BOOL, (self,))

    # Pointers

    def pointing_to(self, dtype: torch.dtype) -> Value:
        """The same address. It takes no instruction, and so is good wherever this pointer is."""
        return self if dtype == self.type.dtype else Value(self.sink, "alias", pointer(dtype), (self,))

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """A lane that is masked off reads nothing, and is zero."""
        return self.sink.emit("load", Type(self.type.dtype, lanes), (self,) if mask is None else (self, mask))

    def store(self, value: Any, mask: Value | None = None) -> None:
        value = self.sink.operand(value, Type(self.type.dtype))
        self.sink.emit("store", None, (self, value) if mask is None else (self, value, mask))

    def __getitem__(self, position: Integer) -> Value:
        return (self + position).load()

    def __setitem__(self, position: Integer, value: Any) -> None:
        (self + position).store(value)

    def gather(self, offsets: Value, mask: Value | None) -> Value:
        operands = (self, offsets) if mask is None else (self, offsets, mask)
        return self.sink.emit("gather", offsets.type.with_dtype(self.type.dtype), operands)

    def scatter(self, offsets: Value, value: Value, mask: Value | None) -> None:
        self.sink.emit("scatter", None, (self, offsets, value) if mask is None else (self, offsets, value, mask))

    def clear(self, count: Integer) -> None:
        """Sets so many elements to zero."""
        self.sink.emit("clear", None, (self, self.sink.operand(count * self.type.dtype.itemsize, INT)))

    def prefetch(self) -> None:
        """Into the second-level cache. The address need not be valid."""
        self.sink.emit("prefetch", None, (self,))


# These stand for themselves wherever they are used, and so are in no block.
LEAVES = frozenset(["constant", "parameter", "function", "alias"])
