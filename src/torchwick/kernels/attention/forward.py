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
from torchwick.kernels.attention.products import for_inputs, in_memory, tile_for
from torchwick.kernels.attention.visibility import VisibleKeys
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.strips import Rows, Strip, scratch_matrix
from torchwick.kernels.gemm.words import factor_for
from torchwick.kernels.ir.values import Value
from torchwick.ops import vmath
from torchwick.schedule.binding import rewriter
from torchwick.schedule.kernels import Attention, AttentionForward


def logit_of(kernel: Attention, product: Scalar) -> Scalar:
    if kernel.is_seen is not None and kernel.bias is not None:
        modified = rewriter(lambda part: product if part.op == "dot" else part)(kernel.bias)
        return where(kernel.is_seen, modified, -math.inf)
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
    scores = scratch_matrix(emitter, tile, key.extent + (0 if kernel.is_seen is None else tile.rows))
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
        visible = VisibleKeys(emitter, kernel, strip)
        strip.clear_spare_lanes(queries, feature.extent)
        strip.pack(factor_for(tile.micro, kernel.queries, [feature]), queries, {})
        with visible.runs() as run:
            strip.multiply(keys, run, queries, scores + run[0] * tile.columns)
        row_max = strip.cell(statistics, ZERO)
        total = strip.cell(statistics, ZERO + 1)
        with emitter.loop(position, strip.range, tile.lanes):
            inverse_sum = _softmax(emitter, kernel, visible, tile.lanes, strip.cell(scores, key.index), row_max, total)
            factor = total  # whose cell is free by now
            store_unmasked(emitter, factor, emitter.value(inverse_sum * kernel.dropout_scale, tile.lanes))
        _weigh_values(emitter, kernel, Strip(emitter, weights_tile, position, start), visible, values, scores, out)
        result = (strip.cell(out, feature.index) * factor).to(kernel.place.dtype)
        nests.store_all(
            emitter, {feature: (0, feature.extent), position: strip.range}, kernel.place, result, tile.lanes
        )


def _weigh_values(
    emitter: Emitter, kernel: Attention, strip: Strip, visible: VisibleKeys, values: Rows, weights: Value, out: Value
) -> None:
    k = emitter.builder
    tile = strip.tile
    features = kernel.variables[-1].extent
    part = out
    if kernel.is_seen is not None:  # there may be any number of runs
        part = scratch_matrix(emitter, tile, features)
        out.clear(features * tile.columns)
        part.clear(features * tile.columns)
    with visible.runs() as (start, stop):
        first, last = start // tile.micro.k_group, k.ceil_div(stop, tile.micro.k_group)
        if tile.micro.k_group > 1:  # in place, as a row of words is above the two that it is made of
            words = factor_for(tile.micro, strip.cell(weights, kernel.key.index), [kernel.key])
            strip.pack(words, weights, {words.k[0]: (first, last)})
        within = values._replace(start=values.start + first * k.size(values.k_stride))
        strip.multiply(within, (0, features), weights + first * tile.columns, part, last - first)
        if part is not out:
            with k.loop(0, features * tile.columns, tile.lanes) as cell:
                out[cell] = (out + cell).load(tile.lanes) + (part + cell).load(tile.lanes)


def _softmax(
    emitter: Emitter,
    kernel: AttentionForward,
    visible: VisibleKeys,
    lanes: int,
    score: Scalar,
    top: Scalar,
    total: Scalar,
) -> Scalar:
    """Turns the products of one vector of queries into weights, but for the inverse sum, which it returns."""
    k = emitter.builder
    highest = [emitter.value(const(-math.inf, score.dtype), lanes)]
    with visible.runs(highest) as run, emitter.loop(kernel.key, run, carry=highest):
        logit = emitter.value(logit_of(kernel, score), lanes)
        store_unmasked(emitter, score, logit)
        # This passes over a NaN, and so takes one instruction. The NaN still reaches the total.
        highest[0] = k.select(highest[0] < logit, logit, highest[0])
    store_unmasked(emitter, top, highest[0])
    row_max = where(top.eq(-math.inf), 0, top)  # as in eager, a query that may see no key gets zeros

    sums = [emitter.value(const(0, score.dtype), lanes)]
    with visible.runs(sums) as run, emitter.loop(kernel.key, run, carry=sums):
        weight = vmath.exp_of_nonpositive(score - row_max)
        store_unmasked(emitter, score, emitter.value(kept(kernel, weight), lanes))
        sums[0] += emitter.value(weight, lanes)
    store_unmasked(emitter, total, sums[0])
    divisor = where(total.eq(0), 1, total)

    shown = row_max if kernel.is_seen is None else where(total.ne(total), total, top)
    results = (
        (kernel.log_total_place, shown + vmath.log(divisor)),
        (kernel.row_max_place, shown),
        (kernel.inverse_sum_place, 1 / divisor),
    )
    for place, value in results:
        if place is not None:
            emitter.store(place, value)
    return 1 / divisor
