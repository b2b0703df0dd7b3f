"""The few columns that are left after a product's whole vectors, such as the 49th pixel of a 7 by 7 image.

A tile would spend a vector on them at every step of the depth. Here the vectors run along the depth instead.
"""

from __future__ import annotations

import functools

import torch

from torchwick.native.codegen.blocks import entry
from torchwick.native.codegen.builder import Builder, Function, Integer
from torchwick.native.codegen.instructions import Instructions, register_type
from torchwick.native.codegen.tiles import Tile, left_rows

_LEAST_VECTORS = 8  # in the depth, to repay summing the lanes


def count(columns: int, depth: int, tile: Tile) -> int:
    """Zero where they are left to the tiles. The other operand's rows must be runs of memory."""
    if type(columns) is not int or type(depth) is not int or not tile.dtype.is_floating_point:
        return 0
    if depth % tile.lanes or depth < _LEAST_VECTORS * tile.lanes:
        return 0
    left = columns % tile.lanes
    return left if left <= tile.lanes * 5 // 8 else 0


@functools.cache
def packer(dtype: torch.dtype, columns: int) -> Function:
    """runs[j * depth + k] = source[across[j] + deep[k]]"""
    builder = Builder(["i64 %depth", *(f"ptr %{name}" for name in ("source", "across", "deep", "runs"))])
    element = register_type(dtype)
    with builder.loop(0, columns) as column:
        start = builder.offset(element, "%source", entry(builder, "%across", column.counter))
        run = builder.offset(element, "%runs", builder.integer("mul", column.counter, "%depth"))
        with builder.loop(0, "%depth", is_entered=True) as step:
            place = builder.offset(element, start, entry(builder, "%deep", step.counter))
            value = builder.emit(f"load {element}, ptr {place}, align 1")
            builder.do(f"store {element} {value}, ptr {builder.offset(element, run, step.counter)}")
    return builder.finish("pack")


@functools.cache
def multiplier(tile: Tile, columns: int, pitch: int) -> Function:
    """out[r, j] gets the sum over k of left[across[r] + deep[0] + k] * runs[j * depth + k], added to it if `adds`."""
    pointers = [f"ptr %{name}" for name in ("left", "across", "deep", "runs", "out")]
    builder, element = Builder(["i64 %rows", "i64 %depth", "i64 %adds", *pointers]), register_type(tile.dtype)
    left = builder.offset(element, "%left", entry(builder, "%deep", 0))
    with builder.loop(0, "%rows", tile.rows) as top:
        rows = [builder.integer("add", top.counter, row) for row in range(tile.rows)]
        lines = [builder.offset(element, left, entry(builder, "%across", row)) for row in rows]
        outs = [builder.offset(element, "%out", builder.integer("mul", row, pitch)) for row in rows]
        _in_pairs(builder, tile, lines, outs, columns, "%adds")
    return builder.finish("dots")


@functools.cache
def strip_transposer(tile: Tile, columns: int) -> Function:
    """runs[j * depth + k] = strip[k, j]"""
    builder, element = Builder(["i64 %depth", "ptr %strip", "ptr %runs"]), register_type(tile.dtype)
    with builder.loop(0, "%depth", is_entered=True) as step:
        row = builder.offset(element, "%strip", builder.integer("mul", step.counter, tile.columns))
        for column in range(columns):
            value = builder.emit(f"load {element}, ptr {builder.offset(element, row, column)}")
            place = builder.integer("add", builder.integer("mul", "%depth", column), step.counter)
            builder.do(f"store {element} {value}, ptr {builder.offset(element, '%runs', place)}")
    return builder.finish("transpose")


@functools.cache
def strip_multiplier(tile: Tile, columns: int) -> Function:
    """Takes the place of `tiles.multiplier` for a strip that holds nothing else."""
    builder = Builder(["i64 %row_stride", "i64 %rows", "i64 %depth", "ptr %left", "ptr %runs", "ptr %out"])
    outs = [builder.offset(register_type(tile.dtype), "%out", row * tile.columns) for row in range(tile.rows)]
    _in_pairs(builder, tile, left_rows(builder, tile), outs, columns, 0)
    return builder.finish("dots")


def _in_pairs(builder: Builder, tile: Tile, lines: list[str], outs: list[str], columns: int, adds: Integer) -> None:
    paired = columns - columns % 2
    for start, stop, width in ((0, paired, 2), (paired, columns, 1)):
        if start < stop:
            with builder.loop(start, stop, width) as first:
                _dots(
                    builder, tile, lines, outs, [builder.integer("add", first.counter, n) for n in range(width)], adds
                )


def _dots(
    builder: Builder, tile: Tile, lines: list[str], outs: list[str], columns: list[Integer], adds: Integer
) -> None:
    element, instructions = register_type(tile.dtype), Instructions(builder, tile.lanes)
    type = instructions.type(tile.dtype)
    runs = [builder.offset(element, "%runs", builder.integer("mul", column, "%depth")) for column in columns]
    cells = [builder.offset(element, out, column) for out in outs for column in columns]
    with builder.loop(0, "%depth", tile.lanes, [(type, "zeroinitializer")] * len(cells), is_entered=True) as step:

        def fetch(start: str) -> str:
            return builder.emit(f"load {type}, ptr {builder.offset(element, start, step.counter)}, align 1")

        parts = list(map(fetch, runs))
        for row, factor in enumerate(map(fetch, lines)):
            for slot, part in enumerate(parts, row * len(parts)):
                step.carried[slot] = instructions.apply("fma", tile.dtype, factor, part, step.carried[slot])
    is_added = builder.compare("ne", adds, 0)
    for cell, lanes in zip(cells, step.carried):
        earlier = builder.choose(is_added, builder.emit(f"load {element}, ptr {cell}"), "0.0", element)
        total = builder.emit(f"fadd {element} {earlier}, {instructions.fold_lanes('add', tile.dtype, lanes)}")
        builder.do(f"store {element} {total}, ptr {cell}")
