"""The register-tile kernel that matmul, convolution and attention share, and the transposition of a square."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from torchwick.ir.sizes import typical
from torchwick.native.codegen.builder import Builder, Function, lane_list, vector
from torchwick.native.codegen.instructions import Instructions, register_type
from torchwick.native.target import Target

_MOST_ROWS = 8  # each takes an address register
_STRIP_BYTES = 800_000  # about what stays in a core's second-level cache


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators."""

    dtype: torch.dtype
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def choose_tile(target: Target, dtype: torch.dtype, columns: int, depth: int) -> Tile:
    """The widest tile that the columns fill and whose strip stays in cache, with as many rows as registers allow."""
    lanes = target.lanes(dtype.itemsize)
    cached = max(2, _STRIP_BYTES // (typical(depth) * target.vector_bytes))
    filled = math.ceil(columns / lanes) if type(columns) is int else target.tile_vectors
    return _tile(target, dtype, min(target.tile_vectors, filled, cached))


def full_tile(target: Target, dtype: torch.dtype) -> Tile:
    return _tile(target, dtype, target.tile_vectors)


def _tile(target: Target, dtype: torch.dtype, vectors: int) -> Tile:
    rows = min(_MOST_ROWS, (target.registers - vectors - 1) // vectors)
    return Tile(dtype, rows, vectors, target.lanes(dtype.itemsize))


def left_rows(builder: Builder, tile: Tile) -> list[str]:
    """Where each of a tile's rows starts, in a function with %left, %row_stride and %rows."""
    last = builder.integer("sub", "%rows", 1)
    starts = [builder.integer("mul", builder.integer("min", last, row), "%row_stride") for row in range(tile.rows)]
    return [builder.offset(register_type(tile.dtype), "%left", start) for start in starts]


@functools.cache
def multiplier(tile: Tile, vectors: int) -> Function:
    """out[r, :] = the sum over k of left[r * row_stride + k * depth_stride] * strip[k, :]

    `strip` and `out` have `tile.columns` cells per row, of which the first `vectors` vectors are used. `left` is read
    where it lies, one element at a time, which is why weights need no packing. Rows past `rows` repeat the last one.
    Meanwhile it fetches `step` bytes from `upcoming` on for each k.
    """
    integers = [f"i64 %{name}" for name in ("row_stride", "depth_stride", "rows", "depth", "step")]
    builder = Builder([*integers, "ptr %left", "ptr %strip", "ptr %out", "ptr %upcoming"])
    element, instructions = register_type(tile.dtype), Instructions(builder, tile.lanes)
    type, lines = instructions.type(tile.dtype), left_rows(builder, tile)
    cells = [(row, part) for row in range(tile.rows) for part in range(vectors)]
    with builder.loop(0, "%depth", carried=[(type, "zeroinitializer")] * len(cells), is_entered=True) as loop:
        ahead = builder.offset("i8", "%upcoming", builder.integer("mul", loop.counter, "%step"))
        builder.prefetch(ahead)
        strip_row = builder.offset(element, "%strip", builder.integer("mul", loop.counter, tile.columns))
        parts = [builder.emit(f"load {type}, ptr {builder.offset(type, strip_row, part)}") for part in range(vectors)]
        position = builder.integer("mul", loop.counter, "%depth_stride")
        for row, line in enumerate(lines):
            factor = builder.emit(f"load {element}, ptr {builder.offset(element, line, position)}, align 1")
            factor = builder.splat(element, factor, tile.lanes)
            for total, columns in enumerate(parts, row * vectors):
                loop.carried[total] = instructions.apply("fma", tile.dtype, factor, columns, loop.carried[total])
    for (row, part), result in zip(cells, loop.carried):
        builder.do(f"store {type} {result}, ptr {builder.offset(type, '%out', row * tile.vectors + part)}")
    return builder.finish("tile")


def transposed(builder: Builder, element: str, rows: list[str]) -> list[str]:
    """Transposes a square of registers. Only the last steps cross the 16-byte groups, where shuffles are slow."""
    lanes, rows = len(rows), list(rows)
    type, group = vector(element, lanes), min(lanes, 2 if element == "double" else 4)

    def mix(first: str, second: str, picks: list[int]) -> str:
        return builder.emit(f"shufflevector {type} {first}, {type} {second}, {lane_list(picks)}")

    # Interleaving the two halves of a square log2(size) times transposes it: first within groups, then of groups.
    for unit, size, apart in ((1, group, 1), (group, lanes // group, group)):
        cells = [(lane // (unit * size) * unit * size + lane % unit, lane // unit % size) for lane in range(lanes)]
        zips = [[base + (start + at // 2) * unit + at % 2 * lanes for base, at in cells] for start in (0, size // 2)]
        for first in (row for row in range(lanes) if row // apart % size == 0):
            part = rows[first : first + size * apart : apart]
            for _ in range(size.bit_length() - 1):
                part = [mix(*pair, picks) for pair in zip(part, part[size // 2 :]) for picks in zips]
            rows[first : first + size * apart : apart] = part
    return rows


@functools.cache
def transposer(element: str, lanes: int) -> Function:
    """Transposes a square in place."""
    builder, type = Builder(["ptr %square"]), vector(element, lanes)
    places = [builder.offset(type, "%square", row) for row in range(lanes)]
    rows = [builder.emit(f"load {type}, ptr {place}, align 1") for place in places]
    for row, place in zip(transposed(builder, element, rows), places):
        builder.do(f"store {type} {row}, ptr {place}, align 1")
    return builder.finish("transpose")
