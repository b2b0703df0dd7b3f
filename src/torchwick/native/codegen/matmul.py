"""The matmul and convolution kernel: pack a panel, multiply it by each tile of rows, and apply the tail to the tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchwick.ir.index import Var, volume
from torchwick.native.codegen import costs, nests, panels, tiles
from torchwick.native.codegen.builder import Integer
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.kernels import Matmul
from torchwick.native.schedule.binding import rewrite


def bind_flat(emitter: Emitter, variables: Sequence[Var], position: Integer) -> None:
    """Binds nested loops' variables from one counter."""
    for var in reversed(variables):
        emitter.bind(var, emitter.builder.integer("srem", position, var.extent))
        position = emitter.builder.integer("sdiv", position, var.extent)


def emit_matmul(emitter: Emitter, kernel: Matmul, parallel: bool) -> None:
    builder, product = emitter.builder, kernel.product
    *batch, row, column = kernel.variables
    broadcast, packed = kernel.factors()
    depth = costs.by_locality(product.bound, [broadcast])
    tile = tiles.choose_tile(emitter.target, product.dtype, column.extent, volume(depth))
    straight = kernel.place.indices[0].stride(column) == 1
    block_rows = tile.rows if straight else math.lcm(tile.rows, tile.lanes)
    blocks, count = math.ceil(row.extent / block_rows), panels.panel_count(tile, column)

    # Threads take equal runs of blocks, each weighted by its panel's width. A narrow one is never quite in proportion.
    full_weight = 2 * tile.vectors
    last_weight = min(full_weight, 2 * panels.vectors_in_last_panel(tile, column) + 1)
    matrix_weight = blocks * (full_weight * (count - 1) + last_weight)
    own = builder.share(volume(batch) * matrix_weight)
    with builder.loop(
        builder.integer("sdiv", own[0], matrix_weight), builder.divide_up(own[1], matrix_weight)
    ) as matrix:
        bind_flat(emitter, batch, matrix.counter)
        with builder.loop(0, count) as number:
            is_last = builder.emit(f"icmp eq i64 {number.counter}, {count - 1}")
            weight = builder.emit(f"select i1 {is_last}, i64 {last_weight}, i64 {full_weight}")
            before = builder.integer("mul", matrix.counter, matrix_weight)
            before = builder.integer("add", before, builder.integer("mul", number.counter, blocks * full_weight))
            first, last = (
                builder.integer("min", builder.divide_up(builder.integer("sub", end, before), weight), blocks)
                for end in own
            )
            first = builder.integer("max", first, 0)
            with builder.when(builder.emit(f"icmp slt i64 {first}, {last}")):
                panel = panels.Panel(emitter, tile, column, number.counter)
                operand, out = panel.pack(packed, depth), panel.matrix(block_rows)
                with builder.loop(first, last) as block:
                    start = builder.integer("mul", block.counter, block_rows)
                    rows = start, builder.integer("min", builder.integer("add", start, block_rows), row.extent)
                    panel.multiply(broadcast, row, rows, depth, operand, out)
                    top = Var("top_row", row.extent)
                    emitter.bind(top, start)
                    result = panel.cell(out, row.index - top.index)
                    tail = rewrite(kernel, lambda scalar: result if scalar.op == "dot" else scalar).value
                    nest = nests.Nest([row, column], column, tile.lanes)
                    if not straight:
                        nest = nests.plan_nest(emitter, [row, column], kernel.place, tail, tile.lanes)
                    nests.emit_nest(emitter, nest, kernel.place, tail, {row: rows, column: panel.range})
