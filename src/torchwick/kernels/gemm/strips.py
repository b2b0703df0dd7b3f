"""A product of any two expressions, one strip of columns at a time. The direct method and attention use these."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import ZERO, Index, Var, combine, volume
from torchwick.ir.scalar import TRUE, Scalar
from torchwick.ir.sizes import is_multiple, known_equal, typical
from torchwick.ir.types import Size, dense_strides
from torchwick.kernels import nests
from torchwick.kernels.emitter import Emitter, cell
from torchwick.kernels.gemm.tiles import Tile, narrowest, strided_tile
from torchwick.kernels.gemm.words import Factor
from torchwick.kernels.ir.builder import both, negated
from torchwick.kernels.ir.values import Integer, Range, Value


def flattened(variables: Sequence[Var]) -> Index:
    return combine([var.index for var in variables], dense_strides([var.extent for var in variables]))


def scratch_matrix(emitter: Emitter, tile: Tile, rows: Size) -> Value:
    """Memory of one strip's width, rounded up to whole tiles."""
    return emitter.scratch((rows + tile.rows - 1) // tile.rows * tile.rows * tile.columns, tile.dtype)


class Rows(NamedTuple):
    """A in memory, where a tile can read it."""

    start: Value  # of row 0
    K: Size
    row_stride: Size
    k_stride: Size

    def row(self, number: Integer) -> Value:
        return self.start + number * self.row_stride


class Prefetch(NamedTuple):
    """A tile fetches the next tile's rows of `source`: from so many bytes into them, and so many for each step of K."""

    source: Rows
    offset: Integer
    step: Integer


class Strip:
    """The columns of one tile's width. Scratch matrices that are this wide hold the packed B and the results."""

    def __init__(self, emitter: Emitter, tile: Tile, n: Var, start: Integer) -> None:
        self._emitter = emitter
        self.tile = tile
        self._n = n
        N = emitter.builder.size(n.extent)
        end = start + tile.columns
        self.range = start, emitter.builder.min(end, N)
        self.is_last = end >= N
        self._column = n.index - emitter.index_of(start, n.extent)

    @property
    def width(self) -> Integer:
        return self.range[1] - self.range[0]

    def cell(self, matrix: Value, row: Index) -> Scalar:
        return cell(matrix, row * self.tile.columns + self._column, self.tile.dtype)

    def pack(self, factor: Factor, matrix: Value, ranges: nests.Ranges) -> None:
        """Copies its columns of B into a matrix with one row for each step of K."""
        b, k_vars = factor
        tile = self.tile
        place = self.cell(matrix, flattened(k_vars))
        nest = nests.plan_nest([*k_vars, self._n], place, b, tile.lanes)
        # A convolution's masks and offsets depend on the tap and the pixel, so the channels go inside those.
        longest = max(k_vars, key=lambda var: typical(var.extent))
        if typical(volume(k_vars)) > typical(longest.extent) and nest.along is self._n and nest.across is None:
            nest.order.sort(key=lambda var: (var is longest, var is self._n))
        nests.emit_nest(self._emitter, nest, place, b, {self._n: self.range, **ranges})

    def clear_spare_lanes(self, matrix: Value, rows: Size) -> None:
        """Stale bits in the lanes past the last column could be subnormals, which are slow."""
        k = self._emitter.builder
        if not is_multiple(self._n.extent, self.tile.lanes):
            is_ragged = negated(k.equal(k.size(self._n.extent) % self.tile.lanes, 0))
            with k.when(both(self.is_last, is_ragged)):
                matrix.clear(rows * self.tile.columns)

    def multiply(
        self,
        a: Rows,
        rows: Range,
        packed: Value,
        c: Value,
        K: Integer | None = None,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Fills `c`, from its top, with some rows of A times the packed matrix. `K` may stop the sum early.

        By default each tile fetches the rows that follow its own.
        """
        k = self._emitter.builder
        tile = self.tile
        function = self._tile_function()
        K = k.size(a.K if K is None else K)
        source, offset, step = prefetch or Prefetch(a, 0, tile.rows * a.start.type.dtype.itemsize)
        with k.blocks(rows, tile.rows, "m", is_entered=False) as (top, bottom):
            upcoming = source.row(top + tile.rows).pointing_to(torch.uint8) + offset
            sizes = bottom - top, K, a.row_stride, a.k_stride
            k.call(function, a.row(top), packed, c + (top - rows[0]) * tile.columns, *sizes, step, upcoming)

    def _tile_function(self) -> Value:
        k = self._emitter.builder
        tile = self.tile
        N = self._n.extent
        widths: Sequence[int] = range(tile.vectors - 1, 0, -1)
        if type(N) is int:
            widths = [math.ceil(((N - 1) % tile.columns + 1) / tile.lanes)]
        function_for = functools.partial(strided_tile, tile)
        return narrowest(k, tile, self.width, k.function(function_for(tile.vectors)), widths, function_for)


def in_place(emitter: Emitter, factor: Factor, m: Var) -> Rows | None:
    if (strides := strides_in_place(factor, m)) is None:
        return None
    a, k_vars = factor
    start = emitter.pointer(a.detail[0], a.indices[0].substitute(dict.fromkeys([m, *k_vars], ZERO)), a.dtype)
    return Rows(start, volume(k_vars), *strides)


def copied(emitter: Emitter, factor: Factor, m: Var, rows: Range, most: Size) -> Rows:
    """Some rows of an operand, and at most so many, in scratch memory."""
    a, k_vars = factor
    K = volume(k_vars)
    is_whole = type(rows[0]) is int
    start = emitter.scratch(most * K, a.dtype) + (0 if is_whole else rows[0] * -K)
    place = cell(start, m.index * K + flattened(k_vars), a.dtype)
    lanes = emitter.target.lanes(a.dtype.itemsize)
    nest = nests.plan_nest([m, *k_vars] if is_whole else k_vars, place, a, lanes)
    nests.emit_nest(emitter, nest if m in nest.order else nest._replace(order=[m, *nest.order]), place, a, {m: rows})
    return Rows(start, K, K, 1)


def strides_in_place(factor: Factor, m: Var) -> tuple[Size, Size] | None:
    """The strides along M and K, if the operand is memory that is evenly spaced along both."""
    a, k_vars = factor
    if a.op != "load" or a.args[0] is not TRUE:
        return None
    address = a.indices[0]
    moving = [var for var in k_vars if var.extent > 1]
    row_stride = address.stride(m)
    k_stride = address.stride(moving[-1]) if moving else 0
    if row_stride is None or k_stride is None:
        return None
    flat = dict(flattened(k_vars).terms)
    is_even = all(known_equal(address.stride(var), k_stride * flat[var]) for var in moving)
    return (row_stride, k_stride) if is_even else None
