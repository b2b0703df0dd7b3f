"""A matrix product, one strip of columns at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchwick.ir.index import ZERO, Index, Var, combine, volume
from torchwick.ir.scalar import TRUE, Scalar
from torchwick.ir.sizes import is_multiple, known_equal, typical
from torchwick.ir.types import dense_strides
from torchwick.native.codegen import nests, tiles
from torchwick.native.codegen.builder import Builder, Integer
from torchwick.native.codegen.emitter import Emitter, cell
from torchwick.native.codegen.instructions import register_type
from torchwick.native.codegen.tiles import Tile


def flattened(variables: Sequence[Var]) -> Index:
    return combine([var.index for var in variables], dense_strides([var.extent for var in variables]))


def strip_count(builder: Builder, tile: Tile, column: Var) -> Integer:
    with builder.inside(builder.entry):
        return builder.divide_up(column.extent, tile.columns)


def scratch_matrix(emitter: Emitter, tile: Tile, rows: int) -> str:
    """Memory of one strip's width, rounded up to whole tiles."""
    return emitter.scratch((rows + tile.rows - 1) // tile.rows * tile.rows * tile.columns, tile.dtype)


class Strip:
    """The columns of one tile's width. Scratch matrices that are this wide hold the packed operand and the results."""

    def __init__(self, emitter: Emitter, tile: Tile, column: Var, number: Integer) -> None:
        self._emitter, self._tile, self._column = emitter, tile, column
        builder = emitter.builder
        start = builder.integer("mul", number, tile.columns)
        self.range = start, builder.integer("min", builder.integer("add", start, tile.columns), column.extent)
        self._first = emitter.name(start, "first_column", column.extent)
        self.is_last = builder.compare("eq", number, builder.integer("sub", strip_count(builder, tile, column), 1))

    def cell(self, matrix: str, row: Index) -> Scalar:
        return cell(matrix, row * self._tile.columns + self._column.index - self._first, self._tile.dtype)

    def pack(self, operand: Scalar, depth: Sequence[Var], matrix: str, ranges: nests.Ranges) -> None:
        """Copies the operand's columns into a matrix with one row per step of `depth`."""
        emitter, tile, column = self._emitter, self._tile, self._column
        place = self.cell(matrix, flattened(depth))
        nest = nests.plan_nest(emitter, [*depth, column], place, operand, tile.lanes)
        # A convolution's masks and offsets depend on the tap and the pixel, so the channels go inside those.
        longest = max(depth, key=lambda var: typical(var.extent))
        if typical(volume(depth)) > typical(longest.extent) and nest.along is column and nest.across is None:
            nest.order.sort(key=lambda var: (var is longest, var is column))
        nests.emit_nest(emitter, nest, place, operand, {column: self.range, **ranges})

    def clear_spare_lanes(self, matrix: str, rows: int) -> None:
        """Stale bits in the lanes past the last column could be subnormals, which are slow."""
        builder, tile = self._emitter.builder, self._tile
        if not is_multiple(self._column.extent, tile.lanes):
            is_ragged = builder.compare("ne", builder.integer("srem", self._column.extent, tile.lanes), 0)
            with builder.when(builder.emit(f"and i1 {self.is_last}, {is_ragged}")):
                builder.clear(matrix, rows * tile.columns * tile.dtype.itemsize)

    def multiply(
        self,
        left: Scalar,
        row: Var,
        rows: tuple[Integer, Integer],
        depth: Sequence[Var],
        packed: str,
        out: str,
        depth_stop: Integer | None = None,
        share: tuple[Integer, Integer] | None = None,
    ) -> None:
        """Fills `out`, from its top, with some rows of `left` times the packed matrix.

        Each tile fetches the rows that follow its own. Strips that share rows take turns at that: `share` is this one's
        place among them, and the bytes that each fetches per step of the depth.
        """
        emitter, builder, tile = self._emitter, self._emitter.builder, self._tile
        multiplier, element = self._multiplier(), register_type(tile.dtype)
        turn, step = share or (0, tile.rows * tile.dtype.itemsize)
        with builder.loop(*rows, tile.rows) as loop:
            stop = builder.integer("min", builder.integer("add", loop.counter, tile.rows), rows[1])
            first = emitter.name(loop.counter, "first_row", row.extent)
            if strides := strides_in_place(left, row, depth):
                start = start_of_row(emitter, left, row, first, depth)
            else:
                start, strides = emitter.scratch(tile.rows * volume(depth), tile.dtype), (volume(depth), 1)
                place = cell(start, (row.index - first) * volume(depth) + flattened(depth), tile.dtype)
                nest = nests.plan_nest(emitter, depth, place, left, tile.lanes)
                with emitter.loop(row, loop.counter, stop):
                    nests.emit_nest(emitter, nest, place, left, {})
            top = builder.integer("mul", builder.integer("sub", loop.counter, rows[0]), tile.columns)
            counts = builder.integer("sub", stop, loop.counter), volume(depth) if depth_stop is None else depth_stop
            following = builder.offset(element, start, strides[0] * tile.rows)
            upcoming = builder.offset("i8", following, builder.fold("mul", [turn, counts[1], step]))
            pointers = start, packed, builder.offset(element, out, top), upcoming
            builder.invoke(multiplier, (*strides, *counts, step), pointers)

    def _multiplier(self) -> str:
        """The tile kernel with just enough vectors for this strip."""
        builder, tile, extent = self._emitter.builder, self._tile, self._column.extent
        chosen = builder.refer(tiles.multiplier(tile, tile.vectors))
        width = builder.integer("sub", *self.range[::-1])
        last = [math.ceil(((extent - 1) % tile.columns + 1) / tile.lanes)] if type(extent) is int else None
        for vectors in last or range(tile.vectors - 1, 0, -1):
            narrower = builder.refer(tiles.multiplier(tile, vectors))
            chosen = builder.choose(builder.compare("sle", width, vectors * tile.lanes), narrower, chosen, "ptr")
        return chosen


def start_of_row(emitter: Emitter, left: Scalar, row: Var, number: Index, depth: Sequence[Var]) -> str:
    """For an operand that is read in place."""
    origin = dict.fromkeys(depth, ZERO) | {row: number}
    return emitter.pointer(left.detail[0], left.indices[0].substitute(origin), left.dtype)


def strides_in_place(left: Scalar, row: Var, depth: Sequence[Var]) -> tuple[int, int] | None:
    """The row and depth strides, if the operand is memory that is evenly spaced along both."""
    if left.op != "load" or left.args[0] is not TRUE:
        return None
    address, flat = left.indices[0], dict(flattened(depth).terms)
    moving = [var for var in depth if var.extent > 1]
    row_stride, depth_stride = address.stride(row), address.stride(moving[-1]) if moving else 0
    if row_stride is None or depth_stride is None:
        return None
    is_even = all(known_equal(address.stride(var), depth_stride * flat[var]) for var in moving)
    return (row_stride, depth_stride) if is_even else None
