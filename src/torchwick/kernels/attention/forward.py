"""The attention kernel. Vectors run along the queries, so the softmax needs no work across lanes.

A thread takes one strip of one head's queries at a time. It keeps only that strip's scores, so memory is linear in the
sequence length.
"""

from __future__ import annotations

import math

import torch

from torchwick.ir.index import ZERO, volume
from torchwick.ir.scalar import Scalar, const, nonneg, where
from torchwick.kernels import nests
from torchwick.kernels.attention.products import for_inputs, in_memory, tile_for, visible_keys
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.strips import Strip, scratch_matrix
from torchwick.kernels.gemm.words import factor_for
from torchwick.kernels.ir.values import Integer, Value
from torchwick.ops import vmath
from torchwick.schedule.kernels import Attention, AttentionForward


def logit_of(kernel: Attention, product: Scalar) -> Scalar:
    logit = product * kernel.scale if kernel.bias is None else product * kernel.scale + kernel.bias
    return where(nonneg(kernel.variables[2].index - kernel.key.index), logit, -math.inf) if kernel.causal else logit


def kept(kernel: Attention, weight: Scalar) -> Scalar:
    return weight if kernel.keep is None else where(kernel.keep, weight, 0)


def store_unmasked(emitter: Emitter, place: Scalar, vector: Value) -> None:
    """For scratch memory, which has room for the lanes past the last query. A masked store can be much slower."""
    emitter.address_of(place).store(vector)


def emit_attention(emitter: Emitter, kernel: AttentionForward) -> None:
    k = emitter.builder
    *heads, position, feature = kernel.variables
    key = kernel.key
    wide_tile = tile_for(emitter, kernel, position.extent, key.extent)
    tile = for_inputs(emitter, kernel, wide_tile)
    weights_tile = tile if kernel.keep is None else wide_tile  # eager rounds the weights too, unless it drops some
    strips = k.ceil_div(position.extent, tile.columns)
    queries = scratch_matrix(emitter, tile, feature.extent)
    scores = scratch_matrix(emitter, tile, key.extent)
    statistics = scratch_matrix(emitter, tile, 2)
    out = scratch_matrix(emitter, tile, feature.extent)
    last_head = k.stack(1, torch.int64)
    last_head[0] = -1
    with emitter.tasks(k.size(volume(heads)) * strips) as task:
        emitter.bind_flat(heads, head := task // strips)
        with k.when(last_head[0].ne(head)):
            last_head[0] = head
            keys = in_memory(emitter, tile, kernel.keys, key, feature)
            values = in_memory(emitter, weights_tile, kernel.value, feature, key)
        start = task % strips * tile.columns
        strip = Strip(emitter, tile, position, start)
        visible = visible_keys(k, kernel, strip.range[1])
        strip.clear_spare_lanes(queries, feature.extent)
        strip.pack(factor_for(tile.micro, kernel.queries, [feature]), queries, {})
        strip.multiply(keys, (0, visible), queries, scores)
        row_max = strip.cell(statistics, ZERO)
        total = strip.cell(statistics, ZERO + 1)
        with emitter.loop(position, strip.range, tile.lanes):
            inverse_sum = _softmax(emitter, kernel, visible, tile.lanes, strip.cell(scores, key.index), row_max, total)
            factor = total  # whose cell is free by now
            store_unmasked(emitter, factor, emitter.value(inverse_sum * kernel.dropout_scale, tile.lanes))
        steps = k.ceil_div(visible, weights_tile.micro.k_group)
        if weights_tile.micro.k_group > 1:  # in place, as a row of words is above the two that it is made of
            words = factor_for(weights_tile.micro, strip.cell(scores, key.index), [key])
            strip.pack(words, scores, {words.k[0]: (0, steps)})
        Strip(emitter, weights_tile, position, start).multiply(values, (0, feature.extent), scores, out, steps)
        result = (strip.cell(out, feature.index) * factor).to(kernel.place.dtype)
        nests.store_all(
            emitter, {feature: (0, feature.extent), position: strip.range}, kernel.place, result, tile.lanes
        )


def _softmax(
    emitter: Emitter, kernel: AttentionForward, visible: Integer, lanes: int, score: Scalar, top: Scalar, total: Scalar
) -> Scalar:
    """Turns the products of one vector of queries into weights, but for the inverse sum, which it returns."""
    k = emitter.builder
    highest = [emitter.value(const(-math.inf, score.dtype), lanes)]
    with emitter.loop(kernel.key, (0, visible), carry=highest):
        logit = emitter.value(logit_of(kernel, score), lanes)
        store_unmasked(emitter, score, logit)
        # This passes over a NaN, and so takes one instruction. The NaN still reaches the total.
        highest[0] = k.select(highest[0] < logit, logit, highest[0])
    store_unmasked(emitter, top, highest[0])
    row_max = where(top.eq(-math.inf), 0, top)  # as in eager, a query that may see no key gets zeros

    sums = [emitter.value(const(0, score.dtype), lanes)]
    with emitter.loop(kernel.key, (0, visible), carry=sums):
        weight = vmath.exp_of_nonpositive(score - row_max)
        store_unmasked(emitter, score, emitter.value(kept(kernel, weight), lanes))
        sums[0] += emitter.value(weight, lanes)
    store_unmasked(emitter, total, sums[0])
    divisor = where(total.eq(0), 1, total)

    results = (
        (kernel.log_total_place, row_max + vmath.log(divisor)),
        (kernel.row_max_place, row_max),
        (kernel.inverse_sum_place, 1 / divisor),
    )
    for place, value in results:
        if place is not None:
            emitter.store(place, value)
    return 1 / divisor
