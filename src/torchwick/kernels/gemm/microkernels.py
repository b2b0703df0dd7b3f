"""The table of microkernels, and the two loops that they run in. A new number format or instruction set is a row."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from torchwick.host.target import (
    AVX2,
    AVX512,
    AVX512_BF16,
    AVX512_VNNI,
    AVX_VNNI,
    CACHE_LINE,
    NEON,
    NEON_BF16,
    NEON_DOT,
    NEON_I8MM,
    Target,
)
from torchwick.kernels import arithmetic
from torchwick.kernels.ir import dots
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.values import Integer, Range, Type, Value

WORD = torch.float32  # what holds a group of K. As a float, it is moved and transposed like any other operand.


class Form(enum.Enum):
    """Which way the vectors run, and so how each side is packed."""

    OUTER = "along N: A is broadcast from where it lies, and B is packed into strips, with its K in groups"
    DOT = "along K: each row of A and each column of B is a run of memory, and the lanes are summed at the end"


class Microkernel(NamedTuple):
    features: frozenset[str]
    form: Form
    a: torch.dtype
    b: torch.dtype
    accumulator: torch.dtype
    lanes: int  # of an accumulator. Each holds two sums if they have 16 bits.
    tiles: tuple[tuple[int, int], ...]  # the rows, and the vectors or columns, that fit the registers; the last is best
    # Takes this row, an accumulator, and vectors of A and B as they are in memory. Each lane gets `k_group` products.
    multiply_add: Callable[[Microkernel, Value, Value, Value], Value]
    k_group: int = 1  # if more than one, they fill a 32-bit word
    square: dots.Instruction | None = None  # does two steps of two rows by two columns, for tiles with even rows

    @property
    def cells(self) -> tuple[torch.dtype, torch.dtype]:
        """What A and B are loaded as. K counts in these."""
        return (WORD, WORD) if self.k_group > 1 else (arithmetic.memory_dtype(self.a), arithmetic.memory_dtype(self.b))

    def step(self, total: Value, a: Value, b: Value) -> Value:
        """Takes a vector of cells from each side."""
        a, b = (dots.as_lanes_of(side, arithmetic.memory_dtype(dtype)) for side, dtype in ((a, self.a), (b, self.b)))
        return self.multiply_add(self, total, a, b)

    @property
    def code_of_zero(self) -> int | None:
        """Among quantized activations. Sums of 16 bits need codes from 0 to 127, so each group then has its own."""
        return 0 if self.a.is_signed else None if self.accumulator == torch.int16 else 128


def fma(micro: Microkernel, total: Value, a: Value, b: Value) -> Value:
    return arithmetic.from_memory(a, micro.a).apply("fma", arithmetic.from_memory(b, micro.b), total)


def by(instruction: Callable[..., Value]) -> Callable[[Microkernel, Value, Value, Value], Value]:
    """Where one operand has no sign, it comes first."""
    return lambda micro, total, a, b: instruction(total, *((a, b) if micro.b.is_signed else (b, a)))


def _in_16_bits(total: Value, unsigned: Value, signed: Value) -> Value:
    """Each lane has two sums. The weights' format says for how many steps they are sure to fit."""
    return total + dots.vpmaddubsw(unsigned, signed)


_f64 = torch.float64
_f32 = torch.float32
_bf16 = torch.bfloat16
_f16 = torch.float16
_i32 = torch.int32
_i16 = torch.int16
_i8 = torch.int8
_u8 = torch.uint8
_u4 = arithmetic.UINT4  # in bytes, once it is unpacked
# No tile has more than 8 rows, as each takes an address register.
_OUTER_16_REGISTERS = (8, 1), (6, 2)
_OUTER_32_REGISTERS = (8, 1), (8, 2), (8, 3), (6, 4)
_OUTER_WITH_TEMPORARIES = (6, 1), (4, 2)
_OUTER_32_WITH_TEMPORARIES = (8, 1), (8, 2), (4, 4)
_OUTER_32_WITH_FLOAT_SUMS = (8, 1), (6, 2)
_OUTER_32_IN_SQUARES = (8, 1), (8, 2)
_DOT_16_REGISTERS = (1, 4), (2, 4), (3, 3), (4, 3)
_DOT_32_REGISTERS = (1, 4), (2, 4), (3, 4), (4, 4), (5, 4), (6, 4), (7, 3), (8, 3)

# The first row that fits is taken.
MICROKERNELS = [
    Microkernel(AVX512_BF16, Form.OUTER, _bf16, _bf16, _f32, 16, _OUTER_32_REGISTERS, by(dots.vdpbf16ps), 2),
    Microkernel(AVX512_BF16, Form.DOT, _bf16, _bf16, _f32, 16, _DOT_32_REGISTERS, by(dots.vdpbf16ps), 2),
    Microkernel(AVX512_VNNI, Form.OUTER, _u8, _i8, _i32, 16, _OUTER_32_WITH_FLOAT_SUMS, by(dots.vpdpbusd), 4),
    Microkernel(AVX512_VNNI, Form.OUTER, _i8, _u4, _i32, 16, _OUTER_32_WITH_FLOAT_SUMS, by(dots.vpdpbusd), 4),
    Microkernel(AVX_VNNI, Form.OUTER, _u8, _i8, _i32, 8, _OUTER_16_REGISTERS, by(dots.vpdpbusd), 4),
    Microkernel(AVX_VNNI, Form.OUTER, _i8, _u4, _i32, 8, _OUTER_WITH_TEMPORARIES, by(dots.vpdpbusd), 4),
    Microkernel(AVX2, Form.OUTER, _u8, _i8, _i16, 8, _OUTER_WITH_TEMPORARIES, by(_in_16_bits), 4),
    Microkernel(AVX2, Form.OUTER, _i8, _u4, _i16, 8, _OUTER_WITH_TEMPORARIES, by(_in_16_bits), 4),
    Microkernel(NEON_BF16, Form.OUTER, _bf16, _bf16, _f32, 4, _OUTER_32_REGISTERS, by(dots.bfdot), 2),
    Microkernel(NEON_BF16, Form.DOT, _bf16, _bf16, _f32, 4, _DOT_32_REGISTERS, by(dots.bfdot), 2),
    Microkernel(NEON_I8MM, Form.OUTER, _i8, _i8, _i32, 4, _OUTER_32_IN_SQUARES, by(dots.sdot), 4, dots.smmla),
    Microkernel(NEON_I8MM, Form.OUTER, _i8, _u4, _i32, 4, _OUTER_32_IN_SQUARES, by(dots.sdot), 4, dots.smmla),
    Microkernel(NEON_DOT, Form.OUTER, _i8, _i8, _i32, 4, _OUTER_32_WITH_TEMPORARIES, by(dots.sdot), 4),
    Microkernel(NEON_DOT, Form.OUTER, _i8, _u4, _i32, 4, _OUTER_32_WITH_TEMPORARIES, by(dots.sdot), 4),
    Microkernel(NEON, Form.OUTER, _i8, _i8, _i32, 4, _OUTER_WITH_TEMPORARIES, by(dots.sdot.expanded), 4),
    Microkernel(NEON, Form.OUTER, _i8, _u4, _i32, 4, _OUTER_WITH_TEMPORARIES, by(dots.sdot.expanded), 4),
    Microkernel(AVX512, Form.OUTER, _f32, _f32, _f32, 16, _OUTER_32_REGISTERS, fma),
    Microkernel(AVX512, Form.OUTER, _f64, _f64, _f64, 8, _OUTER_32_REGISTERS, fma),
    Microkernel(AVX512, Form.DOT, _f32, _f32, _f32, 16, _DOT_32_REGISTERS, fma),
    Microkernel(AVX512, Form.DOT, _f32, _bf16, _f32, 16, _DOT_32_REGISTERS, fma),
    Microkernel(AVX512, Form.DOT, _f32, _f16, _f32, 16, _DOT_32_REGISTERS, fma),
    Microkernel(AVX512, Form.DOT, _f64, _f64, _f64, 8, _DOT_32_REGISTERS, fma),
    Microkernel(AVX2, Form.OUTER, _f32, _f32, _f32, 8, _OUTER_16_REGISTERS, fma),
    Microkernel(AVX2, Form.OUTER, _f64, _f64, _f64, 4, _OUTER_16_REGISTERS, fma),
    Microkernel(AVX2, Form.DOT, _f32, _f32, _f32, 8, _DOT_16_REGISTERS, fma),
    Microkernel(AVX2, Form.DOT, _f32, _bf16, _f32, 8, _DOT_16_REGISTERS, fma),
    Microkernel(AVX2, Form.DOT, _f32, _f16, _f32, 8, _DOT_16_REGISTERS, fma),
    Microkernel(AVX2, Form.DOT, _f64, _f64, _f64, 4, _DOT_16_REGISTERS, fma),
    Microkernel(NEON, Form.OUTER, _f32, _f32, _f32, 4, _OUTER_32_REGISTERS, fma),
    Microkernel(NEON, Form.OUTER, _f64, _f64, _f64, 2, _OUTER_32_REGISTERS, fma),
    Microkernel(NEON, Form.DOT, _f32, _f32, _f32, 4, _DOT_32_REGISTERS, fma),
    Microkernel(NEON, Form.DOT, _f32, _bf16, _f32, 4, _DOT_32_REGISTERS, fma),
    Microkernel(NEON, Form.DOT, _f32, _f16, _f32, 4, _DOT_32_REGISTERS, fma),
    Microkernel(NEON, Form.DOT, _f64, _f64, _f64, 2, _DOT_32_REGISTERS, fma),
    # For packed weights, where the instruction has failed its check. Other products widen their operands once.
    Microkernel(frozenset(), Form.OUTER, _bf16, _bf16, _f32, 8, _OUTER_WITH_TEMPORARIES, by(dots.bfdot.expanded), 2),
]


def microkernel_for(
    target: Target,
    form: Form,
    accumulator: torch.dtype,
    a: Collection[torch.dtype] = (),
    b: Collection[torch.dtype] = (),
) -> Microkernel:
    """`a` and `b` are the dtypes that each operand can be had in exactly; by default the accumulator's alone."""
    return next(
        micro
        for micro in MICROKERNELS
        if micro.features <= target.features and micro.form is form and micro.accumulator == accumulator
        if micro.a in (a or [accumulator]) and micro.b in (b or [accumulator])
    )


def in_dot_form(outer: Microkernel) -> Microkernel | None:
    rows = (micro for micro in MICROKERNELS if micro.form is Form.DOT and micro.features == outer.features)
    return next((micro for micro in rows if (micro.a, micro.b) == (outer.a, outer.b)), None)


def packed_microkernel(target: Target, bits: int, activations: torch.dtype) -> Microkernel:
    if bits == 16:
        return microkernel_for(target, Form.OUTER, _f32, [activations], [activations])
    wanted = _i8 if bits == 8 else _u4
    return next(micro for micro in MICROKERNELS if micro.features <= target.features and micro.b == wanted)


def zeros(k: Builder, micro: Microkernel, count: int) -> list[Value]:
    return [k.constant(0, Type(micro.accumulator, micro.lanes))] * count


def outer_products(
    k: Builder,
    micro: Microkernel,
    a_rows: Sequence[Value],
    offset_in_a: Callable[[Value], Integer],
    strip: Value,
    strip_columns: int,
    vectors: int,
    K: Integer,
) -> list[Value]:
    """A tile's accumulators, row by row: the rows of A times the first vectors of a packed strip of B."""
    width = micro.lanes
    totals = zeros(k, micro, len(a_rows) * vectors)
    with k.loop(0, K, carry=totals, is_entered=True, name="k") as i:
        offset = offset_in_a(i)
        b_row = strip + i * strip_columns
        b_vectors = [(b_row + j * width).load(width) for j in range(vectors)]
        for row, start in enumerate(a_rows):
            a = start[offset].splat(width)
            for slot, b in enumerate(b_vectors, row * vectors):
                totals[slot] = micro.step(totals[slot], a, b)
    return totals


def prefetcher(micro: Microkernel, upcoming: Value, rows: int) -> Callable[[Value], None]:
    """For `dot_products`. Over all of K, it fetches the whole of some rows that follow one another."""

    def prefetch(i: Value) -> None:
        ahead = (upcoming + i * rows).pointing_to(torch.uint8)
        for line in range(0, rows * micro.lanes * upcoming.type.dtype.itemsize, CACHE_LINE):
            (ahead + line).prefetch()

    return prefetch


def dot_products(
    k: Builder,
    micro: Microkernel,
    a_rows: Sequence[Value],
    b_columns: Sequence[Value],
    within: Range,
    totals: list[Value],
    b_mask: Value | None = None,
    prefetch: Callable[[Value], None] = lambda i: None,
) -> None:
    """Adds a range of K to `totals`, which has an accumulator for each row and column, row by row."""
    width = micro.lanes
    with k.loop(*within, width, carry=totals, name="k") as i:
        prefetch(i)
        b_vectors = [(start + i).load(width, b_mask) for start in b_columns]
        for row, start in enumerate(a_rows):
            a = (start + i).load(width)
            for slot, b in enumerate(b_vectors, row * len(b_vectors)):
                totals[slot] = micro.step(totals[slot], a, b)
