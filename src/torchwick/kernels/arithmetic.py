"""Each op of a scalar expression, with eager's meaning, in the loop IR.

A 16-bit float is held as a float32 that has been rounded to its precision. In memory it is an int16, and a bool is a
byte. A multiply-add is fused only where an expression says `fma`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Value

UINT4: torch.dtype = vars(torch)["uint4"]  # which its type stubs lack

_STORED_AS = {
    torch.bool: torch.uint8,
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    UINT4: torch.uint8,
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_TESTS: dict[str, Callable[[Value, Value], Value]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.eq,
    "ne": Value.ne,
}


def memory_dtype(dtype: torch.dtype) -> torch.dtype:
    return _STORED_AS.get(dtype, dtype)


def apply(k: Builder, op: str, first: Value, *others: Value) -> Value:
    dtype = first.type.dtype
    if op in _TESTS:
        return _TESTS[op](first, *others)
    if dtype.is_floating_point:
        return _extreme(k, op, first, *others) if op in ("min", "max") else first.apply(op, *others)
    if op == "neg":
        return 0 - first
    if op == "abs":
        return first.apply("max", 0 - first) if dtype.is_signed else first
    if op == "div":
        return _divide(k, first, *others)
    return first.apply(_ON_BOOLS.get(op, op) if dtype == torch.bool else op, *others)


def _extreme(k: Builder, op: str, first: Value, second: Value) -> Value:
    """NaN wins from either side, and a tie goes to the first."""
    better = k.select(first < second if op == "max" else first > second, second, first)
    return k.select(second.ne(second), second, better)  # type: ignore[no-any-return]


def _divide(k: Builder, dividend: Value, divisor: Value) -> Value:
    """Truncates, and never traps: not on zero, which a check reports, nor on the most negative number over -1."""
    divisor = k.select(divisor.eq(0), 1, divisor)
    if not dividend.type.dtype.is_signed:
        return dividend.apply("truncdiv", divisor)
    negates = divisor.eq(-1)
    quotient = dividend.apply("truncdiv", k.select(negates, 1, divisor))
    return k.select(negates, 0 - dividend, quotient)  # type: ignore[no-any-return]


def fold_lanes(k: Builder, op: str, vector: Value) -> Value:
    """Combines a vector's lanes into a scalar."""
    while (half := vector.type.lanes // 2) > 0:
        vector = apply(k, op, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


def cast(k: Builder, value: Value, dtype: torch.dtype) -> Value:
    if dtype == value.type.dtype:
        return value
    if dtype == torch.bfloat16:
        return _to_bfloat16(k, value.to(torch.float32))
    if dtype == torch.float16:
        return from_memory(to_memory(k, value.to(torch.float32), dtype), dtype)
    if dtype == torch.bool:
        return value.ne(0)
    if value.type.dtype.is_floating_point and not dtype.is_floating_point:
        # Through a wider integer, as eager does, so that narrow ones wrap.
        value = value.to(torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32)
    return value.to(dtype)


def reinterpreted(value: Value, dtype: torch.dtype) -> Value:
    return value.bits_as(value.type.with_dtype(dtype))


def from_memory(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return value.ne(0)
    if dtype == torch.float16:
        return reinterpreted(value, dtype).to(torch.float32)
    if dtype == torch.bfloat16:
        return reinterpreted(reinterpreted(value, torch.uint16).to(torch.int32) << 16, torch.float32)
    return value


def to_memory(k: Builder, value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return reinterpreted(value.to(dtype), torch.int16)
    return upper_half(_to_bfloat16(k, value)) if dtype == torch.bfloat16 else value.to(memory_dtype(dtype))


def _to_bfloat16(k: Builder, value: Value) -> Value:
    """Rounds to nearest, ties to even."""
    bits = reinterpreted(value, torch.int32)
    bias = ((bits >> 16) & 1) + 0x7FFF
    return reinterpreted(k.select(value.ne(value), 0x7FC00000, bits + bias) & -0x10000, torch.float32)


def upper_half(value: Value) -> Value:
    """How a float32 that bfloat16 holds exactly is stored."""
    return (reinterpreted(value, torch.int32) >> 16).to(torch.int16)


def or_library(k: Builder, function: str, is_covered: Value, formula: Value, *operands: Value) -> Value:
    lanes = formula.type.lanes
    result = k.stack(lanes or 1, formula.type.dtype)
    result.store(formula)
    with k.when(~(is_covered.all() if lanes else is_covered)):
        result.store(k.select(is_covered, formula, _library_call(k, function, *operands)))
    return result.load(lanes)


def _library_call(k: Builder, function: str, *operands: Value) -> Value:
    """A function of the C library, one lane at a time."""
    type = operands[0].type
    if not type.lanes:
        return k.call_c(function + ("f" if type.dtype == torch.float32 else ""), type, *operands)
    arrays = [k.stack(type.lanes, type.dtype) for _ in operands]
    for array, operand in zip(arrays, operands):
        array.store(operand)
    with k.loop(0, type.lanes, name="lane") as lane:
        arrays[0][lane] = _library_call(k, function, *(array[lane] for array in arrays))
    return arrays[0].load(type.lanes)
