"""The method for weights that are stored packed. Nothing is copied: a tile reads both operands where they lie."""

from __future__ import annotations

import math

import torch

from torchwick.host.target import CACHE_LINE
from torchwick.ir.index import volume
from torchwick.ir.sizes import known_at_most
from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm.epilogue import streamed_accesses
from torchwick.kernels.gemm.operands import Block, Operands, Sums, fill_offsets
from torchwick.kernels.gemm.packed_tiles import packed_tile
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.ir.values import Integer, Value
from torchwick.ops.quantized import BLOCK, SPAN
from torchwick.schedule.gemm import Packed
from torchwick.schedule.kernels import Matmul

_DYNAMIC_ROWS = 1, 2, 4  # the short tiles that there are for an M that is not known


class PackedOperands(Operands):
    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        super().__init__(emitter, kernel, plan)
        assert isinstance(plan.method, Packed) and plan.m_step and plan.m_block
        self._method = method = plan.method
        self._sums = emitter.scratch(plan.m_step * plan.tile.columns, torch.float32)
        self._row_offsets = emitter.scratch(plan.m_block, torch.int64)
        self._tap_offsets = emitter.scratch(volume(method.taps), torch.int64)
        taps = volume(method.taps)
        fill_offsets(
            emitter, {self._tap_offsets: method.a.along_k * method.a.dtype.itemsize}, method.taps, (0, taps), taps
        )

    def pack_a(self, band: Block) -> None:
        """Only its offsets, in bytes. That is done for every tile, where a call would show."""
        tables = {self._row_offsets: self._method.a.across * self._method.a.dtype.itemsize}
        fill_offsets(self.emitter, tables, self.plan.m, band.m, self.plan.m_block or 0, is_hot=True)

    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        k = self.builder
        emitter = self.emitter
        method = self._method
        tile = self.plan.tile
        a = emitter.pointer(method.a.source, method.a.base, method.a.dtype).pointing_to(torch.uint8)
        weights = [emitter.address_of(start).pointing_to(torch.int32) for start in method.weights]
        last_block = (volume(self.plan.n) - 1) // BLOCK
        sizes = volume(method.taps), method.groups, part.n[0], last_block
        # Each tile that goes down a strip fetches its share of the next one.
        tiles = k.ceil_div(volume(self.plan.m), tile.rows * self.plan.m_runs)
        step = k.ceil_div(4 * tile.columns, tiles)
        following = (weights[0] + (part.n[0] + tile.columns) * method.words).pointing_to(torch.uint8)
        self._prefetch_for_the_epilogue(part)
        with k.loop(*part.m, tile.rows, name="m") as top:
            upcoming = following + top // tile.rows % tiles * step * method.words
            c = self._sums + (top - part.m[0]) * tile.columns
            tables = self._row_offsets + (top - band.m[0]), self._tap_offsets
            k.call(self._tile_for(part.m[1] - top), a, weights[0], weights[-1], c, *tables, *sizes, step, upcoming)
        return Sums(self._sums, tile.columns)

    def _prefetch_for_the_epilogue(self, part: Block) -> None:
        emitter = self.emitter
        accesses = streamed_accesses(self.kernel, self.plan)
        if not accesses or known_at_most(volume(self.plan.m), self.plan.tile.rows):
            return
        emitter.bind_flat(self.plan.n, part.n[0])
        with self.builder.loop(*part.m, name="row") as row:
            emitter.bind_flat(self.plan.m, row)
            for access in accesses:
                for column in range(0, self.plan.tile.columns, CACHE_LINE // access.dtype.itemsize):
                    (emitter.address_of(access) + column).prefetch()

    def _tile_for(self, rows: Integer) -> Value:
        k = self.builder
        tile = self.plan.tile
        M = volume(self.plan.m)
        heights = {min(M, tile.rows), M % tile.rows} - {0} if type(M) is int else {tile.rows, *_DYNAMIC_ROWS}
        tallest, *shorter = sorted((height for height in heights if height <= tile.rows), reverse=True)
        functions = {}
        for height in (tallest, *shorter):
            tiles = math.ceil(M / tile.rows) if type(M) is int else SPAN if height == tallest else 1
            is_streaming = tiles * BLOCK < SPAN * tile.columns
            form = self._method.format, is_streaming, self.emitter.target.registers
            functions[height] = k.function(packed_tile(tile._replace(rows=height), *form))
        chosen = functions[tallest]
        for height in shorter:
            chosen = k.select(rows <= height, functions[height], chosen)
        return chosen
