"""Packing and multiplying one block of a product, with every address taken from tables of offsets.

The tables hold all that is known of shapes, strides and windows, so these functions are compiled once for any product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from torchwick.native.codegen import tiles
from torchwick.native.codegen.builder import Builder, Function, Integer, lane_list, vector
from torchwick.native.codegen.instructions import Instructions, register_type
from torchwick.native.codegen.tiles import Tile
from torchwick.native.target import CACHE_LINE

LOOK_AHEAD = 24  # steps of the depth
FETCHED_MATRICES = 2  # a result, and a residual
_SHORT_TILE_SAVES = 2  # rows


def entry(builder: Builder, table: str, position: Integer) -> str:
    return builder.emit(f"load i64, ptr {builder.offset('i64', table, position)}")


def _prefetch_tile(builder: Builder, tile: Tile, matrix: str, pitch: str, top: Integer, left: Integer) -> None:
    element = register_type(tile.dtype)
    for row in range(tile.rows):
        start = builder.integer("add", builder.integer("mul", builder.integer("add", top, row), pitch), left)
        for column in range(0, tile.columns, CACHE_LINE // tile.dtype.itemsize):
            builder.prefetch(builder.offset(element, matrix, builder.integer("add", start, column)))


@functools.cache
def _tile_multiplier(tile: Tile, rows: int, vectors: int, pitch: int) -> Function:
    """out[r, :] gets the sum over k of left[across[r] + deep[k]] * strip[k, :], added to it if `adds`."""
    pointers = [f"ptr %{name}" for name in ("left", "across", "deep", "strip", "out", "upcoming", "later")]
    builder = Builder(["i64 %depth", "i64 %adds", *pointers])
    element, instructions = register_type(tile.dtype), Instructions(builder, tile.lanes)
    type = instructions.type(tile.dtype)
    lines = [builder.offset(element, "%left", entry(builder, "%across", row)) for row in range(rows)]
    starts = [builder.offset(element, "%out", row * pitch) for row in range(rows)]
    cells = [builder.offset(type, start, part) for start in starts for part in range(vectors)]
    for start in starts:
        builder.prefetch(start)
    with builder.loop(0, "%depth", carried=[(type, "zeroinitializer")] * len(cells), is_entered=True) as loop:
        position = entry(builder, "%deep", loop.counter)
        for upcoming in ("%upcoming", "%later"):
            builder.prefetch(builder.offset(element, upcoming, position))
        strip_row = builder.offset(element, "%strip", builder.integer("mul", loop.counter, tile.columns))
        parts = [builder.emit(f"load {type}, ptr {builder.offset(type, strip_row, part)}") for part in range(vectors)]
        for row, line in enumerate(lines):
            factor = builder.emit(f"load {element}, ptr {builder.offset(element, line, position)}, align 1")
            factor = builder.splat(element, factor, tile.lanes)
            for slot, columns in enumerate(parts, row * vectors):
                loop.carried[slot] = instructions.apply("fma", tile.dtype, factor, columns, loop.carried[slot])
    for test in ("eq", "ne"):
        with builder.when(builder.compare(test, "%adds", 0)):
            for cell, total in zip(cells, loop.carried):
                if test == "ne":
                    total = instructions.apply("add", tile.dtype, total, builder.emit(f"load {type}, ptr {cell}"))
                builder.do(f"store {type} {total}, ptr {cell}")
    return builder.finish("tile")


@functools.cache
def multiplier(tile: Tile, pitch: int) -> Function:
    """Multiplies some rows by a packed panel, and fetches those `ahead` further down, at most one tile.

    `across` must go on for two tiles past the last row. Before each tile it fetches that part of the other matrices.
    """
    integers = [f"i64 %{name}" for name in ("rows", "columns", "depth", "adds", "strip_size", "ahead")]
    pointers = [f"ptr %{name}" for name in ("left", "across", "deep", "panel", "out")]
    others = range(FETCHED_MATRICES)
    builder = Builder([*integers, *(f"i64 %pitch{n}" for n in others), *pointers, *(f"ptr %other{n}" for n in others)])
    element, short = register_type(tile.dtype), tile.rows - _SHORT_TILE_SAVES
    full, shorter = (builder.refer(_tile_multiplier(tile, rows, tile.vectors, pitch)) for rows in (tile.rows, short))
    with builder.loop(0, "%rows", tile.rows) as top:
        is_short = builder.compare("sle", builder.integer("sub", "%rows", top.counter), short)
        widest, across = builder.choose(is_short, shorter, full, "ptr"), builder.offset("i64", "%across", top.counter)
        out = builder.offset(element, "%out", builder.integer("mul", top.counter, pitch))
        with builder.loop(0, builder.divide_up("%columns", tile.columns)) as strip:
            first = builder.integer("mul", strip.counter, tile.columns)
            chosen, width = widest, builder.integer("sub", "%columns", first)
            for vectors in range(tile.vectors - 1, 0, -1):
                narrower = builder.refer(_tile_multiplier(tile, tile.rows, vectors, pitch))
                chosen = builder.choose(builder.compare("sle", width, vectors * tile.lanes), narrower, chosen, "ptr")
            # Each strip takes its turn to fetch two of the next tile's rows.
            turn = builder.integer("mul", builder.integer("srem", strip.counter, tile.rows // 2), 2)
            upcoming = builder.offset(
                "i64", across, builder.integer("sub", builder.integer("add", "%ahead", tile.rows - 2), turn)
            )
            fetched = [builder.offset(element, "%left", entry(builder, upcoming, row)) for row in (1, 0)]
            packed = builder.offset(element, "%panel", builder.integer("mul", strip.counter, "%strip_size"))
            for n in others:
                _prefetch_tile(builder, tile, f"%other{n}", f"%pitch{n}", top.counter, first)
            operands = "%left", across, "%deep", packed, builder.offset(element, out, first), *fetched
            builder.invoke(chosen, ("%depth", "%adds"), operands)
    return builder.finish("block")


def _follows(builder: Builder, table: str, lanes: int, step: int, anchor: int = 0) -> str:
    """Which of a table's next entries lie on the run, in steps of `step`, that passes through entry `anchor`."""
    type = vector("i64", lanes)
    entries = builder.emit(f"load {type}, ptr {table}, align 8")
    steps = builder.emit(f"sub {type} {entries}, {builder.splat('i64', entry(builder, table, anchor), lanes)}")
    wanted = ", ".join(f"i64 {(lane - anchor) * step}" for lane in range(lanes))
    return builder.emit(f"icmp eq {type} {steps}, <{wanted}>")


def _all(builder: Builder, lanes: int, truths: str) -> str:
    return builder.call("i1", f"llvm.vector.reduce.and.v{lanes}i1", (vector("i1", lanes), truths))


def _two_runs(builder: Builder, table: str, lanes: int, step: int) -> tuple[str, str]:
    """Whether the entries make two runs, as pixels do where a row of an image ends, and which are in the first.

    Both runs can then be read as whole vectors without going outside the first and last entry.
    """
    first, second = (_follows(builder, table, lanes, step, anchor) for anchor in (0, lanes - 1))
    span = builder.integer("sub", entry(builder, table, lanes - 1), entry(builder, table, 0))
    is_covered = _all(builder, lanes, builder.emit(f"or {vector('i1', lanes)} {first}, {second}"))
    return builder.emit(f"and i1 {is_covered}, {builder.compare('sge', span, (lanes - 1) * step)}"), first


def _unless(builder: Builder, condition: str, then: Callable[[], None]) -> AbstractContextManager[None]:
    with builder.when(condition):
        then()
    return builder.when(builder.emit(f"xor i1 {condition}, 1"))


class _Square:
    """The ways to copy `lanes` steps of the depth of `lanes` columns, from the fastest to the most general."""

    def __init__(
        self, builder: Builder, element: str, lanes: int, pitch: int, across: str, deep: str, out: str
    ) -> None:
        self._builder, self._element, self._lanes, self._type = builder, element, lanes, vector(element, lanes)
        self._pitch, self._across, self._deep, self._out = pitch, across, deep, out

    def _start(self, table: str, position: int) -> str:
        return self._builder.offset(self._element, "%source", entry(self._builder, table, position))

    def _at(self, start: str, table: str, position: Integer) -> str:
        return self._builder.offset(self._element, start, entry(self._builder, table, position))

    def _load(self, pointer: str) -> str:
        return self._builder.emit(f"load {self._type}, ptr {pointer}, align 1")

    def _store(self, rows: Sequence[str], first: Integer = 0) -> None:
        builder = self._builder
        top = builder.offset(self._element, self._out, builder.integer("mul", first, self._pitch))
        for step, row in enumerate(rows):
            builder.do(f"store {self._type} {row}, ptr {builder.offset(self._element, top, step * self._pitch)}")

    def copy(self) -> None:
        start = self._start(self._across, 0)
        for step in range(self._lanes):  # the processor does not foresee long strides
            self._builder.prefetch(self._at(start, self._deep, step + LOOK_AHEAD))
        self._store([self._load(self._at(start, self._deep, step)) for step in range(self._lanes)])

    def transpose(self) -> None:
        start = self._start(self._deep, 0)
        columns = [self._load(self._at(start, self._across, lane)) for lane in range(self._lanes)]
        self._store(tiles.transposed(self._builder, self._element, columns))

    def _run(self, first: str, step: int) -> str:
        """With a step of two, the second vector overlaps the first, so that nothing past the last cell is read."""
        if step == 1:
            return self._load(first)
        builder, lanes = self._builder, self._lanes
        low, high = self._load(first), self._load(builder.offset(self._element, first, lanes - 1))
        picks = lane_list([2 * lane + (2 * lane >= lanes) for lane in range(lanes)])
        return builder.emit(f"shufflevector {self._type} {low}, {self._type} {high}, {picks}")

    def blend(self, step: int, in_first: str) -> None:
        builder, lanes = self._builder, self._lanes
        second = builder.offset(self._element, self._start(self._across, lanes - 1), (1 - lanes) * step)
        starts = self._start(self._across, 0), second
        with builder.loop(0, lanes) as row:
            runs = ", ".join(f"{self._type} {self._run(self._at(at, self._deep, row.counter), step)}" for at in starts)
            self._store([builder.emit(f"select {vector('i1', lanes)} {in_first}, {runs}")], row.counter)

    def gather(self) -> None:
        builder, element = self._builder, self._element
        starts = [self._start(self._across, lane) for lane in range(self._lanes)]
        with builder.loop(0, self._lanes) as step:
            row, position = "poison", entry(builder, self._deep, step.counter)
            for lane, start in enumerate(starts):
                cell = builder.emit(f"load {element}, ptr {builder.offset(element, start, position)}, align 1")
                row = builder.emit(f"insertelement {self._type} {row}, {element} {cell}, i32 {lane}")
            self._store([row], step.counter)


@functools.cache
def packer(dtype: torch.dtype, lanes: int, pitch: int) -> Function:
    """Copies source[across[j] + deep[k]] to row k of strips that are `pitch` wide.

    It works in whole squares, so both tables must go on to a multiple of `lanes`, and `deep` for `LOOK_AHEAD` more.
    """
    integers = [f"i64 %{name}" for name in ("columns", "depth", "band", "strip_size")]
    builder = Builder([*integers, *(f"ptr %{name}" for name in ("source", "across", "deep", "panel"))])
    element = register_type(dtype)
    # The loops follow the source: a band of the depth at a time if its columns lie together, or else all the depth.
    with builder.loop(0, "%depth", "%band") as band, builder.loop(0, "%columns", lanes) as column:
        across = builder.offset("i64", "%across", column.counter)
        strip = builder.integer("mul", builder.integer("sdiv", column.counter, pitch), "%strip_size")
        top = builder.integer("add", strip, builder.integer("srem", column.counter, pitch))
        is_run = _all(builder, lanes, _follows(builder, across, lanes, 1))
        (is_broken, in_first), (is_alternate, in_first_alternate) = (
            _two_runs(builder, across, lanes, n) for n in (1, 2)
        )
        stop = builder.integer("min", builder.integer("add", band.counter, "%band"), "%depth")
        with builder.loop(band.counter, stop, lanes) as step:
            deep = builder.offset("i64", "%deep", step.counter)
            out = builder.offset(
                element, "%panel", builder.integer("add", top, builder.integer("mul", step.counter, pitch))
            )
            square = _Square(builder, element, lanes, pitch, across, deep, out)
            with (
                _unless(builder, is_run, square.copy),
                _unless(builder, is_broken, functools.partial(square.blend, 1, in_first)),
                _unless(builder, is_alternate, functools.partial(square.blend, 2, in_first_alternate)),
                _unless(builder, _all(builder, lanes, _follows(builder, deep, lanes, 1)), square.transpose),
            ):
                square.gather()
    return builder.finish("pack")


@functools.cache
def transposer(dtype: torch.dtype, lanes: int, source_pitch: int, pitch: int) -> Function:
    """out[j, r] = source[r, j], in whole squares."""
    builder, element = Builder(["i64 %rows", "i64 %columns", "ptr %source", "ptr %out"]), register_type(dtype)
    type = vector(element, lanes)

    def lines(matrix: str, step: int, row: str, column: str) -> list[str]:
        corner = builder.offset(element, matrix, builder.integer("add", builder.integer("mul", row, step), column))
        return [builder.offset(element, corner, line * step) for line in range(lanes)]

    with builder.loop(0, "%rows", lanes) as row, builder.loop(0, "%columns", lanes) as column:
        sources = lines("%source", source_pitch, row.counter, column.counter)
        square = tiles.transposed(builder, element, [builder.emit(f"load {type}, ptr {line}") for line in sources])
        for line, value in zip(lines("%out", pitch, column.counter, row.counter), square):
            builder.do(f"store {type} {value}, ptr {line}")
    return builder.finish("transpose")
