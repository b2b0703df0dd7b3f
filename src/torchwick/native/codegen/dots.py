"""The kernel for a product with only a few rows, such as a small batch being decoded.

Vectors run along the depth, where the weights are contiguous, so no lane is idle. Their lanes are summed at the end.
"""

from __future__ import annotations

import functools
import math

import torch

from torchwick.ir.index import ZERO
from torchwick.ir.scalar import Scalar, working_dtype
from torchwick.native.codegen import nests, sharing
from torchwick.native.codegen.builder import Builder, Function, lane_list, vector
from torchwick.native.codegen.emitter import Emitter, cell
from torchwick.native.codegen.instructions import Instructions, mangle, memory_type, register_type
from torchwick.native.kernels import Matmul
from torchwick.native.schedule.binding import rewrite
from torchwick.native.target import Target

_TILE_ROWS = 4
_BLOCK = 48  # columns. It is a multiple of every tile's, and of every vector's lanes.


def emit_dots(emitter: Emitter, kernel: Matmul, weights: Scalar, parallel: bool) -> None:
    builder, (row, column), (depth,) = emitter.builder, kernel.variables[-2:], kernel.product.bound
    dtype, address = kernel.product.dtype, weights.indices[0]
    lanes = emitter.target.lanes(dtype.itemsize)
    pitch, rows = math.ceil(depth.extent / lanes) * lanes, row.extent
    packed, out = emitter.scratch(rows * pitch, dtype), emitter.scratch(rows * _BLOCK, dtype)
    partial = emitter.scratch(_TILE_ROWS * _BLOCK * lanes, dtype)
    for var in kernel.variables[:-2]:
        emitter.bind(var, 0)
    if pitch != depth.extent:
        builder.clear(packed, rows * pitch * dtype.itemsize)
    place = cell(packed, row.index * pitch + depth.index, dtype)
    nests.store_all(emitter, {row: (0, rows), depth: (0, depth.extent)}, place, kernel.factors()[0], lanes)
    with sharing.tasks(builder, builder.divide_up(column.extent, _BLOCK), parallel) as task:
        start = builder.integer("mul", task, _BLOCK)
        stop = builder.integer("min", builder.integer("add", start, _BLOCK), column.extent)
        first = emitter.name(start, "first_column", column.extent)
        source = emitter.pointer(weights.detail[0], address.substitute({column: first, depth: ZERO}), weights.dtype)
        for top in range(0, rows, _TILE_ROWS):
            function = _multiplier(emitter.target, weights.dtype, min(rows - top, _TILE_ROWS))
            counts = builder.integer("sub", stop, start), depth.extent, address.stride(column) or 0, pitch
            parts = emitter.part_of(packed, top * pitch, dtype), partial, emitter.part_of(out, top * _BLOCK, dtype)
            builder.invoke(builder.refer(function), counts, (source, *parts))
        result = cell(out, row.index * _BLOCK + column.index - first, dtype)
        tail = rewrite(kernel, lambda part: result if part.op == "dot" else part).value
        nests.store_all(emitter, {row: (0, rows), column: (start, stop)}, kernel.place, tail, lanes)


@functools.cache
def _multiplier(target: Target, stored: torch.dtype, rows: int) -> Function:
    """out[r, c] = the sum over k of packed[r, k] * weights[c * stride + k]. Columns past the last one repeat it."""
    integers = [f"i64 %{name}" for name in ("columns", "depth", "stride", "pitch")]
    builder = Builder([*integers, "ptr %weights", "ptr %packed", "ptr %partial", "ptr %out"])
    dtype, element = working_dtype(stored), memory_type(stored)
    lanes, width = target.lanes(dtype.itemsize), 4 if (rows + 1) * 4 < target.registers else 3
    instructions, last = Instructions(builder, lanes), builder.integer("sub", "%columns", 1)
    type, raw = instructions.type(dtype), vector(element, lanes)
    whole = builder.integer("and", "%depth", -lanes)
    left = builder.splat("i32", builder.emit(f"trunc i64 {builder.integer('sub', '%depth', whole)} to i32"), lanes)
    mask = vector("i1", lanes), builder.emit(f"icmp slt {lane_list(range(lanes))}, {left}")

    def fetch(pointer: str, is_whole: bool) -> str:
        if is_whole:
            return builder.emit(f"load {raw}, ptr {pointer}, align 1")
        name = f"llvm.masked.load.{mangle(element, lanes)}.p0"
        return builder.call(raw, name, ("ptr", pointer), ("i32", 1), mask, (raw, "zeroinitializer"))

    with builder.loop(0, builder.integer("mul", builder.divide_up("%columns", lanes), lanes), width) as first:
        numbers = [builder.integer("min", builder.integer("add", first.counter, n), last) for n in range(width)]
        lines = [builder.offset(element, "%weights", builder.integer("mul", n, "%stride")) for n in numbers]
        upcoming = builder.offset(element, lines[0], builder.integer("mul", "%stride", 2 * width))
        totals = ["zeroinitializer"] * (rows * width)
        for start, stop in ((0, whole), (whole, "%depth")):
            with builder.loop(start, stop, lanes, [(type, total) for total in totals]) as step:
                for part in range(0, width * lanes * stored.itemsize, 64):
                    ahead = builder.offset(element, upcoming, builder.integer("mul", step.counter, width))
                    builder.prefetch(builder.offset("i8", ahead, part))
                places = (builder.offset(element, line, step.counter) for line in lines)
                factors = [instructions.loaded(fetch(place, start == 0), stored) for place in places]
                for row in range(rows):
                    at = builder.integer("add", builder.integer("mul", "%pitch", row), step.counter)
                    x = builder.emit(f"load {type}, ptr {builder.offset(register_type(dtype), '%packed', at)}")
                    for slot, factor in enumerate(factors, row * width):
                        step.carried[slot] = instructions.apply("fma", dtype, factor, x, step.carried[slot])
            totals = step.carried
        for slot, total in enumerate(totals):
            place = builder.integer("add", first.counter, slot // width * _BLOCK + slot % width)
            builder.do(f"store {type} {total}, ptr {builder.offset(type, '%partial', place)}")
    with builder.loop(0, rows * _BLOCK, _BLOCK) as row_start, builder.loop(0, "%columns", lanes) as first:
        place = builder.integer("add", row_start.counter, first.counter)
        square = builder.offset(type, "%partial", place)
        parts = [builder.emit(f"load {type}, ptr {builder.offset(type, square, lane)}") for lane in range(lanes)]
        sums = _lane_sums(builder, dtype, parts)
        builder.do(f"store {type} {sums}, ptr {builder.offset(register_type(dtype), '%out', place)}")
    return builder.finish("dots")


def _lane_sums(builder: Builder, dtype: torch.dtype, vectors: list[str]) -> str:
    """Lane n of the result is the sum of the nth vector. Each step halves the vectors, and the lanes that each has."""
    lanes, instructions, gap = len(vectors), Instructions(builder, len(vectors)), 1
    type = instructions.type(dtype)
    while len(vectors) > 1:
        straight = [lane + lanes * bool(lane & gap) for lane in range(lanes)]
        picks = lane_list(straight), lane_list([place ^ gap for place in straight])
        pairs = zip(vectors[::2], vectors[1::2])
        halves = [[builder.emit(f"shufflevector {type} {a}, {type} {b}, {pick}") for pick in picks] for a, b in pairs]
        vectors = [instructions.apply("add", dtype, *pair) for pair in halves]
        gap *= 2
    return vectors[0]
