"""Register tiles of outer products, as functions. Each is compiled once, and serves every product of its shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from torchwick.host.target import CACHE_LINE
from torchwick.ir.sizes import typical
from torchwick.ir.types import Size
from torchwick.kernels.gemm.microkernels import Microkernel, outer_products
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import BYTES, Integer, Value, pointer

OFFSETS = pointer(torch.int64)
PREFETCHED_MATRICES = 2  # a result, and a residual

_STRIP_BYTES = 800_000  # about what stays in a core's second-level cache
_SHORT_TILE_SAVES = 2  # rows


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators."""

    micro: Microkernel
    rows: int
    vectors: int

    @property
    def dtype(self) -> torch.dtype:
        return self.micro.accumulator

    @property
    def lanes(self) -> int:
        return self.micro.lanes

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def largest_tile(micro: Microkernel) -> Tile:
    return Tile(micro, *micro.tiles[-1])


def choose_tile(micro: Microkernel, N: Size, K: Size) -> Tile:
    """The widest tile that N fills, and whose strip of B stays in cache."""
    most = max(2, _STRIP_BYTES // (typical(K) * micro.lanes * micro.b.itemsize))
    if type(N) is int:
        most = min(most, math.ceil(N / micro.lanes))
    return Tile(micro, *[shape for shape in micro.tiles if shape[1] <= most][-1])


def narrowest(
    k: Builder,
    tile: Tile,
    width: Integer,
    widest: Value,
    widths: Iterable[int],
    function_for: Callable[[int], Function],
) -> Value:
    """The function that has just enough vectors for a strip. `widths` are those to choose from, widest first."""
    for vectors in widths:
        widest = k.select(width <= vectors * tile.lanes, k.function(function_for(vectors)), widest)
    return widest


def operand_parameters(k: Builder, micro: Microkernel) -> tuple[Value, Value, Value]:
    a, b = (k.parameter(name, pointer(dtype)) for name, dtype in zip("ab", micro.cells))
    return a, b, k.parameter("c", pointer(micro.accumulator))


def strided_rows(k: Builder, tile: Tile, a: Value, rows: Value, row_stride: Value) -> list[Value]:
    """Rows past the last one repeat it, so that a whole tile never leaves the operand."""
    last = rows - 1
    return [a + k.min(last, row) * row_stride for row in range(tile.rows)]


@functools.cache
def strided_tile(tile: Tile, vectors: int) -> Function:
    """c[m, :] = the sum over k of a[m * row_stride + k * k_stride] * b[k, :]

    `b` and `c` have `tile.columns` cells per row, of which the first `vectors` vectors are used. `a` is read where it
    lies, which is why weights need no packing. Meanwhile it fetches `step` bytes from `upcoming` on for each k.
    """
    k = Builder("tile")
    a, b, c = operand_parameters(k, tile.micro)
    rows, K, row_stride, k_stride, step = k.parameters("rows", "K", "row_stride", "k_stride", "step")
    upcoming = k.parameter("upcoming", BYTES)

    def offset_in_a(i: Value) -> Value:
        (upcoming + i * step).prefetch()
        return i * k_stride

    a_rows = strided_rows(k, tile, a, rows, row_stride)
    for slot, total in enumerate(outer_products(k, tile.micro, a_rows, offset_in_a, b, tile.columns, vectors, K)):
        c[slot // vectors * tile.columns + slot % vectors * tile.lanes] = total
    return k.finish()


@functools.cache
def _indirect_tile(tile: Tile, rows: int, pitch: int, vectors: int) -> Function:
    """c[m, :] gets the sum over k of a[m_offsets[m] + k_offsets[k]] * b[k, :], added to it if `adds`."""
    k = Builder("tile")
    a, b, c = operand_parameters(k, tile.micro)
    m_offsets, k_offsets = k.parameters("m_offsets", "k_offsets", type=OFFSETS)
    K, adds = k.parameters("K", "adds")
    upcoming_rows = k.parameters("upcoming", "later", type=a.type)

    def offset_in_a(i: Value) -> Value:
        offset = k_offsets[i]
        for row in upcoming_rows:
            (row + offset).prefetch()
        return offset

    a_rows = [a + m_offsets[row] for row in range(rows)]
    c_rows = [c + row * pitch for row in range(rows)]
    cells = [row + j * tile.lanes for row in c_rows for j in range(vectors)]
    for row in c_rows:
        row.prefetch()
    totals = outer_products(k, tile.micro, a_rows, offset_in_a, b, tile.columns, vectors, K)
    with k.when(adds.eq(0)):
        for cell, total in zip(cells, totals):
            cell.store(total)
    with k.when(adds.ne(0)):
        for cell, total in zip(cells, totals):
            cell.store(total + cell.load(tile.lanes))
    return k.finish()


@functools.cache
def indirect_tiles(tile: Tile, pitch: int) -> Function:
    """Multiplies some rows by a packed panel, and fetches those `ahead` further down, at most one tile.

    `m_offsets` must go on for two tiles past the last row. Before each tile it fetches that part of the other matrices.
    """
    k = Builder("tiles")
    a, b, c = operand_parameters(k, tile.micro)
    m_offsets, k_offsets = k.parameters("m_offsets", "k_offsets", type=OFFSETS)
    M, N, K, adds, strip_size, ahead = k.parameters("M", "N", "K", "adds", "strip_size", "ahead")
    others = [
        (k.parameter(f"other{n}", BYTES), *k.parameters(f"pitch{n}", f"size{n}")) for n in range(PREFETCHED_MATRICES)
    ]
    short = tile.rows - _SHORT_TILE_SAVES
    shorter, full = (k.function(_indirect_tile(tile, rows, pitch, tile.vectors)) for rows in (short, tile.rows))
    narrower = functools.partial(_indirect_tile, tile, tile.rows, pitch)
    with k.loop(0, M, tile.rows, name="m") as m:
        widest = k.select(M - m <= short, shorter, full)
        own_offsets = m_offsets + m
        c_row = c + m * pitch
        with k.loop(0, k.ceil_div(N, tile.columns), name="strip") as strip:
            n = strip * tile.columns
            function = narrowest(k, tile, N - n, widest, range(tile.vectors - 1, 0, -1), narrower)
            turn = strip % (tile.rows // 2) * 2  # each strip in turn fetches two of the next tile's rows
            upcoming = own_offsets + (ahead + (tile.rows - 2) - turn)
            fetched = a + upcoming[1], a + upcoming[0]
            for matrix, other_pitch, itemsize in others:
                _prefetch_tile(tile, matrix + (m * other_pitch + n * itemsize), other_pitch, itemsize)
            k.call(function, a, b + strip * strip_size, c_row + n, own_offsets, k_offsets, K, adds, *fetched)
    return k.finish()


def _prefetch_tile(tile: Tile, corner: Value, pitch: Value, itemsize: Value) -> None:
    offsets = [itemsize * column for column in range(0, tile.columns, CACHE_LINE // tile.dtype.itemsize)]
    for start in (corner + pitch * row for row in range(tile.rows)):
        for offset in offsets:
            (start + offset).prefetch()
