"""The attention kernel. Vectors run along the queries, so the softmax needs no work across lanes.

A thread takes one strip of one head's queries at a time. It keeps only that strip's scores, so memory is linear in the
sequence length.
"""

from __future__ import annotations

import math

from torchwick.ir.index import ZERO, volume
from torchwick.ir.scalar import Scalar, nonneg, reduce, where
from torchwick.native.codegen import nests, sharing, strips, tiles
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.matmul import bind_flat
from torchwick.native.kernels import Attention
from torchwick.ops import vmath


def emit_attention(emitter: Emitter, kernel: Attention, parallel: bool) -> None:
    builder, key = emitter.builder, kernel.key
    *heads, position, feature = kernel.variables
    tile = tiles.choose_tile(emitter.target, kernel.queries.dtype, position.extent, key.extent)
    count = strips.strip_count(builder, tile, position)
    heights = kernel.depth.extent, key.extent, 1, feature.extent
    queries, scores, totals, out = (strips.scratch_matrix(emitter, tile, rows) for rows in heights)
    with sharing.tasks(builder, builder.integer("mul", volume(heads), count), parallel) as task:
        bind_flat(emitter, heads, builder.integer("sdiv", task, count))
        strip = strips.Strip(emitter, tile, position, builder.integer("srem", task, count))
        visible = builder.integer("min", strip.range[1], key.extent) if kernel.causal else key.extent
        emitter.stops[key] = visible
        score, total = strip.cell(scores, key.index), strip.cell(totals, ZERO)

        def update(place: Scalar, value: Scalar) -> None:
            order = [position, key] if place is score else [position]
            nest = nests.Nest(order, position, tile.lanes)
            nests.emit_nest(emitter, nest, place, value, {position: strip.range, key: (0, visible)})

        strip.clear_spare_lanes(queries, kernel.depth.extent)
        strip.pack(kernel.queries, [kernel.depth], queries, {})
        strip.multiply(kernel.keys, key, (0, visible), [kernel.depth], queries, scores)
        logit = score * kernel.scale if kernel.bias is None else score * kernel.scale + kernel.bias
        update(score, where(nonneg(position.index - key.index), logit, -math.inf) if kernel.causal else logit)
        peak = reduce("max", [key], score)
        # As in eager, a query that may see no key gets zeros.
        update(score, vmath.exp_of_nonpositive(score - where(peak.eq(-math.inf), 0, peak)))
        weight = reduce("add", [key], score)
        update(total, 1 / where(weight.eq(0), 1, weight))
        strip.multiply(kernel.value, feature, (0, feature.extent), [key], scores, out, visible)
        result = (strip.cell(out, feature.index) * total).to(kernel.place.dtype)
        nests.store_all(
            emitter, {feature: (0, feature.extent), position: strip.range}, kernel.place, result, tile.lanes
        )
