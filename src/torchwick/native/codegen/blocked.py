"""The kernel for convolutions, and for products whose depth is long or strided.

A task is one rectangle of the result. It goes through the depth in blocks whose packed panel stays in cache, keeps its
sums in scratch memory, and applies the tail to each band of rows as the last block completes it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torchwick.ir.index import Index, Var, combine, volume
from torchwick.ir.sizes import known_at_most
from torchwick.ir.symbolic import apply
from torchwick.native.codegen import blocks, costs, nests, sharing, stragglers, tiles
from torchwick.native.codegen.builder import Integer
from torchwick.native.codegen.emitter import Emitter, cell
from torchwick.native.codegen.strips import flattened
from torchwick.native.codegen.tiles import Tile
from torchwick.native.kernels import Matmul
from torchwick.native.schedule.binding import rewrite
from torchwick.native.schedule.separation import Factor, Separated

Range = tuple[Integer, Integer]

_PANEL_BYTES = 262_144  # half of a small second-level cache
_PAGE_BYTES = 4096
_NARROWEST_PANEL = 64  # columns that still hide the time that a row takes to arrive
_BAND_ROWS = 48
_SLIVER = 8  # cells that hold one step of a tile's rows
_MOST_ROWS = 1056  # of a task whose sums wait for further blocks
_LEAST_SHARED_ROWS = 192  # fewer would not repay packing the same panel again
_TASKS_PER_THREAD = 4


class _Piece(NamedTuple):
    """A rectangle of one image's result."""

    ranges: dict[Var, Range]  # of two variables that run down it and along it
    values: dict[Var, Index]  # the kernel's row and column
    point: list[Index]  # the row and column in the band's sums


class BlockedWriter:
    def __init__(self, emitter: Emitter, kernel: Matmul, product: Separated) -> None:
        self._emitter, self._builder, self._kernel, self._product = emitter, emitter.builder, kernel, product
        (rows, columns, depth), dtype = product.sizes, product.dtype
        self._tile = tile = tiles.full_tile(emitter.target, dtype)
        self._width = product.panel_columns
        self._is_transposed = kernel.place.indices[0].stride(product.columns[-1]) != 1
        is_wide = self._is_transposed or product.is_scattered
        self._band = math.lcm(_BAND_ROWS, tile.rows, tile.lanes) if is_wide else tile.rows
        self._depth = costs.by_locality(product.depth, kernel.factors()[:1])
        square = max(tile.lanes, _SLIVER)
        width = min(self._width, columns) if type(columns) is int else self._width
        width = math.ceil(width / tile.columns) * tile.columns
        most = _PANEL_BYTES // (max(width, _NARROWEST_PANEL) * dtype.itemsize) // square * square
        self._is_one_block = known_at_most(depth, most)
        self._block = most
        if type(depth) is int:  # blocks of about one size
            self._block = math.ceil(depth / math.ceil(depth / most) / square) * square
        # Rows that are whole pages apart share their cache sets, which fetching more of them would only crowd.
        is_run = product.left.deep is flattened([var for var in self._depth if var.extent > 1])
        is_crowded = is_run and (type(depth) is not int or depth * dtype.itemsize % _PAGE_BYTES == 0)
        self._ahead = 0 if is_crowded or product.is_scattered else tile.rows
        self._stragglers = stragglers.count(columns, depth, tile) if is_run else 0
        self._runs = emitter.scratch(self._stragglers * self._block, dtype)
        self._strip_size = self._block * tile.columns
        self._panel = emitter.scratch(self._block * width, dtype)
        kept = self._band if self._is_one_block else apply("min", rows + self._band, _MOST_ROWS + self._band)
        self._sums = emitter.scratch(kept * self._width, dtype)
        self._row_entries = self._band + 2 * tile.rows
        lengths = 2 * self._row_entries, self._width, *[self._block + blocks.LOOK_AHEAD] * 2
        self._row_table, self._column_table, *self._depth_tables = (emitter.scratch(n, torch.int64) for n in lengths)

    def emit(self, parallel: bool) -> None:
        emitter, builder, tile, product = self._emitter, self._builder, self._tile, self._product
        rows, columns, depth = product.sizes
        bands, strips = builder.divide_up(rows, self._band), builder.divide_up(columns, tile.columns)
        layers, panels = self._split(bands, strips, "%threads" if parallel else 1)
        if self._is_one_block:
            self._fill_depth_tables(0)
        if self._product.is_scattered:
            self._prepare_copy()
        with sharing.tasks(builder, builder.fold("mul", [layers, panels, volume(product.batch)]), parallel) as task:
            task, panel = builder.integer("sdiv", task, panels), builder.integer("srem", task, panels)
            nests.bind_flat(emitter, product.batch, builder.integer("sdiv", task, layers))
            own_rows = self._part(builder.integer("srem", task, layers), layers, bands, self._band, rows)
            own_columns = self._part(panel, panels, strips, tile.columns, columns)
            self._fill({self._column_table: product.right.across}, product.columns, own_columns, self._width)
            with builder.loop(0, depth, self._block) as block:
                if not self._is_one_block:
                    self._fill_depth_tables(block.counter)
                self._multiply_block(block.counter, own_rows, own_columns)

    def _split(self, bands: Integer, strips: Integer, threads: Integer) -> tuple[Integer, Integer]:
        """How many parts the rows and the columns are cut into. Cutting the columns is free, so it comes first."""
        builder, batch = self._builder, volume(self._product.batch)
        layers = 1 if self._is_one_block else builder.divide_up(bands, _MOST_ROWS // self._band)
        panels = builder.divide_up(strips, self._width // self._tile.columns)
        others = builder.integer("min", builder.integer("sub", threads, 1), 1)
        wanted = builder.divide_up(builder.fold("mul", [threads, others, _TASKS_PER_THREAD]), batch)

        def raised(count: Integer, other_count: Integer, goal: Integer, most: Integer) -> Integer:
            return builder.integer("max", count, builder.integer("min", builder.divide_up(goal, other_count), most))

        panels = raised(panels, layers, wanted, builder.divide_up(strips, _NARROWEST_PANEL // self._tile.columns))
        least_rows = _LEAST_SHARED_ROWS * (1 + self._is_transposed)  # then it is weights, from memory, that are packed
        layers = raised(layers, panels, wanted, builder.integer("sdiv", bands, least_rows // self._band))
        least = builder.divide_up(threads, batch)
        panels = raised(panels, layers, least, strips)
        return raised(layers, panels, least, bands), panels

    def _part(self, number: Integer, parts: Integer, units: Integer, unit: int, extent: int) -> Range:
        builder = self._builder
        start, stop = (
            builder.integer("mul", builder.integer("sdiv", builder.integer("mul", end, units), parts), unit)
            for end in (number, builder.integer("add", number, 1))
        )
        return start, builder.integer("min", stop, extent)

    def _fill(self, tables: dict[str, Index], variables: Sequence[Var], within: Range, length: int) -> None:
        """Entries past the end of the range repeat its last one, so that whole tiles never leave the operand."""
        builder = self._builder
        last = builder.integer("sub", within[1], 1)
        with builder.loop(0, length) as entry:
            position = builder.integer("min", builder.integer("add", within[0], entry.counter), last)
            nests.bind_flat(self._emitter, variables, position)
            for table, offset in tables.items():
                place = builder.offset("i64", table, entry.counter)
                builder.do(f"store i64 {self._emitter.index(offset)}, ptr {place}")

    def _fill_depth_tables(self, start: Integer) -> None:
        tables = dict(zip(self._depth_tables, (self._product.left.deep, self._product.right.deep)))
        self._fill(tables, self._depth, (start, volume(self._depth)), self._block + blocks.LOOK_AHEAD)

    def _prepare_copy(self) -> None:
        """Each tile's rows are packed too, as a narrow strip, and read through tables that never change."""
        emitter, rows = self._emitter, self._tile.rows
        row, step = Var("copied_row", self._band), Var("copied_step", self._block)
        self._copy = emitter.scratch(self._band // rows * _SLIVER * self._block, self._tile.dtype)
        self._copy_tables = emitter.scratch(self._row_entries, torch.int64), emitter.scratch(self._block, torch.int64)
        across = row.index // rows * (_SLIVER * self._block) + row.index % rows
        self._fill({self._copy_tables[0]: across}, [row], (0, self._band), self._row_entries)
        self._fill({self._copy_tables[1]: step.index * _SLIVER}, [step], (0, self._block), self._block)

    def _pack(self, factor: Factor, side: Var, counts: Range, tables: Sequence[str], out: str, shape: Tile) -> None:
        builder, source = self._builder, self._emitter.pointer(factor.source, factor.base, shape.dtype)
        band = shape.lanes if factor.across.stride(side) == 1 else self._block
        function = builder.refer(blocks.packer(shape.dtype, shape.lanes, shape.columns))
        builder.invoke(function, (*counts, band, self._block * shape.columns), (source, *tables, out))

    def _pack_stragglers(self, first: Integer, depth: Integer) -> None:
        builder, factor, dtype = self._builder, self._product.right, self._tile.dtype
        source = self._emitter.pointer(factor.source, factor.base, dtype)
        tables = builder.offset("i64", self._column_table, first), self._depth_tables[1]
        function = builder.refer(stragglers.packer(dtype, self._stragglers))
        builder.invoke(function, [depth], (source, *tables, self._runs))

    def _left(self, rows: Range, depth: Integer) -> tuple[str, ...]:
        """Where a band of the left operand lies, and its two tables."""
        builder, tile, factor, variables = self._builder, self._tile, self._product.left, self._product.rows
        tables = self._row_table, self._depth_tables[0]
        if not self._product.is_scattered:
            self._fill({self._row_table: factor.across}, variables, (rows[0], volume(variables)), self._row_entries)
            return self._emitter.pointer(factor.source, factor.base, tile.dtype), *tables
        count = builder.divide_up(builder.integer("sub", rows[1], rows[0]), tile.rows)
        with builder.loop(0, count) as sliver:
            top = builder.integer("add", rows[0], builder.integer("mul", sliver.counter, tile.rows))
            table = builder.offset("i64", self._row_table, builder.integer("mul", sliver.counter, _SLIVER))
            self._fill({table: factor.across}, variables, (top, volume(variables)), _SLIVER)
        counts, shape = (builder.integer("mul", count, _SLIVER), depth), tile._replace(vectors=1, lanes=_SLIVER)
        self._pack(factor, variables[-1], counts, tables, self._copy, shape)
        return self._copy, *self._copy_tables

    def _multiply_block(self, start: Integer, rows: Range, columns: Range) -> None:
        emitter, builder, tile, product = self._emitter, self._builder, self._tile, self._product
        remaining = builder.integer("sub", volume(self._depth), start)
        depth, width = builder.integer("min", remaining, self._block), builder.integer("sub", columns[1], columns[0])
        is_last = builder.compare("eq", columns[1], product.sizes[1])
        if self._stragglers:
            width = builder.integer("sub", width, builder.choose(is_last, self._stragglers, 0))
            with builder.when(is_last):
                self._pack_stragglers(width, depth)
        tables = self._column_table, self._depth_tables[1]
        self._pack(product.right, product.columns[-1], (width, depth), tables, self._panel, tile)
        function = builder.refer(blocks.multiplier(tile, self._width))
        # A tile at a time lets the processor store one's results while it multiplies the next.
        step = self._band if self._is_transposed else tile.rows
        with builder.loop(*rows, self._band) as band:
            end = builder.integer("min", builder.integer("add", band.counter, self._band), rows[1])
            left, across, deep = self._left((band.counter, end), depth)
            with builder.loop(band.counter, end, step, is_entered=True) as top:
                stop = builder.integer("min", builder.integer("add", top.counter, step), end)
                above = 0 if self._is_one_block else builder.integer("sub", top.counter, rows[0])
                sums = emitter.part_of(self._sums, builder.integer("mul", above, self._width), tile.dtype)
                own = builder.offset("i64", across, builder.integer("sub", top.counter, band.counter))
                counts = builder.integer("sub", stop, top.counter), width, depth, start, self._strip_size, self._ahead
                corners, pitches = self._tail_memory(top.counter, columns[0], sums)
                builder.invoke(function, (*counts, *pitches), (left, own, deep, self._panel, sums, *corners))
                if self._stragglers:
                    with builder.when(is_last):
                        dots = builder.refer(stragglers.multiplier(tile, self._stragglers, self._width))
                        out = emitter.part_of(sums, width, tile.dtype)
                        builder.invoke(dots, (counts[0], depth, start), (left, own, deep, self._runs, out))
                with builder.when(builder.compare("sle", remaining, self._block)):
                    self._apply_tail(sums, (top.counter, stop), columns)

    def _tail_memory(self, top: Integer, left: Integer, sums: str) -> tuple[Sequence[str], Sequence[Integer]]:
        """Corners and pitches of what the tail will write and read, for the tiles to fetch. `sums` fills the gaps."""
        emitter, product, kernel = self._emitter, self._product, self._kernel
        found: list[tuple[str, Integer]] = []
        if len(product.rows) == len(product.columns) == 1:
            (row,), (column,) = product.rows, product.columns
            corner = {row: emitter.name(top, "top", row.extent), column: emitter.name(left, "left", column.extent)}
            for access in (kernel.place, *kernel.value.walk({kernel.product})):
                if access.op != "load" or access.dtype != product.dtype or row not in access.vars:
                    continue
                source, (address,) = access.detail
                if not address.data() and address.stride(column) == 1 and (pitch := address.stride(row)) is not None:
                    found.append((emitter.pointer(source, address.substitute(corner), access.dtype), pitch))
        found += [(sums, self._width)] * blocks.FETCHED_MATRICES
        corners, pitches = zip(*found[: blocks.FETCHED_MATRICES])
        return corners, pitches

    @contextlib.contextmanager
    def _pieces(self, rows: Range, columns: Range) -> Iterator[_Piece]:
        """Loops over the images that were joined, since only within one is the result a run of memory."""
        emitter, builder, piece = self._emitter, self._builder, _Piece({}, {}, [])
        with contextlib.ExitStack() as loops:
            for (*outer, side), (start, stop) in ((self._product.rows, rows), (self._product.columns, columns)):
                origin: Integer = 0
                if outer:
                    images = builder.integer("sdiv", start, side.extent), builder.divide_up(stop, side.extent)
                    image = loops.enter_context(emitter.loop(outer[0], *images)).counter
                    origin = builder.integer("mul", image, side.extent)
                first = builder.integer("max", builder.integer("sub", start, origin), 0)
                skipped = builder.integer("max", builder.integer("sub", origin, start), 0) if outer else 0
                end = builder.integer("min", builder.integer("sub", stop, origin), side.extent)
                # It counts from zero, because a vectorised loop must start at a multiple of its lanes.
                step = Var(f"{side.text}_step", side.extent)
                piece.ranges[step] = 0, builder.integer("sub", end, first)
                piece.values[side] = step.index + emitter.name(first, f"{side.text}_first", side.extent)
                piece.point.append(step.index + emitter.name(skipped, f"{side.text}_skipped", volume([*outer, side])))
            yield piece

    def _apply_tail(self, sums: str, rows: Range, columns: Range) -> None:
        emitter, builder, (dtype, _, _, lanes) = self._emitter, self._builder, self._tile
        pitches = self._width, 1
        if self._is_transposed:  # first, so that what else the tail reads is a run of memory too
            counts, pitches = [builder.integer("sub", stop, start) for start, stop in (rows, columns)], (1, self._band)
            source, sums = sums, emitter.scratch(self._width * self._band, dtype)
            function = builder.refer(blocks.transposer(dtype, lanes, self._width, self._band))
            builder.invoke(function, counts, (source, sums))
        with self._pieces(rows, columns) as (ranges, values, point):
            result = cell(sums, combine(point, pitches), dtype)
            tail = rewrite(self._kernel, lambda part: result if part.op == "dot" else part, values)
            down, along = ranges
            nest = nests.Nest([down, along], along, nests.tail_lanes(emitter, along, tail.value, self._tile))
            if self._is_transposed:
                nest = nests.plan_nest(emitter, [down, along], tail.place, tail.value, lanes)
            nests.emit_nest(emitter, nest, tail.place, tail.value, ranges)
