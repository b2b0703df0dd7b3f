"""Winograd's F(2x2, 3x3): each 2 by 2 patch of the result takes 16 products over the channels, where it took 36.

A 4 by 4 patch of the image and each 3 by 3 filter are transformed into 16 numbers. Number by number, those are 16
ordinary matrix products, whose results are transformed into the four pixels. No transformed weights outlive a call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from torchwick.kernels.emitter import Emitter
from torchwick.kernels.gemm import packing
from torchwick.kernels.gemm.operands import Block, Operands, Sums, fill_offsets
from torchwick.kernels.gemm.plan import Plan
from torchwick.kernels.gemm.strips import flattened
from torchwick.kernels.gemm.tiles import strided_tile
from torchwick.kernels.ir.builder import Builder
from torchwick.kernels.ir.statements import Function
from torchwick.kernels.ir.values import Integer, Type, Value, pointer
from torchwick.schedule.gemm import Winograd
from torchwick.schedule.kernels import Matmul

_FLOATS = pointer(torch.float32)
_TERMS = 16
_TAPS = 9
_CHANNELS_PACKED_TOGETHER = 16
_SKEW = 16  # cells between the terms' matrices, which would otherwise share their cache sets


class WinogradOperands(Operands):
    def __init__(self, emitter: Emitter, kernel: Matmul, plan: Plan) -> None:
        super().__init__(emitter, kernel, plan)
        assert isinstance(plan.method, Winograd)
        self._method = plan.method
        rows, columns = plan.tile.rows, plan.panel_columns
        # The pitches between terms.
        self._a_pitch = rows * plan.packed_k + _SKEW
        self._b_pitch = plan.packed_k * columns + _SKEW
        self._c_pitch = rows * columns
        self._a, self._b, self._c = (
            emitter.scratch(_TERMS * pitch, torch.float32) for pitch in (self._a_pitch, self._b_pitch, self._c_pitch)
        )
        self._sums = emitter.scratch((plan.m_block or 0) * columns, torch.float32)
        self._n_offsets = emitter.scratch(columns, torch.int64)

    def pack_b(self, panel: Block) -> None:
        k = self.builder
        emitter = self.emitter
        b = self._method.b
        tile = self.plan.tile
        steps = _CHANNELS_PACKED_TOGETHER * _TAPS
        filters = emitter.scratch(steps * self.plan.panel_columns, torch.float32)
        k_offsets = emitter.scratch(steps + packing.LOOK_AHEAD, torch.int64)
        fill_offsets(emitter, {self._n_offsets: b.across}, self.plan.n, panel.n, self.plan.panel_columns)
        fill_offsets(emitter, {k_offsets: b.along_k}, self._method.k, (0, steps), steps + packing.LOOK_AHEAD)
        packer = packing.packer(torch.float32, 1, tile.lanes, tile.columns)
        with k.loop(*panel.k, _CHANNELS_PACKED_TOGETHER, name="channel") as channel:
            source = emitter.pointer(b.source, b.base, b.dtype) + channel * b.along_k.stride(self._method.k[0])
            sizes = self.plan.panel_columns, steps, steps, steps * tile.columns
            k.call(packer, source, filters, self._n_offsets, k_offsets, *sizes)
            with k.loop(0, self.plan.panel_columns, tile.columns, name="strip") as n:
                out = self._b + (n * self.plan.packed_k + (channel - panel.k[0]) * tile.columns)
                k.call(_filter_transform(tile.lanes, tile.columns), filters + n * steps, out, self._b_pitch)

    def multiply(self, panel: Block, band: Block, part: Block) -> Sums:
        """Patches are numbered row by row through all the images, as pixels are."""
        k = self.builder
        first, stop = (end // 4 for end in part.m)
        with k.blocks((first, stop), self.plan.tile.rows, "patches") as patches:
            with k.loop(*patches, name="patch") as patch:
                self._transform_image(patch, patch - patches[0], part)
            self._multiply_terms(patches[1] - patches[0], (patches[0] - first) // self.plan.tile.rows, part)
            with k.loop(*patches, name="patch") as patch:
                self._transform_result(patch, patch - patches[0], part)
        return Sums(self._sums, self.plan.panel_columns)

    def _corner_of(self, patch: Value) -> Value:
        width = self._method.width
        return patch // (width // 2) * (2 * width) + patch % (width // 2) * 2

    def _image_at(self, pixel: Value) -> Value:
        a = self._method.a
        self.emitter.bind_flat(self.plan.m, pixel)
        return self.emitter.pointer(a.source, a.base + a.across, a.dtype)

    def _transform_image(self, patch: Value, row: Value, part: Block) -> None:
        source = self._image_at(self._corner_of(patch)) + part.k[0]
        strides = (self._method.a.along_k.stride(tap) for tap in self._method.k[1:])
        out = self._a + row * self.plan.packed_k
        function = _image_transform(self.plan.tile.lanes)
        self.builder.call(function, source, *strides, out, self._a_pitch, part.k[1] - part.k[0])

    def _multiply_terms(self, rows: Integer, turn: Integer, part: Block) -> None:
        k = self.builder
        tile = self.plan.tile
        K = self.plan.packed_k
        function = k.function(strided_tile(tile, tile.vectors))
        for height in (tile.rows // 2, 1):
            shorter = strided_tile(tile._replace(rows=height), tile.vectors)
            function = k.select(rows <= height, k.function(shorter), function)
        with k.loop(0, _TERMS, name="term") as term, k.loop(0, self.plan.panel_columns, tile.columns, name="n") as n:
            a = self._a + term * self._a_pitch
            b = self._b + (term * self._b_pitch + n * K)
            c = self._c + (term * self._c_pitch + n * tile.rows)
            prefetch = self._next_filters(((turn * _TERMS + term) * self.plan.panel_columns + n) // tile.columns, part)
            k.call(function, a, b, c, rows, part.k[1] - part.k[0], K, 1, *prefetch)

    def _next_filters(self, column: Integer, part: Block) -> tuple[Integer, Value]:
        """Each of a block's first tiles fetches one column of the weights' next block: the step, and the start."""
        k = self.builder
        b = self._method.b
        start = self.emitter.pointer(b.source, b.base, b.dtype)
        if b.along_k is not flattened(self._method.k) or self.plan.k_block is None:
            return 0, start.pointing_to(torch.uint8)
        K = self._method.k[0].extent
        columns = self.plan.panel_columns
        following = k.select(part.k[1] < K, part.k[1] * _TAPS, columns * K * _TAPS)
        start += self._n_offsets[k.min(column, columns - 1)] + following
        return k.select(column < columns, _TAPS * b.dtype.itemsize, 0), start.pointing_to(torch.uint8)

    def _transform_result(self, patch: Value, row: Value, part: Block) -> None:
        k = self.builder
        tile = self.plan.tile
        pitch = self.plan.panel_columns
        corner = self._corner_of(patch)
        function = _result_transform(tile.lanes, tile.columns, tile.rows, pitch)
        out = self._sums + (corner - part.m[0]) * pitch
        is_finite = k.call(function, self._c + row * tile.columns, out, self._method.width * pitch, part.k[0])
        with k.when(~is_finite), k.when(k.equal(part.k[1], self._method.k[0].extent)):
            self._sum_directly(corner, out)

    def _sum_directly(self, corner: Value, out: Value) -> None:
        """The transforms make NaN of an infinity, and can overflow where the sum does not."""
        method = self._method
        channel, *taps = method.k
        filters = self.emitter.pointer(method.b.source, method.b.base, method.b.dtype)
        strides = *map(method.a.along_k.stride, taps), *map(method.b.along_k.stride, method.k)
        function = _direct_sums(self.plan.tile.lanes, self.plan.panel_columns)
        operands = self._image_at(corner), filters, self._n_offsets, out
        self.builder.call(function, *operands, method.width, channel.extent, *strides)


@functools.cache
def _direct_sums(lanes: int, columns: int) -> Function:
    """Of the four pixels of one patch."""
    k = Builder("direct_sums")
    image, filters = k.parameters("image", "filters", type=_FLOATS)
    n_offsets, out = k.parameter("n_offsets", pointer(torch.int64)), k.parameter("out", _FLOATS)
    width, channels, row_stride, pixel_stride = k.parameters("width", "channels", "row_stride", "pixel_stride")
    channel_step, row_step, tap_step = k.parameters("channel_step", "row_step", "tap_step")
    with k.loop(0, 4, name="pixel") as pixel, k.loop(0, columns, lanes, name="n") as n:
        offsets = (n_offsets + n).load(lanes)
        total = [k.constant(0.0, Type(torch.float32, lanes))]
        with k.loop(0, _TAPS, carry=total, name="tap") as tap:
            cells = image + ((pixel // 2 + tap // 3) * row_stride + (pixel % 2 + tap % 3) * pixel_stride)
            weights = filters + (tap // 3 * row_step + tap % 3 * tap_step)
            with k.loop(0, channels, carry=total, name="channel") as channel:
                factors = (weights + channel * channel_step).gather(offsets, None)
                total[0] = cells[channel].splat(lanes).apply("fma", factors, total[0])
        out[(pixel // 2 * width + pixel % 2) * columns + n] = total[0]
    return k.finish()


_Line = Sequence[Value]


def _on_both_axes(transform: Callable[..., _Line], square: Sequence[_Line]) -> list[Value]:
    """Row by row."""
    columns = [transform(*column) for column in zip(*square)]
    return [number for row in zip(*columns) for number in transform(*row)]


def _of_filter(a: Value, b: Value, c: Value) -> _Line:
    ends, middle = (a + c) * 0.5, b * 0.5
    return a, ends + middle, ends - middle, c


def _of_image(a: Value, b: Value, c: Value, d: Value) -> _Line:
    return a - c, b + c, c - b, b - d


def _of_result(a: Value, b: Value, c: Value, d: Value) -> _Line:
    return a + b + c, b - c - d


@functools.cache
def _filter_transform(lanes: int, columns: int) -> Function:
    """For some channels of a strip, whose taps are its rows."""
    k = Builder("filter_transform")
    filters, out = k.parameters("filters", "out", type=_FLOATS)
    pitch = k.parameter("pitch")
    with k.loop(0, _CHANNELS_PACKED_TOGETHER, name="channel") as channel, k.loop(0, columns, lanes, name="n") as n:
        start = filters + (channel * (_TAPS * columns) + n)
        square = [[(start + (3 * i + j) * columns).load(lanes) for j in range(3)] for i in range(3)]
        _store_terms(_on_both_axes(_of_filter, square), out + (channel * columns + n), pitch)
    return k.finish()


@functools.cache
def _image_transform(lanes: int) -> Function:
    """For one patch."""
    k = Builder("image_transform")
    image = k.parameter("image", _FLOATS)
    row_stride, pixel_stride = k.parameters("row_stride", "pixel_stride")
    out = k.parameter("out", _FLOATS)
    pitch, channels = k.parameters("pitch", "channels")
    with k.loop(0, channels, lanes, name="channel") as channel:
        rows = [image + (channel + row_stride * i) for i in range(4)]
        square = [[(row + pixel_stride * j).load(lanes) for j in range(4)] for row in rows]
        _store_terms(_on_both_axes(_of_image, square), out + channel, pitch)
    return k.finish()


def _store_terms(terms: Sequence[Value], place: Value, pitch: Value) -> None:
    for term in terms:
        place.store(term)
        place += pitch


@functools.cache
def _result_transform(lanes: int, columns: int, rows: int, pitch: int) -> Function:
    """For one patch, whose pixels are `pitch` apart. It adds to them if `adds`, and says whether they are finite."""
    k = Builder("result_transform")
    terms, out = k.parameters("terms", "out", type=_FLOATS)
    row_stride, adds = k.parameters("row_stride", "adds")
    zeros = [k.constant(0, _FLOATS._replace(lanes=lanes, is_pointer=False))]
    with k.loop(0, pitch, lanes, carry=zeros, name="n") as n:
        start = terms + (n // columns * (rows * columns) + n % columns)
        square = [[(start + (4 * i + j) * rows * pitch).load(lanes) for j in range(4)] for i in range(4)]
        places = [out + (n + row_stride * i + pitch * j) for i in range(2) for j in range(2)]
        for place, pixel in zip(places, _on_both_axes(_of_result, square)):
            place.store(pixel := k.select(adds.ne(0), pixel + place.load(lanes), pixel))
            zeros[0] += pixel - pixel
    return k.finish(zeros[0].eq(0.0).all())
