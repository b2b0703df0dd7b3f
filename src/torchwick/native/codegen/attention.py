"""The attention kernel. Vectors run along the queries, so the softmax needs no work across lanes.

A thread takes one panel of one head's queries at a time. It keeps only that panel's scores, so memory is linear in the
sequence length.
"""

from __future__ import annotations

import math

from torchwick.ir.index import ZERO, volume
from torchwick.ir.scalar import Scalar, nonneg, reduce, where
from torchwick.native.codegen import nests, panels, tiles
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.matmul import bind_flat
from torchwick.native.kernels import Attention
from torchwick.ops import vmath


def emit_attention(emitter: Emitter, kernel: Attention, parallel: bool) -> None:
    builder, key = emitter.builder, kernel.key
    *heads, position, feature = kernel.variables
    tile = tiles.choose_tile(emitter.target, kernel.queries.dtype, position.extent, key.extent)
    count = panels.panel_count(tile, position)
    with builder.loop(*builder.share(volume(heads) * count)) as task:
        bind_flat(emitter, heads, builder.integer("sdiv", task.counter, count))
        panel = panels.Panel(emitter, tile, position, builder.integer("srem", task.counter, count))
        visible = builder.integer("min", panel.range[1], key.extent) if kernel.causal else key.extent
        emitter.stops[key] = visible
        scores, totals, out = panel.matrix(key.extent), panel.matrix(1), panel.matrix(feature.extent)
        score, total = panel.cell(scores, key.index), panel.cell(totals, ZERO)

        def update(place: Scalar, value: Scalar) -> None:
            order = [position, key] if place is score else [position]
            nest = nests.Nest(order, position, tile.lanes)
            nests.emit_nest(emitter, nest, place, value, {position: panel.range, key: (0, visible)})

        panel.multiply(
            kernel.keys, key, (0, visible), [kernel.depth], panel.pack(kernel.queries, [kernel.depth]), scores
        )
        logit = score * kernel.scale if kernel.bias is None else score * kernel.scale + kernel.bias
        update(score, where(nonneg(position.index - key.index), logit, -math.inf) if kernel.causal else logit)
        peak = reduce("max", [key], score)
        # As in eager, a query that may see no key gets zeros.
        update(score, vmath.exp_of_nonpositive(score - where(peak.eq(-math.inf), 0, peak)))
        weight = reduce("add", [key], score)
        update(total, 1 / where(weight.eq(0), 1, weight))
        panel.multiply(kernel.value, feature, (0, feature.extent), [key], scores, out, visible)
        result = (panel.cell(out, feature.index) * total).to(kernel.place.dtype)
        nests.store_all(
            emitter, {feature: (0, feature.extent), position: panel.range}, kernel.place, result, tile.lanes
        )
