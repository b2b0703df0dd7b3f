"""The attention kernel. Vectors run along the queries, so the softmax needs no work across lanes.

A thread takes one strip of one head's queries at a time. It keeps only that strip's scores, so memory is linear in the
sequence length.
"""

from __future__ import annotations

import math

from torchwick.ir.index import ZERO, volume
from torchwick.ir.scalar import Scalar, const, nonneg, where
from torchwick.native.codegen import nests, sharing, strips, tiles
from torchwick.native.codegen.builder import Builder, Integer
from torchwick.native.codegen.emitter import Emitter
from torchwick.native.codegen.instructions import Instructions
from torchwick.native.codegen.nests import bind_flat
from torchwick.native.kernels import Attention, AttentionForward
from torchwick.ops import vmath


def visible_keys(builder: Builder, kernel: Attention, query_stop: Integer) -> Integer:
    """How many keys the queries before `query_stop` may see."""
    return builder.integer("min", query_stop, kernel.key.extent) if kernel.causal else kernel.key.extent


def logit_of(kernel: Attention, product: Scalar) -> Scalar:
    logit = product * kernel.scale if kernel.bias is None else product * kernel.scale + kernel.bias
    return where(nonneg(kernel.variables[2].index - kernel.key.index), logit, -math.inf) if kernel.causal else logit


def kept(kernel: Attention, weight: Scalar) -> Scalar:
    return weight if kernel.keep is None else where(kernel.keep, weight, 0)


def store_vector(emitter: Emitter, place: Scalar, register: str, lanes: int) -> None:
    """For scratch memory, which has room for the lanes past the last query. A masked store can be much slower."""
    type = Instructions(emitter.builder, lanes).type(place.dtype)
    pointer = emitter.pointer(place.detail[0], place.indices[0], place.dtype)
    emitter.builder.do(f"store {type} {register}, ptr {pointer}, align 1")


def emit_attention(emitter: Emitter, kernel: AttentionForward, parallel: bool) -> None:
    builder, key = emitter.builder, kernel.key
    *heads, position, feature = kernel.variables
    tile = tiles.choose_tile(emitter.target, kernel.queries.dtype, position.extent, key.extent)
    count = strips.strip_count(builder, tile, position)
    heights = feature.extent, key.extent, 2, feature.extent
    queries, scores, statistics, out = (strips.scratch_matrix(emitter, tile, rows) for rows in heights)
    with sharing.tasks(builder, builder.integer("mul", volume(heads), count), parallel) as task:
        bind_flat(emitter, heads, builder.integer("sdiv", task, count))
        strip = strips.Strip(emitter, tile, position, builder.integer("srem", task, count))
        visible = visible_keys(builder, kernel, strip.range[1])
        strip.clear_spare_lanes(queries, feature.extent)
        strip.pack(kernel.queries, [feature], queries, {})
        strip.multiply(kernel.keys, key, (0, visible), [feature], queries, scores)
        with emitter.loop(position, *strip.range, tile.lanes):
            cells = strip.cell(scores, key.index), strip.cell(statistics, ZERO), strip.cell(statistics, ZERO + 1)
            share = _exponentiate(emitter, kernel, visible, tile.lanes, *cells)
            store_vector(emitter, cells[2], emitter.value(share * kernel.boost, tile.lanes), tile.lanes)
        strip.multiply(kernel.value, feature, (0, feature.extent), [key], scores, out, visible)
        result = (strip.cell(out, feature.index) * cells[2]).to(kernel.place.dtype)
        nests.store_all(
            emitter, {feature: (0, feature.extent), position: strip.range}, kernel.place, result, tile.lanes
        )


def _exponentiate(
    emitter: Emitter, kernel: AttentionForward, visible: Integer, lanes: int, score: Scalar, top: Scalar, total: Scalar
) -> Scalar:
    """Turns the products of one vector of queries into weights, but for the factor that it returns."""
    instructions, dtype = Instructions(emitter.builder, lanes), score.dtype
    lowest, zero = ((instructions.type(dtype), emitter.value(const(n, dtype), lanes)) for n in (-math.inf, 0))
    with emitter.loop(kernel.key, 0, visible, carried=[lowest]) as loop:
        logit = emitter.value(logit_of(kernel, score), lanes)
        store_vector(emitter, score, logit, lanes)
        # This passes over a NaN, and so takes one instruction. The NaN still reaches the total.
        is_higher = instructions.apply("lt", dtype, loop.carried[0], logit)
        loop.carried[0] = instructions.select(is_higher, dtype, logit, loop.carried[0])
    store_vector(emitter, top, loop.carried[0], lanes)
    peak = where(top.eq(-math.inf), 0, top)  # as in eager, a query that may see no key gets zeros
    with emitter.loop(kernel.key, 0, visible, carried=[zero]) as loop:
        weight = vmath.exp_of_nonpositive(score - peak)
        store_vector(emitter, score, emitter.value(kept(kernel, weight), lanes), lanes)
        loop.carried[0] = instructions.apply("add", dtype, loop.carried[0], emitter.value(weight, lanes))
    store_vector(emitter, total, loop.carried[0], lanes)
    divisor = where(total.eq(0), 1, total)
    results = (kernel.log_total_place, peak + vmath.log(divisor)), (kernel.peak_place, peak)
    for place, value in (*results, (kernel.share_place, 1 / divisor)):
        if place is not None:
            emitter.store(place, value)
    return 1 / divisor
