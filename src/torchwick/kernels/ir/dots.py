"""Instructions that multiply narrow numbers and add neighbouring products. LLVM would not find them by itself.

Each has a plain form with the same meaning, which runs on any processor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchwick.kernels.ir.values import Type, Value


@dataclass(frozen=True)
class Instruction:
    name: str
    result: torch.dtype
    operands: tuple[torch.dtype, ...]  # vectors that all have the result's size in bytes
    plain: Callable[..., Value]

    def __call__(self, *operands: Value) -> Value:
        first = operands[0].type
        type = Type(self.result, first.lanes * first.dtype.itemsize // self.result.itemsize)
        return operands[0].sink.emit("instruction", type, self._typed(operands), self)

    def expanded(self, *operands: Value) -> Value:
        return self.plain(*self._typed(operands))

    def _typed(self, operands: tuple[Value, ...]) -> list[Value]:
        return [as_lanes_of(operand, dtype) for operand, dtype in zip(operands, self.operands, strict=True)]


def as_lanes_of(vector: Value, dtype: torch.dtype) -> Value:
    """The same bytes."""
    return vector.bits_as(Type(dtype, vector.type.lanes * vector.type.dtype.itemsize // dtype.itemsize))


def halves(pairs: Value) -> tuple[Value, Value]:
    """The first and the second of each pair of bfloat16 numbers, in float32."""
    words = as_lanes_of(pairs, torch.int32)
    return as_lanes_of(words << 16, torch.float32), as_lanes_of(words & -0x10000, torch.float32)


def _sums_of_products(a: Value, b: Value, group: int) -> Value:
    products = a.to(torch.int32) * b.to(torch.int32)
    parts = [products.shuffle(range(first, a.type.lanes, group)) for first in range(group)]
    return functools.reduce(operator.add, parts)


def _add_bytes(total: Value, a: Value, b: Value) -> Value:
    return total + _sums_of_products(a, b, 4)


def _add_square(total: Value, a: Value, b: Value) -> Value:
    """Two rows of eight bytes times two columns. The four sums are row by row."""
    rows, columns = (
        side.shuffle([half * 8 + step for half in halves for step in range(8)])
        for side, halves in ((a, (0, 0, 1, 1)), (b, (0, 1, 0, 1)))
    )
    return total + _sums_of_products(rows, columns, 8)


def _add_pairs(total: Value, a: Value, b: Value) -> Value:
    for a_half, b_half in zip(halves(a), halves(b)):
        total = a_half.apply("fma", b_half, total)
    return total


def _saturated_pairs(a: Value, b: Value) -> Value:
    return _sums_of_products(a, b, 2).apply("max", -0x8000).apply("min", 0x7FFF).to(torch.int16)


def widened_pairs(halves: Value) -> Value:
    """The sums of neighbouring 16-bit integers."""
    return vpmaddwd(halves, halves.sink.operand(1, halves.type))


_f32 = torch.float32
_bf16 = torch.bfloat16
_i32 = torch.int32
_i16 = torch.int16
_i8 = torch.int8
_u8 = torch.uint8

vdpbf16ps = Instruction("vdpbf16ps", _f32, (_f32, _bf16, _bf16), _add_pairs)
vpdpbusd = Instruction("vpdpbusd", _i32, (_i32, _u8, _i8), _add_bytes)
vpmaddubsw = Instruction("vpmaddubsw", _i16, (_u8, _i8), _saturated_pairs)
vpmaddwd = Instruction("vpmaddwd", _i32, (_i16, _i16), functools.partial(_sums_of_products, group=2))
bfdot = Instruction("bfdot", _f32, (_f32, _bf16, _bf16), _add_pairs)
smmla = Instruction("smmla", _i32, (_i32, _i8, _i8), _add_square)
sdot = Instruction("sdot", _i32, (_i32, _i8, _i8), _add_bytes)
