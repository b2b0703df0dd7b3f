"""The matmul and convolution kernel: pack a panel, multiply it by each tile of rows, and apply the tail to the tile."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from torchwick.ir.index import volume
from torchwick.ir.sizes import known_at_most, known_equal, typical
from torchwick.native.codegen import costs, nests, sharing, stragglers, tiles
from torchwick.native.codegen.blocked import BlockedWriter
from torchwick.native.codegen.builder import Integer
from torchwick.native.codegen.dots import emit_dots
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.nests import bind_flat
from torchwick.native.codegen.strips import Strip, scratch_matrix, start_of_row, strides_in_place, strip_count
from torchwick.native.kernels import Matmul
from torchwick.native.schedule.binding import rewrite
from torchwick.native.schedule.separation import blocked

_TASK_SIZE = 200_000  # multiply-adds, enough to hide the cost of taking a task
_PACKING_COST = 48  # as that of multiplying the panel by so many rows
_WIDE_TILE = 64  # columns that do enough with each weight to hide the time that it takes to arrive
_PANEL, _SMALL_PANEL = (128, 1_600_000), (64, 800_000)  # at most so many columns, and bytes
_ROWS_PACKED_TOGETHER = 8


def emit_matmul(emitter: Emitter, kernel: Matmul, parallel: bool) -> None:
    if (weights := kernel.streamed_weights()) is not None:
        emit_dots(emitter, kernel, weights, parallel)
    elif product := blocked(kernel):
        BlockedWriter(emitter, kernel, product).emit(parallel)
    else:
        _MatmulWriter(emitter, kernel).emit(parallel)


class _MatmulWriter:
    def __init__(self, emitter: Emitter, kernel: Matmul) -> None:
        self._emitter, self._builder, self._kernel = emitter, emitter.builder, kernel
        *self._batch, self._row, self._column = kernel.variables
        self._broadcast, self._packed = kernel.factors()
        self._depth = costs.by_locality(kernel.product.bound, [self._broadcast])
        builder, length = self._builder, volume(self._depth)
        tile = tiles.choose_tile(emitter.target, kernel.product.dtype, self._column.extent, length)
        self._strip_count, most = strip_count(builder, tile, self._column), self._most_strips(tile)
        self._panels = builder.divide_up(self._strip_count, most)
        self._per_panel = 1 if most == 1 else builder.divide_up(self._strip_count, self._panels)  # all about one width
        self._tile, self._left_strides = tile, strides_in_place(self._broadcast, self._row, self._depth)
        self._stragglers = self._count_stragglers()
        self._runs = emitter.scratch(self._stragglers * length, tile.dtype)
        self._stores_straight = kernel.place.indices[0].stride(self._column) == 1
        self._block_rows = tile.rows if self._stores_straight else math.lcm(tile.rows, tile.lanes)
        self._panel = emitter.scratch(
            (self._per_panel if type(self._per_panel) is int else most) * length * tile.columns, tile.dtype
        )

    def _most_strips(self, tile: tiles.Tile) -> int:
        """Narrow tiles go in panels, which hide the fetch of the rows. With few rows it pays more to stay in cache."""
        if tile.columns >= _WIDE_TILE:
            return 1
        has_few_rows = typical(self._row.extent) < typical(self._column.extent)
        columns, size = _SMALL_PANEL if has_few_rows else _PANEL
        return max(1, min(columns, size // (typical(volume(self._depth)) * tile.dtype.itemsize)) // tile.columns)

    def _count_stragglers(self) -> int:
        """Only where they have the last strip to themselves."""
        columns, tile = self._column.extent, self._tile
        count = stragglers.count(columns, volume(self._depth), tile)
        is_run = self._left_strides is not None and known_equal(self._left_strides[1], 1)
        return count if count and is_run and columns > count == columns % tile.columns else 0

    def emit(self, parallel: bool) -> None:
        """A task is some rows of one panel. A panel's tasks are consecutive, so a thread packs it once for them all."""
        builder, rows, panels = self._builder, self._row.extent, self._panels
        block_size = builder.fold("mul", [self._block_rows * self._tile.columns, self._per_panel, volume(self._depth)])
        task_rows = builder.integer("mul", self._block_rows, builder.divide_up(_TASK_SIZE, block_size))
        per_panel, total = builder.divide_up(rows, task_rows), builder.integer("mul", volume(self._batch), panels)
        worth_helping = builder.choose(builder.compare("eq", total, 1), 1, builder.divide_up(_PACKING_COST, task_rows))
        last_packed = builder.stack(8)
        builder.do(f"store i64 -1, ptr {last_packed}")
        with sharing.tasks(builder, builder.integer("mul", total, per_panel), parallel, worth_helping) as task:
            number = builder.integer("sdiv", task, per_panel)
            bind_flat(self._emitter, self._batch, builder.integer("sdiv", number, panels))
            panel = builder.integer("srem", number, panels)
            with builder.when(builder.emit(f"icmp ne i64 {number}, {builder.emit(f'load i64, ptr {last_packed}')}")):
                builder.do(f"store i64 {number}, ptr {last_packed}")
                self._pack(panel)
            start = builder.integer("mul", builder.integer("srem", task, per_panel), task_rows)
            stop = builder.integer("min", builder.integer("add", start, task_rows), rows)
            fetch_step = self._fetch_step(panel)
            with builder.loop(start, stop, self._block_rows) as block, self._strips(panel) as (strip, packed, turn):
                self._multiply(block.counter, strip, packed, (turn, fetch_step))

    @contextlib.contextmanager
    def _strips(self, panel: Integer) -> Iterator[tuple[Strip, str, Integer]]:
        """Loops over a panel's strips, and gives each with its packed matrix and its place in the panel."""
        builder, tile = self._builder, self._tile
        first = builder.integer("mul", panel, self._per_panel)
        count = builder.integer("min", builder.integer("sub", self._strip_count, first), self._per_panel)
        with builder.loop(0, count) as turn:
            offset = builder.integer("mul", turn.counter, volume(self._depth) * tile.columns)
            strip = Strip(self._emitter, tile, self._column, builder.integer("add", first, turn.counter))
            yield strip, self._emitter.part_of(self._panel, offset, tile.dtype), turn.counter

    def _pack(self, panel: Integer) -> None:
        """A few rows of every strip at a time, since the strips of a row lie together in the operand."""
        builder, along = self._builder, max(self._depth, key=lambda var: typical(var.extent))
        with self._strips(panel) as (strip, packed, _):
            strip.clear_spare_lanes(packed, volume(self._depth))
        in_parts = self._per_panel != 1 and len(self._depth) == 1
        in_parts = in_parts and not known_at_most(along.extent, _ROWS_PACKED_TOGETHER)
        step = _ROWS_PACKED_TOGETHER if in_parts else along.extent
        with builder.loop(0, along.extent, step) as start, self._strips(panel) as (strip, packed, _):
            stop = builder.integer("min", builder.integer("add", start.counter, step), along.extent)
            strip.pack(self._packed, self._depth, packed, {along: (start.counter, stop)} if in_parts else {})
        if self._stragglers:
            with self._strips(panel) as (strip, packed, _), builder.when(strip.is_last):
                function = builder.refer(stragglers.strip_transposer(self._tile, self._stragglers))
                builder.invoke(function, [volume(self._depth)], (packed, self._runs))

    def _fetch_step(self, panel: Integer) -> Integer:
        """The bytes of the next rows that each of a panel's strips fetches per step of the depth."""
        builder, tiled = self._builder, self._builder.integer("sub", self._strip_count, int(self._stragglers > 0))
        left = builder.integer("sub", tiled, builder.integer("mul", panel, self._per_panel))
        count = builder.integer("max", builder.integer("min", left, self._per_panel), 1)
        return builder.divide_up(self._tile.rows * self._tile.dtype.itemsize, count)

    def _multiply(self, start: Integer, strip: Strip, packed: str, share: tuple[Integer, Integer]) -> None:
        emitter, builder, row, column = self._emitter, self._builder, self._row, self._column
        out = scratch_matrix(emitter, self._tile, self._block_rows)
        rows = start, builder.integer("min", builder.integer("add", start, self._block_rows), row.extent)
        with contextlib.ExitStack() as otherwise:
            if self._stragglers:
                with builder.when(strip.is_last):
                    self._multiply_stragglers(rows, out)
                otherwise.enter_context(builder.when(builder.emit(f"xor i1 {strip.is_last}, 1")))
            strip.multiply(self._broadcast, row, rows, self._depth, packed, out, share=share)
        result = strip.cell(out, row.index - emitter.name(start, "top_row", row.extent))
        place, tail = self._kernel.place, rewrite(self._kernel, lambda part: result if part.op == "dot" else part).value
        nest = nests.Nest([row, column], column, nests.tail_lanes(self._emitter, column, tail, self._tile))
        if not self._stores_straight:
            nest = nests.plan_nest(emitter, [row, column], place, tail, self._tile.lanes)
        nests.emit_nest(emitter, nest, place, tail, {row: rows, column: strip.range})

    def _multiply_stragglers(self, rows: tuple[Integer, Integer], out: str) -> None:
        assert self._left_strides is not None
        emitter, builder, tile = self._emitter, self._builder, self._tile
        function = builder.refer(stragglers.strip_multiplier(tile, self._stragglers))
        with builder.loop(*rows, tile.rows) as top:
            first = emitter.name(top.counter, "top", self._row.extent)
            left = start_of_row(emitter, self._broadcast, self._row, first, self._depth)
            above = builder.integer("mul", builder.integer("sub", top.counter, rows[0]), tile.columns)
            counts = self._left_strides[0], builder.integer("sub", rows[1], top.counter), volume(self._depth)
            builder.invoke(function, counts, (left, self._runs, emitter.part_of(out, above, tile.dtype)))
