"""The kernel for attention's three gradients, which takes five products and one `exp` per score.

A thread takes one head of keys at a time, so no two threads add to one gradient. A strip of queries recomputes its
weights as the forward kernel does, and finishes its own gradient. Those of the keys and the values are sums over the
queries, so their vectors run along the features, and they wait for a panel of strips to give their products a long K.
The two products of inputs alone can use a bfloat16 microkernel. The other three would have to round an operand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torchwick.host.target import CACHE_LINE
from torchwick.ir.index import Index
from torchwick.ir.scalar import Scalar, const, dot
from torchwick.kernels import nests
from torchwick.kernels.attention.forward import kept, logit_of, store_unmasked
from torchwick.kernels.attention.products import for_inputs, in_memory, tile_for, visible_keys
from torchwick.kernels.emitter import Emitter, cell
from torchwick.kernels.gemm.strips import Rows, Strip, scratch_matrix
from torchwick.kernels.gemm.words import Factor, factor_for
from torchwick.kernels.ir.values import Integer, Range, Value
from torchwick.ops import vmath
from torchwick.schedule.kernels import AttentionBackward

_PANEL_QUERIES = 64


class _Sum(NamedTuple):
    """A gradient that is `scale` times the sum, over the queries, of a cell of `panel` times `factor`."""

    place: Scalar
    panel: Value
    factor: Scalar
    scale: float
    totals: Value  # a matrix for each strip of features, with a row for each key


class _Head(NamedTuple):
    """One head's keys and values, as A."""

    keys: Rows
    values: Rows
    transposed_keys: Rows


def emit_attention_backward(emitter: Emitter, kernel: AttentionBackward) -> None:
    _AttentionVJP(emitter, kernel).emit()


class _AttentionVJP:
    def __init__(self, emitter: Emitter, kernel: AttentionBackward) -> None:
        self._emitter = emitter
        self._kernel = kernel
        self._position, self._feature = kernel.variables[2:]
        self._dtype = kernel.queries.dtype
        self._tile = tile_for(emitter, kernel, self._position.extent, kernel.key.extent)
        self._input_tile = for_inputs(emitter, kernel, self._tile)
        self._feature_tile = tile_for(emitter, kernel, self._feature.extent, _PANEL_QUERIES)
        self._width = -(-_PANEL_QUERIES // self._tile.columns) * self._tile.columns
        self._pitch = self._width + CACHE_LINE // self._dtype.itemsize  # or a strip's rows would crowd a few cache sets
        columns = self._feature_tile.columns
        self._total_cells = kernel.key.extent * ((self._feature.extent + columns - 1) // columns * columns)
        self._key_sum = self._sum(kernel.key_grad_place, kernel.queries, kernel.scale)
        self._value_sum = self._sum(kernel.value_grad_place, kernel.grad, kernel.dropout_scale)
        self._sums = [part for part in (self._key_sum, self._value_sum) if part is not None]

    def _sum(self, place: Scalar | None, factor: Scalar, scale: float) -> _Sum | None:
        if place is None:
            return None
        panel = self._emitter.scratch(self._kernel.key.extent * self._pitch, self._dtype)
        return _Sum(place, panel, factor, scale, self._emitter.scratch(self._total_cells, self._dtype))

    def emit(self) -> None:
        emitter = self._emitter
        k = emitter.builder
        kernel = self._kernel
        heads = batch, head = kernel.variables[:2]
        group = k.size(kernel.member.extent)
        with emitter.tasks(k.size(batch.extent) * (k.size(head.extent) // group)) as task:
            first = task * group
            emitter.bind_flat(heads, first)
            operands = self._operands()
            for part in self._sums:
                part.totals.clear(self._total_cells)
            with k.loop(first, first + group, name="head") as member:
                emitter.bind_flat(heads, member)
                with k.blocks((0, self._position.extent), self._width, "panel") as queries:
                    self._do_panel(queries, operands)
            emitter.bind_flat(heads, first)
            for part in self._sums:
                self._store_sum(part)

    def _operands(self) -> _Head:
        emitter = self._emitter
        kernel = self._kernel
        sides = kernel.key, self._feature
        keys, values = (in_memory(emitter, self._input_tile, each, *sides) for each in (kernel.keys, kernel.value))
        wide = keys if self._input_tile == self._tile else in_memory(emitter, self._tile, kernel.keys, *sides)
        return _Head(keys, values, Rows(wide.start, kernel.key.extent, wide.k_stride, wide.row_stride))

    def _do_panel(self, queries: Range, head: _Head) -> None:
        emitter = self._emitter
        in_panel = self._position.index - emitter.index_of(queries[0], self._position.extent)
        with emitter.builder.loop(*queries, self._tile.columns, name="strip") as start:
            self._do_strip(start, in_panel, head)
        for part in self._sums:
            self._add_panel(part, queries)

    def _do_strip(self, start: Integer, in_panel: Index, head: _Head) -> None:
        emitter = self._emitter
        kernel = self._kernel
        key = kernel.key
        feature = self._feature
        strip, of_inputs = (Strip(emitter, tile, self._position, start) for tile in (self._tile, self._input_tile))
        packed, out = (scratch_matrix(emitter, self._tile, feature.extent) for _ in range(2))
        scores, weight_grads = (scratch_matrix(emitter, self._tile, key.extent) for _ in range(2))
        visible = visible_keys(emitter.builder, kernel, strip.range[1])
        strip.clear_spare_lanes(packed, feature.extent)
        for b, a, c in ((kernel.queries, head.keys, scores), (kernel.grad, head.values, weight_grads)):
            of_inputs.pack(factor_for(self._input_tile.micro, b, [feature]), packed, {})
            of_inputs.multiply(a, (0, visible), packed, c)
        if self._input_tile != self._tile:
            strip.pack(Factor(kernel.grad, [feature]), packed, {})
        strip.pack(Factor(kernel.out, [feature]), out, {})

        score = strip.cell(scores, key.index)
        weight = vmath.exp_of_nonpositive(logit_of(kernel, score) - kernel.row_max)
        weight = weight if kernel.inverse_sum is None else weight * kernel.inverse_sum
        # The weighted mean of the weights' gradients, which softmax takes off each, is the result times its gradient.
        mean = dot([feature], strip.cell(packed, feature.index), strip.cell(out, feature.index))
        weight_grad = kept(kernel, strip.cell(weight_grads, key.index))
        score_grad = weight * (
            weight_grad - mean if kernel.keep is None else vmath.fma(weight_grad, kernel.dropout_scale, -mean)
        )
        panels = {
            cell(part.panel, key.index * self._pitch + in_panel, self._dtype): value
            for part, value in ((self._key_sum, score_grad), (self._value_sum, kept(kernel, weight)))
            if part is not None
        }
        self._store_scores(strip, (0, visible), {score: score_grad, **panels})
        if kernel.causal:  # a tile of keys may reach past the last one that this strip sees
            reach = visible_keys(emitter.builder, kernel, visible + self._feature_tile.rows)
            self._store_scores(strip, (visible, reach), dict.fromkeys(panels, const(0, self._dtype)))

        strip.multiply(head.transposed_keys, (0, feature.extent), scores, out, visible)
        result = (strip.cell(out, feature.index) * kernel.scale).to(kernel.place.dtype)
        ranges = {feature: (0, feature.extent), self._position: strip.range}
        nests.store_all(emitter, ranges, kernel.place, result, self._tile.lanes)

    def _store_scores(self, strip: Strip, keys: Range, values: dict[Scalar, Scalar]) -> None:
        emitter = self._emitter
        lanes = self._tile.lanes
        with emitter.loop(self._position, strip.range, lanes), emitter.loop(self._kernel.key, keys):
            for place, vector in [(place, emitter.value(value, lanes)) for place, value in values.items()]:
                store_unmasked(emitter, place, vector)

    @contextlib.contextmanager
    def _feature_strips(self, part: _Sum) -> Iterator[tuple[Strip, Scalar]]:
        """Loops over the strips of features, and gives each with its cell of the totals."""
        key = self._kernel.key
        with self._emitter.builder.loop(0, self._feature.extent, self._feature_tile.columns, name="strip") as start:
            strip = Strip(self._emitter, self._feature_tile, self._feature, start)
            yield strip, strip.cell(part.totals + start * key.extent, key.index)

    def _add_panel(self, part: _Sum, queries: Range) -> None:
        emitter = self._emitter
        k = emitter.builder
        tile = self._feature_tile
        key = self._kernel.key
        packed = scratch_matrix(emitter, tile, self._width)
        out = scratch_matrix(emitter, tile, tile.rows)
        visible = visible_keys(k, self._kernel, queries[1])
        with self._feature_strips(part) as (strip, total):
            strip.clear_spare_lanes(packed, self._width)
            origin = packed + queries[0] * -tile.columns
            strip.pack(Factor(part.factor, [self._position]), origin, {self._position: queries})
            with k.blocks((0, visible), tile.rows, "m") as rows:
                start = k.max(queries[0], rows[0]) if self._kernel.causal else queries[0]
                weights = Rows(part.panel + (start - queries[0]), self._width, self._pitch, 1)
                strip.multiply(weights, rows, origin + start * tile.columns, out, queries[1] - start)
                product = strip.cell(out, key.index - emitter.index_of(rows[0], key.extent))
                with emitter.loop(self._feature, strip.range, tile.lanes), emitter.loop(key, rows):
                    store_unmasked(emitter, total, emitter.value(total + product, tile.lanes))

    def _store_sum(self, part: _Sum) -> None:
        key = self._kernel.key
        with self._feature_strips(part) as (strip, total):
            ranges = {key: (0, key.extent), self._feature: strip.range}
            result = (total * part.scale).to(part.place.dtype)
            nests.store_all(self._emitter, ranges, part.place, result, self._feature_tile.lanes)
