"""The kernel for attention's three gradients, which takes five products and one `exp` per score.

A thread takes one head of keys at a time, so no two threads add to one gradient. A strip of queries recomputes its
weights as the forward kernel does, and finishes its own gradient. Those of the keys and the values are sums over the
queries, so their vectors run along the features, and they wait for a panel of strips to give their products some depth.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torchwick.ir.index import Index, Var
from torchwick.ir.scalar import Scalar, const, dot
from torchwick.native.codegen import nests, sharing, tiles
from torchwick.native.codegen.attention import kept, logit_of, store_vector, visible_keys
from torchwick.native.codegen.builder import Integer
from torchwick.native.codegen.emitter import Emitter, cell
from torchwick.native.codegen.nests import bind_flat
from torchwick.native.codegen.strips import Strip, scratch_matrix, strip_count
from torchwick.native.kernels import AttentionBackward
from torchwick.native.target import CACHE_LINE
from torchwick.ops import vmath

_PANEL_QUERIES = 64

Span = tuple[Integer, Integer]


class _Sum(NamedTuple):
    """A gradient that is `scale` times the sum, over the queries, of a cell of `panel` times `factor`."""

    place: Scalar
    panel: str
    factor: Scalar
    scale: float
    totals: str  # a matrix for each strip of features, with a row for each key


def emit_attention_backward(emitter: Emitter, kernel: AttentionBackward, parallel: bool) -> None:
    _BackwardWriter(emitter, kernel).emit(parallel)


class _BackwardWriter:
    def __init__(self, emitter: Emitter, kernel: AttentionBackward) -> None:
        self._emitter, self._builder, self._kernel = emitter, emitter.builder, kernel
        self._position, self._feature = position, feature = kernel.variables[2:]
        self._dtype = dtype = kernel.queries.dtype
        self._tile = tiles.choose_tile(emitter.target, dtype, position.extent, kernel.key.extent)
        self._feature_tile = tiles.choose_tile(emitter.target, dtype, feature.extent, _PANEL_QUERIES)
        self._width = -(-_PANEL_QUERIES // self._tile.columns) * self._tile.columns
        self._pitch = self._width + CACHE_LINE // dtype.itemsize  # or a strip's rows would crowd a few cache sets
        columns = self._feature_tile.columns
        self._total_cells = kernel.key.extent * ((feature.extent + columns - 1) // columns * columns)
        self._key_sum = self._sum(kernel.key_grad_place, kernel.queries, kernel.scale)
        self._value_sum = self._sum(kernel.value_grad_place, kernel.grad, kernel.boost)
        self._sums = [part for part in (self._key_sum, self._value_sum) if part is not None]

    def _sum(self, place: Scalar | None, factor: Scalar, scale: float) -> _Sum | None:
        if place is None:
            return None
        panel = self._emitter.scratch(self._kernel.key.extent * self._pitch, self._dtype)
        return _Sum(place, panel, factor, scale, self._emitter.scratch(self._total_cells, self._dtype))

    def emit(self, parallel: bool) -> None:
        emitter, builder, kernel = self._emitter, self._builder, self._kernel
        (batch, head), group, length = kernel.variables[:2], kernel.member.extent, self._position.extent
        shared_heads = builder.integer("sdiv", head.extent, group)
        with sharing.tasks(builder, builder.integer("mul", batch.extent, shared_heads), parallel) as task:
            first = builder.integer("mul", task, group)
            bind_flat(emitter, [batch, head], first)
            keys, values = self._in_memory(kernel.keys), self._in_memory(kernel.value)
            for part in self._sums:
                builder.clear(part.totals, self._total_cells * self._dtype.itemsize)
            with builder.loop(first, builder.integer("add", first, group)) as member:
                bind_flat(emitter, [batch, head], member.counter)
                with builder.loop(0, length, self._width) as panel:
                    stop = builder.integer("min", builder.integer("add", panel.counter, self._width), length)
                    self._pull_panel((panel.counter, stop), keys, values)
            bind_flat(emitter, [batch, head], first)
            for part in self._sums:
                self._store_sum(part)

    def _in_memory(self, operand: Scalar) -> Scalar:
        """Keys or values that must be converted are converted once, and not for each strip."""
        if operand.op == "load":
            return operand
        key, feature = self._kernel.key, self._feature
        matrix = self._emitter.scratch(key.extent * feature.extent, self._dtype)
        place = cell(matrix, key.index * feature.extent + feature.index, self._dtype)
        ranges = {var: (0, var.extent) for var in (key, feature)}
        nests.store_all(self._emitter, ranges, place, operand, self._tile.lanes)
        return place

    def _pull_panel(self, queries: Span, keys: Scalar, values: Scalar) -> None:
        builder, columns = self._builder, self._tile.columns
        in_panel = self._position.index - self._emitter.name(queries[0], "first_query", self._position.extent)
        with builder.loop(builder.integer("sdiv", queries[0], columns), builder.divide_up(queries[1], columns)) as loop:
            self._pull_strip(Strip(self._emitter, self._tile, self._position, loop.counter), in_panel, keys, values)
        for part in self._sums:
            self._add_panel(part, queries)

    def _pull_strip(self, strip: Strip, in_panel: Index, keys: Scalar, values: Scalar) -> None:
        emitter, kernel, key, feature = self._emitter, self._kernel, self._kernel.key, self._feature
        heights = feature.extent, feature.extent, key.extent, key.extent
        packed, out, scores, pulled = (scratch_matrix(emitter, self._tile, rows) for rows in heights)
        visible = visible_keys(self._builder, kernel, strip.range[1])
        strip.clear_spare_lanes(packed, feature.extent)
        for operand, shared, product in ((kernel.queries, keys, scores), (kernel.grad, values, pulled)):
            strip.pack(operand, [feature], packed, {})
            strip.multiply(shared, key, (0, visible), [feature], packed, product)
        strip.pack(kernel.out, [feature], out, {})

        score = strip.cell(scores, key.index)
        weight = vmath.exp_of_nonpositive(logit_of(kernel, score) - kernel.peak)
        weight = weight if kernel.share is None else weight * kernel.share
        # The weighted mean of the weights' gradients, which softmax takes off each, is the result times its gradient.
        mean = dot([feature], strip.cell(packed, feature.index), strip.cell(out, feature.index))
        weight_grad = kept(kernel, strip.cell(pulled, key.index))
        score_grad = weight * (
            weight_grad - mean if kernel.keep is None else vmath.fma(weight_grad, kernel.boost, -mean)
        )
        panels = {
            cell(part.panel, key.index * self._pitch + in_panel, self._dtype): value
            for part, value in ((self._key_sum, score_grad), (self._value_sum, kept(kernel, weight)))
            if part is not None
        }
        self._store_scores(strip, (0, visible), {score: score_grad, **panels})
        if kernel.causal:  # a tile of keys may reach past the last one that this strip sees
            reach = visible_keys(self._builder, kernel, self._builder.integer("add", visible, self._feature_tile.rows))
            self._store_scores(strip, (visible, reach), dict.fromkeys(panels, const(0, self._dtype)))

        strip.multiply(keys, feature, (0, feature.extent), [key], scores, out, visible)
        result = (strip.cell(out, feature.index) * kernel.scale).to(kernel.place.dtype)
        ranges = {feature: (0, feature.extent), self._position: strip.range}
        nests.store_all(emitter, ranges, kernel.place, result, self._tile.lanes)

    def _store_scores(self, strip: Strip, keys: Span, values: dict[Scalar, Scalar]) -> None:
        emitter, lanes = self._emitter, self._tile.lanes
        with emitter.loop(self._position, *strip.range, lanes), emitter.loop(self._kernel.key, *keys):
            for place, register in [(place, emitter.value(value, lanes)) for place, value in values.items()]:
                store_vector(emitter, place, register, lanes)

    @contextlib.contextmanager
    def _feature_strips(self, part: _Sum) -> Iterator[tuple[Strip, Scalar]]:
        """Loops over the strips of features, and gives each with its cell of the totals."""
        builder, tile, key = self._builder, self._feature_tile, self._kernel.key
        with builder.loop(0, strip_count(builder, tile, self._feature)) as loop:
            strip = Strip(self._emitter, tile, self._feature, loop.counter)
            start = builder.integer("mul", loop.counter, key.extent * tile.columns)
            yield strip, strip.cell(self._emitter.part_of(part.totals, start, self._dtype), key.index)

    def _add_panel(self, part: _Sum, queries: Span) -> None:
        emitter, builder, tile, key = self._emitter, self._builder, self._feature_tile, self._kernel.key
        packed, out = scratch_matrix(emitter, tile, self._width), scratch_matrix(emitter, tile, tile.rows)
        visible, step = visible_keys(builder, self._kernel, queries[1]), Var("query_step", self._width)
        with self._feature_strips(part) as (strip, total):
            strip.clear_spare_lanes(packed, self._width)
            origin = emitter.part_of(packed, builder.integer("mul", queries[0], -tile.columns), self._dtype)
            strip.pack(part.factor, [self._position], origin, {self._position: queries})
            with builder.loop(0, visible, tile.rows) as block:
                rows = block.counter, builder.integer("min", builder.integer("add", block.counter, tile.rows), visible)
                start = builder.integer("max", queries[0], block.counter) if self._kernel.causal else queries[0]
                weights = emitter.part_of(part.panel, builder.integer("sub", start, queries[0]), self._dtype)
                left = cell(weights, key.index * self._pitch + step.index, self._dtype)
                factors = emitter.part_of(origin, builder.integer("mul", start, tile.columns), self._dtype)
                strip.multiply(left, key, rows, [step], factors, out, builder.integer("sub", queries[1], start))
                product = strip.cell(out, key.index - emitter.name(block.counter, "top_key", key.extent))
                with emitter.loop(self._feature, *strip.range, tile.lanes), emitter.loop(key, *rows):
                    store_vector(emitter, total, emitter.value(total + product, tile.lanes), tile.lanes)

    def _store_sum(self, part: _Sum) -> None:
        key = self._kernel.key
        with self._feature_strips(part) as (strip, total):
            ranges, result = {key: (0, key.extent), self._feature: strip.range}, total * part.scale
            nests.store_all(self._emitter, ranges, part.place, result.to(part.place.dtype), self._feature_tile.lanes)
